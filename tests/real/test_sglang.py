"""Real SGLang 1.0.1 with two ranks, watched by the real command and seen in Chromium."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import sglscope
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.dashboard.pages import drawn
from tests.real.servers import router, sglang
from tests.real.traffic import burst, call
from tests.support.browser import visiting
from tests.support.nginx import documented_bridge_rule, nginx
from tests.support.processes import run, serving
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def server():
    with sglang("1.0.1") as started:
        yield started


@pytest.fixture(scope="module")
def scope(server):
    with serving("serve", f"real={server.url}", "--log", server.log_path, "--bridge-port", 0) as running:
        yield running


@pytest.fixture
def page(browser, scope):
    with visiting(browser, scope.url + "?window=300") as visit:
        expect(visit.page.locator(".ranks tbody tr")).to_have_count(2)
        yield visit.page
    assert visit.errors == []
    assert visit.strays == []


@contextmanager
def traffic(server, **options):
    with ThreadPoolExecutor(1) as pool:
        answered = pool.submit(burst, server.port, **options)
        yield
        assert answered.result()


@contextmanager
def held(server, rank):
    scheduler = server.scheduler_pid(rank)
    os.kill(scheduler, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(scheduler, signal.SIGCONT)


def waiting_in_table(page):
    return [cell.strip() for cell in page.locator(".ranks tbody td:nth-child(4)").all_inner_texts()]


def evictable_tokens(server):
    families = text_string_to_metric_families(call(server.port, "/metrics").text)
    (family,) = (family for family in families if family.name == "sglang:kv_evictable_tokens")
    return {int(sample.labels["dp_rank"]): sample.value for sample in family.samples}


def test_both_ranks_queues_rise_and_fall_on_the_page(server, page):
    with traffic(server, requests=60, seconds=10):
        wait_for(lambda: all(cell not in ("0", "–") for cell in waiting_in_table(page)), timeout=120)
    wait_for(lambda: waiting_in_table(page) == ["0", "0"], timeout=60)
    wait_for(lambda: all(line[-1] == 0 for line in drawn(page)["Waiting requests"].values()))
    lines = drawn(page)["Waiting requests"]
    assert lines.keys() == {"rank 0", "rank 1"}
    assert all(any(point > 0 for point in line) for line in lines.values())


def test_the_recommended_launch_publishes_kv_events_only_on_loopback(server):
    sockets = [each for child in server.process.children(recursive=True) for each in child.net_connections()]
    listening = {tuple(each.laddr) for each in sockets if each.status == "LISTEN"}
    ports = {server.port + offset + rank for offset in (10, 20) for rank in (0, 1)}
    assert {each for each in listening if each[1] in ports} == {("127.0.0.1", port) for port in ports}


def test_joining_after_the_traffic_counts_the_servers_own_evictable_tokens(server):
    burst(server.port, seed=2, requests=16)
    with sglscope.watch(server.url) as fleet:

        def resident():
            ranks = fleet.status()["targets"][0]["ranks"]
            exact = [rank for rank in ranks if rank["kv"]["state"] == "exact"]
            return {rank["dp_rank"]: rank["kv"]["resident_tokens"].get("GPU") for rank in exact}

        wait_for(lambda: resident() == evictable_tokens(server), timeout=120)  # the gauge lags by 30 s
        assert resident().keys() == {0, 1}
        assert min(resident().values()) > 1000


def test_callers_appear_by_address_with_exact_counts(server, page):
    calls = {
        ("127.0.0.2", "/get_load"): 5,
        ("127.0.0.3", "/get_load"): 2,
        ("127.0.0.3", "/get_model_info"): 3,
    }
    for (source, route), count in calls.items():
        for _ in range(count):
            call(server.port, route, source)
    page.locator("nav").get_by_role("button", name="Deprecations").click()
    for (source, route), count in calls.items():
        row = page.locator(".callers tr", has_text=source).filter(has_text=route)
        expect(row.locator(".calls")).to_have_text(str(count))
    expect(page.locator(".verdict")).to_contain_text("Already broken: 404s now for 2 callers")

    # The counters must add nothing once they have been read.
    scrapes = lambda: server.log_path.read_text().count("GET /metrics")  # noqa: E731
    so_far = scrapes()
    wait_for(lambda: scrapes() >= so_far + 2, timeout=60)
    expect(page.locator(".callers tbody tr")).to_have_count(len(calls))


def test_a_held_scheduler_is_named_fails_a_plain_status_and_clears(server, scope, page):
    def heartbeat_age():
        return scope.status()["targets"][0]["ranks"][1]["heartbeat_age_s"] or 0

    finding = page.locator("button.finding", has_text="real rank 1 has been silent")
    with held(server, rank=1):
        expect(finding).to_be_visible()
        wait_for(lambda: heartbeat_age() >= 30, timeout=60)
        status = run("status", server.url, "--json")
    assert status.returncode == 1
    (silent,) = (found for found in json.loads(status.stdout)["findings"] if found["rule"] == "rank-silent")
    assert (silent["severity"], silent["dp_ranks"]) == ("critical", [1])
    expect(finding).to_be_hidden()
    expect(page.locator(".timeline tr", has_text="rank-silent")).to_contain_text("cleared after")


def test_the_router_is_flagged_as_broken_and_the_bridge_gives_it_the_true_load(server, scope, page):
    def load_of(front, port):
        workers = httpx.get(f"{front.url}/get_loads", timeout=30).json()["workers"]
        return next(worker["load"] for worker in workers if worker["worker"].endswith(f":{port}"))

    def true_load():
        return sum(rank["num_total_tokens"] for rank in call(server.port, "/v1/loads").json()["loads"])

    policy = ("--policy", "power_of_two")  # which needs a second worker
    with FleetThread(FleetSpec(1, 1, release="0.5.20")) as other:
        other_port = httpx.URL(other.servers[0].url).port
        with router(server.port, other_port, flags=policy) as front:
            assert load_of(front, server.port) == -1
        page.locator("nav").get_by_role("button", name="Deprecations").click()
        row = page.locator(".callers tr", has_text="127.0.0.1").filter(has_text="/get_load")
        expect(row).to_contain_text("broken")

        bridge_port = re.search(r"bridge is at http://[\d.]+:(\d+)", scope.output)[1]
        rules = documented_bridge_rule(bridge_port, "real") + f"location / {{ proxy_pass {server.url}; }}"
        with nginx(rules) as proxy, router(proxy.port, other_port, flags=policy) as front:
            assert load_of(front, proxy.port) == true_load() == 0
            with traffic(server, seed=3, requests=24):
                wait_for(lambda: true_load() > 4096, timeout=60)
                with held(server, 0), held(server, 1):  # so that there is one true load to compare with
                    wait_for(lambda: load_of(front, proxy.port) == true_load() > 0)
    expect(page.locator(".callers")).to_contain_text("bridged")
