"""Reading a router's own counts, and telling a later node from a server, over real sockets."""

import json
import time
from collections import Counter

import pytest

from sglscope.common.errors import DecodeError
from sglscope.config.settings import Settings
from sglscope.diagnosis.assessment import assess
from sglscope.model.records import Finding, Routing
from sglscope.server.report import Report
from sglscope.server.status import status_of
from sglscope.sglang.router_metrics import Response, RouterScrape, decode_router_metrics
from sglscope.watching.past_logs import open_logs
from tests.support.collectors import problem
from tests.support.recordings import ROUTER
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for


def listing(workers, **fields):
    return reply(json.dumps({"workers": [{"url": each.url, **fields} for each in workers]}).encode())


def refusing(workers, status=429, code="admission_queue_full"):
    """The metrics of a router that has refused ten more requests at each scrape."""
    counts = iter(range(0, 10**6, 10))
    health = "".join(f'smg_worker_health{{worker="{each.url}"}} 1\n' for each in workers)
    series = f'smg_http_responses_total{{path="/generate",status_code="{status}",error_code="{code}"}}'
    return {"/metrics": reply(lambda: f"{health}{series} {next(counts)}\n".encode())}


@pytest.fixture
def routed(enter, worker):
    workers = [worker(), worker()]
    return enter(ScriptedServer({"/workers": listing(workers)})), workers


def rules(collector):
    return {(found.rule, found.severity) for found in collector.store.table(Finding) if found.is_trouble}


def test_the_metrics_are_found_by_their_workers_and_no_key_is_sent_there(
    routed, enter, worker, collect, monkeypatch
):
    router, workers = routed
    strangers, own = (enter(ScriptedServer(refusing(each))) for each in ([worker()], workers))
    ports = [strangers.port, own.port]
    monkeypatch.setattr("sglscope.collectors.routers.scraper.likely_metrics_ports", lambda _: ports)
    collector = collect(router.url, options={"api_key": "planted", "router_key": "planted"})
    wait_for(lambda: rules(collector) == {("router-overloaded", "critical")})
    assert strangers.calls("/metrics") == 1
    assert "planted" not in str([strangers.requests, own.requests])


def test_status_leads_with_the_deployment_and_takes_the_address_from_a_flag(routed, enter, cli):
    router, workers = routed
    metrics = enter(ScriptedServer(refusing(workers)))
    said = cli("status", f"front={router.url}", "--metrics-url", f"{metrics.url}/metrics", "--for", "2.5s")
    assert said.code == 1
    assert said.out.startswith("front failing deployment · 2 of 2 replicas serving")
    assert "with HTTP 429" in said.out


def test_a_router_whose_counts_are_not_seen_is_never_fine(routed, cli):
    said = cli("status", routed[0].url, "--for", "1.5s", "--json")
    (deployment,) = said.json["deployments"]
    assert (said.code, deployment["service"]["state"], len(said.json["targets"])) == (2, "unknown", 2)
    assert "--metrics-url" in deployment["service"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["a:1", "b:1", "--metrics-url", "http://a:2"], "say whose"),
        (["a:1", "--metrics-url", "b=a:2"], "no target"),
    ],
)
def test_a_metrics_url_has_to_belong_to_a_target(cli, arguments, error):
    said = cli("status", *arguments)
    assert (said.code, error in said.err) == (2, True)


def test_a_followed_log_stands_in_for_the_metrics(routed, collect, tmp_path):
    (log := tmp_path / "router.log").touch()
    collector = collect(routed[0].url, options={"logs": (str(log),)})

    def is_found():
        request = 'http_request{method=POST path=/generate request_id="r" status_code=429 latency=300}'
        with log.open("a") as file:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
            file.write(f"{stamp}  WARN {request}: smg::response: logging.rs:222: request failed\n")
        return rules(collector) == {("router-overloaded", "critical")}

    wait_for(is_found)


def test_one_of_two_routers_is_a_warning_and_both_are_an_outage(routed, enter, collect):
    first, workers = routed
    second = enter(ScriptedServer({"/workers": listing(workers)}))
    collector = collect(f"a={first.url}", f"b={second.url}")
    wait_for(lambda: [each["routers"] for each in status_of(collector.store)["deployments"]] == [["a", "b"]])
    second.stop()
    wait_for(lambda: rules(collector) == {("router-down", "warning")})
    first.stop()
    wait_for(lambda: rules(collector) == {("router-down", "critical")})
    assert assess(collector.store).state == "failing"


def test_workers_that_all_fail_the_routers_health_checks_are_an_outage(routed, collect):
    router, workers = routed
    router.routes |= {"/workers": listing(workers, is_healthy=False), "/readiness": reply(status=503)}
    collector = collect(router.url)
    wait_for(lambda: rules(collector) == {("no-replica", "critical")})
    assert "failed the router's health checks" in collector.store.table(Finding)[0].message
    wait_for(lambda: collector.store.table(Routing)[0].is_ready is False)


def test_a_later_node_is_no_server_and_no_failure(enter, worker, collect):
    first, node = worker(), enter(ScriptedServer({"/ping": reply()}))
    collector = collect(first.url, node.url, options={"labels": {"deployment": "chat"}})
    wait_for(collector.settled)
    wait_for(lambda: not assess(collector.store).cannot_tell)
    assert [info.url for info in collector.store.targets()] == [first.url]
    assert (rules(collector), node.calls("/health")) == (set(), 0)
    assert "Give the address of its first node" in problem(collect(node.url))


def test_another_engine_with_a_ping_is_not_taken_for_a_node(enter, collect):
    collector = collect(enter(ScriptedServer({"/ping": reply(), "/v1/models": reply(b"{}")})).url)
    wait_for(lambda: rules(collector) == {("unreachable", "critical")})


def test_sglang_routers_responses_are_told_from_those_of_its_other_routes():
    scrape = decode_router_metrics(ROUTER.bytes("metrics-refusing.txt"))
    assert scrape.responses_since(RouterScrape()) == Counter(
        {Response(200): 2, Response(408): 8, Response(400): 20, Response(503, "no_available_workers"): 4}
    )
    assert list(scrape.workers.values()) == ["breaker-open"]


def test_sglang_routers_log_has_the_same_counts(tmp_path):
    (log := tmp_path / "router.log").write_bytes(ROUTER.bytes("router-refusing.log"))
    history = open_logs([str(log)], Settings())
    totals = Report(history, history.start(), history.now()).as_dict()["totals"]
    assert (totals["requests"], totals["failed"]) == (34, 32)


@pytest.mark.parametrize(
    "body", [b"<html>", b"sglang:num_running_reqs 1\n", b"smg_admission_queue_depth x\n"]
)
def test_what_is_not_a_routers_metrics_is_refused(body):
    with pytest.raises(DecodeError):
        decode_router_metrics(body)


def test_failures_that_no_server_explains_are_reported_at_the_router(enter, collect):
    router = enter(ScriptedServer({"/workers": reply(b'{"workers": [{"url": "ipc://w"}]}')}))
    metrics = enter(ScriptedServer(refusing([], 500, "call_upstream_connection_failed")))
    collector = collect(router.url, options={"metrics_url": metrics.url})
    wait_for(lambda: rules(collector) == {("router-errors", "critical")})
    assert "with HTTP 500" in collector.store.table(Finding)[0].impact
