"""Sums up what some servers did in a range of time, in blocks of equal length."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import cache, cached_property
from math import inf, nan, nextafter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Span
from sglscope.model.catalog import HISTOGRAMS, SERVER
from sglscope.model.rates import increase
from sglscope.model.records import LOG_SOURCE
from sglscope.model.requests import LONGEST_REQUEST_S, Outcome, Requests
from sglscope.model.samples import Floats, Key, Series
from sglscope.storage.history import History

Limit = Literal["slots", "kv-memory", "compute"]
LIMITS = {"slots": "request slots", "kv-memory": "KV memory", "compute": "compute"}
QUEUED_SHARE = 0.25  # With a queue for so much of the time, a run has hit a limit.

_LOADS = ("num_running_reqs", "num_waiting_reqs", "max_running_requests", "token_usage")
_MARGIN_S = 75  # A sample at the edge of a range may cover this much time outside it.
_FULL_SLOTS, _FULL_POOL = (
    0.9,
    0.7,
)  # SGLang admits no more well before the pool is full, to leave room to grow.


@dataclass(frozen=True)
class Run:
    """Some servers over a range of time."""

    history: History
    span: Span
    targets: Sequence[str]
    name: str = ""
    reads_beyond: bool = True  # Whether a sample just outside the range may tell of its edge.

    @cached_property
    def requests(self) -> Requests:
        return self.history.requests(self.span.start, nextafter(self.span.end, inf)).of_targets(self.targets)

    @cached_property
    def ended(self) -> Requests:
        """The requests that ended in the range, whenever they arrived."""
        found = self.history.requests(self.span.start - LONGEST_REQUEST_S, nextafter(self.span.end, inf))
        return found.where((found.ends >= self.span.start) & (found.ends <= self.span.end)).of_targets(
            self.targets
        )

    @cached_property
    def loads(self) -> list[Series]:
        end = nextafter(self.span.end, inf)
        return [self.history.series(name, _LOADS, self.span.start, end) for name in self.targets]

    @cached_property
    def busy(self) -> Span | None:
        """The range without the idle time at its two ends. None if there was no traffic."""
        step_s = self.history.origin.interval_s
        spans = [
            Span(each[0] - step_s, each[-1] + step_s) for each in map(_busy_times, self.loads) if len(each)
        ]
        if requests := self.requests or self.ended:
            first = min(requests["time"][0], self.ended["time"].min(initial=inf))
            spans = [Span(first, requests.ends.max())]
        for name in self.targets:  # Requests can be so short that no poll sees one.
            counts = self.history.series(name, ("new_requests", "scrape_span_s"), *self.span)
            if not spans and len(ends := np.flatnonzero(counts["new_requests"] > 0)):
                spans.append(
                    Span(counts.times[ends[0]] - counts["scrape_span_s"][ends[0], 0], counts.times[ends[-1]])
                )
        if not spans:
            return None
        start, end = (
            max(self.span.start, min(spans).start),
            min(self.span.end, max(each.end for each in spans)),
        )
        return Span(float(start), float(end)) if start < end else None

    @cached_property
    def limit(self) -> tuple[Limit | None, float]:
        """What held requests back, if any waited for long; and the share of the time in which some waited."""
        causes: dict[Limit, int] = {"slots": 0, "kv-memory": 0, "compute": 0}
        polls = queued = 0
        for loads in self.loads:
            running, waiting, slots, usage = loads.values
            has_queue = waiting > 0
            # A rank often reports just as one request has left and the next has yet to join.
            no_slot = has_queue & (running + 1 >= _FULL_SLOTS * slots)
            no_room = has_queue & ~no_slot & (usage >= _FULL_POOL)
            causes["slots"] += int(np.sum(no_slot))
            causes["kv-memory"] += int(np.sum(no_room))
            causes["compute"] += int(np.sum(has_queue & ~no_slot & ~no_room & (slots > 0)))
            polls, queued = polls + len(_busy_times(loads)), queued + int(np.sum(has_queue.any(axis=1)))
        share = queued / polls if polls else nan
        is_bound = share >= QUEUED_SHARE and any(causes.values())
        return max(causes, key=causes.__getitem__) if is_bound else None, share


def run_of(history: History, span: Span, target: str | None = None) -> Run:
    """One server, or all."""
    names = [info.name for info in history.targets()]
    if target is not None and target not in names:
        raise InputError(f"No target is named {target!r}.{did_you_mean(str(target), names)}")
    return Run(history, span, names if target is None else [target])


def named_apart(runs: Iterable[Run], zone: tzinfo) -> tuple[Run, Run]:
    """Two runs, named by the first thing that tells them apart."""
    a, b = runs
    ways: list[Callable[[Run], str]] = [
        lambda run: run.history.origin.title or words.some_of(run.targets),
        lambda run: words.some_of(run.targets),
        lambda run: " to ".join(words.clock(time, a.span.start, zone) for time in run.span),
    ]
    name = next((way for way in ways if way(a) != way(b)), ways[0])
    return replace(a, name=name(a)), replace(b, name=name(b))


def _busy_times(loads: Series) -> Floats:
    return np.asarray(loads.times[(loads["num_running_reqs"] + loads["num_waiting_reqs"] > 0).any(axis=1)])


class Blocks:
    """A run's busy time in blocks. Each array has a value for each block, and is NaN if nothing tells."""

    def __init__(self, run: Run, count: int) -> None:
        self.run, self._busy = run, run.busy or run.span
        self.edges = np.linspace(*self._busy, count + 1)
        self.seconds = np.diff(self.edges)
        self.grown, self.scraped, self.level = cache(self._grown), cache(self._scraped), cache(self._level)
        self.buckets, self._read = cache(self._buckets), cache(self._read_series)

    def place_of(self, times: Floats) -> NDArray[np.intp]:
        return np.asarray(self.edges[1:-1].searchsorted(times, side="right"))

    def of_requests(self, amounts: Floats) -> Floats:
        """The sums of an amount for each of the run's requests, by when they arrived."""
        return self._binned(self.run.requests["time"], amounts)

    def of_ended(self, field: str, outcome: Outcome = "ok") -> Floats:
        """The sums of a field of the requests with this outcome, by when they ended."""
        ended = self.run.ended
        return self._binned(ended.ends, ended[field] * (ended["outcome"] == outcome))

    def scraped_answers(self) -> Floats:
        return self.scraped("new_requests") - np.nan_to_num(self.scraped("new_failures"))

    def _binned(self, times: Floats, amounts: Floats) -> Floats:
        sums = np.bincount(self.place_of(times), np.nan_to_num(amounts), len(self.seconds))
        return sums.astype(float) if len(times) else self.seconds * nan

    def _grown(self, counter: str) -> Floats:
        """How much a counter of the ranks grew. A log's counters cover only some of its steps."""
        infos = self.run.history.targets()
        if any(info.source == LOG_SOURCE and info.name in self.run.targets for info in infos):
            return self.seconds * nan
        return self._added(
            (counter,), lambda series: _summed(increase(series.values[0, :-1], series.values[0, 1:]))
        )

    def _scraped(self, *factors: str) -> Floats:
        """The sum of a count of each scrape, or of a count times a mean. With none, the seconds covered."""

        def amounts(series: Series) -> Floats:
            if not factors:
                return np.where(np.isnan(series.values[0, 1:, 0]), nan, np.diff(self._clipped(series.times)))
            count, *means = series.values[:, 1:, 0]
            return np.asarray(count * np.nan_to_num(means).prod(axis=0))

        return self._added(factors or ("scrape_span_s",), amounts)

    def _level(self, gauge: str) -> Floats:
        """A gauge of the ranks, times the seconds for which it held."""
        return self._added(
            (gauge,), lambda series: _summed(series.values[0, 1:]) * np.diff(self._clipped(series.times))
        )

    def _buckets(self, histogram: str) -> tuple[Floats, Floats]:
        """The bounds of a histogram's buckets, and their counts as a bucket × block array."""
        bounds: set[Key] = set()
        for series in self._read((histogram,)):
            bounds.update(series.keys)

        def up_to(bound: float) -> Floats:
            return self._added(
                (histogram,),
                lambda series: np.fmax.reduce(
                    series.values[0, 1:][:, np.array(series.keys) <= bound], 1, initial=nan
                ),
            )

        return np.array(sorted(bounds)), np.reshape(
            list(map(up_to, sorted(bounds))), (len(bounds), len(self.seconds))
        )

    def _added(self, metrics: tuple[str, ...], amounts: Callable[[Series], Floats]) -> Floats:
        """`amounts` gives what happened between each two samples, and that is spread over their time."""
        total = self.seconds * nan
        for series in self._read(metrics):
            if np.isnan(steps := amounts(series)).all():
                continue
            times, sums = self._clipped(series.times), np.nancumsum([0, *steps])
            at_edges = np.interp(self.edges, times, sums)
            if self._busy.start > self.run.span.start:
                at_edges[0] = np.interp(self.run.span.start, series.times, sums)
            if self._busy.end < self.run.span.end:
                at_edges[-1] = np.interp(self.run.span.end, series.times, sums)
            total = np.nan_to_num(total) + np.diff(at_edges)
        return total

    def _clipped(self, times: Floats) -> Floats:
        """What a sample of the idle ends tells of happened in the busy time."""
        (start, end), busy = self.run.span, self._busy
        return times.clip(busy.start if busy.start > start else -inf, busy.end if busy.end < end else inf)

    def _read_series(self, metrics: tuple[str, ...]) -> list[Series]:
        history, (start, end) = self.run.history, self.run.span
        margin_s = _MARGIN_S + history.origin.interval_s if self.run.reads_beyond else 1e-6
        found = (history.series(name, metrics, start - margin_s, end + margin_s) for name in self.run.targets)
        runs = zip(self.run.targets, found, strict=True)
        return [self._from_its_start(name, series) for name, series in runs if len(series)]

    def _from_its_start(self, target: str, series: Series) -> Series:
        """With a row before the first, since a scrape tells of the time since the scrape before."""
        history, first = self.run.history, float(series.times[0])
        spans = history.series(target, ("scrape_span_s",), first, nextafter(first, inf)).values.ravel()
        is_scraped = history.catalog.group_of[series.metrics[0]] in (SERVER, HISTOGRAMS)
        start = first - (spans[0] if is_scraped and len(spans) and spans[0] > 0 else 0)
        values = np.pad(series.values, ((0, 0), (1, 0), (0, 0)), constant_values=nan)
        return Series(series.metrics, np.append(start, series.times), series.keys, values)


def _summed(by_rank: Floats) -> Floats:
    return np.where(np.isnan(by_rank).all(axis=1), nan, np.nansum(by_rank, axis=1))
