"""Real sglang-router in front of simulated workers, which it takes for SGLang."""

import httpx
import pytest

from sglscope.collectors.collector import Collector
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.settings import Settings
from sglscope.collectors.targets import parse_target
from sglscope.simulation.spec import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.fleet.watching import states, wait_for_states
from tests.real.servers import router
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def port_of(server):
    return httpx.URL(server.url).port


def watching(url):
    return Collector(Settings((parse_target(url),), interval_s=0.2, discovery_interval_s=0.2))


@pytest.mark.parametrize("flags", [(), ("--dp-aware",)], ids=["plain", "dp-aware"])
def test_each_worker_shows_once_and_one_is_followed_in_and_out(flags):
    with FleetThread(FleetSpec(3, 2, release="0.5.20")) as fleet:
        *first, late = fleet.servers
        with router(*map(port_of, first), flags=flags) as front, watching(front.url) as collector:
            wait_for(collector.settled)
            assert states(collector) == {server.url: "up" for server in first}
            assert [collector.store.latest(name, LOADS).keys for name in collector.intakes] == [(0, 1)] * 2

            httpx.post(f"{front.url}/workers", json={"url": late.url}).raise_for_status()
            wait_for_states(collector, up=fleet.servers)

            listed = httpx.get(f"{front.url}/workers").json()["workers"]
            assert len(listed) == (6 if flags else 3)
            for entry in listed:
                if entry["url"].partition("@")[0] == first[0].url:
                    httpx.delete(f"{front.url}/workers/{entry['id']}").raise_for_status()
            wait_for_states(collector, up=[first[1], late], departed=[first[0]])
        assert not [server for server in fleet.servers if "/get_load" in server.log_path.read_text()]
