"""The in-memory History. Collectors write to it; everything else only reads."""

import threading
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from math import inf, nextafter
from operator import attrgetter
from typing import Any, cast

from msgspec.structs import replace

from sglscope.common import limits
from sglscope.model.catalog import METRICS, SERVER, Group, names_in
from sglscope.model.records import Event, Row, RowT, TargetInfo
from sglscope.model.samples import Sample, Series, join
from sglscope.storage.history import Origin, validity_s
from sglscope.storage.timeline import Timeline

_MOST_STAGGER = 32

_time_of = attrgetter("time")


class Store:
    def __init__(
        self,
        origin: Origin | None = None,
        raw_s: float = 3600,
        minutes_s: float = 86_400,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.origin = origin or Origin()
        self.clock = clock
        self.raw_s, self.minutes_s = raw_s, minutes_s
        self._lock = threading.Lock()  # for the records; each timeline has one writer and needs none
        self._targets: dict[str, TargetInfo] = {}
        self._timelines: dict[tuple[str, str], Timeline] = {}
        self._events: list[Event] = []
        self._tables: dict[type[Row], dict[str, Sequence[Row]]] = {}
        self._problems: dict[str, str] = {}

    # Writing

    def put_target(self, info: TargetInfo) -> None:
        with self._lock:
            self._targets[info.name] = info

    def update_target(self, name: str, **changes: Any) -> None:
        with self._lock:
            self._targets[name] = replace(self._targets[name], **changes)

    def drop_target(self, name: str) -> None:
        with self._lock:
            del self._targets[name]
            self._timelines = {key: line for key, line in self._timelines.items() if key[0] != name}
            self._events = [event for event in self._events if event.target != name]
            for table in self._tables.values():
                table.pop(name, None)

    def timeline(self, target: str, group: Group) -> Timeline:
        if (timeline := self._timelines.get((target, group.name))) is None:
            # The cache-cold rule looks far back in this group, which has one short row per scrape.
            raw_s = max(self.raw_s, min(self.minutes_s, 3600)) if group is SERVER else self.raw_s
            with self._lock:
                # If all of a large fleet packed its samples in the same second, polls would be missed.
                place = list(self._targets).index(target) if target in self._targets else 0
                timeline = Timeline(group, raw_s, self.minutes_s, stagger=place // 4 % _MOST_STAGGER)
                self._timelines[target, group.name] = timeline
        return timeline

    def append(self, target: str, sample: Sample) -> None:
        self.timeline(target, sample.group).append(sample)

    def add_event(self, event: Event) -> None:
        with self._lock:
            insort(self._events, replace(event, time=round(event.time, 6)), key=_time_of)
            expired = bisect_left(self._events, event.time - self.minutes_s, key=_time_of)
            del self._events[: max(expired, len(self._events) - limits.EVENTS)]

    def put_rows(self, row_type: type[RowT], target: str, rows: Sequence[RowT]) -> None:
        with self._lock:
            self._tables.setdefault(row_type, {})[target] = rows

    def set_problem(self, subject: str, problem: str | None) -> bool:
        """Show a problem of sglscope's own on the page, or take it down. Returns whether that is news."""
        with self._lock:
            before = self._problems.pop(subject, None)
            if problem is not None:
                self._problems[subject] = problem
            self.origin = replace(self.origin, problems=tuple(sorted(self._problems.values())))
        return problem != before

    # Reading: see History

    def now(self) -> float:
        return self.clock()

    def start(self) -> float:
        with self._lock:
            timelines = list(self._timelines.values())
        starts = []
        for timeline in timelines:
            raw, minutes = timeline.raw.span(), timeline.minutes.span()
            if minutes and (raw is None or minutes[0] + 60 <= raw[0]):
                starts.append(minutes[0])
            elif raw:
                starts.append(raw[0])
        return min(starts, default=self.now())

    def targets(self) -> list[TargetInfo]:
        with self._lock:
            return list(self._targets.values())

    def target(self, name: str) -> TargetInfo:
        return self._targets[name]

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        timeline = self._timelines.get((target, group.name))
        sample = timeline.latest if timeline else None
        oldest = (self.now() if at is None else at) - validity_s(self, group)
        if sample is not None and (at is None or sample.time <= at):
            return sample if sample.time >= oldest else None
        series = self.series(target, names_in(group), oldest, inf if at is None else nextafter(at, inf))
        if not len(series):
            return None
        return Sample(group, float(series.times[-1]), series.keys, series.values[:, -1])

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        timeline = self._timelines.get((target, METRICS[metrics[0]].group.name))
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

    def table(self, row_type: type[RowT], target: str | None = None) -> list[RowT]:
        with self._lock:
            table = self._tables.get(row_type, {})
            parts = list(table.values()) if target is None else [table.get(target, ())]
        return cast("list[RowT]", [row for rows in parts for row in rows])
