"""Reads the families of a recording on demand, since all of a week's would not fit in memory."""

import threading
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial
from itertools import chain

from sglscope.model.families import VALUE, Family
from sglscope.model.samples import Series, join
from sglscope.storage.families import Families, FamilyStore
from sglscope.storage.family_tables import FamilyRow, families_from_table, families_in
from sglscope.storage.formats import FAMILIES_TABLE, as_damage, times_in
from sglscope.storage.reader import Part, TableReader

_CACHED_FAMILIES, _CACHED_FILES = 16, 2048


class RecordedFamilies(Families):
    """The families in a recording's folder. The last few that were asked for are kept."""

    def __init__(self, reader: TableReader, reading: threading.Lock) -> None:
        self._reader, self._reading = reader, reading
        self._family = lru_cache(_CACHED_FAMILIES)(self._load_family)
        self._rows_of = lru_cache(_CACHED_FILES)(_rows_of)

    def declared(self) -> dict[str, Family]:
        return self._recorded

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        parts = self._reader.parts(FAMILIES_TABLE)
        inside = [part for part in parts if start <= part.end and part.start < end]
        # Whole files are read, so that a window that moves a little finds them in the cache.
        span = min((each.start for each in inside), default=0), max((each.end for each in inside), default=0)
        return self._family(name, *span).read(name, targets, start, end)

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        return self._load(partial(_rows_between, start, end), start, end).each(targets, start, end)

    @cached_property
    def _recorded(self) -> dict[str, Family]:
        with self._reading:
            parts = self._reader.each(
                FAMILIES_TABLE, lambda part: families_in(self._reader.read(part, ("name", "kind", "help")))
            )
            return {family.name: family for found in parts for family in found}

    def _load_family(self, name: str, first: float, last: float) -> FamilyStore:
        return self._load(partial(self._rows_of, name), first, last + 1e-6)

    def _load(self, read: Callable[[Part], list[FamilyRow]], start: float, end: float) -> FamilyStore:
        store = FamilyStore()
        with self._reading:
            for row in chain.from_iterable(self._reader.each(FAMILIES_TABLE, read, start, end)):
                store.extend(*row)
        return store


def _rows_of(name: str, part: Part) -> list[FamilyRow]:
    return list(families_from_table(part.read(), name))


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
