"""Finds the ranks whose KV usage climbs steadily, and when they will be full."""

from math import inf, nextafter

import numpy as np
from msgspec import Struct

from sglscope.model.catalog import LOADS
from sglscope.model.rates import ratio
from sglscope.model.samples import Floats
from sglscope.storage.history import History

WINDOW_S = 300.0
SHORTEST_S = 120.0
SLOWEST_PER_MINUTE = 0.005
_STEPS = 8  # the window is averaged into so many, to see through the noise of single requests
_LEAST_FIT = 0.97  # the share of their variance that a straight line has to explain


class Trend(Struct, frozen=True):
    """How fast a rank's KV usage climbs, and how soon its pool will be full."""

    per_minute: float  # of the whole pool: 0.02 is two points of usage
    full_in_s: float


def usage_trend(
    history: History, target: str, at: float | None = None, start: float = -inf
) -> dict[int, Trend]:
    latest = history.latest(target, LOADS, at)
    if latest is None:
        return {}
    metrics = ("token_usage", "num_running_reqs")
    series = history.series(target, metrics, max(start, latest.time - WINDOW_S), nextafter(latest.time, inf))
    if len(series) < _STEPS or latest.time - series.times[0] < SHORTEST_S:
        return {}

    minutes = _step_means((series.times[:, None] - latest.time) / 60)
    minutes -= minutes.mean()
    usage, running = (_step_means(series[metric]) for metric in metrics)
    slope, running_slope = ((minutes * steps).sum(axis=0) / (minutes**2).sum() for steps in (usage, running))
    steady = (
        (slope >= SLOWEST_PER_MINUTE)
        & (np.diff(usage, axis=0) > 0).all(axis=0)
        & (slope**2 * minutes.var() >= _LEAST_FIT * usage.var(axis=0))
        # A wave of traffic lifts usage and running requests alike, and says nothing of where it will stop.
        & (running_slope * usage.mean(axis=0) <= slope * running.mean(axis=0) / 2)
    )
    return {
        rank: Trend(float(per_minute), float(60 * (1 - now) / per_minute))
        for rank, rises, per_minute, now in zip(
            series.keys, steady, slope, series["token_usage"][-1], strict=True
        )
        if rises and now < 1
    }


def _step_means(by_time: Floats) -> Floats:
    starts = np.arange(_STEPS) * len(by_time) // _STEPS
    known = ~np.isnan(by_time)
    sums, counts = (np.add.reduceat(rows, starts, dtype=float) for rows in (np.nan_to_num(by_time), known))
    return ratio(sums, counts)
