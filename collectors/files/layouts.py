"""The tables of numbers: each catalog group has one of raw samples and, if it is charted, one of minutes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf, nextafter

import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.series.catalog import GROUPS, METRICS, Group, names_in
from sglscope.collectors.series.history import History
from sglscope.collectors.series.samples import Series, with_keys
from sglscope.collectors.series.store import Store
from sglscope.collectors.series.timeline import minute_names


@dataclass(frozen=True, slots=True)
class Layout:
    group: Group
    per_minute: bool = False

    @property
    def name(self) -> str:
        return f"{'minutes' if self.per_minute else 'samples'}/{self.group.name}"

    @property
    def metrics(self) -> tuple[str, ...]:
        return minute_names(self.group) if self.per_minute else names_in(self.group)

    @property
    def index(self) -> tuple[str, ...]:
        """The columns that tell rows apart."""
        return ("time", "target", self.group.key) if self.group.key else ("time", "target")

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.index, *self.metrics)

    def is_integer(self, column: str) -> bool:
        if not self.per_minute:
            return METRICS[column].integer
        metric, _, statistic = column.rpartition("_")
        return METRICS[metric].integer and statistic != "mean"

    def outline(self, history: History, target: str, start: float = -inf, end: float = inf) -> Series:
        """The times and keys in a range, at the cost of one metric."""
        return self._read(history, target, self.metrics[:1], start, end)

    def runs(self, history: History, target: str, start: float, end: float) -> Iterator[Series]:
        """The range in stretches, each with only the keys that it had.

        A History pads a range with every key in it, which would turn a rank that was not there yet, or any
        more, into one that fails to report.
        """
        if not self.metrics:
            return
        series = self._read(history, target, self.metrics, start, end)
        known = np.asarray(~np.isnan(series.values).all(axis=0))
        for rows in steady_rows(known):
            run = Series(series.metrics, series.times[rows], series.keys, series.values[:, rows])
            if not known[rows.start].all():
                keys = self.outline(history, target, run.times[0], just_after(run.times[-1])).keys
                run = Series(run.metrics, run.times, keys, with_keys(run, keys))
            yield run

    def load(self, store: Store, target: str, run: Series) -> None:
        """Add the rows that are later than the store's."""
        timeline = store.timeline(target, self.group)
        if span := (timeline.minutes if self.per_minute else timeline.raw).span():
            run = between(run, just_after(span[1]), inf)
        if self.per_minute:
            timeline.minutes.extend(run)
        else:
            timeline.extend(run)

    def _read(
        self, history: History, target: str, metrics: Sequence[str], start: float, end: float
    ) -> Series:
        if self.per_minute:
            return history.minutes(target, self.group, metrics, start, end)
        return history.series(target, metrics, start, end)


MINUTES = tuple(Layout(group, per_minute=True) for group in GROUPS.values() if minute_names(group))
SAMPLES = tuple(Layout(group) for group in GROUPS.values())
LAYOUTS = (*MINUTES, *SAMPLES)


def just_after(time: float) -> float:
    return nextafter(time, inf)


def between(series: Series, start: float, end: float) -> Series:
    rows = slice(*series.times.searchsorted((start, end)))
    return Series(series.metrics, series.times[rows], series.keys, series.values[:, rows])


def steady_rows(flags: NDArray[np.bool_]) -> list[slice]:
    """The stretches of equal rows."""
    changes = np.flatnonzero((flags[1:] != flags[:-1]).any(axis=1)) + 1
    edges = [0, *changes.tolist(), len(flags)]
    return [slice(first, last) for first, last in pairwise(edges) if first < last]
