"""Reads a recording's files, even while a writer merges, thins and expires them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sglscope.model.messages import message
from sglscope.model.records import TABLES, Event, Row, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Floats, Series
from sglscope.storage import formats, tables
from sglscope.storage.formats import DamageError, Manifest, SizeLimit, as_damage, times_in
from sglscope.storage.requests import RequestLog
from sglscope.storage.tables import RecordT, SampleTable, just_after, records_from_table

MANIFEST_NAME = "sglscope-recording.json"

_PART_NAME = re.compile(
    rf"v{formats.VERSION}_(\d{{10}})-(\d{{10}})_(\d{{1,18}})-(\d{{1,18}})(_thin)?\.parquet"
)
T = TypeVar("T")
_CACHED_FILES = 64
_DEPARTED = {"state": "departed", "detail": message("not-recorded"), "failed_polls": 0, "aggregate": {}}


class Part(NamedTuple):
    """One file of a table. It holds writes `first` to `last`, and rows from `start` to `end` inclusive."""

    path: Path
    first: int
    last: int
    start: float
    end: float
    is_thin: bool = False

    @classmethod
    def named(
        cls, folder: Path, first: int, last: int, start: float, end: float, is_thin: bool = False
    ) -> Self:
        start_us, end_us = formats.microseconds([start, end]).tolist()
        name = f"v{formats.VERSION}_{first:010}-{last:010}_{start_us}-{end_us}{'_thin' * is_thin}.parquet"
        return cls(folder / name, first, last, start_us / 1e6, end_us / 1e6, is_thin)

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

    def read(
        self,
        columns: Collection[str] | None = None,
        rows: Sequence[int] | None = None,
        coded: Collection[str] = (),
    ) -> pa.Table:
        return formats.decode_parquet(self.data(), SizeLimit(), columns, rows, coded)

    def problem(self, error: DamageError) -> str:
        return f"{self.path} is damaged and was skipped: {error}. Delete it; the other files do not need it."


def list_parts(folder: Path) -> tuple[list[Part], list[Part]]:
    """A table's files in the order of writing, and those that a merged or thinned file has replaced."""
    names = _names(folder)
    while (again := _names(folder)) != names:  # one listing can miss both sides of a merge
        names = again
    found = [
        Part(
            folder / match[0],
            int(match[1]),
            int(match[2]),
            int(match[3]) / 1e6,
            int(match[4]) / 1e6,
            bool(match[5]),
        )
        for match in map(_PART_NAME.fullmatch, names)
        if match
    ]
    current: list[Part] = []
    replaced: list[Part] = []
    for part in sorted(found, key=lambda part: (part.first, -part.last, not part.is_thin)):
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
        self._times_in = lru_cache(_CACHED_FILES)(_times_in)
        self._state_in = lru_cache(_CACHED_FILES)(_state_in)
        self._events_in = lru_cache(_CACHED_FILES)(_events_in)

    def parts(self, table: str) -> list[Part]:
        if (parts := self._listings.get(table)) is None:
            parts = self._listings[table] = list_parts(self._folder / table)[0]
        return parts

    def look_again(self) -> None:
        """See the files that have been written since."""
        self._listings = {}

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
        self._listings.pop(table, None)
        return part not in self.parts(table)

    def runs(
        self, layout: SampleTable, start: float = -inf, end: float = inf
    ) -> Iterator[tuple[str, Series]]:
        """Whole files, so some rows can lie outside the range."""
        for runs in self.each(layout.name, lambda part: runs_in(layout, part), start, end):
            yield from runs

    def spans(self, layout: SampleTable, start: float = -inf) -> Iterator[tuple[str, float, float]]:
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
            return part.first, self._events_in(part)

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

    def targets(self, at: float = inf) -> list[TargetInfo]:
        """Each target's last record by that time. One that the last write lacks has departed."""

        def read(part: Part) -> list[tuple[TargetInfo, float]]:
            with as_damage():
                by_name = formats.rows_by_value(part.read(["name"], coded=["name"])["name"])
                order[:0] = by_name
                if not (rows := [int(own[-1]) for name, own in by_name.items() if name not in found]):
                    return []
                table = part.read(rows=rows)
                return list(zip(records_from_table(TargetInfo, table), times_in(table), strict=True))

        # From the newest file back, so that most of them need only their names read.
        found: dict[str, tuple[TargetInfo, float]] = {}
        order: list[str] = []
        for part in reversed([part for part in self.parts(formats.TARGETS_TABLE) if part.start <= at]):
            for infos in self.each(formats.TARGETS_TABLE, read, part.end, just_after(part.end)):
                found |= {info.name: (info, time) for info, time in infos}
        latest = [found[name] for name in dict.fromkeys(order) if name in found]
        last = max((time for _, time in latest), default=inf)
        return [info if time == last else replace(info, **_DEPARTED) for info, time in latest]

    def state(self, table: str, record_type: type[RecordT], at: float = inf) -> list[RecordT]:
        """The rows that were last written to a table of states by that time."""

        def read(part: Part) -> list[RecordT]:
            times = self._times_in(part)
            time = part.end if part.end <= at else times[times <= at].max(initial=-inf)
            return cast("list[RecordT]", self._state_in(part, record_type, float(time)))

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


def _times_in(part: Part) -> Floats:
    table = part.read(["time"])
    with as_damage():
        return np.unique(times_in(table))


def _state_in(part: Part, record_type: type[Any], time: float) -> list[Any]:
    with as_damage():
        rows = part.read(rows=np.flatnonzero(times_in(part.read(["time"])) == time).tolist())
        # A row with nothing but a time stands for an empty state.
        rows = rows.filter(rows[record_type.__struct_fields__[0]].is_valid())
    return records_from_table(record_type, rows)


def _events_in(part: Part) -> list[Event]:
    return records_from_table(Event, part.read())


def runs_in(
    layout: SampleTable, part: Part, metrics: tuple[str, ...] | None = None
) -> list[tuple[str, Series]]:
    metrics = metrics or layout.metrics
    return list(
        tables.samples_from_table(
            layout, part.read((*layout.index, *metrics), coded=["target"]), SizeLimit(), metrics
        )
    )
