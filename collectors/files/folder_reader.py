"""Reads a recording's tables, also while a writer merges and expires their files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from math import inf
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from msgspec.structs import replace

from sglscope.collectors.files import formats, parquet, record_tables, sample_tables
from sglscope.collectors.files.folder import Part, list_parts
from sglscope.collectors.files.formats import DamageError
from sglscope.collectors.files.layouts import Layout
from sglscope.collectors.series.records import TABLES, Event, Row, TargetInfo
from sglscope.collectors.series.samples import Series

T = TypeVar("T")

_DEPARTED = {"state": "departed", "detail": "No longer watched.", "failed_polls": 0, "aggregate": {}}


class FolderReader:
    def __init__(self, folder: Path, on_damage: Callable[[Part, DamageError], None]) -> None:
        self._folder, self._on_damage = folder, on_damage
        self._listings: dict[str, list[Part]] = {}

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
        """A link that leads nowhere is still listed."""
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
            with parquet.as_damage():
                times, rows = parquet.times_in(table), parquet.rows_by_value(table["target"])
            return [(name, float(times[own].min()), float(times[own].max())) for name, own in rows.items()]

        for spans in self.each(layout.name, read, start):
            yield from spans

    def events(self, start: float = -inf) -> list[Event]:
        def read(part: Part) -> tuple[int, list[Event]]:
            return part.first, record_tables.from_table(Event, part.read())

        by_write: dict[int, list[Event]] = {}
        for first, events in self.each(formats.EVENTS_TABLE, read, start):
            by_write = {write: earlier for write, earlier in by_write.items() if write < first}
            by_write[first] = events
        return [event for events in by_write.values() for event in events]

    def targets(self) -> list[TargetInfo]:
        """The last word on every target that was recorded. One that the last write lacks has departed."""

        def read(part: Part) -> list[tuple[TargetInfo, float]]:
            table = part.read()
            with parquet.as_damage():
                last_rows = [rows[-1] for rows in parquet.rows_by_value(table["name"]).values()]
                table = table.take(pa.array(last_rows, pa.int64()))
                return list(
                    zip(record_tables.from_table(TargetInfo, table), parquet.times_in(table), strict=True)
                )

        found = self.each(formats.TARGETS_TABLE, read)
        words = {info.name: (info, time) for infos in found for info, time in infos}.values()
        last = max((time for _, time in words), default=inf)
        return [info if time == last else replace(info, **_DEPARTED) for info, time in words]

    def rows(self, name: str, targets: Collection[str]) -> dict[str, list[Row]]:
        """The last state of a named table, by target."""

        def read(part: Part) -> list[Row]:
            table = part.read()
            with parquet.as_damage():
                last = table.filter(parquet.times_in(table) == part.end)
            return record_tables.from_table(TABLES[name], last)

        table = formats.named_table(name)
        by_target = defaultdict(list)
        for part in reversed(self.parts(table)):  # the first that is sound will do
            if states := list(self.each(table, read, part.end)):
                for row in states[-1]:
                    if row.target in targets:
                        by_target[row.target].append(row)
                break
        return dict(by_target)


def runs_in(layout: Layout, part: Part) -> list[tuple[str, Series]]:
    return list(sample_tables.from_table(layout, part.read(layout.columns), parquet.Allowance()))
