"""Defines the one measurement of a range, which tiles, reports, comparisons and capacity all read."""

from functools import cached_property
from itertools import pairwise
from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.blocks import Basis, Blocks, Count, Traffic, known_sum
from sglscope.measurement.figures import FIGURES
from sglscope.measurement.limits import Limit, LimitClassifier
from sglscope.measurement.loads import Bools, Window, read_range
from sglscope.model.catalog import POOL
from sglscope.model.messages import Message
from sglscope.model.samples import Floats

_LULL_S = 5
_QUEUED_SHARE = 0.25  # With a queue for this share of its busy time, a server has hit a limit.


class Totals(NamedTuple):
    """What happened in a range. None is unknown."""

    requests: int | None
    failed: int | None
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    retractions: int | None
    peak_waiting: int | None


class ServiceFigures(NamedTuple):
    """What users got in a range. `basis` says whether it was counted, recorded, or estimated from queues."""

    requests_per_s: float | None
    output_tokens_per_s: float | None
    ttft_mean_s: float | None
    ttft_p99_s: float | None
    tpot_mean_s: float | None
    availability: float | None
    basis: Basis | None


class Measurement(Traffic):
    """What the users of some servers got in a range of time."""

    @cached_property
    def whole(self) -> Blocks:
        """The whole range as one block."""
        return Blocks(self, self.span, 1)

    def busy_blocks(self, count: int) -> Blocks:
        return Blocks(self, self.busy or self.span, count)

    def total(self, name: Count) -> float:
        return float(self.whole.count(name).item())

    def figure(self, name: str) -> float:
        """One of FIGURES, taken in the best way that the data allows."""
        values = (way(np.ones(1, bool)) for way in FIGURES[name].ways(self.whole))
        return next((value for value in values if not isnan(value)), nan)

    @cached_property
    def totals(self) -> Totals:
        failed = self.total("failed")
        requests = self.total("answered") + np.nan_to_num(failed)
        tokens = (self.total("prompt_tokens"), self.total("cached_tokens"), self.total("output_tokens"))
        values = (requests, failed, *tokens, self._retractions(), self._peak_waiting())
        return Totals._make(None if isnan(value) else round(value) for value in values)

    @cached_property
    def service(self) -> ServiceFigures:
        names = ("requests_per_s", "output_tokens_per_s", "ttft_mean_s", "ttft_p99_s", "itl_mean_s")
        values = [*map(self.figure, names), 1 - self.figure("failed_share")]
        known = [None if isnan(value) else float(f"{value:.5g}") for value in values]
        return ServiceFigures._make([*known, self.basis if any(each is not None for each in known) else None])

    @property
    def basis(self) -> Basis:
        """The least exact basis among the servers. Only counts of requests can come from a router."""
        return "queues" if isnan(self.total("answered")) else self.counted_by

    @cached_property
    def busy(self) -> Span | None:
        """The range without the idle time at its two ends. None if there was no traffic."""
        step_s, spans = self.history.origin.interval_s, []
        if requests := self.requests or self.ended:
            spans = [Span(min(requests["time"][0], self.ended["time"].min(initial=inf)), requests.ends.max())]
        else:
            for name in self.targets:
                loads = self.history.series(name, ("num_running_reqs", "num_waiting_reqs"), *self._bounds)
                if len(times := loads.times[(loads.values.sum(axis=0) > 0).any(axis=1)]):
                    spans.append(Span(times[0] - step_s, times[-1] + step_s))
        for name in () if spans else self.targets:  # Requests can be so short that no poll sees one.
            series, starts, _ = self.samples(name, ("new_requests",))
            if len(series) and len(
                ends := np.flatnonzero((series.values[0, :, 0] > 0) & self._within(series.times))
            ):
                spans.append(Span(starts[ends[0]], series.times[ends[-1]]))
        if not spans:
            return None
        start, end = (
            max(self.span.start, min(spans).start),
            min(self.span.end, max(each.end for each in spans)),
        )
        return Span(float(start), float(end)) if start < end else None

    @cached_property
    def busy_periods(self) -> list[tuple[Span, Span]]:
        """Each stretch of traffic on the first server, alone and with half of the lull on either side."""
        if (busy := self.busy) is None:
            return []
        loads = self.history.series(self.targets[0], ("num_running_reqs", "num_waiting_reqs"), *self._bounds)
        rows = np.flatnonzero((loads.values.sum(axis=0) > 0).any(axis=1))
        times, running = loads.times[rows], np.fmax.reduce(loads.values[0, rows], axis=1, initial=0)
        step_s = self.history.origin.interval_s
        # A log is silent in a long step too, but then its requests are still there afterwards.
        lulls = np.flatnonzero(
            (np.diff(times) > max(_LULL_S, 2 * step_s)) & (running[1:] <= running.max(initial=0) / 2)
        )
        starts, ends = [busy.start, *(times[lulls + 1] - step_s)], [*times[lulls], busy.end]
        edges = [self.span.start, *((times[lulls] + times[lulls + 1]) / 2), self.span.end]
        return [
            (Span(start, end), Span(*around))
            for start, end, around in zip(starts, ends, pairwise(edges), strict=True)
        ]

    @cached_property
    def admitted_share(self) -> float:
        """The share of the first server's KV pool that SGLang fills. It keeps the rest for the answers."""
        window = self._window(self.targets[0])
        columns = [
            column for column, limit in enumerate(LimitClassifier().limits(window)) if limit == "compute"
        ]
        is_queued = (window.queue[:, columns] > 0).all(axis=1)
        if (
            not columns
            or is_queued.mean() < _QUEUED_SHARE
            or LimitClassifier().holdup(window, columns) != "admission"
        ):
            return 1
        return float(np.nanmedian(window.usage[is_queued][:, columns]))

    @cached_property
    def limit(self) -> tuple[Limit | None, float]:
        """What held requests back, if any waited for long; and the share of the busy time with a queue."""
        waits: dict[Limit, float] = {}
        busy = queued = 0
        for name in self.targets:
            window = self._window(name)
            busy += int((window.running + window.waiting > 0).any(axis=1).sum())
            queued += int((window.queue > 0).any(axis=1).sum())
            for limit, samples in zip(
                LimitClassifier().limits(window), (window.queue > 0).sum(axis=0), strict=True
            ):
                if limit:
                    waits[limit] = waits.get(limit, 0) + samples
        share = queued / busy if busy else nan
        return max(waits, key=waits.__getitem__) if waits and share >= _QUEUED_SHARE else None, share

    @property
    def _bounds(self) -> tuple[float, float]:
        return self.span.start, self.span.end + 1e-6  # Stored times are rounded to microseconds.

    def _window(self, target: str) -> Window:
        return read_range(self.history, self.infos[self.targets.index(target)], *self._bounds)

    def _within(self, times: Floats) -> Bools:
        return (times >= self._bounds[0]) & (times < self._bounds[1])

    def _retractions(self) -> float:
        if all(self.history.raw_start(name, POOL) > self.span.end for name in self.targets):
            return nan
        events = (each for each in self.history.events(*self._bounds) if each.kind == "retraction")
        said = (each.message for each in events if each.target in self.targets)
        return sum(float(each.values["requests"]) if isinstance(each, Message) else nan for each in said)

    def _peak_waiting(self) -> float:
        """The most requests that waited on any one server."""
        peaks = [nan]
        for name in self.targets:
            (waiting,) = self.history.series(name, ("num_waiting_reqs",), *self._bounds).values
            peaks.append(np.fmax.reduce(known_sum(waiting.T), initial=nan))
        for name in self.logged:
            # A log's sample tells of the time before it.
            start = self.span.start + 1e-6 * (self.span.start > self.history.start())
            longest = self.history.series(name, ("longest_queue_reqs",), start, self._bounds[1])
            peaks += longest.values.ravel().tolist()
        return float(np.fmax.reduce(peaks))
