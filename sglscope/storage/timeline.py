"""Holds one target's samples of one group in memory: raw for a short time, then per minute."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sglscope.model.catalog import Group
from sglscope.model.samples import Floats, Key, Sample, Series, join

_DECIMALS = 10_000.0  # SGLang rounds its shares to four places
# The forms in which a metric can be packed. An offset counts from the least value of its key.
_FLOAT64, _FLOAT32, _OFFSET32, _OFFSET16, _OFFSET8, _CONSTANT, _UNKNOWN = range(7)
_DTYPES = (np.float64, np.float32, np.uint32, np.uint16, np.uint8)
CHUNK_ROWS = 64
_PACKED_MINUTES = 4 * CHUNK_ROWS  # A day is read at once, and the cost of a read is mostly per chunk.
_GROWS_BY_ROWS = 16
_TICK = 1e-6  # Times are kept to the microsecond, as in files.


class PackedChunk:
    """Rows of samples that no longer change, each metric in the smallest type that loses nothing."""

    __slots__ = ("_bases", "_forms", "_packs", "_scales", "keys", "times")

    def __init__(self, times: Floats, keys: tuple[Key, ...], values: Floats) -> None:
        self.times, self.keys = times, keys
        values = np.ascontiguousarray(values)
        unknown = np.isnan(values)
        forms = np.full(len(values), _UNKNOWN, dtype=np.uint8)
        forms[~_in_every_cell(unknown)] = _CONSTANT
        varying = ~_in_every_cell((values == values[:, :1]) | (unknown & unknown[:, :1]))
        constants = values[(forms == _CONSTANT) & ~varying, :1]
        forms[varying], numbers, self._bases, self._scales = _smallest_forms(values[varying])
        self._forms = forms.tobytes()
        self._packs: dict[int, NDArray[Any]] = {
            form: numbers[forms[varying] == form].astype(_DTYPES[form])
            for form in set(self._forms) - {_CONSTANT, _UNKNOWN}
        }
        self._packs[_CONSTANT] = constants

    def read_into(self, values: Floats, rows: tuple[int, ...], times: slice) -> None:
        """Fills `values[metric, time, key]`."""
        for metric, (form, place, among_varying) in zip(values, _places(self._forms, rows), strict=True):
            if form == _UNKNOWN:
                metric.fill(np.nan)
            elif form == _CONSTANT:
                metric[:] = self._packs[form][place]
            else:
                metric[:] = self._packs[form][place, times]
                if form >= _OFFSET32:
                    metric += self._bases[among_varying]
                    if (scale := self._scales[among_varying]) != 1:
                        metric /= scale


def _read_chunks(
    chunks: Sequence[PackedChunk], metrics: tuple[str, ...], rows: tuple[int, ...], start: float, end: float
) -> Series:
    """Chunks in a row that have the same keys, straight into one array."""
    times = np.concatenate([chunk.times for chunk in chunks])
    first, last = times.searchsorted((start, end)).tolist()
    values, done = np.empty((len(rows), last - first, len(chunks[0].keys))), -first
    for chunk in chunks:
        before, done = done, done + len(chunk.times)
        own = slice(max(0, -before), last - first - before)
        chunk.read_into(values[:, max(0, before) : done], rows, own)
    return Series(metrics, times[first:last], chunks[0].keys, values)


def _smallest_forms(values: Floats) -> tuple[NDArray[np.uint8], Floats, Floats, Floats]:
    """Each metric's form, the numbers to keep in it, and the bases and the scale of offsets."""
    with np.errstate(over="ignore", invalid="ignore"):  # Such values rightly fail the comparisons.
        scales = np.where(_in_every_cell(np.rint(values) == values), 1, _DECIMALS)[:, None, None]
        whole = np.rint(values * scales)
        bases = whole.min(axis=1, keepdims=True)
        offsets = whole - bases
        exact = _in_every_cell((offsets + bases) / scales == values)
        fits_float32 = _in_every_cell((values.astype(np.float32) == values) | np.isnan(values))
    spreads = np.where(exact, offsets.max(axis=(1, 2), initial=0), np.inf)
    smallest_first = [spreads < 1 << 8, spreads < 1 << 16, fits_float32, spreads < 1 << 32]
    forms = np.select(smallest_first, [_OFFSET8, _OFFSET16, _FLOAT32, _OFFSET32], _FLOAT64).astype(np.uint8)
    return forms, np.where((forms >= _OFFSET32)[:, None, None], offsets, values), bases, scales.ravel()


