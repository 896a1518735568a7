"""Real sglang-router in front of simulated workers, which it takes for SGLang."""

from contextlib import ExitStack

import httpx
import pytest

from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.targets import parse_target
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.watching.collector import Collector
from tests.real.servers import router
from tests.support.collectors import problem, states, wait_for_states
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real


def port_of(server):
    return httpx.URL(server.url).port


def listed(front):
    return httpx.get(f"{front.url}/workers").json()["workers"]


def watching(url):
    return Collector(Settings((parse_target(url),), interval_s=0.2, discovery_interval_s=0.2))


@pytest.fixture
def servers():
    with FleetThread(FleetSpec(3, 2, release="0.5.20")) as fleet:
        yield fleet.servers
        assert not [server for server in fleet.servers if "/get_load" in server.log_path.read_text()]


@pytest.mark.parametrize(("flags", "entries"), [((), 2), (("--dp-aware",), 4)], ids=["plain", "dp-aware"])
def test_each_worker_shows_once_and_one_that_is_added_joins(servers, flags, entries):
    *first, late = servers
    with router(*map(port_of, first), flags=flags) as front, watching(front.url) as collector:
        wait_for(collector.settled)
        assert len(listed(front)) == entries
        assert states(collector) == {server.url: "up" for server in first}
        assert [collector.store.latest(name, LOADS).keys for name in collector.writers] == [(0, 1)] * 2
        httpx.post(f"{front.url}/workers", json={"url": late.url}).raise_for_status()
        wait_for_states(collector, up=servers)


def test_a_worker_that_is_removed_departs(servers):
    with router(*map(port_of, servers)) as front, watching(front.url) as collector:
        wait_for_states(collector, up=servers)
        (entry,) = (entry for entry in listed(front) if entry["url"] == servers[0].url)
        httpx.delete(f"{front.url}/workers/{entry['id']}").raise_for_status()
        wait_for_states(collector, up=servers[1:], departed=servers[:1])


def test_a_worker_departs_when_a_dp_aware_router_comes_back_without_it(servers):
    """Under --dp-aware, 0.3.2 accepts a DELETE and then fails to carry it out."""
    with ExitStack() as watcher:
        with router(*map(port_of, servers), flags=["--dp-aware"]) as front:
            collector = watcher.enter_context(watching(front.url))
            wait_for_states(collector, up=servers)
        assert "Its last list is kept" in problem(collector)
        with router(*map(port_of, servers[1:]), flags=["--dp-aware"], port=front.port):
            wait_for_states(collector, up=servers[1:], departed=servers[:1])


def test_pd_workers_get_their_roles(servers):
    prefill, decode, _ = servers
    flags = ["--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
    with router(port_of(prefill), port_of(decode), flags=flags) as front, watching(front.url) as collector:
        wait_for(collector.settled)
        roles = {info.url: info.labels["role"] for info in collector.store.targets()}
        assert roles == {prefill.url: "prefill", decode.url: "decode"}
