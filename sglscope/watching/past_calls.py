"""Writes a log's legacy calls as they were known at each time, so that any range of it can be judged."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import inf

import numpy as np
from msgspec.structs import replace

from sglscope.collectors.logs.evidence import LONGEST_SILENCE_S
from sglscope.collectors.logs.whole import FullServerLog
from sglscope.common import limits
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.deprecations.visibility import doubt_about, logged_since
from sglscope.model.catalog import ROUTES
from sglscope.model.messages import message
from sglscope.model.records import Caller, Visibility
from sglscope.model.samples import Sample
from sglscope.sglang.logs.extractors import Call
from sglscope.watching.replay import Replay

_MOST_ROWS = 20_000  # For all past states of the table together, so many callers mean fewer states.
_MOST_RATES = 20_000


class PastCalls:
    """The legacy calls of one log. A log can have millions, so each is held as a time and a number."""

    def __init__(self, settings: Settings, end: float | None) -> None:
        self._settings, self._end = settings, end or inf
        self._kinds: dict[Call, int] = {}  # Each distinct call, without its time.
        self._times, self._kind_numbers = array("d"), array("q")

    def add(self, calls: Iterable[Call]) -> None:
        for call in calls:
            time = -inf if call.time is None else call.time  # It may have been made in any range.
            if time <= self._end:
                self._times.append(time)
                self._kind_numbers.append(self._kinds.setdefault(call._replace(time=None), len(self._kinds)))

    def write(self, replay: Replay, log: FullServerLog, servers: Sequence[str], start: float) -> None:
        """Call it after the replay, which began at `start`. The calls go to the first server."""
        end = replay.now
        rows = self._write_callers(replay, servers[0], log.release, start, end)
        doubt = doubt_about([log.evidence], self._settings.routes, rows)
        joined = message("log-joined", server=servers[0]) if any(not row.own for row in rows) else None
        last_time = min(log.last_time, self._end - 0.001)
        turns = (time for first, last in log.evidence.spans for time in (first, last + LONGEST_SILENCE_S + 1))
        for time in sorted({start, last_time, *(each for each in turns if start < each < last_time)}):
            replay.now = min(max(time, start), end)
            for name in servers:
                seen = logged_since([log.evidence], doubt or (None if name == servers[0] else joined), time)
                replay.store.put_rows(Visibility, name, [Visibility(name, None, *seen)])
        replay.now = end
        alive = [(max(first, start), min(last, end)) for first, last in log.evidence.spans]
        self._write_rates(replay, servers[0], [span for span in alive if span[0] <= span[1]])

    def _write_callers(
        self, replay: Replay, server: str, release: str | None, start: float, end: float
    ) -> list[Caller]:
        """Calls that are written together are dated by the first of them, so that no range misses one."""
        counter = CallCounter(server, self._settings.routes, AddressBook(self._settings.caller_names), end)
        kinds, order = list(self._kinds), np.argsort(self._times, kind="stable")
        times = np.clip(np.asarray(self._times)[order], start, end)
        states = min(limits.STATES // 2, max(1, _MOST_ROWS // max(1, len(kinds))))
        _, firsts = np.unique((times - start) // max(1, (end - start) / states), return_index=True)
        rows: list[Caller] = []
        for first, last in pairwise([*firsts, len(order)]):
            calls = ((kinds[self._kind_numbers[n]], self._times[n]) for n in order[first:last])
            timed = (call if time == -inf else call._replace(time=time) for call, time in calls)
            counter.logged(timed, backlog=True, now=0)
            if last == len(order):  # Only now is it sure that a warning has no access line.
                counter.settle(inf)
            replay.now, rows = float(times[first]), counter.rows(release)
            replay.store.put_rows(Caller, server, [replace(row, calls_before=0) for row in rows])
        return rows

    def _write_rates(self, replay: Replay, server: str, alive: list[tuple[float, float]]) -> None:
        kinds, times = list(self._kinds), np.asarray(self._times)
        routes = sorted({call.route for call in kinds if not (call.own or call.is_warning)})
        if not (routes and alive):
            return
        alive_s = sum(last - first for first, last in alive)
        step_s = max(ROUTES.period_s or 0, replay.store.origin.interval_s, alive_s / _MOST_RATES)
        moments = np.concatenate([np.append(np.arange(first, last, step_s), last) for first, last in alive])
        window_s, order, rates = max(60, step_s), np.argsort(times), []
        for route in routes:
            counts = np.array([c.times * (c.route == route and not (c.own or c.is_warning)) for c in kinds])
            totals = np.append(0, np.cumsum(counts[np.asarray(self._kind_numbers)[order]]))
            before, now = totals[np.searchsorted(times[order], [moments - window_s, moments], "right")]
            rates.append((now - before) * 60 / window_s)
        for moment, rate in zip(moments, np.transpose(rates), strict=True):
            sample = Sample.unknown(ROUTES, float(moment), tuple(routes))
            sample["legacy_calls_per_min"] = rate
            replay.store.append(server, sample)
