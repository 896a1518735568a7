"""Reads the families of a recording on demand, since all of a week's would not fit in memory."""

import threading
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from sglscope.model.families import VALUE, Family
from sglscope.model.samples import Series, join
from sglscope.storage.families import Families, FamilyStore
from sglscope.storage.family_tables import FamilyRow, families_from_table, families_in
from sglscope.storage.formats import FAMILIES_TABLE, as_damage, rows_by_value, times_in
from sglscope.storage.reader import Part, TableReader
from sglscope.storage.tables import between, just_after

_CACHED_FILES = 2048  # Each family counts as a file of its own.


class RecordedFamilies(Families):
    """The families in a recording's folder. The last few that were asked for are kept."""

    def __init__(self, reader: TableReader, reading: threading.Lock) -> None:
        self._reader, self._reading = reader, reading
        self._rows_of = lru_cache(_CACHED_FILES)(partial(_rows_of, reader))

    def declared(self) -> dict[str, Family]:
        return self._recorded

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        runs: dict[str, list[Series]] = {target: [] for target in targets}
        for target, _, series in self._rows(partial(self._rows_of, name), start, end):
            if (earlier := runs.get(target)) is not None:
                # A merge can bring scrapes a second time.
                first = just_after(earlier[-1].times[-1]) if earlier else start
                earlier += filter(len, [between(series, first, end)])
        return {target: join((VALUE,), parts) for target, parts in runs.items() if parts}

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        store = FamilyStore()
        for row in self._rows(partial(_rows_between, start, end), start, end):
            store.extend(*row)
        return store.each(targets, start, end)

    @cached_property
    def _recorded(self) -> dict[str, Family]:
        found: dict[str, Family] = {}

        def add_new(part: Part) -> None:
            names = _names_in(self._reader, part)
            if rows := [int(rows[0]) for name, rows in names.items() if name not in found]:
                table = self._reader.read(part, ("name", "kind", "help"), rows)
                found.update((family.name, family) for family in families_in(table))

        with self._reading:
            list(self._reader.each(FAMILIES_TABLE, add_new))
        return found

    def _rows(self, read: Callable[[Part], list[FamilyRow]], start: float, end: float) -> Iterator[FamilyRow]:
        with self._reading:
            for rows in self._reader.each(FAMILIES_TABLE, read, start, end):
                yield from rows


def _names_in(reader: TableReader, part: Part) -> dict[str, NDArray[np.intp]]:
    with as_damage():
        return rows_by_value(reader.read(part, ["name"], coded=["name"])["name"])


def _rows_of(reader: TableReader, name: str, part: Part) -> list[FamilyRow]:
    rows = _names_in(reader, part).get(name)
    return [] if rows is None else list(families_from_table(reader.read(part, rows=rows.tolist())))


def _rows_between(start: float, end: float, part: Part) -> list[FamilyRow]:
    table = part.read()
    with as_damage():
        scrapes = table["times"].combine_chunks()
        lasts = scrapes.values.to_numpy()[scrapes.offsets.to_numpy()[1:] - 1]
        table = table.filter((times_in(table) < end) & (lasts >= start))
    return list(families_from_table(table))


class JoinedFamilies(Families):
    """The families in memory from the time `edge` on, and those of a recording before it."""

    def __init__(self, recent: Families, recorded: Families, edge: float) -> None:
        self._recent, self._recorded, self._edge = recent, recorded, edge

    def declared(self) -> dict[str, Family]:
        return self._recent.declared()

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        if start >= (edge := self._edge):
            return self._recent.read(name, targets, start, end)
        sides = (
            self._recorded.read(name, targets, start, min(end, edge)),
            self._recent.read(name, targets, edge, end),
        )
        found = {target: [side[target] for side in sides if target in side] for target in targets}
        return {target: join((VALUE,), parts) for target, parts in found.items() if parts}

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        if start < (edge := self._edge):
            yield from self._recorded.each(targets, start, min(end, edge))
        yield from self._recent.each(targets, max(start, edge), end)

    def kept_since(self, name: str) -> float | None:
        return self._recent.kept_since(name)

    def cut_at(self, name: str) -> int | None:
        return self._recent.cut_at(name)
