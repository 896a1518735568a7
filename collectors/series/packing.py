"""Rows that will not change again, each metric in the smallest form from which it reads back exactly."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.series.samples import Floats, Key

_DECIMALS = 10_000.0  # SGLang rounds its shares to four places
# The forms. An offset counts from the least value of its key.
_FLOAT64, _FLOAT32, _OFFSET32, _OFFSET16, _OFFSET8, _CONSTANT, _UNKNOWN = range(7)
_DTYPES = (np.float64, np.float32, np.uint32, np.uint16, np.uint8)


class PackedChunk:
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

    def read(self, rows: tuple[int, ...], first: int, last: int) -> Floats:
        values = np.empty((len(rows), last - first, len(self.keys)))
        for index, (form, place, among_varying) in enumerate(_places(self._forms, rows)):
            metric = values[index]
            if form == _UNKNOWN:
                metric[:] = np.nan
            elif form == _CONSTANT:
                metric[:] = self._packs[form][place]
            else:
                metric[:] = self._packs[form][place, first:last]
                if form >= _OFFSET32:
                    metric += self._bases[among_varying]
                    if (scale := self._scales[among_varying]) != 1:
                        metric /= scale
        return values


def _smallest_forms(values: Floats) -> tuple[NDArray[np.uint8], Floats, Floats, Floats]:
    """Each metric's form, the numbers to keep in it, and the bases and the scale of offsets."""
    with np.errstate(over="ignore", invalid="ignore"):  # such values fail the comparisons, as they should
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
