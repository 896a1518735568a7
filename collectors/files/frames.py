"""A History as tidy DataFrames."""

from collections.abc import Collection
from math import inf

import pandas as pd
import pyarrow as pa

from sglscope.collectors.files.layouts import Layout
from sglscope.collectors.files.sample_tables import to_table
from sglscope.collectors.series.catalog import LOADS, Group
from sglscope.collectors.series.history import History


def frame(
    history: History,
    group: Group = LOADS,
    start: float = -inf,
    end: float = inf,
    targets: Collection[str] | None = None,
) -> pd.DataFrame:
    """Raw samples: `time` (UTC), `target`, the group's key and its metrics, sorted by the first three.

    A gap is a row of missing values. Before a target's first reply, its key is missing too.
    """
    return _frame(history, Layout(group), start, end, targets)


def minute_frame(
    history: History,
    group: Group = LOADS,
    start: float = -inf,
    end: float = inf,
    targets: Collection[str] | None = None,
) -> pd.DataFrame:
    """Like `frame`, with each charted metric's `_min`, `_mean` and `_max` in the minute from `time`."""
    return _frame(history, Layout(group, per_minute=True), start, end, targets)


def _frame(
    history: History, layout: Layout, start: float, end: float, targets: Collection[str] | None
) -> pd.DataFrame:
    names = [info.name for info in history.targets() if targets is None or info.name in targets]
    runs = ((name, run) for name in names for run in layout.runs(history, name, start, end))
    table = to_table(layout, runs).sort_by([(column, "ascending") for column in layout.index])
    result: pd.DataFrame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return result
