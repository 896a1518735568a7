"""Reads metrics from Prometheus. Each query covers the whole fleet, since a page shows all of it."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import numpy as np

from sglscope.common import limits
from sglscope.model.catalog import Group
from sglscope.model.samples import NO_KEY, Floats, Key, Sample, Series, join
from sglscope.storage.prometheus.api import Api, Result
from sglscope.storage.prometheus.schema import exported

_BLOCK_STEPS = 60  # One query fetches this many. Prometheus allows up to 11,000.
_FUNCTIONS = {
    "min": "min_over_time",
    "mean": "avg_over_time",
    "max": "max_over_time",
    "count": "count_over_time",
}

Places = dict[str, tuple[tuple[Key, ...], slice]]  # Each target's keys, and its columns.


def samples_at(api: Api, group: Group, time: float) -> dict[str, Sample]:
    """Each target's sample. Where two collectors export a series, `max` makes one of them."""
    metrics = list(exported(group).values())
    row_of = {metric.name: row for row, metric in enumerate(metrics)}
    results = api.instant(f"max by (__name__, {_identity(group)}) ({api.select(*row_of)})", time)
    places, columns = _columns(group, results)
    values = np.full((len(metrics), max(columns, default=-1) + 1), np.nan)
    values[[row_of[result.metric["__name__"]] for result in results], columns] = [r.value[1] for r in results]
    for row, metric in enumerate(metrics):
        values[row] = metric.from_base_unit(values[row])
    return {target: Sample(group, time, keys, values[:, part]) for target, (keys, part) in places.items()}


@dataclass(frozen=True, slots=True)
class Column:
    """What to read of one metric."""

    group: Group
    metric: str
    statistic: str | None = None  # Over the step that starts at each time. None takes the value at that time.


@dataclass(frozen=True, slots=True)
class _Block:
    places: Places
    values: Floats  # [step, column]

    @property
    def size(self) -> int:
        return self.values.nbytes + 300 * (len(self.places) + 1)


class PastValues:
    """Fetches blocks of steps as they are asked for, and keeps those that were used last."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._blocks: OrderedDict[tuple[Column, float, int], _Block] = OrderedDict()
        self._lock = threading.Lock()

    def read(
        self, target: str, columns: Mapping[str, Column], step_s: float, start: float, end: float
    ) -> Series:
        """The steps from `start` up to `end`, without those before the target's first value."""
        names, first, stop = tuple(columns), ceil(start / step_s), ceil(end / step_s)
        parts = []
        for base in range(first - first % _BLOCK_STEPS, stop, _BLOCK_STEPS) if first < stop else ():
            rows = slice(max(first - base, 0), min(stop - base, _BLOCK_STEPS))
            blocks = [self._block(column, step_s, base, rows.stop) for column in columns.values()]
            found = [block.places.get(target, ((), slice(0))) for block in blocks]
            keys = tuple(sorted({key for keys, _ in found for key in keys}))
            values = np.full((len(names), rows.stop - rows.start, len(keys)), np.nan)
            for of_column, block, (found_keys, part) in zip(values, blocks, found, strict=True):
                places = slice(None) if found_keys == keys else list(map(keys.index, found_keys))
                of_column[:, places] = block.values[rows, part]
            times = np.arange(base + rows.start, base + rows.stop, dtype=np.float64) * step_s
            parts.append(Series(names, times, keys, values))
        return _trimmed(join(names, parts))

    def _block(self, column: Column, step_s: float, base: int, steps: int) -> _Block:
        key = (column, step_s, base)
        with self._lock:
            block = self._blocks.get(key)
            if block is None or len(block.values) < steps:
                self._blocks[key] = block = self._fetch(column, step_s, base, steps)
                self._blocks.move_to_end(key)
                held = sum(block.size for block in self._blocks.values())
                while held > limits.PROMETHEUS_CACHE_BYTES and len(self._blocks) > 1:
                    held -= self._blocks.popitem(last=False)[1].size
            self._blocks.move_to_end(key)
        return block

    def _fetch(self, column: Column, step_s: float, base: int, steps: int) -> _Block:
        series = exported(column.group)[column.metric]
        query, start = self._api.select(series.name), base * step_s
        if column.statistic:
            if column.statistic == "max" and series.peak_name:
                query = self._api.select(series.peak_name)
            query = f"{_FUNCTIONS[column.statistic]}({query}[{step_s * 1000:.0f}ms])"
            start += step_s  # A range selector looks back from the time of its evaluation.
        query = f"max by ({_identity(column.group)}) ({query})"
        results = self._api.range(query, start, start + (steps - 1) * step_s, step_s)
        places, columns = _columns(column.group, results)
        values = np.full((steps, len(results)), np.nan)
        for result, place in zip(results, columns, strict=True):
            times, numbers = np.array(result.values).reshape(-1, 2).T
            rows = np.rint((times - start) / step_s).astype(int)
            values[rows.clip(0, steps - 1), place] = numbers  # A caching proxy may shift the times a little.
        return _Block(places, series.from_base_unit(values))


def _identity(group: Group) -> str:
    return f"target, {group.key}" if group.key else "target"


def _columns(group: Group, results: list[Result]) -> tuple[Places, list[int]]:
    """Lay the targets side by side. Also gives the column of each result."""
    labelled = [(result.metric.get("target", ""), result.metric.get(group.key or "")) for result in results]
    by_target: dict[str, list[tuple[Key, str | None]]] = defaultdict(list)
    for target, label in set(labelled):
        key = NO_KEY[0] if label is None else int(label) if label.isdecimal() else label
        by_target[target].append((key, label))
    places: Places = {}
    column_of: dict[tuple[str, str | None], int] = {}
    for target, pairs in by_target.items():
        pairs.sort()
        places[target] = (tuple(key for key, _ in pairs), slice(len(column_of), len(column_of) + len(pairs)))
        for _, label in pairs:
            column_of[target, label] = len(column_of)
    return places, [column_of[pair] for pair in labelled]


def _trimmed(series: Series) -> Series:
    known = np.flatnonzero(~np.isnan(series.values).all(axis=(0, 2)))
    if not len(known):
        return join(series.metrics, [])
    return Series(series.metrics, series.times[known[0] :], series.keys, series.values[:, known[0] :])
