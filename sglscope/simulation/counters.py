"""What a server counts as it works."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_TOKEN_BOUNDS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
END_TO_END_BOUNDS = (*FIRST_TOKEN_BOUNDS, 600, 1200, 1800, 2400)
INTER_TOKEN_BOUNDS = (
    *(ms / 1000 for ms in (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800)),
    *(1, 2, 4, 6, 8),
)
QUEUE_BOUNDS = (
    *(0, 0.001, 0.005, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 3, 4, 5, 10, 15),
    *range(20, 100, 10),
    *range(100, 1000, 100),
    *range(1000, 2000, 200),
    *(2000, 2500, 3000),
)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


@dataclass(slots=True)
class FrontendCounters:
    """Shared by all ranks of a server. The token counts move when a request finishes."""

    received: int = 0
    refused: int = 0
    finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token: Histogram = field(default_factory=lambda: Histogram(FIRST_TOKEN_BOUNDS))
    inter_token: Histogram = field(default_factory=lambda: Histogram(INTER_TOKEN_BOUNDS))
    end_to_end: Histogram = field(default_factory=lambda: Histogram(END_TO_END_BOUNDS))


@dataclass(slots=True)
class RankCounters:
    prefill_steps: int = 0
    prefill_s: float = 0.0
    computed_tokens: int = 0
    cached_tokens: int = 0
    latest_hit_rate: float = 0.0
    decode_steps: int = 0
    decode_s: float = 0.0
    batch_sum: int = 0
    batch_squared_sum: int = 0
    batch_seconds: float = 0.0
    generated_tokens: int = 0
    retractions: int = 0
    queue_time: Histogram = field(default_factory=lambda: Histogram(QUEUE_BOUNDS))

    def count_prefill(self, computed: int, cached: int, seconds: float) -> None:
        self.prefill_steps += 1
        self.prefill_s += seconds
        self.computed_tokens += computed
        self.cached_tokens += cached
        self.latest_hit_rate = cached / (cached + computed)

    def count_decode(self, steps: int, batch: int, seconds: float, tokens: int) -> None:
        self.decode_steps += steps
        self.decode_s += seconds
        self.batch_sum += steps * batch
        self.batch_squared_sum += steps * batch * batch
        self.batch_seconds += seconds * batch
        self.generated_tokens += tokens


class Reading(NamedTuple):
    time: float
    generated_tokens: int
    computed_tokens: int
    cached_tokens: int


class RecentRates:
    """The gauges that SGLang derives from its counters over a short window."""

    THROUGHPUT_WINDOW_S = 4.0
    HIT_RATE_WINDOW_S = 15.0

    def __init__(self, now: float) -> None:
        self.throughput = 0.0
        self.hit_rate = 0.0
        self._readings = deque([Reading(now, 0, 0, 0)])

    def update(self, now: float, counters: RankCounters) -> None:
        if now - self._readings[-1].time < 0.5:
            return
        new = Reading(now, counters.generated_tokens, counters.computed_tokens, counters.cached_tokens)
        while len(self._readings) > 1 and now - self._readings[1].time >= self.HIT_RATE_WINDOW_S:
            self._readings.popleft()
        oldest = self._readings[0]
        cached = new.cached_tokens - oldest.cached_tokens
        self.hit_rate = cached and cached / (cached + new.computed_tokens - oldest.computed_tokens)
        for earlier in reversed(self._readings):
            if now - earlier.time >= self.THROUGHPUT_WINDOW_S:
                break
        self.throughput = (new.generated_tokens - earlier.generated_tokens) / (now - earlier.time)
        self._readings.append(new)
