"""Reads the tables of a recording or a snapshot. Only the way to their files differs."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sglscope.model.messages import message
from sglscope.model.records import TABLES, Event, Row, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Floats, Series
from sglscope.storage import formats, tables, upgrades
from sglscope.storage.formats import DamageError, SizeLimit, as_damage, times_in
from sglscope.storage.memory import Store
from sglscope.storage.requests import RequestLog
from sglscope.storage.tables import RecordT, SampleTable, just_after, records_from_table

T = TypeVar("T")
_CACHED_FILES = 64
_DEPARTED = {"state": "departed", "detail": message("not-recorded"), "failed_polls": 0, "aggregate": {}}


class Part(NamedTuple):
    """One file of a table, with the writes `first` to `last` and rows from `start` to `end` inclusive."""

    path: Path
    first: int
    last: int
    start: float
    end: float
    is_thin: bool = False

    @property
    def writes(self) -> int:
        return self.last - self.first + 1

    def open(self) -> pa.NativeFile:
        """Raises FileNotFoundError if the writer has merged or deleted the file since it was listed."""
        try:
            SizeLimit().spend(self.path.stat().st_size)
            return pa.OSFile(os.fsencode(self.path))
        except FileNotFoundError:
            raise
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "it is not a file"
            raise DamageError(f"the system reports: {cause}") from None

    def data(self) -> bytes:
        with self.open() as file, as_damage():
            return bytes(file.read())

    def read(self) -> pa.Table:
        return formats.decode_parquet(self.data(), SizeLimit())

    def problem(self, error: DamageError) -> str:
        return f"{self.path} is damaged and was skipped: {error}. Delete it; the other files do not need it."


class TableReader(ABC):
    """Reads tables that consist of Parquet files. A damaged file is passed to `on_damage`, and skipped."""

    def __init__(self, on_damage: Callable[[Part, DamageError], None]) -> None:
        self._on_damage = on_damage
        self._times_in = lru_cache(_CACHED_FILES)(self._read_times)
        self._state_in = lru_cache(_CACHED_FILES)(self._read_state)
        self._events_in = lru_cache(_CACHED_FILES)(self._read_events)

    @abstractmethod
    def parts(self, table: str, refresh: bool = False) -> list[Part]:
        """A table's files, in the order of writing."""

    def size_limit(self) -> SizeLimit:
        return SizeLimit()

    def read(
        self,
        part: Part,
        columns: Collection[str] | None = None,
        rows: Sequence[int] | None = None,
        coded: Collection[str] = (),
    ) -> pa.Table:
        """See `formats.decode_parquet`."""
        with part.open() as file:
            return formats.decode_parquet(file, self.size_limit(), columns, rows, coded)

    def load_records(self, store: Store, end: float, until: float = inf) -> None:
        """Stop an empty store's clock at `end`, and give it the events and the last state up to `until`."""
        store.clock, infos = lambda: end, self.targets(until)
        for info in infos:
            store.put_target(info)
        for event in self.events():
            if event.time <= until:
                store.add_event(event)
        for name, row_type in TABLES.items():
            for target, rows in self.rows(name, {info.name for info in infos}, until).items():
                store.put_rows(row_type, target, rows)

    def each(
        self, table: str, read: Callable[[Part], T], start: float = -inf, end: float = inf
    ) -> Iterator[T]:
        """Apply `read` to each file that overlaps the range. A merge meanwhile can repeat rows."""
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
                    # A broken symbolic link cannot be opened either, but stays in the listing.
                    if part not in self.parts(table, refresh=True):
                        break
                done = part.last
            else:
                return

    def runs(
        self, layout: SampleTable, start: float = -inf, end: float = inf
    ) -> Iterator[tuple[str, Series]]:
        """Each target's samples. Whole files are read, so some can lie outside the range."""
        for runs in self.each(
            layout.name, lambda part: self.runs_in(layout, part, layout.metrics), start, end
        ):
            yield from runs

    def runs_in(self, layout: SampleTable, part: Part, metrics: tuple[str, ...]) -> list[tuple[str, Series]]:
        rows = self.read(part, (*layout.index, *upgrades.columns_needed(metrics)), coded=["target"])
        return list(
            tables.samples_from_table(layout, upgrades.upgrade_samples(rows), self.size_limit(), metrics)
        )

    def spans(self, layout: SampleTable, start: float = -inf) -> Iterator[tuple[str, float, float]]:
        """Each target's first and last time in each file."""

        def read(part: Part) -> list[tuple[str, float, float]]:
            table = self.read(part, ("time", "target"))
            with as_damage():
                times, rows = times_in(table), formats.rows_by_value(table["target"])
            return [(name, float(times[at].min()), float(times[at].max())) for name, at in rows.items()]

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
            return part.first, Requests.joined([tables.requests_from_table(self.read(part))]).between(
                start, end
            )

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
                by_name = formats.rows_by_value(self.read(part, ["name"], coded=["name"])["name"])
                order[:0] = by_name
                if not (rows := [int(at[-1]) for name, at in by_name.items() if name not in found]):
                    return []
                table = self.read(part, rows=rows)
                return list(zip(records_from_table(TargetInfo, table), times_in(table), strict=True))

        # The newest file comes first, so that only the column of names is read of most others.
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
            # Take the newest undamaged file. If it has just been merged, its replacement is read.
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

    def _read_times(self, part: Part) -> Floats:
        with as_damage():
            return np.unique(times_in(self.read(part, ["time"])))

    def _read_state(self, part: Part, record_type: type[Any], time: float) -> list[Any]:
        with as_damage():
            rows = self.read(part, rows=np.flatnonzero(times_in(self.read(part, ["time"])) == time).tolist())
            # A row with nothing but a time stands for an empty state.
            rows = rows.filter(rows[record_type.__struct_fields__[0]].is_valid())
        return records_from_table(record_type, rows)

    def _read_events(self, part: Part) -> list[Event]:
        return records_from_table(Event, self.read(part))
