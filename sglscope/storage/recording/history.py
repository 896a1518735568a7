"""Reads a recording on demand as a History: behind a live store, or by itself."""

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
from sglscope.model.catalog import SERVER, Catalog, Group
from sglscope.model.notes import NOTE_REMOVED, without_removed
from sglscope.model.records import TABLES, Event, RowT, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Sample, Series, join, with_keys
from sglscope.storage import formats
from sglscope.storage.detail import KEPT_WHOLE
from sglscope.storage.families import Families
from sglscope.storage.formats import DamageError, Manifest
from sglscope.storage.history import FleetKeys, History, Origin, Steps
from sglscope.storage.memory import FINE_FOR_S, Store
from sglscope.storage.reader import Part
from sglscope.storage.recording.families import JoinedFamilies, RecordedFamilies
from sglscope.storage.recording.folder import FolderReader
from sglscope.storage.tables import SampleTable, between, just_after, sample_tables
from sglscope.storage.timeline import data_start

CACHED_VALUES = 16_000_000
_VALUES_AT_ONCE = CACHED_VALUES // 4

# A measurement needs most of these, and opening a file costs more than one of its columns does.
_COUNTS: tuple[str, ...] = ("scrape_span_s", "new_requests", "new_failures", "ttft_mean_s", "itl_mean_s")
_COUNTS += ("new_stream_errors", "new_failed_transfers")
_COUNTS += tuple(f"new_{kind}_tokens" for kind in ("prompt", "cached", "output", "first", "later"))
_COUNT_ROWS = {name: row for row, name in enumerate(_COUNTS)}

_MOST_NAMED_FILES = 5
_TABLE_OF = {row_type: formats.named_table(name) for name, row_type in TABLES.items()}
_LOOK_EVERY_S = 5

_Runs = dict[str, list[Series]]  # By target.


