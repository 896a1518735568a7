"""What to simulate."""

import math

import msgspec

from sglscope.simulation.releases import parse_release
from sglscope.simulation.scenarios import SCENARIOS

INCIDENT_AGE_S = 180.0
INCIDENT_DELAY_S = 5.0


class FleetSpec(msgspec.Struct, frozen=True):
    servers: int = 3
    ranks: int = 4
    """Data-parallel ranks in each server."""
    release: str = "1.0.1"
    scenario: str = "healthy"
    seed: int = 1
    history_s: float = 0.0
    metrics: bool = True
    kv_events: bool = True
    api_key: str | None = None
    incident_at_s: float | None = None
    """Seconds from the start of the history to the incident, in place of the usual moment."""
    replay_batches: int | None = None
    """KV batches that each rank keeps for replay, in place of a number that suits the fleet's size."""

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
        """Whether detail must give way to speed."""
        return self.total_ranks > 32

    @property
    def onset_s(self) -> float:
        """When the incident begins, counted from the start of the history."""
        if self.incident_at_s is not None:
            return self.incident_at_s
        if self.history_s == 0:
            return INCIDENT_DELAY_S
        return max(self.history_s - INCIDENT_AGE_S, self.history_s / 4)
