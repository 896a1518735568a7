"""Reads the families of a recording on demand, since all of a week's would not fit in memory."""

import threading
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial
from math import inf

from sglscope.model.families import VALUE, Family
from sglscope.model.samples import Series, join
from sglscope.storage.families import Families, FamilyStore
from sglscope.storage.family_tables import FamilyRow, families_from_table, families_in
from sglscope.storage.formats import FAMILIES_TABLE
from sglscope.storage.recording.reader import FolderReader, Part

_CACHED_FAMILIES = 16


class RecordedFamilies(FamilyStore):
    """The families in a recording's folder. The last few that were asked for are kept."""

    def __init__(self, reader: FolderReader, reading: threading.Lock) -> None:
        super().__init__()
        self._reader, self._reading = reader, reading
        self._cached = lru_cache(_CACHED_FAMILIES)(self._load)

    def declared(self) -> dict[str, Family]:
        return self._recorded

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        return self._cached(name, self._parts(start, end)).read(name, targets, start, end)

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        return self._load(None, self._parts(start, end)).each(targets, start, end)

    @cached_property
    def _recorded(self) -> dict[str, Family]:
        with self._reading:
            parts = self._reader.each(
                FAMILIES_TABLE, lambda part: families_in(part.read(("name", "kind", "help")))
            )
            return {family.name: family for found in parts for family in found}

    def _parts(self, start: float, end: float) -> tuple[Part, ...]:
        return tuple(
            part for part in self._reader.parts(FAMILIES_TABLE) if start <= part.end and part.start < end
        )

    def _load(self, name: str | None, parts: tuple[Part, ...]) -> FamilyStore:
        store = FamilyStore()
        start, end = (
            min((each.start for each in parts), default=inf),
            max((each.end for each in parts), default=0),
        )
        with self._reading:
            for rows in self._reader.each(FAMILIES_TABLE, partial(_rows, name), start, end + 1e-6):
                for row in rows:
                    store.extend(*row)
        return store


def _rows(name: str | None, part: Part) -> list[FamilyRow]:
    return list(families_from_table(part.read(), name))


class JoinedFamilies(Families):
    """The families in memory from the time that `edge` gives, and those of a recording before it."""

    def __init__(self, recent: Families, recorded: Families, edge: Callable[[], float]) -> None:
        self._recent, self._recorded, self._edge = recent, recorded, edge

    def declared(self) -> dict[str, Family]:
        return self._recent.declared()

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        if start >= (edge := self._edge()):
            return self._recent.read(name, targets, start, end)
        sides = (
            self._recorded.read(name, targets, start, min(end, edge)),
            self._recent.read(name, targets, edge, end),
        )
        found = {target: [side[target] for side in sides if target in side] for target in targets}
        return {target: join((VALUE,), parts) for target, parts in found.items() if parts}

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        if start < (edge := self._edge()):
            yield from self._recorded.each(targets, start, min(end, edge))
        yield from self._recent.each(targets, max(start, edge), end)

    def kept_since(self, name: str) -> float | None:
        return self._recent.kept_since(name)

    def cut_at(self, name: str) -> int | None:
        return self._recent.cut_at(name)
