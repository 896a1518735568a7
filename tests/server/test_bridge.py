import json
import re
from contextlib import ExitStack

import httpx
import pytest

from sglscope.config.settings import Settings
from sglscope.model.records import Caller
from sglscope.model.targets import Target
from sglscope.server.bridge import bridge
from sglscope.sglang.loads import decode_loads
from sglscope.watching.collector import Collector
from tests.server.loops import listening, on_a_loop
from tests.support.faults import healthy
from tests.support.nginx import documented_bridge_rule, nginx
from tests.support.recordings import Recording
from tests.support.replies import get_load_body, loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

OLD, NEW = Recording("0.5.12"), Recording("1.0.1")


def bodies(recording, file="loads.jsonl"):
    return [row["body"] for row in recording.rows(file) if row["status"] == 200]


def busiest(recording):
    return max(
        bodies(recording), key=lambda body: sum(r["num_total_tokens"] for r in json.loads(body)["loads"])
    )


class Bridged:
    """The bridge of one target, `a`, whose replies and clock the test gives."""

    def __init__(self, collector, port):
        self.collector, self.port, self.now = collector, port, collector.store.now()
        collector.store.clock = lambda: self.now

    def polled(self, body):
        self.collector.writers["a"].on_loads(
            self.now, decode_loads(body.encode() if isinstance(body, str) else body)
        )
        return self

    def get(self, path, headers=None, source="127.0.0.1", port=None, method="GET", **options):
        with httpx.Client(
            transport=httpx.HTTPTransport(local_address=source, verify=False), timeout=60
        ) as client:
            return client.request(
                method, f"http://127.0.0.1:{port or self.port}{path}", headers=headers, **options
            )

    def callers(self):
        self.collector.evaluate(self.now)
        return self.collector.store.table(Caller)


@pytest.fixture
def bridged():
    with ExitStack() as stack:

        def start(url="http://a.invalid:30000", proxies=(), **options):
            collector = Collector(
                Settings((Target("a", url, **options),), interval_s=0.1, trusted_proxies=proxies)
            )
            stack.callback(collector.close)
            return Bridged(collector, stack.enter_context(on_a_loop(listening(bridge(collector)))))

        yield start


def test_get_load_has_the_old_shape_and_the_new_figures(bridged):
    body, (real,) = busiest(NEW), json.loads(bodies(OLD, "get_load.jsonl")[-1])
    ranks = bridged().polled(body).get("/a/get_load").json()
    assert len(ranks) == 2
    for ours, theirs in zip(ranks, json.loads(body)["loads"], strict=True):
        assert [(key, type(value)) for key, value in ours.items()] == [
            (key, int if value is None else type(value)) for key, value in real.items()
        ]
        assert ours | {"ts_tic": None} == {
            "dp_rank": theirs["dp_rank"],
            "num_reqs": theirs["num_running_reqs"] + theirs["num_waiting_reqs"],
            "num_waiting_reqs": theirs["num_waiting_reqs"],
            "num_tokens": theirs["num_total_tokens"],
            "num_pending_tokens": theirs["num_total_tokens"] - theirs["num_used_tokens"],
            "ts_tic": None,
        }


def test_what_is_restored_equals_what_the_real_server_sent(bridged):
    served, replies = bridged(), list(map(json.loads, bodies(OLD)))[::3]
    assert len({each["aggregate"]["total_tokens"] for each in replies}) > 5
    for real in replies:
        stripped = {key: value for key, value in real.items() if key not in ("aggregate", "dp_rank_count")}
        stripped["loads"] = [
            {k: v for k, v in each.items() if k != "num_total_reqs"} for each in real["loads"]
        ]
        assert served.polled(json.dumps(stripped)).get("/a/v1/loads").json() == real


def test_a_new_reply_gets_every_key_of_an_old_one(bridged):
    old, ours = json.loads(busiest(OLD)), bridged().polled(busiest(NEW)).get("/a/v1/loads").json()
    assert ours.keys() >= old.keys()
    assert ours["loads"][0].keys() >= old["loads"][0].keys()
    assert [(k, type(v)) for k, v in ours["aggregate"].items()] == [
        (k, type(v)) for k, v in old["aggregate"].items()
    ]
    assert ours["aggregate"]["total_tokens"] == sum(each["num_total_tokens"] for each in ours["loads"])


