"""Learns what is usual for one server, and how fast each of its ranks works."""

from collections import defaultdict, deque
from collections.abc import Hashable
from math import inf, isnan, log, nan
from statistics import median
from typing import NamedTuple

COMPUTE_BOUND = 0.75  # From this `step_growth` on, a larger batch makes hardly more tokens in a second.
_READINGS = 360  # This many are kept of each figure, which is an hour of scrapes.
_PROBATION_S = 25  # A reading counts only if no harm is found this soon after it.
_BATCH_RATIO = 1.3  # Batches that differ by less are taken to be of one size.
_FEWEST_STEPS = 5
_STEADY_READINGS, _NOISE_MARGIN = 12, 3


class Baseline:
    """The medians of readings from times without harm, so that no incident becomes the usual state."""

    def __init__(self) -> None:
        self._pending: deque[tuple[float, Hashable, float]] = deque()
        self._readings: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_READINGS))
        self._medians: dict[Hashable, float] = {}
        self._batch_sizes: set[int] = set()

    def __getitem__(self, name: Hashable) -> float:
        """NaN until there are two readings."""
        if name not in self._medians:
            readings = self._readings.get(name, ())
            self._medians[name] = median(readings) if len(readings) > 1 else nan
        return self._medians[name]

    def note(self, now: float, name: Hashable, value: float) -> None:
        if not isnan(value):
            self._pending.append((now, name, value))

    def settle(self, now: float, harmed: bool) -> None:
        if harmed:
            self._pending.clear()
        while self._pending and self._pending[0][0] <= now - _PROBATION_S:
            _, name, value = self._pending.popleft()
            self._readings[name].append(value)
            self._medians.pop(name, None)

    def note_step(self, now: float, batch: float, step_s: float, tokens: float) -> None:
        self._batch_sizes.add(size := round(log(batch, _BATCH_RATIO)))
        self.note(now, ("step", size), step_s)
        self.note(now, ("tokens", size), tokens)

    def step_s(self, batch: float, tokens: float) -> float:
        """The usual decode step for a batch of this size that holds so many tokens.

        It goes by the nearest size that is known. A step grows more slowly than the batch and its contexts
        do, so for more of either it allows the square root.
        """
        wanted = log(batch, _BATCH_RATIO)
        if (size := min(self._known_sizes(), key=lambda size: abs(size - wanted), default=None)) is None:
            return nan
        growth = max(1, batch / _BATCH_RATIO ** (size + 1), tokens / max(1, self["tokens", size]))
        return float(self["step", size] * growth**0.5)

    def step_noise(self, batch: float, tokens: float) -> float:
        """How many times slower than usual a step has to be to stand out. With few readings, infinity."""
        size = round(log(batch, _BATCH_RATIO))
        readings = self._readings.get(("step", size), ())
        if len(readings) < _STEADY_READINGS or not 0.7 < tokens / max(1, self["tokens", size]) < 1.4:
            return inf
        return float((max(readings) / self["step", size]) ** _NOISE_MARGIN)

    def step_growth(self, batch: float, step_s: float) -> float:
        """1 if a step takes time in proportion to its batch, and 0 if a larger batch costs nothing."""
        smaller = [size for size in self._known_sizes() if _BATCH_RATIO**size <= batch / 1.5]
        if not smaller:
            return nan
        return log(step_s / self["step", max(smaller)]) / log(batch / _BATCH_RATIO ** max(smaller))

    def _known_sizes(self) -> list[int]:
        return [size for size in self._batch_sizes if self["step", size] > 0]


class Work(NamedTuple):
    """A rank's counters at one time."""

    time: float
    steps: float
    batch_sum: float
    busy_us: float
    generated: float


class Pace(NamedTuple):
    """How a rank's decode steps went over the last few seconds."""

    time: float
    step_s: float
    batch: float
    accept_length: float  # Tokens per request and step, which is over 1 only with speculation.
    usual_s: float = nan
    slow_since: float = inf
    waits_for_prefill: bool = False  # Whether the prefills of all ranks can explain a slow step.

    @classmethod
    def between(cls, before: Work, after: Work) -> "Pace | None":
        """None while too few steps have been reported."""
        _, steps, batch_sum, busy_us, generated = (
            now - then for now, then in zip(after, before, strict=True)
        )
        if not (steps >= _FEWEST_STEPS and batch_sum > 0 and busy_us > 0):
            return None
        return cls(after.time, busy_us / steps / 1e6, batch_sum / steps, generated / batch_sum)
