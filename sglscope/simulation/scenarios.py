"""Declares what to simulate: the size of a fleet, and the scenario that happens to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from sglscope.simulation.rank import LinkedRank
from sglscope.simulation.settings import parse_release
from sglscope.simulation.workload import SYSTEM_PROMPTS, Segment, Workload

if TYPE_CHECKING:
    from sglscope.simulation.fleet import Fleet

Incident = Callable[["Fleet"], None]

INCIDENT_AGE_S = 180.0
INCIDENT_DELAY_S = 5.0
# Long outputs outgrow the room that was kept for them, which is what forces retractions.
LONG_PROMPTS = Workload(
    requests_per_s=4.0, own_tokens=(4500, 8500), output_tokens=(2000, 9000), queue_limit=(8, 24)
)
MANY_SHORT_PROMPTS = Workload(requests_per_s=5.0, own_tokens=(300, 900), queue_limit=(10, 30))
BATCH_JOB = Workload(requests_per_s=5.0, output_tokens=(20, 100))
STICKY_TENANT = Workload(
    requests_per_s=5.0, own_tokens=(2000, 5000), output_tokens=(40, 180), queue_limit=(14, 40)
)
DATED_PROMPTS = Workload(prefixes=((Segment(1 << 24, 512),),), own_tokens=(2500, 6000))
# Cycling through slightly more documents than the cache holds is the worst case for LRU eviction.
CYCLING_DOCUMENTS = Workload(
    requests_per_s=0.75,
    prefixes=tuple(
        (prompt, Segment((1 << 28) + (number << 16), 4096, prompt.end))
        for number, (prompt,) in enumerate(SYSTEM_PROMPTS * 9)
    ),
    prefixes_take_turns=True,
    own_tokens=(200, 600),
    output_tokens=(100, 500),
)


class LegacyCaller(NamedTuple):
    """A client that calls a legacy route at a fixed interval."""

    address: str
    route: str
    every_s: float
    server_index: int


@dataclass(frozen=True)
class Scenario:
    """The kind of fleet to run, and the incident that happens to it."""

    description: str
    incident: Incident | None = None
    callers: tuple[LegacyCaller, ...] = ()  # these call from the start, and an incident can add more
    disaggregated: bool = False
    speculative: bool = False
    affected_has_replay: bool = True


OLD_ROUTER = LegacyCaller("10.0.3.17", "/get_load", every_s=30, server_index=0)
OLD_INVENTORY_JOB = LegacyCaller("10.0.8.4", "/get_server_info", every_s=60, server_index=-1)


def _switch_all(workload: Workload) -> Incident:
    def switch(fleet: Fleet) -> None:
        for server in fleet.servers:
            server.switch(workload)

    return switch


def _crash(fleet: Fleet) -> None:
    fleet.affected.stop()


def _freeze(fleet: Fleet) -> None:
    fleet.affected_rank.freeze()


def _hide(fleet: Fleet) -> None:
    fleet.affected_rank.reported = False


def _stall(fleet: Fleet) -> None:
    for server in fleet.servers:
        server.switch(replace(server.workload, queue_limit=(16, 16)))
        for rank in server.ranks:
            rank.stalled = True


def _stick_to_one_rank(fleet: Fleet) -> None:
    fleet.affected_rank.arrivals.switch(STICKY_TENANT, fleet.now)


def _stop_transfers(fleet: Fleet) -> None:
    for server in fleet.servers:
        server.switch(replace(server.workload, queue_limit=(9, 9)))
        for rank in server.ranks:
            if isinstance(rank, LinkedRank):
                rank.link_is_up = False


def _leak(fleet: Fleet) -> None:
    rank = fleet.affected_rank
    leaked = rank.pool.used_tokens
    rank.arrivals.switch(Workload(requests_per_s=0), fleet.now)
    rank.drain()
    rank.pool.grow(leaked, fleet.now)


def _lose_batches(fleet: Fleet) -> None:
    if fleet.affected.kv_streams:
        fleet.affected.kv_streams[fleet.affected_rank_number].drop_one_in = 8


def _start_old_router(fleet: Fleet) -> None:
    fleet.add_caller(OLD_ROUTER)


SCENARIOS: dict[str, Scenario] = {
    "default": Scenario(
        "One rank is swamped while the others have room, and two old clients call legacy routes.",
        _stick_to_one_rank,
        callers=(OLD_ROUTER, OLD_INVENTORY_JOB),
    ),
    "healthy": Scenario("Waves and bursts of traffic, and nothing wrong."),
    "pd": Scenario("Healthy prefill and decode servers.", disaggregated=True),
    "speculative": Scenario("Healthy servers with speculative decoding and LoRA adapters.", speculative=True),
    "unreachable": Scenario("One server dies and refuses connections.", _crash),
    "rank-silent": Scenario("One scheduler hangs while its server goes on answering.", _freeze),
    "rank-missing": Scenario("One rank drops out of its server's replies.", _hide),
    "no-progress": Scenario("Every scheduler is alive and has work, but none takes a step.", _stall),
    "kv-exhausted": Scenario(
        "Long prompts fill the KV memory and force retractions.", _switch_all(LONG_PROMPTS)
    ),
    "slots-full": Scenario("Short prompts take every request slot.", _switch_all(MANY_SHORT_PROMPTS)),
    "backlog": Scenario("A batch job outruns prefill until requests are refused.", _switch_all(BATCH_JOB)),
    "imbalance": Scenario("A busy tenant sticks to one rank while the others have room.", _stick_to_one_rank),
    "pd-stuck": Scenario("KV transfers from prefill to decode stop.", _stop_transfers, disaggregated=True),
    "kv-leak": Scenario("One rank loses its requests but keeps their memory.", _leak),
    "cache-cold": Scenario(
        "A date in the system prompt defeats the prefix cache.", _switch_all(DATED_PROMPTS)
    ),
    "cache-thrash": Scenario(
        "Documents are evicted just before they are needed again.", _switch_all(CYCLING_DOCUMENTS)
    ),
    "kv-events-unreliable": Scenario(
        "One rank loses KV event batches, and its server has no replay socket.",
        _lose_batches,
        affected_has_replay=False,
    ),
    "legacy-caller": Scenario("An old router starts to poll /get_load.", _start_old_router),
}


class FleetSpec(msgspec.Struct, frozen=True):
    """The size, release and scenario of a fleet to simulate."""

    servers: int = 3
    ranks: int = 4  # in each server
    release: str = "1.0.1"
    scenario: str = "healthy"
    seed: int = 1
    history_s: float = 0.0
    metrics: bool = True
    kv_events: bool = True
    api_key: str | None = None
    incident_at_s: float | None = None  # counted from the start of the history

    def __post_init__(self) -> None:
        parse_release(self.release)
        if self.scenario not in SCENARIOS:
            raise ValueError(f"no scenario is named {self.scenario!r}; choose from {', '.join(SCENARIOS)}")
        if self.servers < 1 or self.ranks < 1:
            raise ValueError("a fleet needs at least one server and one rank")
        if not 0 <= self.history_s < math.inf:
            raise ValueError("the length of the history must be zero or more seconds")

    @property
    def total_ranks(self) -> int:
        return self.servers * self.ranks

    @property
    def is_large(self) -> bool:
        """Whether to simulate in less detail, in order to keep up with the clock."""
        return self.total_ranks > 32

    @property
    def onset_s(self) -> float:
        """When the incident begins, counted from the start of the history."""
        if self.incident_at_s is not None:
            return self.incident_at_s
        if self.history_s == 0:
            return INCIDENT_DELAY_S
        return max(self.history_s - INCIDENT_AGE_S, self.history_s / 4)
