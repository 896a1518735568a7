"""Tells for each minute whether a server was watched, and how much of it was idle."""

from math import ceil, floor, inf, nan
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.loads import Bools
from sglscope.model.catalog import LOADS, SERVER, Group
from sglscope.model.records import LOG_SOURCE, TargetInfo
from sglscope.model.samples import Floats, Series, join
from sglscope.storage.history import History, fill

_FINE_S = 10  # With rarer samples, a rank that has none running may well have worked between two of them.


class Presence(NamedTuple):
    """A value for each step of `minute_edges`."""

    answered: Bools  # Whether it answered a poll, or for a log, whether the log reaches over that time.
    idle: Floats  # The share of its ranks that had no request.


def minute_edges(history: History, span: Span) -> Floats:
    """Whole minutes, or longer steps where samples are rarer than that."""
    step_s = 60 * ceil(history.origin.interval_s / 60)
    return step_s * np.arange(
        floor(span.start / step_s), max(ceil(span.end / step_s), span.start // step_s + 1) + 1.0
    )


def presence(history: History, info: TargetInfo, edges: Floats) -> Presence:
    running = _peaks(history, info.name, LOADS, "num_running_reqs", edges)
    # A prefill server has no running request, and a poll can miss short ones.
    has_traffic = (_peaks(history, info.name, SERVER, "prompt_tokens_per_s", edges) > 0).any(axis=1)
    is_busy, answered = running > 0, ~np.isnan(running).all(axis=1)
    idle = (~(has_traffic | is_busy.any(axis=1))).astype(float)
    if history.origin.interval_s <= _FINE_S and info.role != "prefill" and info.source != LOG_SOURCE:
        ranks = (~np.isnan(running)).sum(axis=1).clip(min=1)
        idle = np.where(is_busy.any(axis=1), 1 - is_busy.sum(axis=1) / ranks, idle)
    if info.source == LOG_SOURCE:  # An idle server logs nothing.
        answered = (edges[1:] > history.raw_start(info.name, LOADS)) & (
            edges[:-1] < _log_end(history, info.name)
        )
    return Presence(np.asarray(answered), idle)


def _log_end(history: History, name: str) -> float:
    """Beside other logs, the end of one that fell silent is not known."""
    if len(history.targets()) == 1:
        return history.now()
    series = history.series(name, ("num_running_reqs",))
    return float(max(series.times[(series.values[0] >= 0).any(axis=1)][-1:], default=-inf))


def _peaks(history: History, name: str, group: Group, metric: str, edges: Floats) -> Floats:
    """A step × key array. `fleet_series` would read a whole sample to learn the keys, which is slow."""
    start, end = float(edges[0]), float(edges[-1])
    minutes = history.minutes(name, group, (f"{metric}_max",), start, end)
    series = Series((metric,), minutes.times, minutes.keys, minutes.values)
    unfinished = max(start, history.now() - 2 * (edges[1] - edges[0]), *(minutes.times[-1:] + 60))
    if unfinished < end:
        series = join((metric,), [series, history.series(name, (metric,), unfinished, end)])
    peaks = np.full((1, len(edges) - 1, len(series.keys)), nan)
    fill(peaks, series, series.keys, edges, valid_s=0)
    return np.asarray(peaks[0])
