"""Turns counters into rates, and histograms into quantiles."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sglscope.model.samples import Floats


def increase(before: Floats, after: Floats, together: bool = False) -> Floats:
    """A counter that fell was reset, and has grown by its new value. `together`: if one was, all were."""
    reset = after < before
    return np.where(reset.any() if together else reset, after, after - before)


class TrailingWindow:
    """How much some counters grew over about the last `seconds`."""

    def __init__(self, seconds: float, together: bool = False) -> None:
        self._seconds, self._together = seconds, together
        self._last: Floats | None = None
        self._totals: deque[tuple[float, Floats]] = deque()
        self.step: Floats = np.empty(0)  # the growth since the sample before

    def add(self, time: float, counters: ArrayLike) -> tuple[Floats, float]:
        """Return the growth and the seconds that it took; both are NaN at the first sample."""
        values = np.array(counters, dtype=np.float64)
        last, self._last = self._last, values
        if last is None or last.shape != values.shape or time <= self._totals[-1][0]:
            self._totals = deque([(time, np.zeros_like(values))])
            self.step = np.full_like(values, np.nan)
            return self.step, np.nan
        self.step = known = values - last
        if not (usual := known.min(initial=0) >= 0):  # something was reset, or is unknown
            self.step = increase(last, values, self._together)
            known = np.where(np.isnan(self.step), 0, self.step)
        total = self._totals[-1][1] + known
        self._totals.append((time, total))
        while self._totals[1][0] <= time - self._seconds and len(self._totals) > 2:
            self._totals.popleft()
        first_time, first_total = self._totals[0]
        grown = total - first_total
        return grown if usual else np.where(np.isnan(self.step), np.nan, grown), time - first_time

    def rate(self, time: float, counters: ArrayLike) -> Floats:
        grown, seconds = self.add(time, counters)
        return grown / seconds

    def restart(self) -> None:
        """The counters began again at 0, even if they have since passed their old values."""
        if self._last is not None:
            self._last = np.zeros_like(self._last)


def ratio(part: Floats, whole: Floats) -> Floats:
    """Unknown where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def histogram_quantile(quantile: float, bounds: Floats, counts: Floats) -> float:
    """Prometheus's function of that name: linear within a bucket, and the last finite bound beyond it.

    `bounds` ascend and end in infinity. A bucket whose count is NaN does not exist.
    """
    exists = ~np.isnan(counts)
    bounds, counts = bounds[exists], np.maximum.accumulate(counts[exists])
    if len(bounds) < 2 or not np.isposinf(bounds[-1]) or counts[-1] <= 0:
        return np.nan
    wanted = quantile * counts[-1]
    bucket = int(np.searchsorted(counts, wanted))
    if bucket == len(bounds) - 1:
        return float(bounds[-2])
    if bucket == 0 and bounds[0] <= 0:
        return float(bounds[0])
    if counts[bucket] == 0:  # the quantile 0, in an empty bucket
        return np.nan
    lower, below = (bounds[bucket - 1], counts[bucket - 1]) if bucket else (0.0, 0.0)
    return float(lower + (bounds[bucket] - lower) * (wanted - below) / (counts[bucket] - below))


def histogram_quantiles(quantiles: Sequence[float], bounds: Floats, counts: Floats) -> Floats:
    """`histogram_quantile` of each row of `counts`, as a quantile × row array. No quantile may be 0."""
    found, exists = np.full((len(quantiles), len(counts)), np.nan), ~np.isnan(counts)
    if len(bounds) < 2:
        return found
    is_usual = exists.all(axis=1) & (bounds[0] > 0) & np.isposinf(bounds[-1])
    for row in np.flatnonzero(exists.any(axis=1) & ~is_usual):
        found[:, row] = [histogram_quantile(each, bounds, counts[row]) for each in quantiles]
    totals = np.maximum.accumulate(counts, axis=1)
    rows = np.flatnonzero(is_usual & (totals[:, -1] > 0))
    totals, edges = totals[rows], np.concatenate([[0], bounds[:-1], bounds[-2:-1]])
    for of_quantile, quantile in zip(found, quantiles, strict=True):
        wanted, each = quantile * totals[:, -1], np.arange(len(rows))
        bucket = (totals >= wanted[:, None]).argmax(axis=1)
        below = np.where(bucket, totals[each, bucket - 1], 0)
        width = edges[bucket + 1] - edges[bucket]
        of_quantile[rows] = edges[bucket] + width * (wanted - below) / (totals[each, bucket] - below)
    return found
