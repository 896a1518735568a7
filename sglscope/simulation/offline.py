"""What a monitor would see of a fleet, with no sockets and no waiting."""

import math
from collections.abc import Iterator

from sglscope.simulation.exchange import Exchange
from sglscope.simulation.fleet import Fleet
from sglscope.simulation.routes import answer, trusted_call
from sglscope.simulation.server import Server
from sglscope.simulation.spec import FleetSpec

DEFAULT_START = 1_767_225_600.0  # 2026-01-01, UTC
MONITOR = "127.0.0.1:50000"


def play(spec: FleetSpec, seconds: float, start: float = DEFAULT_START) -> Iterator[Exchange]:
    """Yield the traffic from `start` to `start + seconds`. The incident begins `spec.onset_s` into it."""
    fleet = Fleet(spec, start)
    monitor = Monitor(fleet)
    yield from monitor.introductions()
    for step in range(int(seconds / monitor.step_s) + 1):
        fleet.advance(step * monitor.step_s)
        yield from fleet.publish()
        yield from monitor.poll()


class Monitor:
    """Polls a fleet through its ordinary routes, less often the larger it is."""

    def __init__(self, fleet: Fleet) -> None:
        self.step_s = float(min(10, math.ceil(fleet.spec.total_ranks / 32)))
        self._scrape_interval_s = 10 if fleet.spec.total_ranks <= 128 else 60
        self._next_scrape_at = 0.0
        self._fleet = fleet

    def introductions(self) -> Iterator[Exchange]:
        for server in self._fleet.servers:
            yield _fetch(server, "server_info", "/server_info")

    def poll(self) -> Iterator[Exchange]:
        scrape = self._fleet.spec.metrics and self._fleet.now >= self._next_scrape_at
        if scrape:
            self._next_scrape_at += self._scrape_interval_s
        for server in self._fleet.servers:
            if server.release >= (0, 5, 8):
                yield _fetch(server, "loads", "/v1/loads")
            else:
                yield _fetch(server, "get_load", "/get_load?source=sglscope")
            if scrape and server.is_up:
                yield _fetch(server, "metrics", "/metrics")


def _fetch(server: Server, kind: str, target: str) -> Exchange:
    reply = answer(server, trusted_call(server, MONITOR, target))
    return Exchange(server.unix_time, server.name, kind, reply.body if reply else None)
