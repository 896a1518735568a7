"""The requests that reach a rank: what they look like and when they come."""

import math
from random import Random

import msgspec


class Segment(msgspec.Struct, frozen=True, gc=False):
    """A run of whole pages of tokens. Segments with the same `start` have the same content."""

    start: int
    tokens: int
    parent_end: int | None = None

    @property
    def end(self) -> int:
        return self.start + self.tokens


Prefix = tuple[Segment, ...]

SYSTEM_PROMPTS: tuple[Prefix, ...] = tuple(
    (Segment(start=number << 16, tokens=tokens),)
    for number, tokens in enumerate((4096, 4608, 5120, 5120, 5632, 6144, 6656, 7168))
)


class Workload(msgspec.Struct, frozen=True):
    """The rate and size of requests. Each pair is a range to draw from evenly."""

    requests_per_s: float = 0.62
    prefixes: tuple[Prefix, ...] = SYSTEM_PROMPTS
    prefixes_take_turns: bool = False
    own_tokens: tuple[int, int] = (1500, 6000)
    output_tokens: tuple[int, int] = (200, 2600)
    queue_limit: tuple[int, int] | None = None  # clients stop sending at this queue length


class Request(msgspec.Struct, gc=False):
    """One request and its progress."""

    arrived_at: float
    prefix: Prefix
    own_tokens: int  # the part of the prompt that no other request shares
    output_tokens: int
    generated_tokens: int = 0
    cached_tokens: int = 0
    was_retracted: bool = False
    is_orphan: bool = False

    @property
    def prompt_tokens(self) -> int:
        tokens = self.own_tokens
        for segment in self.prefix:
            tokens += segment.tokens
        return tokens

    @property
    def private_tokens(self) -> int:
        return self.own_tokens + self.generated_tokens


class Demand:
    """A multiplier of the request rate, near 1, with slow waves and one burst in every period."""

    PERIOD_S = 110.0
    SHORT_BURST = (6.5, 3.0)  # height, seconds
    LONG_BURST = (1.35, 25.0)

    def __init__(self, fleet_seed: int, server_seed: str) -> None:
        self._seed = f"{fleet_seed} {server_seed}"
        self._fleet_phase = Random(fleet_seed).uniform(0, math.tau)
        self._server_phase = Random(self._seed).uniform(0, math.tau)
        self._bursts: dict[int, tuple[float, float, float]] = {}

    def at(self, time: float) -> float:
        level = (
            1
            + 0.2 * math.sin(time / 120 + self._fleet_phase)
            + 0.08 * math.sin(time / 37 + self._server_phase)
        )
        period = int(time // self.PERIOD_S)
        start, end, height = self._bursts.get(period) or self._plan_burst(period)
        return level * height if start <= time < end else level

    def _plan_burst(self, period: int) -> tuple[float, float, float]:
        random = Random(f"{self._seed} {period}")
        height, seconds = self.SHORT_BURST if random.random() < 0.6 else self.LONG_BURST
        start = (period + random.uniform(0.1, 0.6)) * self.PERIOD_S
        self._bursts.pop(period - 3, None)
        self._bursts[period] = (start, start + seconds, height)
        return self._bursts[period]


class Arrivals:
    """One rank's share of the traffic."""

    def __init__(self, workload: Workload, demand: Demand, seed: str, now: float) -> None:
        self._demand = demand
        self._random = Random(seed).random
        self._turn = 0
        self.switch(workload, now)

    def switch(self, workload: Workload, now: float) -> None:
        self.workload = workload
        self.next_at = now + self._gap(now) if workload.requests_per_s else math.inf

    def take(self, queue_length: int) -> Request | None:
        """The request that is due at `next_at`, or None if the queue is too long for its client."""
        workload, now = self.workload, self.next_at
        self.next_at += self._gap(now)
        if workload.queue_limit and queue_length >= self._draw(workload.queue_limit):
            return None
        self._turn += 1 if workload.prefixes_take_turns else int(self._random() * len(workload.prefixes))
        prefix = workload.prefixes[self._turn % len(workload.prefixes)]
        return Request(now, prefix, self._draw(workload.own_tokens), self._draw(workload.output_tokens))

    def _gap(self, now: float) -> float:
        # A round-robin balancer spaces one rank's requests more evenly than chance would.
        return (0.35 + 1.3 * self._random()) / (self.workload.requests_per_s * self._demand.at(now))

    def _draw(self, bounds: tuple[int, int]) -> int:
        low, high = bounds
        return low + int(self._random() * (high - low))
