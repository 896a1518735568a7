"""A Prometheus that refuses, fails or is something else, played by a proxy in front of a real one."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from sglscope.common.errors import InputError
from sglscope.model.catalog import LOADS
from sglscope.model.records import TargetInfo
from sglscope.model.samples import Sample
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.memory import Store
from tests.support.prometheus import exporting, prometheus, query
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.outside

BASIC = "Basic " + base64.b64encode(b"me:s3cr@t").decode()


@pytest.fixture(scope="module")
def upstream():
    store = Store(clock=lambda: sample.time)
    sample = Sample.unknown(LOADS, time.time())
    sample["num_running_reqs"] = 3
    store.put_target(TargetInfo("a", "http://a", state="up"))
    store.append("a", sample)
    with exporting(store) as shard, prometheus([shard.port]) as url, httpx.Client(base_url=url) as client:
        wait_for(lambda: query(url, "count_over_time(sglscope_num_running_reqs[1m]) > 2"), 60)
        yield client


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        form, proxy = self.rfile.read(int(self.headers["Content-Length"])), self.server
        path = self.path.removeprefix("/prefix")
        if (
            self.headers["Authorization"] != proxy.authorization
            or self.headers["X-Scope-OrgID"] != proxy.tenant
        ):
            status, body = 401, b""
        elif answer := proxy.answer(path):
            status, body = answer
        else:
            headers = {"Content-Type": self.headers["Content-Type"]}
            reply = proxy.upstream.post(path, content=form, headers=headers)
            status, body = reply.status_code, reply.content
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(upstream):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.upstream, proxy.authorization, proxy.answer = upstream, None, lambda path: None
        proxy.tenant = None
        proxy.address = f"127.0.0.1:{proxy.server_port}/prefix"
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


def refusal(text):
    return 422, json.dumps({"status": "error", "errorType": "execution", "error": text}).encode()


@pytest.mark.parametrize(
    ("login", "token", "header"), [("me:s3cr%40t@", None, BASIC), ("", "s3cr@t\n", "Bearer s3cr@t")]
)
def test_a_password_or_a_token_is_sent_and_never_shown(proxy, login, token, header):
    proxy.authorization = header
    with open_prometheus(f"http://{login}{proxy.address}", token=token) as history:
        assert history.latest("a", LOADS)["num_running_reqs"].tolist() == [3]
        proxy.answer = lambda _: refusal("s3cr@t has expired")
        assert "has expired" in wait_for(lambda: history.origin.problems)[0]
        assert "s3cr" not in repr(history.origin)


def test_a_tenant_is_sent_with_every_query(proxy, monkeypatch):
    proxy.tenant, url = "team-a|team-b", f"http://{proxy.address}"
    with pytest.raises(InputError, match="SGLSCOPE_PROMETHEUS_TENANT"):
        open_prometheus(url)
    with pytest.raises(InputError, match="cannot be sent"):
        open_prometheus(url, tenant="a\nb")
    for variable, given in ((proxy.tenant, None), ("another", proxy.tenant)):
        monkeypatch.setenv("SGLSCOPE_PROMETHEUS_TENANT", variable)
        with open_prometheus(url, tenant=given) as history:
            assert 3 in history.series("a", ["num_running_reqs"])["num_running_reqs"]
            assert (history.origin.problems, "behind" in history.origin.note) == ((), False)


def test_a_wrong_password_is_refused_at_opening(proxy):
    proxy.authorization = BASIC
    with pytest.raises(InputError, match=r"HTTP 401\. Check the password") as error:
        open_prometheus(f"http://me:wr0ng@{proxy.address}")
    assert "wr0ng" not in str(error.value)


def test_another_kind_of_server_is_refused_at_opening(proxy):
    proxy.answer = lambda _: (200, b"<html>")
    with pytest.raises(InputError, match="not as its API does"):
        open_prometheus(proxy.address)


def test_a_closed_port_is_refused_at_opening():
    with ScriptedServer() as server:
        server.stop()
        with pytest.raises(InputError, match="cannot be reached"):
            open_prometheus(server.url)


def test_a_refused_query_of_the_past_is_a_problem_and_is_not_sent_again_at_once(proxy):
    asked = []
    proxy.answer = lambda path: (
        path.endswith("range") and not asked.append(path) and refusal("too many samples")
    )
    with open_prometheus(proxy.address) as history:
        for _ in range(3):
            assert not len(history.series("a", ["num_running_reqs"], end=history.start() + 0.5))
        assert "too many samples" in history.origin.problems[0]
    assert len(asked) == 1


def test_an_outage_shows_while_it_lasts_and_leaves_no_hole(proxy):
    with open_prometheus(proxy.address) as history:
        began = history.now()
        proxy.answer = lambda _: (503, b"Service Unavailable")
        wait_for(lambda: history.origin.problems and history.now() > began + 2)
        proxy.answer = lambda _: None
        wait_for(lambda: not history.origin.problems)
        times = history.series("a", ["num_running_reqs"], int(began) + 1).times
        assert times.tolist() == list(range(int(began) + 1, int(times[-1]) + 1))


def test_closing_ends_the_thread(proxy):
    before = set(threading.enumerate())
    open_prometheus(proxy.address).close()
    wait_for(lambda: set(threading.enumerate()) <= before)
