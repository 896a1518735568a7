"""Runs simulated servers through a scenario without sockets, and yields what a monitor would see."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from string import ascii_lowercase

from sglscope.simulation import router
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.incidents import LegacyCaller
from sglscope.simulation.rank import Rank
from sglscope.simulation.routes import answer, trusted_call
from sglscope.simulation.scenarios import SCENARIOS, FleetSpec
from sglscope.simulation.server import Server
from sglscope.simulation.settings import Role, Settings, parse_release
from sglscope.simulation.workload import Demand, Workload

WARM_UP_S = 120.0  # long enough to fill the batches and the caches
REPLAY_BATCHES_PER_RANK = 10_000
REPLAY_BATCHES_PER_FLEET = 120_000
NAME_PREFIXES: dict[Role, str] = {"null": "gpu", "prefill": "prefill", "decode": "decode"}
DEFAULT_START = 1_767_225_600.0  # 2026-01-01, UTC
ROUTER_INTERVAL_S = 5
MONITOR = "127.0.0.1:50000"


class Fleet:
    """The servers of a spec, already under load at time zero, which is `epoch` in Unix time."""

    def __init__(self, spec: FleetSpec, epoch: float) -> None:
        self.spec = spec
        self.epoch = epoch
        self.now = 0.0
        self._scenario = SCENARIOS[spec.scenario]
        self._scheduled: list[tuple[float, int, Callable[[], None]]] = []
        self._scheduled_order = itertools.count()

        roles = self._roles()
        affected = min(1, len(roles) - 1)
        self.servers = [self._new_server(roles, index, index == affected) for index in range(len(roles))]
        self.router = router.Router(self.servers)
        self.affected = self.servers[affected]
        self.affected_rank_number = min(1, spec.ranks - 1)
        for server in self.servers:
            server.boot(max(spec.release, self._scenario.oldest_release, key=parse_release), -WARM_UP_S)
            for time in (-10.0, 0.0):  # Two readings, so that the rates leave out the warm-up.
                server.advance(time)
        for caller in self._scenario.callers:
            self.add_caller(caller)
        if self._scenario.incident:
            self.schedule(spec.onset_s, partial(self._scenario.incident, self))

    @property
    def affected_rank(self) -> Rank:
        """The rank that is hit by an incident of a single rank."""
        return self.affected.ranks[self.affected_rank_number]

    def server(self, name: str) -> Server:
        return {server.name: server for server in self.servers}[name]

    def advance(self, until: float) -> None:
        while self._scheduled and self._scheduled[0][0] <= until:
            time, _, action = heapq.heappop(self._scheduled)
            self._advance_servers(time)
            action()
        self._advance_servers(until)

    def publish(self) -> Iterator[Exchange]:
        """The KV batches that are due. The first call opens the streams."""
        for server in self.servers:
            yield from server.publish()

    def schedule(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._scheduled, (time, next(self._scheduled_order), action))

    def add_caller(self, caller: LegacyCaller) -> None:
        self.schedule(self.now, partial(self._call, caller))

    def _call(self, caller: LegacyCaller) -> None:
        server = self.servers[caller.server_index]
        source_port = 40_000 + int(self.now * 7) % 20_000
        answer(server, trusted_call(server, f"{caller.address}:{source_port}", caller.route))
        self.schedule(self.now + caller.every_s, partial(self._call, caller))

    def _advance_servers(self, until: float) -> None:
        self.now = max(self.now, until)
        for server in self.servers:
            server.advance(self.now)

    def _roles(self) -> list[Role]:
        if not self._scenario.disaggregated:
            return ["null"] * self.spec.servers
        prefill = math.ceil(self.spec.servers / 3)
        return ["prefill" if index < prefill else "decode" for index in range(max(2, self.spec.servers))]

    def _new_server(self, roles: list[Role], index: int, is_affected: bool) -> Server:
        spec, role = self.spec, roles[index]
        name = f"{NAME_PREFIXES[role]}-{_letters(index - roles.index(role), roles.count(role))}"
        replay_share = math.ceil(REPLAY_BATCHES_PER_FLEET / spec.total_ranks)
        has_replay = self._scenario.affected_has_replay or not is_affected
        settings = Settings(
            role=role,
            ranks=spec.ranks,
            page_size=512 if spec.is_large else 128,
            metrics=spec.metrics,
            kv_events=spec.kv_events,
            replay_batches=min(REPLAY_BATCHES_PER_RANK, replay_share) if has_replay else 0,
            speculative=self._scenario.speculative,
            lora=self._scenario.lora,
            graph_batch=self._scenario.graph_batch,
            mamba_slots=self._scenario.mamba_slots,
            api_key=spec.api_key,
        )
        # Every request passes through both a prefill and a decode server, so they share their demand.
        share = roles.count("decode") / roles.count("prefill") if role == "prefill" else 1
        workload = Workload(requests_per_s=self._scenario.requests_per_s * share)
        demand = Demand(spec.seed, name if role == "null" else "shared")
        return Server(name, settings, workload, demand, spec.seed, self.epoch)


def _letters(index: int, count: int) -> str:
    """a, b, c; or aa, ab, ac when there are over 26, so that the names sort."""
    head = _letters(index // 26, math.ceil(count / 26)) if count > 26 else ""
    return head + ascii_lowercase[index % 26]


def play(spec: FleetSpec, seconds: float, start: float = DEFAULT_START) -> Iterator[Exchange]:
    """Yield the traffic from `start` to `start + seconds`. The incident begins `spec.onset_s` into it."""
    fleet = Fleet(spec, start)
    monitor = Monitor(fleet)
    yield from monitor.server_infos()
    for step in range(int(seconds / monitor.step_s) + 1):
        fleet.advance(step * monitor.step_s)
        yield from fleet.publish()
        yield from monitor.poll()


class Monitor:
    """Polls a fleet through its ordinary routes, less often the larger it is."""

    def __init__(self, fleet: Fleet) -> None:
        self.step_s = float(min(10, math.ceil(fleet.spec.total_ranks / 32)))
        self._scrape_interval_s = 10 if fleet.spec.total_ranks <= 128 else 60
        self._next_scrape_at = self._next_listing_at = 0.0
        self._fleet = fleet

    def server_infos(self) -> Iterator[Exchange]:
        yield from self._ask_router()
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
        yield from self._ask_router()

    def _ask_router(self) -> Iterator[Exchange]:
        fleet = self._fleet
        if fleet.spec.has_router and fleet.now >= self._next_listing_at:
            self._next_listing_at = fleet.now + ROUTER_INTERVAL_S
            for kind, path in (("workers", "/workers"), ("router_metrics", "/metrics")):
                yield Exchange(
                    fleet.epoch + fleet.now, router.NAME, kind, fleet.router.answer(path, fleet.now).body
                )


def _fetch(server: Server, kind: str, target: str) -> Exchange:
    reply = answer(server, trusted_call(server, MONITOR, target))
    return Exchange(server.unix_time, server.name, kind, reply.body if reply else None)
