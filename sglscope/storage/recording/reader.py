"""Reads a recording as a History, even while a writer merges and expires its files."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sglscope.model.catalog import BUILT_IN, Group
from sglscope.model.messages import message
from sglscope.model.records import TABLES, Event, Row, RowT, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Sample, Series, join, with_keys
from sglscope.storage import formats, tables
from sglscope.storage.formats import DamageError, Manifest, SizeLimit, as_damage, times_in
from sglscope.storage.memory import Store
from sglscope.storage.recording.families import RecordedFamilies
from sglscope.storage.requests import RequestLog
from sglscope.storage.tables import Layout, RecordT, just_after, layouts_of, records_from_table
from sglscope.storage.timeline import ChunkedSeries

MANIFEST_NAME = "sglscope-recording.json"

_PART_NAME = re.compile(rf"v{formats.VERSION}_(\d{{10}})-(\d{{10}})_(\d{{1,18}})-(\d{{1,18}})\.parquet")
T = TypeVar("T")
_DEPARTED = {"state": "departed", "detail": message("not-recorded"), "failed_polls": 0, "aggregate": {}}
_MOST_NAMED_FILES = 5
CACHED_VALUES = 64_000_000  # enough for the longest window that charts draw from raw samples, at 64 ranks


class Part(NamedTuple):
    """One file of a table. It holds writes `first` to `last`, and rows from `start` to `end` inclusive."""

    path: Path
    first: int
    last: int
    start: float
    end: float

    @classmethod
    def named(cls, folder: Path, first: int, last: int, start: float, end: float) -> Self:
        start_us, end_us = formats.microseconds([start, end]).tolist()
        name = f"v{formats.VERSION}_{first:010}-{last:010}_{start_us}-{end_us}.parquet"
        return cls(folder / name, first, last, start_us / 1e6, end_us / 1e6)

    @property
    def writes(self) -> int:
        return self.last - self.first + 1

    def data(self) -> bytes:
        """FileNotFoundError means that the writer has since merged or expired it."""
        try:
            SizeLimit().spend(self.path.stat().st_size)
            return self.path.read_bytes()
        except FileNotFoundError:
            raise
        except OSError as error:
            raise DamageError(f"the system reports: {error.strerror}") from None

    def read(self, columns: Collection[str] | None = None) -> pa.Table:
        return formats.decode_parquet(self.data(), SizeLimit(), columns)

    def problem(self, error: DamageError) -> str:
        return f"{self.path} is damaged and was skipped: {error}. Delete it; the other files do not need it."


def list_parts(folder: Path) -> tuple[list[Part], list[Part]]:
    """A table's files in the order of writing, and those that a merged file has replaced."""
    names = _names(folder)
    while (again := _names(folder)) != names:  # one listing can miss both sides of a merge
        names = again
    found = [
        Part(folder / match[0], int(match[1]), int(match[2]), int(match[3]) / 1e6, int(match[4]) / 1e6)
        for match in map(_PART_NAME.fullmatch, names)
        if match
    ]
    current: list[Part] = []
    replaced: list[Part] = []
    for part in sorted(found, key=lambda part: (part.first, -part.last)):
        (replaced if current and part.last <= current[-1].last else current).append(part)
    return current, replaced


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208 - thousands of Path objects would be the main cost
    except (FileNotFoundError, NotADirectoryError):
        return set()


def read_manifest(folder: Path) -> Manifest | None:
    try:
        with (folder / MANIFEST_NAME).open("rb") as file:
            data = file.read(formats.MANIFEST_BYTES)
    except FileNotFoundError:
        return None
    return formats.decode_manifest(data, "recording", str(folder))


