"""Keeps a History in memory. Collectors write to it, and everything else only reads."""

import pickle
import threading
import zlib
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

from msgspec.structs import replace

from sglscope.common import clock, limits
from sglscope.model.catalog import BUILT_IN, LOADS, SERVER, Catalog, Group
from sglscope.model.notes import NOTE, NOTE_REMOVED, removal_of, without_removed
from sglscope.model.records import Event, Row, RowT, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Sample, Series, join
from sglscope.storage.families import FamilyStore
from sglscope.storage.history import History, Origin, validity_s
from sglscope.storage.requests import RequestLog
from sglscope.storage.timeline import Timeline

_MOST_STAGGER = 32

_time_of = attrgetter("time")
# For FINE_FOR_S, every change of a table's figures is remembered, or one per fine step in a large fleet.
# After that, one state per coarse step is kept.
_FINE_STEP_S, FINE_FOR_S, _COARSE_STEP_S = 10, 900, 300


class _State(NamedTuple):
    time: float
    rows: Any  # Past rows are compressed, which takes a tenth of the memory.
    is_new: bool  # Whether a tracked field differs from the state before.


class _States:
    """One target's rows of one table, now and in the past."""

    def __init__(self, record_type: type[Row | TargetInfo]) -> None:
        self.now = _State(inf, (), True)
        self._past: list[_State] = []
        self._tracked = attrgetter(*record_type.TRACKED_FIELDS)
        self._has_figures = record_type is not TargetInfo  # A target's figures are in its samples.

    def put(self, time: float, rows: Sequence[Any], kept_s: float, is_large: bool = False) -> None:
        last = self.now
        if rows == last.rows:
            return
        is_new = list(map(self._tracked, rows)) != list(map(self._tracked, last.rows))
        ends_step = last.time // _FINE_STEP_S != time // _FINE_STEP_S if is_large else last.time < time
        if last.time <= time and (last.is_new or (ends_step and self._has_figures)):
            self.put_past(last.time, last.rows, last.is_new)
            ages = kept_s < inf and last.time // _COARSE_STEP_S != time // _COARSE_STEP_S
            if ages or len(self._past) > limits.STATES:
                self._thin(time, kept_s)
        self.now = _State(time, rows, is_new or last.time > time)

    def put_past(self, time: float, rows: Sequence[Any], is_new: bool = True) -> None:
        insort(self._past, _State(time, zlib.compress(pickle.dumps(rows), 1), is_new), key=_time_of)

    def at(self, time: float, or_first: bool = False) -> Sequence[Any]:
        place = max(bisect_right(self._past, time, key=_time_of), or_first)
        if self.now.time <= time or (or_first and not self._past):
            return cast("Sequence[Any]", self.now.rows)
        return pickle.loads(zlib.decompress(self._past[place - 1].rows)) if place else ()

    def times_after(self, time: float) -> list[float]:
        later = self._past[bisect_right(self._past, time, key=_time_of) :]
        return [state.time for state in (*later, self.now) if time < state.time < inf]

    def _thin(self, now: float, kept_s: float) -> None:
        def is_kept(state: _State, after: _State) -> bool:
            ends_step = state.time // _COARSE_STEP_S != after.time // _COARSE_STEP_S
            return state.is_new or ends_step or state.time > now - FINE_FOR_S

        kept = [state for state, after in pairwise(self._past) if is_kept(state, after)] + self._past[-1:]
        expired = bisect_right(kept, now - kept_s, key=_time_of) - 1
        self._past = kept[max(0, expired, len(kept) - limits.STATES * 3 // 4) :]


class Store(History):
    """A History in memory, which keeps raw samples for `raw_s` and everything else for `minutes_s`."""

    def __init__(
        self,
        origin: Origin | None = None,
        raw_s: float = 3600,
        minutes_s: float = 86_400,
        clock: Callable[[], float] = clock.now,
        catalog: Catalog = BUILT_IN,
    ) -> None:
        self._origin, self.clock, self._catalog = origin or Origin(), clock, catalog
        self.raw_s, self.minutes_s = raw_s, minutes_s
        self._lock = threading.Lock()  # It guards the records. Timelines have one writer each, and need none.
        self._targets: dict[str, TargetInfo] = {}
        self._timelines: dict[tuple[str, str], Timeline] = {}
        self._events: list[Event] = []
        self._note_removals: dict[Event, None] = {}  # The oldest comes first.
        self._tables: dict[type[Row | TargetInfo], dict[str, _States]] = {}
        self._families = FamilyStore()
        self.request_log = RequestLog()
        self._start = (-inf, inf)  # The cached result of `start`, after the time of its computation.
        self._thinned_before = self._expires_from = -inf
        self._problems = {problem: problem for problem in self._origin.problems}

    # Writing

    def put_target(self, info: TargetInfo) -> None:
        with self._lock:
            self._put_target(info)

    def update_target(self, name: str, **changes: Any) -> None:
        with self._lock:
            self._put_target(replace(self._targets[name], **changes))

    def drop_target(self, name: str) -> None:
        with self._lock:
            self._targets.pop(name, None)
            self._families.drop_target(name)
            self._timelines = {key: line for key, line in self._timelines.items() if key[0] != name}
            self._events = [event for event in self._events if event.target != name]
            for table in self._tables.values():
                table.pop(name, None)

    def drop_raw(self, name: str) -> None:
        """Keep only the minutes of a target that gets no more samples."""
        self._families.drop_target(name)
        for group in self._catalog.groups:
            if timeline := self._timelines.get((name, group)):
                timeline.keep_only_minutes()

    def timeline(self, target: str, group: Group) -> Timeline:
        if (timeline := self._timelines.get((target, group.name))) is None:
            # The cache-cold rule looks far back in this group, which has one short row per scrape.
            raw_s = max(self.raw_s, min(self.minutes_s, 3600)) if group is SERVER else self.raw_s
            with self._lock:
                # If all of a large fleet packed its samples in the same second, polls would be missed.
                place = list(self._targets).index(target) if target in self._targets else 0
                self._catalog = self._catalog.including(group)
                timeline = Timeline(group, raw_s, self.minutes_s, stagger=place // 4 % _MOST_STAGGER)
                self._timelines[target, group.name] = timeline
        return timeline

    def append(self, target: str, sample: Sample) -> None:
        self.timeline(target, sample.group).append(sample)

    def add_event(self, event: Event) -> None:
        event = replace(event, time=round(event.time, 6))
        with self._lock:
            if event.kind == NOTE_REMOVED:
                self._note_removals = dict.fromkeys([*self._note_removals, event][-limits.EVENTS :])
                self._events = without_removed(self._events, [event])
                return
            if event.kind == NOTE and removal_of(event) in self._note_removals:
                return
            insort(self._events, event, key=_time_of)
            if self._origin.live and event.time < self.now() - self.minutes_s:
                self._expires_from = self.now() + 60  # Give the recorder time to see a backdated note.
            newest = min(event.time, self.now())
            oldest = newest - self.minutes_s if event.time >= self._expires_from else -inf
            expired = bisect_left(self._events, oldest, key=_time_of)
            # A file has limits of its own, and opens whole.
            surplus = len(self._events) - limits.EVENTS if self._origin.live else 0
            del self._events[: max(expired, surplus)]

    def add_requests(self, requests: Requests) -> None:
        self.request_log.add(requests, oldest=self.now() - self.minutes_s)

    def put_rows(self, row_type: type[RowT], target: str, rows: Sequence[RowT]) -> None:
        with self._lock:
            is_large = len(self._targets) > limits.LARGE_FLEET
            self._states(row_type, target).put(self.now(), list(rows), self.minutes_s, is_large)

    def put_past(
        self, row_type: type[Row | TargetInfo], target: str, rows: Sequence[Any], time: float
    ) -> None:
        """Add an earlier state that was read from a file."""
        with self._lock:
            self._states(row_type, target).put_past(time, rows)

    def keep_for(self, raw_s: float, minutes_s: float) -> None:
        with self._lock:
            self.raw_s, self.minutes_s = raw_s, minutes_s
            for timeline in self._timelines.values():
                timeline.raw_s, timeline.minutes_s = raw_s, minutes_s

    def stop(self) -> None:
        """Stop the clock when no more data will come, so that the last figures do not go stale."""
        end = self.now()
        self.clock, self._origin = lambda: end, replace(self._origin, live=False)

    def update_origin(self, **changes: Any) -> None:
        with self._lock:
            self._origin = replace(self._origin, **changes)

    def set_problem(self, subject: str, problem: str | None) -> bool:
        """Show a problem of sglscope itself on the page, or take it down. Returns whether it changed."""
        if problem is None and subject not in self._problems:  # Every rule asks at every evaluation.
            return False
        with self._lock:
            before = self._problems.pop(subject, None)
            if problem is not None:
                self._problems[subject] = problem
            self._origin = replace(self._origin, problems=tuple(sorted(self._problems.values())))
        return problem != before

    # Reading: see History

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    @property
    def families(self) -> FamilyStore:
        return self._families

    @families.setter
    def families(self, families: FamilyStore) -> None:
        self._families = families

    @property
    def store(self) -> Self:
        return self

    @property
    def thinned_before(self) -> float:
        return self._thinned_before

    @thinned_before.setter
    def thinned_before(self, time: float) -> None:
        self._thinned_before = time

    def now(self) -> float:
        return self.clock()

    def start(self) -> float:
        looked_at, start = self._start
        # A page asks many times in each update, and in a large fleet the answer takes milliseconds.
        if len(self._targets) <= limits.LARGE_FLEET or start == inf or not 0 <= self.now() - looked_at < 10:
            with self._lock:
                timelines = list(self._timelines.values())
            start = min((timeline.start() for timeline in timelines), default=inf)
            self._start = self.now(), start
        return self.now() if start == inf else start

    def target(self, name: str) -> TargetInfo:
        return self._targets[name]

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        timeline = self._timelines.get((target, group.name))
        sample = timeline.latest if timeline else None
        if sample is not None and (at is None or sample.time <= at):
            return sample if sample.time >= (at or self.now()) - validity_s(self, group) else None
        return self._last_in_series(target, group, at)

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        timeline = self._timelines.get((target, self.catalog.group_of[metrics[0]].name))
        return timeline.raw.read(tuple(metrics), start, end) if timeline else join(tuple(metrics), [])

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        timeline = self._timelines.get((target, group.name))
        return timeline.minutes.read(tuple(columns), start, end) if timeline else join(tuple(columns), [])

    def raw_start(self, target: str, group: Group) -> float:
        timeline = self._timelines.get((target, group.name))
        span = timeline.raw.span() if timeline else None
        return span[0] if span else inf

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        with self._lock:
            first, last = (bisect_left(self._events, edge, key=_time_of) for edge in (start, end))
            return self._events[first:last]

    def note_removals(self, start: float = -inf, end: float = inf) -> list[Event]:
        return [each for each in self._note_removals if start <= each.time < end]

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        return self.request_log.read(max(start, self.now() - self.minutes_s), end)

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        past = None if at is None or at >= self.now() else at
        with self._lock:
            table = self._tables.get(row_type, {})
            parts = table.values() if target is None else [table[target]] if target in table else ()
            return [row for part in parts for row in (part.now.rows if past is None else part.at(past))]

    def changes(self, record_type: type[Row | TargetInfo], after: float) -> list[float]:
        """The times at which a table changed, as far as they are remembered."""
        with self._lock:
            parts = self._tables.get(record_type, {}).values()
            return sorted({time for part in parts for time in part.times_after(after)})

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        with self._lock:
            if at is None:
                return list(self._targets.values())
            table = self._tables.get(TargetInfo, {})
            # Samples can be older than a target's first record, and must not be left without a target.
            had_samples = {name for name in self._targets if self._first_time(name) <= at}
            return [info for name in self._targets for info in table[name].at(at, name in had_samples)]

    def _first_time(self, target: str) -> float:
        timeline = self._timelines.get((target, LOADS.name))
        return timeline.start() if timeline else inf

    def _put_target(self, info: TargetInfo) -> None:
        self._targets[info.name] = info
        self._states(TargetInfo, info.name).put(self.now(), [info], self.minutes_s)

    def _states(self, record_type: type[Row | TargetInfo], target: str) -> _States:
        table = self._tables.setdefault(record_type, {})
        return table.get(target) or table.setdefault(target, _States(record_type))