class RecordedHistory(History):
    """A store, with a recording for whatever is older than its memory. Any thread may read it."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._opened_at = store, store.now()
        self._reader, self._lock = FolderReader(folder.expanduser(), self._on_damage), threading.Lock()
        self._damaged: set[Path] = set()
        self._cache: dict[tuple[Part, tuple[str, ...]], tuple[_Runs, int]] = {}  # Least recently used first.
        self._cached_values = 0
        self._looked_at = self._start = self._thinned_before = -inf
        self._requests = lru_cache(2)(self._reader.requests)
        self._recorded_families = RecordedFamilies(self._reader, self._lock)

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
        self._folder()
        return JoinedFamilies(
            self._store.families, self._recorded_families, self._memory_start(self._store.raw_s)
        )

    @property
    def thinned_before(self) -> float:
        self._folder()
        return min(self._thinned_before, self._memory_start(self._store.raw_s))

    def now(self) -> float:
        return self._store.now()

    def start(self) -> float:
        self._folder()
        return self._start

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        if (found := self._store.latest(target, group, at)) or (at is None and self.origin.live):
            return found
        if (found := self._last_in_series(target, group, at)) is None:
            return None
        # Leave out the keys that the target had only at other times.
        keys = self.series(target, group.names, found.time, just_after(found.time)).keys
        return Sample(group, found.time, keys, with_keys(found, keys))

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        table = SampleTable(self.catalog.group_of[metrics[0]])
        return self._joined(table, target, self._store.series(target, metrics, start, end), start, end)

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        recent = self._store.minutes(target, group, columns, start, end)
        return self._joined(SampleTable(group, per_minute=True), target, recent, start, end)

    def fleet_series(self, metrics: tuple[str, ...], steps: Steps, keys: FleetKeys | None = None) -> Series:
        """Reads a long range in pieces that fit the cache, or each target would decode every file again."""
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

    def raw_start(self, target: str, group: Group) -> float:
        """This reads only file names, to be quick, so it gives the earliest sample of any target."""
        starts = (part.start for part in self._folder().parts(SampleTable(group).name))
        return min(self._store.raw_start(target, group), min(starts, default=inf))

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        recent = self._store.events(start, end)
        if start >= (edge := self._memory_start(self._store.minutes_s)):
            return recent
        known = {each.identity for each in recent}
        recorded = self._folder().events(start)
        older = [
            each for each in recorded if start <= each.time < min(end, edge) and each.identity not in known
        ]
        older = without_removed(older, recorded + self._store.note_removals())
        return sorted(older + recent, key=attrgetter("time"))

    def note_removals(self, start: float = -inf, end: float = inf) -> list[Event]:
        recorded = (each for each in self._folder().events(start) if each.kind == NOTE_REMOVED)
        return [each for each in recorded if start <= each.time < end] + self._store.note_removals(start, end)

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        if start >= (edge := self._memory_start(self._store.minutes_s)):
            return self._store.requests(start, end)
        self._folder()
        with self._lock:
            # Whole hours are read, so that a window that moves on finds them in the cache.
            older = self._requests(max(start, 0) // 3600 * 3600, min(end, edge) // 3600 * 3600 + 3600)
        return Requests.joined(
            [older.between(start, min(end, edge)), self._store.requests(edge, max(end, edge))]
        )

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if at is None or at >= self._memory_start(FINE_FOR_S):
            return self._store.table(row_type, target, at)
        rows = self._folder().state(_TABLE_OF[row_type], row_type, at)
        return [row for row in rows if target in (None, row.target)]

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        if at is None or at >= self._memory_start(FINE_FOR_S):
            return self._store._stored_targets(at)
        if at < self.start():
            return []
        # Samples can be older than the first record of their target.
        first = min((part.start for part in self._reader.parts(formats.TARGETS_TABLE)), default=at)
        return list(self._reader.state(formats.TARGETS_TABLE, TargetInfo, max(at, first)))

    def _memory_start(self, kept_s: float) -> float:
        """The earliest time for which memory is complete, for data that it keeps for `kept_s`."""
        return max(self._opened_at, self.now() - kept_s)

    def _joined(self, table: SampleTable, target: str, recent: Series, start: float, end: float) -> Series:
        """The recent samples, preceded by the recorded ones that memory no longer has."""
        edge = self._memory_start(self._store.minutes_s if table.per_minute else self._store.raw_s)
        end = min(end, just_after(edge), *recent.times[:1].tolist())
        # A range starts a little before its first sample, which is no reason to go to the disk.
        step_s = 60 if table.per_minute else table.group.period_s or self.origin.interval_s
        if end <= start or (len(recent) and recent.times[0] - start < step_s):
            return recent
        names, reader = recent.metrics, self._folder()
        scrapes = (
            (end - max(start, self._start)) / (SERVER.period_s or 1) * len(self._store._stored_targets(None))
        )
        counts_fit = scrapes * len(_COUNTS) <= _VALUES_AT_ONCE

        def runs_in(part: Part) -> list[Series]:
            if not (_COUNT_ROWS.keys() >= set(names) and counts_fit):
                return self._runs(table, part, names).get(target, [])
            rows, runs = [_COUNT_ROWS[name] for name in names], self._runs(table, part, _COUNTS)
            within = (between(run, start, end) for run in runs.get(target, ()))
            return [Series(names, run.times, run.keys, run.values[rows]) for run in within]

        with self._lock:
            files = reader.each(table.name, runs_in, start, end)
            older = join(names, [between(run, start, end) for runs in files for run in runs])
        if not (older.times[1:] > older.times[:-1]).all():
            # A merge can bring rows a second time, and a run with a wrong clock can bring them out of order.
            times, rows = np.unique(older.times, return_index=True)
            older = Series(names, times, older.keys, older.values[:, rows])
        return join(names, [older, recent])

    def _runs(self, table: SampleTable, part: Part, metrics: tuple[str, ...]) -> _Runs:
        if (entry := self._cache.pop((part, metrics), None)) is None:
            runs, by_target = self._reader.runs_in(table, part, metrics), defaultdict(list)
            for target, run in runs:
                by_target[target].append(run)
            entry = dict(by_target), sum(run.values.size + len(run) for _, run in runs)
            self._cached_values += entry[1]
            while self._cache and self._cached_values > CACHED_VALUES:
                self._cached_values -= self._cache.pop(next(iter(self._cache)))[1]
        self._cache[part, metrics] = entry
        return entry[0]

    def _folder(self) -> FolderReader:
        """The reader, with a listing of the files that is at most a few seconds old by the store's clock."""
        if not 0 <= self.now() - self._looked_at < _LOOK_EVERY_S:
            if self._looked_at > -inf:
                self._reader.look_again()
            firsts, thinned_before = {False: inf, True: inf}, -inf
            for table in sample_tables(self.catalog):
                for part in self._reader.parts(table.name):
                    firsts[table.per_minute] = min(firsts[table.per_minute], part.start)
                    if part.is_thin and not table.per_minute and table.group not in KEPT_WHOLE:
                        thinned_before = max(thinned_before, part.end)
            self._start = min(data_start(firsts[False], firsts[True]), self._store.start())
            self._thinned_before, self._looked_at = thinned_before, self.now()
        return self._reader

    def _on_damage(self, part: Part, error: DamageError) -> None:
        if part.path not in self._damaged and len(self._damaged) < _MOST_NAMED_FILES:
            self._store.set_problem(f"damage in {part.path}", part.problem(error))
        self._damaged.add(part.path)
        if (count := len(self._damaged)) > _MOST_NAMED_FILES:
            self._store.set_problem("damage", f"In all, {count:,} files are damaged and were skipped.")


class Recording(RecordedHistory):
    """A recording as it was when it was opened. Its store holds only the events and the last state."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(store := manifest.empty_store(folder.resolve().name), folder)
        reader, raw_tables = self._reader, [SampleTable(group) for group in store.catalog.groups.values()]
        # What lies in the future and after the last write comes from an earlier run with a wrong clock.
        writes = reader.parts(formats.TARGETS_TABLE)
        horizon = max([clock.now(), *(part.end for part in writes[-1:])]) + formats.LONGEST_FLUSH_S
        parts = [part for table in raw_tables for part in reader.parts(table.name)] or writes
        ends = [part.end for part in parts if part.start <= horizon]
        ends += [part.end for part in reader.parts(formats.EVENTS_TABLE) if part.end <= horizon]
        self._opened_at = end = max(ends, default=0.0)
        reader.load_records(store, end, horizon)
        self._raw_starts: dict[Group, dict[str, float]] = defaultdict(dict)
        self._unread_spans = {table.group: reader.spans(table) for table in raw_tables}
        self._folder()

    @property
    def families(self) -> Families:
        return self._recorded_families

    def raw_start(self, target: str, group: Group) -> float:
        with self._lock:
            starts = self._raw_starts[group]
            while target not in starts and (span := next(self._unread_spans[group], None)):
                starts.setdefault(span[0], span[1])
            return starts.get(target, inf)

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        return self._store.events(start, end)

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        with self._lock:
            return self._requests(start, end)