class FolderReader:
    """Reads a recording's tables. A damaged file is reported and skipped."""

    def __init__(self, folder: Path, on_damage: Callable[[Part, DamageError], None]) -> None:
        self._folder, self._on_damage = folder, on_damage
        self._listings: dict[str, list[Part]] = {}
        self._read_cached = lru_cache(len(TABLES) + 1)(Part.read)

    def parts(self, table: str) -> list[Part]:
        if table not in self._listings:
            self._listings[table], _ = list_parts(self._folder / table)
        return self._listings[table]

    def each(
        self, table: str, read: Callable[[Part], T], start: float = -inf, end: float = inf
    ) -> Iterator[T]:
        """`read` of each sound file that overlaps the range. After a merge, rows can come a second time."""
        done = -1
        while True:
            for part in self.parts(table):
                if part.last <= done or part.end < start or part.start >= end:
                    continue
                try:
                    yield read(part)
                except DamageError as error:
                    self._on_damage(part, error)
                except FileNotFoundError:
                    if self._is_gone(table, part):
                        break
                done = part.last
            else:
                return

    def _is_gone(self, table: str, part: Part) -> bool:
        """List the files again. A broken symbolic link cannot be opened either, but stays in the list."""
        self._listings[table], _ = list_parts(self._folder / table)
        return part not in self._listings[table]

    def runs(self, layout: Layout, start: float = -inf, end: float = inf) -> Iterator[tuple[str, Series]]:
        """Whole files, so some rows can lie outside the range."""
        for runs in self.each(layout.name, lambda part: runs_in(layout, part), start, end):
            yield from runs

    def spans(self, layout: Layout, start: float = -inf) -> Iterator[tuple[str, float, float]]:
        """File by file, each target's first and last time."""

        def read(part: Part) -> list[tuple[str, float, float]]:
            table = part.read(("time", "target"))
            with as_damage():
                times, rows = times_in(table), formats.rows_by_value(table["target"])
            return [(name, float(times[own].min()), float(times[own].max())) for name, own in rows.items()]

        for spans in self.each(layout.name, read, start):
            yield from spans

    def events(self, start: float = -inf) -> list[Event]:
        def read(part: Part) -> tuple[int, list[Event]]:
            return part.first, records_from_table(Event, part.read())

        by_write: dict[int, list[Event]] = {}
        for first, events in self.each(formats.EVENTS_TABLE, read, start):
            by_write = {write: earlier for write, earlier in by_write.items() if write < first}
            by_write[first] = events
        return [event for events in by_write.values() for event in events]

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        def read(part: Part) -> tuple[int, Requests]:
            return part.first, Requests.joined([tables.requests_from_table(part.read())]).between(start, end)

        while True:
            kept, done = RequestLog(), -1
            for first, requests in self.each(formats.REQUESTS_TABLE, read, start, end):
                if first <= done:  # A merge brings rows a second time, and sums cannot be taken back.
                    break
                kept.add(requests)
                done = first
            else:
                return kept.read()

    def targets(self) -> list[TargetInfo]:
        """The last record of every target. One that is missing from the last write has departed."""

        def read(part: Part) -> list[tuple[TargetInfo, float]]:
            table = part.read()
            with as_damage():
                last_rows = [rows[-1] for rows in formats.rows_by_value(table["name"]).values()]
                table = table.take(pa.array(last_rows, pa.int64()))
                return list(zip(records_from_table(TargetInfo, table), times_in(table), strict=True))

        found = self.each(formats.TARGETS_TABLE, read)
        latest = {info.name: (info, time) for infos in found for info, time in infos}.values()
        last = max((time for _, time in latest), default=inf)
        return [info if time == last else replace(info, **_DEPARTED) for info, time in latest]

    def state(self, table: str, record_type: type[RecordT], at: float = inf) -> list[RecordT]:
        """The rows that were last written to a table of states by that time."""

        def read(part: Part) -> list[RecordT]:
            rows = self._read_cached(part)
            with as_damage():
                times = times_in(rows)
                rows = rows.filter(
                    times == (part.end if part.end <= at else times[times <= at].max(initial=-inf))
                )
                # A row with nothing but a time stands for an empty state.
                rows = rows.filter(rows[record_type.__struct_fields__[0]].is_valid())
            return records_from_table(record_type, rows)

        for part in reversed([part for part in self.parts(table) if part.start <= at]):
            # The last file that is sound will do. After a merge, the one that replaced it is read.
            if states := list(self.each(table, read, part.end, just_after(min(at, part.end)))):
                return states[-1]
        return []

    def rows(self, name: str, targets: Collection[str], at: float = inf) -> dict[str, list[Row]]:
        """The state of a named table, by target."""
        by_target = defaultdict(list)
        for row in self.state(formats.named_table(name), TABLES[name], at):
            if row.target in targets:
                by_target[row.target].append(row)
        return dict(by_target)


def runs_in(layout: Layout, part: Part) -> list[tuple[str, Series]]:
    return list(tables.samples_from_table(layout, part.read(layout.columns), SizeLimit()))


