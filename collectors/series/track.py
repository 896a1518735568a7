"""One target's samples of one group, in chunks.

New rows go into a preallocated chunk. A full chunk is packed and never changes again, so one thread can
write while any number read, without a lock.
"""

from bisect import bisect_left
from typing import Any

import numpy as np

from sglscope.collectors.series.packing import PackedChunk
from sglscope.collectors.series.samples import Floats, Key, Series, join

CHUNK_ROWS = 64


class _OpenChunk:
    def __init__(self, metric_count: int, keys: tuple[Key, ...]) -> None:
        self.keys = keys
        self.times: list[float] = []
        # Seen by metric like any other values, but laid out by time, so that a new row is one short write.
        self.values = np.empty((CHUNK_ROWS, metric_count, len(keys))).swapaxes(0, 1)

    def append(self, time: float, values: Floats) -> None:
        self.values[:, len(self.times)] = values
        self.times.append(time)  # last, so that a reader never sees a row that is half written


class Track:
    def __init__(self, metrics: tuple[str, ...], stagger: int = 0) -> None:
        """The first chunk is `stagger` rows short."""
        self.metrics, self._stagger = metrics, stagger
        self._row_of = {name: row for row, name in enumerate(metrics)}
        # Replaced as one, so that a reader sees each row exactly once.
        self._chunks: tuple[tuple[PackedChunk, ...], _OpenChunk | None] = ((), None)

    def append(self, time: float, keys: tuple[Key, ...], values: Floats) -> None:
        packed, head = self._chunks
        if (
            head is None
            or head.keys != keys
            or len(head.times) >= CHUNK_ROWS - (0 if packed else self._stagger)
        ):
            head = _OpenChunk(len(self.metrics), keys)
            self._chunks = (self._all_packed(), head)
        head.append(time, values)

    def extend(self, series: Series) -> None:
        """Add many later rows at once; `series` has every metric of the track."""
        rows = [slice(first, first + CHUNK_ROWS) for first in range(0, len(series), CHUNK_ROWS)]
        added = (PackedChunk(series.times[part], series.keys, series.values[:, part]) for part in rows)
        self._chunks = ((*self._all_packed(), *added), None)

    def drop_before(self, time: float) -> None:
        packed, head = self._chunks
        if packed and packed[0].times[-1] < time:
            self._chunks = (tuple(chunk for chunk in packed if chunk.times[-1] >= time), head)

    def span(self) -> tuple[float, float] | None:
        packed, head = self._chunks
        chunks: list[Any] = [*packed[:1], *packed[-1:], *([head] if head and head.times else [])]
        return (float(chunks[0].times[0]), float(chunks[-1].times[-1])) if chunks else None

    def read(self, metrics: tuple[str, ...], start: float, end: float) -> Series:
        """The rows with `start <= time < end`."""
        packed, head = self._chunks
        rows = [self._row_of[name] for name in metrics]
        head_times = head.times[:] if head else []
        parts = []
        if start < end and (not head_times or start < head_times[0]):
            for chunk in packed[bisect_left(packed, start, key=lambda chunk: chunk.times[-1]) :]:
                if chunk.times[0] >= end:
                    break
                first, last = chunk.times.searchsorted((start, end)).tolist()
                values = chunk.read(tuple(rows), first, last)
                parts.append(Series(metrics, chunk.times[first:last], chunk.keys, values))
        if head:
            first, last = bisect_left(head_times, start), bisect_left(head_times, end)
            times = np.array(head_times[first:last])
            parts.append(Series(metrics, times, head.keys, head.values[rows, first:last]))
        return join(metrics, parts)

    def _all_packed(self) -> tuple[PackedChunk, ...]:
        packed, head = self._chunks
        if head is None or not head.times:
            return packed
        return (*packed, PackedChunk(np.array(head.times), head.keys, head.values[:, : len(head.times)]))
