"""A lossless recoding of metric columns that makes a snapshot smaller. See docs/formats.md.

Most figures have few decimals and move little from one sample to the next, and some equal another.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sglscope.collectors.files import parquet

_DECIMALS = range(7)


def recode(table: pa.Table, metrics: Collection[str]) -> pa.Table:
    """A column with no known value is left out."""
    columns = {name: table[name] for name in table.column_names if name not in metrics}
    seen: list[str] = []
    for name in metrics:
        column = table[name]
        if column.null_count == len(column):
            continue
        if twin := next((other for other in seen if table[other].equals(column)), None):
            columns[f"{name}={twin}"] = pa.nulls(len(column))
            continue
        seen.append(name)
        if scaled := _as_integers(column.drop_null().to_numpy()):
            decimals, integers = scaled
            known, steps = column.is_valid().to_numpy(), np.zeros(len(column), dtype=np.int64)
            steps[known] = np.diff(integers, prepend=0)
            columns[f"{name}@{decimals}"] = pa.array((steps << 1) ^ (steps >> 63), mask=~known)
        else:
            columns[name] = column
    return pa.table(columns)


def _as_integers(values: NDArray[np.float64 | np.int64]) -> tuple[int, NDArray[np.int64]] | None:
    if values.dtype == np.int64:
        return 0, values.astype(np.int64)
    if np.abs(values).max() < 2**53 / 10 ** _DECIMALS[-1]:
        for decimals in _DECIMALS:
            integers = np.rint(values * 10**decimals).astype(np.int64)
            if (integers / 10**decimals == values).all():
                return decimals, integers
    return None


def restore(table: pa.Table) -> pa.Table:
    """Undo `recode`, with every recoded column as float64."""
    columns: dict[str, pa.Array | pa.ChunkedArray] = {}
    with parquet.as_damage():
        for label, column in zip(table.column_names, table.columns, strict=True):
            if "=" in label:
                name, _, twin = label.partition("=")
                columns[name] = columns[twin]
            elif "@" in label:
                name, _, decimals = label.partition("@")
                folded = column.fill_null(0).to_numpy().astype(np.int64).view(np.uint64)
                integers = ((folded >> 1) ^ -(folded & 1)).view(np.int64).cumsum()
                values = integers / 10 ** _DECIMALS.index(int(decimals))
                columns[name] = pa.array(values, mask=column.is_null().to_numpy())
            else:
                columns[label] = column
        return pa.table(columns)