class Recording(Store):
    """A recording as it was when it was opened. Raw samples are read on demand, and the rest at once."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        title = folder.resolve().name
        super().__init__(manifest.origin(title), inf, inf, catalog=BUILT_IN.including(*manifest.groups))
        raw_layouts = [Layout(group) for group in self.catalog.groups.values()]
        self._damaged: set[Path] = set()
        self._reader = reader = FolderReader(folder, self._on_damage)
        self._reading = threading.Lock()
        self._state: Callable[..., list[Any]] = lru_cache(len(TABLES) + 1)(reader.state)
        self._families = RecordedFamilies(reader, self._reading)
        self._requests = lru_cache(2)(reader.requests)
        self._cache: dict[Part, tuple[dict[str, ChunkedSeries], int]] = {}  # the least recently used first
        self._raw_starts: dict[Group, dict[str, float]] = defaultdict(dict)
        self._unseen_spans = {layout.group: reader.spans(layout) for layout in raw_layouts}

        raw = [part for layout in raw_layouts for part in reader.parts(layout.name)]
        end = max((part.end for part in raw or reader.parts(formats.TARGETS_TABLE)), default=0.0)
        self._first_raw = min((part.start for part in raw), default=end)
        for info in reader.targets():
            self.put_target(info)
        for event in reader.events():
            self.add_event(event)
            end = max(end, event.time)
        self.clock = lambda: end
        for name, row_type in TABLES.items():
            for target, rows in reader.rows(name, self._targets).items():
                self.put_rows(row_type, target, rows)
        for layout in layouts_of(self.catalog):
            for target, run in reader.runs(layout) if layout.per_minute else ():
                layout.load(self, target, run)

    def start(self) -> float:
        first_minute = super().start()
        return first_minute if first_minute + 60 <= self._first_raw else self._first_raw

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        layout, names = Layout(self.catalog.group_of[metrics[0]]), tuple(metrics)
        end = min(end, just_after(self.now()))
        with self._reading:
            files = self._reader.each(layout.name, lambda part: self._cached_series(layout, part), start, end)
            found = join(names, [file[target].read(names, start, end) for file in files if target in file])
        # A merge can bring rows a second time, and a clock that was set back can bring them out of order.
        times, rows = np.unique(found.times, return_index=True)
        if np.array_equal(times, found.times):
            return found
        return Series(names, times, found.keys, found.values[:, rows])

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        """Leaves out the keys that the target had only at other times."""
        if (sample := super().latest(target, group, at)) is None:
            return None
        keys = Layout(group).outline(self, target, sample.time, just_after(sample.time)).keys
        return Sample(group, sample.time, keys, with_keys(sample, keys))

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        with self._reading:
            return self._requests(start, end)

    def raw_start(self, target: str, group: Group) -> float:
        with self._reading:
            starts = self._raw_starts[group]
            while target not in starts and (span := next(self._unseen_spans[group], None)):
                starts.setdefault(span[0], span[1])
            return starts.get(target, inf)

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if at is None or at >= self.now():
            return super().table(row_type, target)
        name = next(name for name, kind in TABLES.items() if kind is row_type)
        rows = self._state(formats.named_table(name), row_type, at)
        return [row for row in rows if target in (None, row.target)]

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        if at is None or at >= self.now():
            return super()._stored_targets(None)
        first = min((part.start for part in self._reader.parts(formats.TARGETS_TABLE)), default=at)
        return self._state(formats.TARGETS_TABLE, TargetInfo, max(at, first))

    def _cached_series(self, layout: Layout, part: Part) -> dict[str, ChunkedSeries]:
        self._cache[part] = self._cache.pop(part) if part in self._cache else _decode(layout, part)
        while len(self._cache) > 1 and sum(size for _, size in self._cache.values()) > CACHED_VALUES:
            del self._cache[next(iter(self._cache))]
        return self._cache[part][0]

    def _on_damage(self, part: Part, error: DamageError) -> None:
        self._damaged.add(part.path)
        if len(self._damaged) <= _MOST_NAMED_FILES:
            self.set_problem(f"damage in {part.path}", part.problem(error))
        else:
            self.set_problem("damage", f"In all, {len(self._damaged):,} files are damaged and were skipped.")


def _decode(layout: Layout, part: Part) -> tuple[dict[str, ChunkedSeries], int]:
    by_target: dict[str, ChunkedSeries] = defaultdict(lambda: ChunkedSeries(layout.metrics))
    runs = runs_in(layout, part)
    for target, run in runs:
        by_target[target].extend(run)
    return dict(by_target), sum(run.values.size for _, run in runs)
