"""Finds the times at which a server or a router was down, and so could count none of the requests to it."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import SERVER
from sglscope.model.messages import code_of
from sglscope.model.records import LOG_SOURCE, Event, TargetInfo
from sglscope.storage.history import History, validity_s

# Any other gap, such as a key that was refused, says nothing about what clients got.
_DOWN = frozenset({"refused", "no-reply", "hung-up", "connect-timeout", "connect-failed", "behind-proxy"})
_DOWN |= {"grpc-unavailable", "scrape-failed"}
_KINDS = ("gap", "recovery", "restart", "ready", "crash", "stop")
_BEFORE_S, _SHORTEST_BEFORE_S = 300, 20
_SETTLING_S = 15  # The first scrape of a new process spreads its counts over the outage too.


class Outage(NamedTuple):
    """A time for which one target was down."""

    target: str
    start: float
    end: float
    was_stuck: bool  # Whether it had stopped working before it went down.


class Outages:
    """The outages in a History, by target."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._events: dict[str, list[Event]] = defaultdict(list)
        self._found: dict[str, list[Outage]] = {}
        self._rates: dict[Outage, float] = {}
        # A restart and the recovery that it brings have the same time.
        for event in sorted(history.events(), key=lambda event: (event.time, event.kind == "recovery")):
            if event.kind in _KINDS or (event.finding and event.finding.category == "outage"):
                self._events[event.target].append(event)

    def of(self, info: TargetInfo) -> list[Outage]:
        if info.name not in self._found:
            spans = self._logged(info.name) if info.source == LOG_SOURCE else self._polled(info)
            self._found[info.name] = [
                Outage(info.name, *span, self._was_stuck(info.name, span)) for span in spans
            ]
        return self._found[info.name]

    def rate_before(self, outage: Outage, names: Sequence[str]) -> float:
        """The requests a second that these targets got in the minutes before, or NaN."""
        if outage not in self._rates:
            history, rate = self._history, np.nan
            step_s, outages = history.origin.interval_s, self._found[outage.target]
            earlier = [each for each in outages if each.end <= outage.start][-1:]
            end = self._stuck_since(outage.target, outage.start) if outage.was_stuck else outage.start
            start = max([end - max(_BEFORE_S, 3 * step_s), *(each.end + _SETTLING_S for each in earlier)])
            if end - start >= _SHORTEST_BEFORE_S:
                run = Measurement(history, Span(max(start, min(history.start(), end - 1)), end), names, False)
                requests = run.total("answered") + np.nan_to_num(run.total("failed"))
                rate = requests / (run.whole.watched.item() or np.nan)
            self._rates[outage] = self._rates.get(earlier[0], rate) if earlier and np.isnan(rate) else rate
        return self._rates[outage]

    def cut_off(self, outage: Outage) -> float:
        """The requests that a server had when it went down. None is left if it was drained first."""
        history = self._history

        def last(metrics: tuple[str, ...], within_s: float) -> float:
            values = history.series(outage.target, metrics, outage.start - within_s, outage.start).values
            known = values[:, ~np.isnan(values).all(axis=(0, 2))]
            return float(np.nansum(known[:, -1])) if known.size else nan

        held = last(("num_running_reqs", "num_waiting_reqs"), 2 * history.origin.interval_s + 3)
        if outage.was_stuck or isnan(held):  # Those that no scheduler took are only open over HTTP.
            held = np.fmax(held, last(("in_flight_reqs",), validity_s(history, SERVER)))
        return float(np.nan_to_num(held))

    def _polled(self, info: TargetInfo) -> list[Span]:
        """If the same process answers again, its counters tell what happened meanwhile."""
        spans, since, was_gone = [], None, False
        for event in self._events[info.name]:
            is_down = event.kind == "gap" and code_of(event.message) in _DOWN
            was_gone |= (
                info.kind == "router" and code_of(event.message) == "refused"
            )  # It tells of no restart.
            if is_down and since is None:
                since = event.time
            elif since is not None and event.kind in ("gap", "restart", "recovery") and not is_down:
                spans += [Span(since, event.time)] * (event.kind != "recovery" or was_gone)
                since, was_gone = None, False
        return spans if since is None else [*spans, Span(since, self._history.now())]

    def _logged(self, name: str) -> list[Span]:
        """A log that ends with a stop or a crash does not tell how long that lasted."""
        spans, since, launched = list[Span](), None, None
        for event in self._events[name]:
            if event.kind in ("stop", "crash", "restart"):
                if since is not None and launched and self._last_work(name, launched, event.time) > launched:
                    spans, since = [*spans, Span(since, launched)], None  # It served without saying so.
                since = event.time if since is None else since
                launched = event.time if event.kind == "restart" else None
                if launched:  # A server that was told to stop goes on until it has drained.
                    since = min(launched, max(since, self._last_work(name, since, launched)))
            elif event.kind == "ready" and since is not None:
                spans, since = [*spans, Span(since, event.time)], None
        if since is not None and launched:
            has_served = self._last_work(name, launched, inf) > launched
            spans.append(Span(since, launched if has_served else self._history.now()))
        return [span for span in spans if span.start < span.end]

    def _last_work(self, name: str, start: float, end: float) -> float:
        series = self._history.series(
            name, ("num_running_reqs",), start + self._history.origin.interval_s, end
        )
        return float(max(series.times[(series.values[0] > 0).any(axis=1)][-1:], default=-inf))

    def _was_stuck(self, name: str, span: Span) -> bool:
        return self._stuck_since(name, span.start) < span.start

    def _stuck_since(self, name: str, at: float) -> float:
        found = {each.finding.identity: each.finding for each in self._events[name] if each.finding}
        onsets = (each.since for each in found.values() if each.dp_ranks and (each.until or inf) >= at - 1)
        return min([at, *onsets])
