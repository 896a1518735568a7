"""Reads the families of a recording on demand, since all of a week's would not fit in memory."""

import threading
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial
from math import inf
from typing import TYPE_CHECKING

from sglscope.model.families import Family
from sglscope.model.samples import Series
from sglscope.storage.families import FamilyStore
from sglscope.storage.family_tables import FamilyRow, families_from_table, families_in
from sglscope.storage.formats import FAMILIES_TABLE

if TYPE_CHECKING:
    from sglscope.storage.recording.reader import FolderReader, Part

_CACHED_FAMILIES = 16


class RecordedFamilies(FamilyStore):
    """The families in a recording's folder. The last few that were asked for are kept whole."""

    def __init__(self, reader: "FolderReader", reading: threading.Lock) -> None:
        super().__init__()
        self._reader, self._reading = reader, reading
        self._whole: Callable[[str], FamilyStore] = lru_cache(_CACHED_FAMILIES)(self._load)

    def declared(self) -> dict[str, Family]:
        return self._recorded

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        return self._whole(name).read(name, targets, start, end)

    def each(self, targets: Collection[str], start: float, end: float) -> Iterator[FamilyRow]:
        return self._load(None, start, end).each(targets, start, end)

    @cached_property
    def _recorded(self) -> dict[str, Family]:
        with self._reading:
            parts = self._reader.each(
                FAMILIES_TABLE, lambda part: families_in(part.read(("name", "kind", "help")))
            )
            return {family.name: family for found in parts for family in found}

    def _load(self, name: str | None, start: float = -inf, end: float = inf) -> FamilyStore:
        store = FamilyStore()
        with self._reading:
            for rows in self._reader.each(FAMILIES_TABLE, partial(_rows, name), start, end):
                for row in rows:
                    store.extend(*row)
        return store


def _rows(name: str | None, part: "Part") -> list[FamilyRow]:
    return list(families_from_table(part.read(), name))