def _in_every_cell(holds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(holds.all(axis=(1, 2)))


@lru_cache(maxsize=4096)
def _places(forms: bytes, rows: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    """Each row's form, and its place in that form's pack and among the metrics that vary."""

    def varying_before(row: int) -> int:
        return row - forms.count(_CONSTANT, 0, row) - forms.count(_UNKNOWN, 0, row)

    return tuple((forms[row], forms.count(forms[row], 0, row), varying_before(row)) for row in rows)


class _OpenChunk:
    def __init__(self, metric_count: int, keys: tuple[Key, ...]) -> None:
        self.keys = keys
        self.times: list[float] = []
        self.values: Floats = np.empty((metric_count, 0, len(keys)))

    def append(self, time: float, values: Floats) -> None:
        if (rows := len(self.times)) == self.values.shape[1]:
            # The array is indexed by metric first, but stored by time, so that a row is one short write.
            larger = np.empty((rows + _GROWS_BY_ROWS, len(self.values), len(self.keys))).swapaxes(0, 1)
            larger[:, :rows] = self.values
            self.values = larger
        self.values[:, rows] = values
        self.times.append(time)  # This comes last, so that no reader sees a half-written row.


class ChunkedSeries:
    """Rows of samples in chunks, which one thread can write while any number read, without a lock.

    New rows go into an open chunk. A full chunk is packed and never changes again.
    """

    def __init__(self, metrics: tuple[str, ...], stagger: int = 0, packed_rows: int = CHUNK_ROWS) -> None:
        """The first chunk is `stagger` rows short. Full chunks are packed together, up to `packed_rows`."""
        self.metrics, self._stagger, self._packed_rows = metrics, stagger, packed_rows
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
        """Add many later rows at once; `series` must have every metric."""
        size = self._packed_rows
        rows = [slice(first, first + size) for first in range(0, len(series), size)]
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
            first = bisect_left(packed, start, key=lambda chunk: chunk.times[-1])
            last = bisect_left(packed, end, first, key=lambda chunk: chunk.times[0])
            for _, alike in groupby(packed[first:last], attrgetter("keys")):
                parts.append(_read_chunks(list(alike), metrics, tuple(rows), start, end))
        if head:
            first, last = bisect_left(head_times, start), bisect_left(head_times, end)
            times = np.array(head_times[first:last])
            parts.append(Series(metrics, times, head.keys, head.values[rows, first:last]))
        return join(metrics, parts)

    def _all_packed(self) -> tuple[PackedChunk, ...]:
        packed, head = self._chunks
        if head is None or not head.times:
            return packed
        rows = Series(self.metrics, np.array(head.times), head.keys, head.values[:, : len(head.times)])
        if packed and packed[-1].keys == head.keys and len(packed[-1].times) + len(rows) <= self._packed_rows:
            earlier = _read_chunks(packed[-1:], self.metrics, tuple(range(len(self.metrics))), -inf, inf)
            packed, rows = packed[:-1], join(self.metrics, [earlier, rows])
        return (*packed, PackedChunk(rows.times, rows.keys, rows.values))


def data_start(first_sample: float, first_minute: float) -> float:
    """The time of the oldest data. A minute counts only if it is over before the raw samples begin."""
    return first_minute if first_minute + 60 <= first_sample else first_sample


class Timeline:
    """One target's raw samples of one group, and their summary per minute."""

    def __init__(self, group: Group, raw_s: float, minutes_s: float, stagger: int = 0) -> None:
        """`stagger` shifts packing by so many rows, and the closing of each minute by so many seconds."""
        self.group, self._stagger = group, stagger
        self.raw = ChunkedSeries(group.names, stagger)
        self.minutes = ChunkedSeries(group.minute_names, stagger, _PACKED_MINUTES)
        self.latest: Sample | None = None
        self.raw_s, self.minutes_s = raw_s, minutes_s

    def append(self, sample: Sample) -> None:
        time = round(sample.time, 6)
        if self.latest is not None:
            time = max(time, round(self.latest.time + _TICK, 6))  # Times must strictly increase.
            was_open, now_open = ((then - self._stagger) // 60 * 60 for then in (self.latest.time, time))
            if now_open != was_open:
                for minute in sorted({was_open, self.latest.time // 60 * 60} - {now_open}):
                    self._close_minute(minute)
                self.raw.drop_before(min(time - self.raw_s, now_open))
                self.minutes.drop_before(time - self.minutes_s)
        self.raw.append(time, sample.keys, sample.values)
        self.latest = Sample(self.group, time, sample.keys, sample.values)

    def extend(self, series: Series) -> None:
        """Add raw rows that were read from a file."""
        if len(series):
            self.raw.extend(series)
            self.latest = Sample(
                self.group, float(series.times[-1]), series.keys, series.values[:, -1].copy()
            )

    def keep_only_minutes(self) -> None:
        """Drop the raw samples of a target that has left. No new sample will come to make them expire."""
        if self.latest is not None:
            for minute in sorted({(self.latest.time - shift) // 60 * 60 for shift in (self._stagger, 0)}):
                self._close_minute(minute)
            self.raw, self.latest = ChunkedSeries(self.group.names), None
            self.minutes.extend(join(self.minutes.metrics, []))  # This packs its open chunk.

    def start(self) -> float:
        return data_start(*((part.span() or (inf,))[0] for part in (self.raw, self.minutes)))

    def _close_minute(self, minute: float) -> None:
        charted = self.group.charted
        done = self.minutes.span()
        if not charted or (done and done[1] >= minute):
            return
        if not len(series := self.raw.read(charted, minute, minute + 60)):
            return
        is_known = series.values == series.values
        counts = is_known.sum(axis=1)
        means = np.where(is_known, series.values, 0).sum(axis=1) / np.where(counts, counts, np.nan)
        lowest, highest = np.fmin.reduce(series.values, axis=1), np.fmax.reduce(series.values, axis=1)
        # A mean needs no more digits than float32 has, and then packs to half the size.
        means = np.minimum(np.maximum(means.astype(np.float32), lowest), highest)
        self.minutes.append(minute, series.keys, np.concatenate([lowest, means, highest]))
