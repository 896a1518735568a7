"""Tells how much a latency percentile rests on."""

from math import inf, nextafter
from typing import NamedTuple

import numpy as np

from sglscope.storage.history import History

_WINDOW_S = 60
_WIDE = 1.5  # A bucket whose upper bound is more than this times its lower one says little.


class Precision(NamedTuple):
    """The observations of the last minute, and the bounds of the percentile's bucket if those are wide."""

    observations: int
    bounds_s: tuple[float, float] | None


def precision(history: History, target: str, histogram: str, value_s: float, at: float) -> Precision | None:
    """None where the buckets are not kept, as in Prometheus."""
    series = history.series(target, [histogram], at - _WINDOW_S + 1e-3, nextafter(at, inf))
    exists = ~np.isnan(series[histogram]).all(axis=0)
    if not exists.any() or not value_s >= 0:
        return None
    edges = [0.0, *np.array(series.keys)[exists].tolist()]
    counts = np.nansum(series[histogram][:, exists], axis=0)
    place = min(int(np.searchsorted(edges[1:], value_s)), len(counts) - 1)
    if edges[place + 1] == value_s and edges[place + 2 : place + 3] == [inf] and counts[-1] > counts[place]:
        place += 1  # A percentile beyond the last finite bound is given as that bound.
    low, high = edges[place : place + 2]
    return Precision(int(counts[-1]), (low, high) if high > _WIDE * low else None)
