import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from math import isnan

import grpc
import httpx
import pytest
import trustme
from google.protobuf.json_format import ParseDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as services

from sglscope.common.errors import InputError
from sglscope.model.catalog import LOADS, POOL, SERVER
from sglscope.model.records import KvStream
from sglscope.model.targets import metrics_source, parse_target
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.support.replies import metrics_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

RANKS = [
    {"dp_rank": 0, "max_total_num_tokens": 4096},
    {"dp_rank": 1, "max_total_num_tokens": 4096, "num_running_reqs": 3, "num_waiting_reqs": 5},
]


class Scheduler(services.SglangSchedulerServicer):
    def __init__(self, credentials=None, **arguments):
        self.arguments = {"served_model_name": "tiny", "dp_size": 2, "api_key": "secret", **arguments}
        self.before_loads = lambda context: None
        self.asked, self.breaks_on = [], set()
        self.port, self._credentials = 0, credentials
        self.start()
        self.url = f"{'grpcs' if credentials else 'grpc'}://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server, address = grpc.server(ThreadPoolExecutor(4)), f"127.0.0.1:{self.port}"
        services.add_SglangSchedulerServicer_to_server(self, self._server)
        if self._credentials:
            self.port = self._server.add_secure_port(address, self._credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def GetLoads(self, request, context):
        self.before_loads(context)
        self.asked.append(set(request.include))
        if self.breaks_on & self.asked[-1]:
            context.abort(grpc.StatusCode.UNKNOWN, "Unexpected <class 'AttributeError'>")
        return ParseDict({"version": "0.5.20", "loads": RANKS}, messages.GetLoadsResponse())

    def GetServerInfo(self, request, context):
        info = {"server_args": self.arguments, "sglang_version": "0.5.20"}
        return ParseDict(info, messages.GetServerInfoResponse())


@pytest.fixture
def sidecar(enter):
    return enter(ScriptedServer({"/metrics": reply(metrics_body('kv_used_tokens{dp_rank="1"} 640'))}))


@pytest.fixture
def watch(collect, sidecar):
    def watch(url, timeout_s=10, **options):
        options = {"metrics_url": f"{sidecar.url}/metrics", **options}
        return collect(f"a={url}", options=options, timeout_s=timeout_s).store

    return watch


def in_state(store, state):
    return wait_for(lambda: (info := store.target("a")).state == state and info)


def test_loads_are_read_and_what_the_reply_lacks_is_unknown(enter, watch):
    store = watch(enter(Scheduler()).url)
    info, sample = in_state(store, "up"), store.latest("a", LOADS)
    assert (info.source, info.version, sample.keys) == ("GetLoads", "0.5.20", (0, 1))
    assert sample["num_running_reqs"].tolist() == [0, 3]
    for lacking in ("num_total_tokens", "heartbeat_age_s", "num_waiting_uncached_tokens", "memory_weight_gb"):
        assert isnan(sample[lacking][1])


def test_settings_pass_the_allow_list(enter, watch):
    store = watch(enter(Scheduler()).url)
    info = wait_for(lambda: store.target("a").model and store.target("a"))
    assert (info.model, repr(info.settings)) == ("tiny", "{'dp_size': 2}")


def test_the_key_goes_to_the_server_and_metrics_come_without_it(enter, watch, sidecar):
    scheduler, keys = enter(Scheduler()), set()
    scheduler.before_loads = lambda context: keys.add(dict(context.invocation_metadata())["authorization"])
    store = watch(scheduler.url, api_key="secret")
    assert wait_for(lambda: store.latest("a", POOL))["kv_used_tokens"].tolist() == [640]
    assert keys == {"Bearer secret"}
    assert "Authorization" not in sidecar.requests[0].headers


def test_request_rates_that_the_sidecar_lacks_are_unknown(enter, watch, sidecar):
    store = watch(enter(Scheduler()).url)
    wait_for(lambda: sidecar.calls("/metrics") > 2)
    assert isnan(store.latest("a", SERVER)["requests_per_s"][0])


def test_kv_events_are_followed_where_the_server_says(enter, watch):
    fleet = enter(FleetThread(FleetSpec(1, 2)))
    config = httpx.get(f"{fleet.servers[0].url}/server_info").json()["kv_events_config"]
    store = watch(enter(Scheduler(kv_events_config=config)).url)
    wait_for(lambda: [bool(row.tiers) for row in store.table(KvStream)] == [True, True])


def test_a_server_that_stops_and_starts_is_down_and_then_restarted(enter, watch):
    scheduler = enter(Scheduler())
    store = watch(scheduler.url)
    in_state(store, "up")
    scheduler.stop()
    wait_for(lambda: "Connection refused" in str(store.target("a").detail))
    scheduler.start()
    in_state(store, "up")
    assert "restart" in [event.kind for event in store.events()]


@pytest.mark.parametrize(
    ("code", "state", "cure"),
    [
        (grpc.StatusCode.UNAUTHENTICATED, "unauthorized", "--api-key"),
        (grpc.StatusCode.UNIMPLEMENTED, "bad-reply", "--grpc-mode"),
        (grpc.StatusCode.INTERNAL, "bad-reply", "log"),
    ],
)
def test_an_error_gets_its_cure_and_none_of_the_servers_words(enter, watch, code, state, cure):
    scheduler = enter(Scheduler())
    scheduler.before_loads = lambda context: context.abort(code, "secret")
    detail = str(in_state(watch(scheduler.url), state).detail)
    assert cure in detail
    assert "secret" not in detail


def test_a_server_that_fails_on_its_pd_section_is_read_without_it(enter, watch):
    scheduler = enter(Scheduler())
    scheduler.breaks_on = {"all", "disagg"}
    store = watch(scheduler.url)
    wait_for(lambda: len(scheduler.asked) > 3)
    assert (store.target("a").state, store.target("a").bad_replies) == ("up", {})
    assert scheduler.asked.count({"all"}) == 1


def test_a_key_that_cannot_be_sent_is_named_and_never_logged(enter, watch, caplog):
    store = watch(enter(Scheduler()).url, api_key="sec\nret")
    assert "Copy it again" in str(in_state(store, "unreachable").detail)
    assert "ret" not in caplog.text


def test_a_hung_server_times_out(enter, watch):
    scheduler, release = enter(Scheduler()), threading.Event()
    scheduler.before_loads = lambda _: release.wait(30)
    detail = str(in_state(watch(scheduler.url, timeout_s=0.2), "timeout").detail)
    release.set()
    assert "GetLoads gave no reply in 0.2 s" in detail


def test_an_http_server_given_as_grpc_points_at_the_scheme(watch, worker):
    assert "http://" in str(in_state(watch(f"grpc://127.0.0.1:{worker().port}"), "unreachable").detail)


def test_tls_trusts_the_given_authority(enter, watch, tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())
    scheduler = enter(Scheduler(grpc.ssl_server_credentials([pair])))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    in_state(watch(scheduler.url, ca_file=tmp_path / "ca.pem"), "up")
    in_state(watch(scheduler.url), "unreachable")


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "sglscope.collectors.grpc", raising=False)


def test_without_the_extra_a_given_target_is_refused(collect, without_extra):
    with pytest.raises(InputError, match=r"pip install 'sglscope\[grpc]'"):
        collect("grpc://127.0.0.1:1")


def test_without_the_extra_a_routers_grpc_worker_says_what_it_needs(collect, enter, without_extra):
    body = json.dumps({"workers": [{"url": "grpc://127.0.0.1:1"}]}).encode()
    collector = collect(enter(ScriptedServer({"/workers": reply(body)})).url)
    wait_for(collector.settled)
    assert "needs the grpc extra" in str(collector.store.target("127.0.0.1:1").detail)


def test_a_grpc_target_has_sglangs_port_by_default_and_its_sidecar_on_the_next():
    assert metrics_source(parse_target("grpc://gpu-a")).url == "http://gpu-a:30001"


@pytest.mark.parametrize("text", ["grpc://gpu-a:1/prefix", "grpc://me:secret@gpu-a:1", "dns+ftp://gpu-a:1"])
def test_what_a_scheme_cannot_carry_is_refused(text):
    with pytest.raises(InputError, match="is not a target") as refusal:
        parse_target(text)
    assert "secret" not in str(refusal.value)
