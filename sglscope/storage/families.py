"""Keeps the families of `/metrics` as they were scraped: a Series for each, whose keys are labels."""

import threading
from collections.abc import Collection, Iterator
from math import inf, nextafter

import numpy as np

from sglscope.model.families import VALUE, Family, Labels
from sglscope.model.hardware import SENSORS
from sglscope.model.samples import Series
from sglscope.storage.timeline import ChunkedSeries


class Families:
    """Gives the families of every target. This base class has none."""

    def declared(self) -> dict[str, Family]:
        return {}

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        """One family, for each target that has it. A large fleet keeps a family once it has been read."""
        return {}

    def each(
        self, targets: Collection[str], start: float, end: float
    ) -> Iterator[tuple[str, Family, Series]]:
        """Every family that is kept. Unlike `read`, this does not cause any more to be kept."""
        for family in self.declared().values():
            yield from (
                (target, family, series)
                for target, series in self.read(family.name, targets, start, end).items()
            )

    def kept_since(self, name: str) -> float | None:
        """When a family was first read, if only the families that were read are kept."""
        return None

    def cut_at(self, name: str) -> int | None:
        """How many series of one target are kept, if some were left out."""
        return None


class FamilyStore(Families):
    """Families in memory. One thread writes, and any may read."""

    def __init__(self) -> None:
        self.keeps_all = True
        self.exported: set[str] = set()  # The families of other exporters, which have their own limit.
        self._lock = threading.Lock()
        self._declared: dict[str, Family] = {}
        self._series: dict[tuple[str, str], ChunkedSeries] = {}
        self._asked: dict[str, float | None] = {}  # With the time of the first scrape after that.
        self._cut: dict[str, int] = {}
        self._finished: dict[str, float] = {}

    def declare(self, families: Collection[Family]) -> None:
        self._declared = self._declared | {each.name: each for each in families}

    def is_wanted(self, name: str) -> bool:
        return self.keeps_all or name in self._asked or name in SENSORS

    @property
    def asked(self) -> list[str]:
        return list(self._asked)

    def append(
        self, target: str, name: str, time: float, values: dict[Labels, float], oldest: float = -inf
    ) -> None:
        series, keys = self._of(target, name), tuple(sorted(values))
        if (span := series.span()) is None or time > span[1]:
            series.append(time, keys, np.array([[values[key] for key in keys]]))
            series.drop_before(oldest)
        if not self.keeps_all and self._asked.get(name, 0) is None:
            self._asked[name] = time

    def extend(self, target: str, family: Family, rows: Series) -> None:
        """Add the rows that are later than those here."""
        self.declare([family])
        series = self._of(target, family.name)
        first = rows.times.searchsorted(span[1], side="right") if (span := series.span()) else 0
        series.extend(Series(rows.metrics, rows.times[first:], rows.keys, rows.values[:, first:]))

    def finish_scrape(self, target: str, time: float) -> None:
        self._finished[target] = time

    def whole_until(self, target: str) -> float:
        """The end of the range in which no scrape is still being written."""
        return nextafter(self._finished.get(target, -inf), inf)

    def note_cut(self, name: str, kept: int) -> None:
        self._cut[name] = kept

    def drop_target(self, target: str) -> None:
        with self._lock:
            self._series = {key: series for key, series in self._series.items() if key[0] != target}

    def declared(self) -> dict[str, Family]:
        return self._declared

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        self._asked.setdefault(name, None)
        return dict(self._read(name, targets, start, end))

    def each(
        self, targets: Collection[str], start: float, end: float
    ) -> Iterator[tuple[str, Family, Series]]:
        for family in self._declared.values():
            yield from (
                (target, family, series) for target, series in self._read(family.name, targets, start, end)
            )

    def kept_since(self, name: str) -> float | None:
        return None if self.keeps_all or name in SENSORS else self._asked.get(name) or inf

    def cut_at(self, name: str) -> int | None:
        return self._cut.get(name)

    def _read(
        self, name: str, targets: Collection[str], start: float, end: float
    ) -> Iterator[tuple[str, Series]]:
        for target in targets:
            series = self._series.get((target, name))
            if series and len(found := series.read((VALUE,), start, end)):
                yield target, found

    def _of(self, target: str, name: str) -> ChunkedSeries:
        with self._lock:
            return self._series.get((target, name)) or self._series.setdefault(
                (target, name), ChunkedSeries((VALUE,))
            )
