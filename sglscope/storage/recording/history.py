"""Makes a History of a recording: of its folder alone, or of a live store that reaches back into it."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf
from operator import attrgetter
from pathlib import Path

import numpy as np

from sglscope.common import clock
from sglscope.model.catalog import BUILT_IN, Catalog, Group
from sglscope.model.records import TABLES, Event, RowT, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Sample, Series, join, with_keys
from sglscope.storage import formats
from sglscope.storage.detail import KEPT_WHOLE
from sglscope.storage.families import Families
from sglscope.storage.formats import DamageError, Manifest
from sglscope.storage.history import FleetKeys, History, Origin, Steps
from sglscope.storage.memory import FINE_FOR_S, Store
from sglscope.storage.recording.families import JoinedFamilies, RecordedFamilies
from sglscope.storage.recording.reader import FolderReader, Part, runs_in
from sglscope.storage.tables import SampleTable, between, just_after, sample_tables

CACHED_VALUES = 16_000_000
_VALUES_AT_ONCE = CACHED_VALUES // 4

_MOST_NAMED_FILES = 5
_TABLE_OF = {row_type: formats.named_table(name) for name, row_type in TABLES.items()}
_LOOK_EVERY_S = 5
_FLUSH_TAKES_S = 60  # At most. A flush writes the targets first.

_Runs = dict[str, list[Series]]  # By target.


class _Folder:
    """Reads a recording on demand, and only the columns that are asked for. Any thread may use it."""

    def __init__(self, folder: Path, store: Store) -> None:
        """Damage is reported to `store`."""
        self.reader, self.lock = FolderReader(folder, self._on_damage), threading.Lock()
        self._store, self._damaged = store, set[Path]()
        self._cache: dict[
            tuple[Part, tuple[str, ...]], tuple[_Runs, int]
        ] = {}  # The least recently used first.
        self._cached_values = 0

    def series(
        self, layout: SampleTable, target: str, metrics: Sequence[str], start: float, end: float
    ) -> Series:
        names = tuple(metrics)
        with self.lock:
            files = self.reader.each(layout.name, lambda part: self._runs(layout, part, names), start, end)
            found = join(names, [between(run, start, end) for file in files for run in file.get(target, ())])
        if (found.times[1:] > found.times[:-1]).all():
            return found
        # A merge can bring rows a second time, and a clock that was set back can bring them out of order.
        times, rows = np.unique(found.times, return_index=True)
        return Series(names, times, found.keys, found.values[:, rows])

    def start(self, catalog: Catalog) -> float:
        """A minute counts only if it is over before the raw samples begin."""
        firsts = {False: inf, True: inf}
        for layout in sample_tables(catalog):
            starts = (part.start for part in self.reader.parts(layout.name))
            firsts[layout.per_minute] = min(firsts[layout.per_minute], min(starts, default=inf))
        return firsts[True] if firsts[True] + 60 <= firsts[False] else firsts[False]

    def thinned_before(self, catalog: Catalog) -> float:
        tables = [SampleTable(group).name for group in catalog.groups.values() if group not in KEPT_WHOLE]
        return max(
            (part.end for table in tables for part in self.reader.parts(table) if part.is_thin), default=-inf
        )

    def table(self, row_type: type[RowT], target: str | None, at: float) -> list[RowT]:
        rows = self.reader.state(_TABLE_OF[row_type], row_type, at)
        return [row for row in rows if target in (None, row.target)]

    def targets(self, at: float) -> list[TargetInfo]:
        first = min((part.start for part in self.reader.parts(formats.TARGETS_TABLE)), default=at)
        return list(self.reader.state(formats.TARGETS_TABLE, TargetInfo, max(at, first)))

    def _runs(self, layout: SampleTable, part: Part, metrics: tuple[str, ...]) -> _Runs:
        if (entry := self._cache.pop((part, metrics), None)) is None:
            runs, by_target = runs_in(layout, part, metrics), defaultdict(list)
            for target, run in runs:
                by_target[target].append(run)
            entry = dict(by_target), sum(run.values.size + len(run) for _, run in runs)
            self._cached_values += entry[1]
            while self._cache and self._cached_values > CACHED_VALUES:
                self._cached_values -= self._cache.pop(next(iter(self._cache)))[1]
        self._cache[part, metrics] = entry
        return entry[0]

    def _on_damage(self, part: Part, error: DamageError) -> None:
        if part.path not in self._damaged and len(self._damaged) < _MOST_NAMED_FILES:
            self._store.set_problem(f"damage in {part.path}", part.problem(error))
        self._damaged.add(part.path)
        if (count := len(self._damaged)) > _MOST_NAMED_FILES:
            self._store.set_problem("damage", f"In all, {count:,} files are damaged and were skipped.")


class _ReadInStretches(History):
    """Reads a long range a stretch at a time, since each target would otherwise decode every file anew."""

    def fleet_series(self, metrics: tuple[str, ...], steps: Steps, keys: FleetKeys | None = None) -> Series:
        if keys is None:
            return super().fleet_series(metrics, steps)
        per_step = steps.seconds / (60 if steps.seconds >= 60 else self.origin.interval_s)
        length = max(8, int(_VALUES_AT_ONCE / max(1, per_step * len(metrics) * sum(map(len, keys.values())))))
        firsts, read = range(steps.first, steps.last + 1, length), super().fleet_series
        parts = [
            read(metrics, replace(steps, first=first, last=min(first + length - 1, steps.last)), keys)
            for first in firsts
        ]
        values = np.concatenate([part.values for part in parts], axis=1)
        return Series(metrics, steps.edges[:-1], parts[0].keys, values)


def _latest(history: History, found: Sample | None, target: str) -> Sample | None:
    """Leaves out the keys that the target had only at other times."""
    if found is None:
        return None
    keys = history.series(target, found.group.names, found.time, just_after(found.time)).keys
    return Sample(found.group, found.time, keys, with_keys(found, keys))


class Recording(_ReadInStretches, Store):
    """A recording as it was when it was opened. Its records are read at once, and its numbers on demand."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        title = folder.resolve().name
        super().__init__(manifest.origin(title), inf, inf, catalog=BUILT_IN.including(*manifest.groups))
        raw_layouts = [SampleTable(group) for group in self.catalog.groups.values()]
        self._folder = _Folder(folder, self)
        reader = self._folder.reader
        self._families = RecordedFamilies(reader, self._folder.lock)
        self._requests = lru_cache(2)(reader.requests)
        self._raw_starts: dict[Group, dict[str, float]] = defaultdict(dict)
        self._unseen_spans = {layout.group: reader.spans(layout) for layout in raw_layouts}

        # What lies in the future and after the last write comes from an earlier run with a wrong clock.
        writes = reader.parts(formats.TARGETS_TABLE)
        horizon = max([clock.now(), *(part.end for part in writes[-1:])]) + _FLUSH_TAKES_S
        raw = [part for layout in raw_layouts for part in reader.parts(layout.name)]
        end = max((part.end for part in raw or writes if part.start <= horizon), default=0.0)
        self._first = min(self._folder.start(self.catalog), end)
        self._thinned_before = self._folder.thinned_before(self.catalog)
        for info in reader.targets(horizon):
            self.put_target(info)
        for event in (each for each in reader.events() if each.time <= horizon):
            self.add_event(event)
            end = max(end, event.time)
        self.clock = lambda: end
        for name, row_type in TABLES.items():
            for target, rows in reader.rows(name, self._targets, horizon).items():
                self.put_rows(row_type, target, rows)

    def start(self) -> float:
        return self._first

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        layout = SampleTable(self.catalog.group_of[metrics[0]])
        return self._folder.series(layout, target, metrics, start, min(end, just_after(self.now())))

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        return self._folder.series(SampleTable(group, True), target, columns, start, min(end, self.now()))

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        return _latest(self, super().latest(target, group, at), target)

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        with self._folder.lock:
            return self._requests(start, end)

    def raw_start(self, target: str, group: Group) -> float:
        with self._folder.lock:
            starts = self._raw_starts[group]
            while target not in starts and (span := next(self._unseen_spans[group], None)):
                starts.setdefault(span[0], span[1])
            return starts.get(target, inf)

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if at is None or at >= self.now():
            return super().table(row_type, target)
        return self._folder.table(row_type, target, at)

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        return super()._stored_targets(None) if at is None or at >= self.now() else self._folder.targets(at)


