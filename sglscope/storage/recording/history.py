"""A recording as a History. Minutes and records are held in memory; raw samples are read on demand."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from sglscope.model.catalog import BUILT_IN, Group
from sglscope.model.records import TABLES, RowT, TargetInfo
from sglscope.model.samples import Sample, Series, join, with_keys
from sglscope.storage import formats
from sglscope.storage.formats import DamageError, Manifest
from sglscope.storage.memory import Store
from sglscope.storage.recording.folder import FolderReader, Part, runs_in
from sglscope.storage.tables import Layout, just_after, layouts_of
from sglscope.storage.timeline import ChunkedSeries

CACHED_VALUES = 64_000_000  # enough for the longest window that charts draw from raw samples, at 64 ranks


class Recording(Store):
    """Shows the folder as it was when it was opened."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        title = folder.resolve().name
        super().__init__(manifest.origin(title), inf, inf, catalog=BUILT_IN.including(*manifest.groups))
        raw_layouts = [Layout(group) for group in self.catalog.groups.values()]
        self._reader = reader = FolderReader(folder, self._on_damage)
        self._reading = threading.Lock()
        self._state: Callable[..., list[Any]] = lru_cache(len(TABLES) + 1)(reader.state)
        self._cache: dict[Part, tuple[dict[str, ChunkedSeries], int]] = {}  # the least recently used first
        self._raw_starts: dict[Group, dict[str, float]] = defaultdict(dict)
        self._unseen_spans = {layout.group: reader.spans(layout) for layout in raw_layouts}

        raw = [part for layout in raw_layouts for part in reader.parts(layout.name)]
        end = max((part.end for part in raw or reader.parts(formats.TARGETS_TABLE)), default=0.0)
        self._first_raw = min((part.start for part in raw), default=end)
        for info in reader.targets():
            self.put_target(info)
        for event in reader.events():
            self.add_event(event)
            end = max(end, event.time)
        self.clock = lambda: end
        for name, row_type in TABLES.items():
            for target, rows in reader.rows(name, self._targets).items():
                self.put_rows(row_type, target, rows)
        for layout in layouts_of(self.catalog):
            for target, run in reader.runs(layout) if layout.per_minute else ():
                layout.load(self, target, run)

    def start(self) -> float:
        first_minute = super().start()
        return first_minute if first_minute + 60 <= self._first_raw else self._first_raw

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        layout, names = Layout(self.catalog.group_of[metrics[0]]), tuple(metrics)
        end = min(end, just_after(self.now()))
        with self._reading:
            files = self._reader.each(layout.name, lambda part: self._tracks(layout, part), start, end)
            found = join(
                names, [tracks[target].read(names, start, end) for tracks in files if target in tracks]
            )
        # A merge can bring rows a second time, and a clock that was set back can bring them out of order.
        times, rows = np.unique(found.times, return_index=True)
        return (
            found
            if np.array_equal(times, found.times)
            else Series(names, times, found.keys, found.values[:, rows])
        )

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        """With only the keys of that moment."""
        if (sample := super().latest(target, group, at)) is None:
            return None
        keys = Layout(group).outline(self, target, sample.time, just_after(sample.time)).keys
        return Sample(group, sample.time, keys, with_keys(sample, keys))

    def raw_start(self, target: str, group: Group) -> float:
        with self._reading:
            starts = self._raw_starts[group]
            while target not in starts and (span := next(self._unseen_spans[group], None)):
                starts.setdefault(span[0], span[1])
            return starts.get(target, inf)

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if at is None or at >= self.now():
            return super().table(row_type, target)
        name = next(name for name, kind in TABLES.items() if kind is row_type)
        return [
            row
            for row in self._state(formats.named_table(name), row_type, at)
            if target in (None, row.target)
        ]

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        if at is None or at >= self.now():
            return super()._stored_targets(None)
        first = min((part.start for part in self._reader.parts(formats.TARGETS_TABLE)), default=at)
        return self._state(formats.TARGETS_TABLE, TargetInfo, max(at, first))

    def _tracks(self, layout: Layout, part: Part) -> dict[str, ChunkedSeries]:
        self._cache[part] = self._cache.pop(part) if part in self._cache else _decode(layout, part)
        while len(self._cache) > 1 and sum(size for _, size in self._cache.values()) > CACHED_VALUES:
            del self._cache[next(iter(self._cache))]
        return self._cache[part][0]

    def _on_damage(self, part: Part, error: DamageError) -> None:
        self.set_problem(f"damage in {part.path.parent}", part.complaint(error))


def _decode(layout: Layout, part: Part) -> tuple[dict[str, ChunkedSeries], int]:
    tracks: dict[str, ChunkedSeries] = defaultdict(lambda: ChunkedSeries(layout.metrics))
    runs = runs_in(layout, part)
    for target, run in runs:
        tracks[target].extend(run)
    return dict(tracks), sum(run.values.size for _, run in runs)