def test_a_client_can_choose_a_rank_and_sections(bridged):
    served = bridged().polled(busiest(NEW))
    ours = served.get("/a/v1/loads?dp_rank=1&include=core,queues").json()
    (chosen,) = ours["loads"]
    assert (chosen["dp_rank"], "queues" in chosen, "memory" in chosen) == (1, True, False)
    assert (ours["dp_rank_count"], ours["aggregate"]["total_tokens"]) == (1, chosen["num_total_tokens"])
    assert served.get("/a/v1/loads?dp_rank=first").status_code == 400


@pytest.mark.parametrize("route", ["/a/get_load", "/a/v1/loads"])
def test_replies_say_that_they_are_deprecated_and_callers_are_recorded(bridged, route):
    served = bridged().polled(loads_body())
    for _ in range(2):
        headers = served.get(route, {"User-Agent": "old-client/1"}, source="127.0.0.2").headers
    assert re.fullmatch(r"@\d+", headers["Deprecation"])
    assert headers["Link"] == '<http://a.invalid:30000/v1/loads>; rel="successor-version"'
    (row,) = served.callers()
    assert (row.caller, row.user_agent, row.calls, row.seen_in) == ("127.0.0.2", "old-client/1", 2, "bridge")


@pytest.mark.parametrize("route", ["/a/get_load", "/a/v1/loads"])
def test_no_data_and_stale_data_are_a_503(bridged, route):
    served = bridged()
    assert served.get(route).status_code == 503
    assert served.polled(loads_body()).get(route).status_code == 200
    served.now += 3.1
    assert served.get(route).status_code == 503
    assert served.polled(loads_body()).get(route).status_code == 200


def test_a_figure_that_the_server_lacks_is_not_made_up(bridged):
    assert bridged().polled(loads_body(rank(num_total_tokens=None))).get("/a/get_load").status_code == 501


@pytest.mark.parametrize(
    ("needed", "right"),
    [({"api_key": "sesame"}, "Bearer sesame"), ({"basic_auth": ("me", "sesame")}, "Basic bWU6c2VzYW1l")],
)
def test_a_target_s_key_is_needed_here_too(bridged, needed, right):
    served = bridged(**needed).polled(loads_body())
    for wrong in ({}, {"Authorization": "Bearer other"}, {"Authorization": b"Bearer \xff"}):
        refusal = served.get("/a/get_load", wrong)
        assert (refusal.status_code, "Link" in refusal.headers, "sesame" in refusal.text) == (
            401,
            False,
            False,
        )
    assert served.get("/a/get_load", {"Authorization": right}).status_code == 200


@pytest.mark.parametrize(
    ("source", "forwarded", "caller"),
    [
        ("127.0.0.2", "10.0.0.9", "127.0.0.2"),
        ("127.0.0.1", "10.0.0.9", "10.0.0.9"),
        ("127.0.0.1", "10.6.6.6, 10.0.0.9, 10.1.0.1", "10.0.0.9"),
        ("127.0.0.1", "<script>", "127.0.0.1"),
    ],
    ids=["a stranger", "a proxy", "two proxies and a forgery", "no address"],
)
def test_a_forwarded_address_is_believed_only_from_a_configured_proxy(bridged, source, forwarded, caller):
    served = bridged(proxies=("127.0.0.1", "10.1.0.0/16")).polled(loads_body())
    served.get("/a/get_load", {"X-Forwarded-For": forwarded}, source)
    assert [row.caller for row in served.callers()] == [caller]


def test_nothing_is_proxied(bridged):
    with ScriptedServer({"/get_load": reply(get_load_body())}) as server:
        served = bridged(server.url).polled(loads_body())
        for path in ("/", "/get_load", "/b/get_load", "/a/generate", "/a/server_info", "/api/status"):
            assert served.get(path).status_code == 404
        assert served.get("/a/get_load", method="POST").status_code == 405
        assert served.get("/a/get_load").status_code == 200
    assert server.requests == []


@pytest.mark.outside
def test_the_documented_rule_serves_an_old_client_of_an_upgraded_server(bridged):
    with ScriptedServer({"/v1/loads": healthy()}) as server:
        served = bridged(server.url, proxies=("127.0.0.1",))
        served.collector.start()
        wait_for(lambda: served.collector.writers["a"].last_reply)
        with nginx(
            f"{documented_bridge_rule(served.port, 'a')} location / {{ proxy_pass {server.url}; }}"
        ) as proxy:
            ranks = served.get("/get_load", source="127.0.0.3", port=proxy.port).json()
    assert [each["num_tokens"] for each in ranks] == [1500, 1500]
    assert [row.caller for row in served.callers() if not row.own] == ["127.0.0.3"]
    assert server.calls("/get_load") == 0