class LiveWithRecording(_ReadInStretches):
    """A live store, with its recording for whatever is older than its memory."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._on_disk = store, _Folder(folder.expanduser(), store)
        self._opened = store.now()
        self._looked_at = self._start = self._thinned_before = -inf
        recorded = RecordedFamilies(self._on_disk.reader, self._on_disk.lock)
        self._families = JoinedFamilies(store.families, recorded, self._families_edge)
        self._requests = lru_cache(2)(self._on_disk.reader.requests)

    @property
    def store(self) -> Store:
        return self._store

    @property
    def catalog(self) -> Catalog:
        return self._store.catalog

    @property
    def origin(self) -> Origin:
        return self._store.origin

    @property
    def families(self) -> Families:
        return self._families

    @property
    def thinned_before(self) -> float:
        self._folder()
        return min(self._thinned_before, self.now() - self._store.raw_s)

    def now(self) -> float:
        return self._store.now()

    def start(self) -> float:
        self._folder()
        return self._start

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        if (found := self._store.latest(target, group, at)) or at is None:
            return found
        return _latest(self, self._last_in_series(target, group, at), target)

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        layout = SampleTable(self.catalog.group_of[metrics[0]])
        return self._joined(layout, target, self._store.series(target, metrics, start, end), start, end)

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        recent = self._store.minutes(target, group, columns, start, end)
        return self._joined(SampleTable(group, per_minute=True), target, recent, start, end)

    def raw_start(self, target: str, group: Group) -> float:
        """For the time before memory, this goes by whole files, and not by target."""
        starts = (part.start for part in self._folder().reader.parts(SampleTable(group).name))
        return min(self._store.raw_start(target, group), min(starts, default=inf))

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        recent = self._store.events(start, end)
        if start >= (edge := self._edge(self._store.minutes_s)):
            return recent
        known = {each.identity for each in recent}
        recorded = self._folder().reader.events(start)
        older = [
            each for each in recorded if start <= each.time < min(end, edge) and each.identity not in known
        ]
        return sorted(older + recent, key=attrgetter("time"))

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        if start >= (edge := self._edge(self._store.minutes_s)):
            return self._store.requests(start, end)
        with self._folder().lock:
            # Whole hours are read, so that a window that moves on finds them in the cache.
            older = self._requests(max(start, 0) // 3600 * 3600, min(end, edge) // 3600 * 3600 + 3600)
        return Requests.joined(
            [older.between(start, min(end, edge)), self._store.requests(edge, max(end, edge))]
        )

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if at is None or at >= self._edge(FINE_FOR_S):
            return self._store.table(row_type, target, at)
        return self._folder().table(row_type, target, at)

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        if at is None or at >= self._edge(FINE_FOR_S):
            return self._store._stored_targets(at)
        return self._folder().targets(at) if at >= self.start() else []

    def _edge(self, kept_s: float) -> float:
        """From when on memory has all of what it keeps for so long."""
        return max(self._opened, self.now() - kept_s)

    def _families_edge(self) -> float:
        self._folder()  # The recorded families have to see the files that were written since.
        return self._edge(self._store.raw_s)

    def _joined(self, layout: SampleTable, target: str, recent: Series, start: float, end: float) -> Series:
        edge = self._edge(self._store.minutes_s if layout.per_minute else self._store.raw_s)
        end = min(end, edge, *recent.times[:1].tolist())
        # A range starts a little before its first sample, which is no reason to go to the disk.
        step_s = 60 if layout.per_minute else layout.group.period_s or self.origin.interval_s
        if end <= start or (len(recent) and recent.times[0] - start < step_s):
            return recent
        return join(
            recent.metrics, [self._folder().series(layout, target, recent.metrics, start, end), recent]
        )

    def _folder(self) -> _Folder:
        if not 0 <= self.now() - self._looked_at < _LOOK_EVERY_S:
            self._on_disk.reader.look_again()
            self._start = min(self._on_disk.start(self.catalog), self._store.start())
            self._thinned_before = self._on_disk.thinned_before(self.catalog)
            self._looked_at = self.now()
        return self._on_disk
