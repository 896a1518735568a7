"""Sums up the batches and answers of a log by rank and step of time, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from sglscope.collectors.logs.forms import Columns, Rows

Step = dict[str, float]  # What one process logged in one step of time. What it did not log is absent.

_SUMS = ("prefills", "new_tokens", "cached_tokens", "wakes", "decodes", "batch_sum", "answers")
_HIGHEST = ("time", "decoded_at", "longest_queue")
_LAST: tuple[str, ...] = (
    "running",
    "queue",
    "usage",
    "used",
    "tokens_per_waiting",
    "throughput",
    "mamba_usage",
    "cuda_graph",
)
_LAST += ("accept_length", "accept_rate", "bootstrap", "inflight", "prealloc", "transfer", "retracted")
_KEYS = ("step", "process", "route", "status")
_AGGREGATES = [
    (name, how) for how, names in (("sum", _SUMS), ("max", _HIGHEST), ("last", _LAST)) for name in names
]
_NAMES = (*_KEYS, *_SUMS, *_HIGHEST, *_LAST, "place")
_MERGE_AFTER_ROWS = 150_000
_BLOCK_LINES = 1 << 20


class Summary:
    """Takes rows in any order. Its steps get longer, through `intervals_s`, to stay under `most_steps`."""

    def __init__(self, intervals_s: Sequence[int], most_steps: int) -> None:
        self._intervals_s, self._most_steps = list(intervals_s), most_steps
        self._merged: list[pa.Table] = []
        self._new: list[Columns] = []
        self._new_rows = self._blocks = 0

    @property
    def interval_s(self) -> int:
        return self._intervals_s[0]

    def add(self, block: Iterable[Rows]) -> None:
        self._blocks += 1
        for kind, columns in block:
            self._new.append(
                _derived(kind, columns) | {"place": columns["place"] + self._blocks * _BLOCK_LINES}
            )
            self._new_rows += len(columns["time"])
        if self._new_rows >= _MERGE_AFTER_ROWS:
            self.merge(self._most_steps)

    def merge(self, most_steps: int, at_least_s: int = 1) -> None:
        if self._new:
            self._merged.append(_table(self._new))
            self._new, self._new_rows = [], 0
        if not self._merged:
            return
        table = pa.concat_tables(self._merged).sort_by([("time", "ascending"), ("place", "ascending")])
        times = table["time"].to_numpy()
        while len(self._intervals_s) > 1 and (
            self.interval_s < at_least_s or np.count_nonzero(np.diff(times // self.interval_s)) > most_steps
        ):
            del self._intervals_s[0]
        table = table.set_column(0, "step", pa.array(times // self.interval_s))
        # With threads, "last" would not follow the order of the rows.
        table = table.group_by(_KEYS, use_threads=False).aggregate([*_AGGREGATES, ("place", "max")])
        self._merged = [table.rename_columns(_NAMES)]

    def steps(self) -> Iterator[Step]:
        """In order of time. Call `merge` first."""
        for table in self._merged:
            for batch in table.sort_by("step").to_batches(4096):
                names, columns = batch.schema.names, [each.to_numpy(False).tolist() for each in batch.columns]
                for row in zip(*columns, strict=True):
                    yield {name: value for name, value in zip(names, row, strict=True) if value == value}


def _derived(kind: str, line: Columns) -> Columns:
    ones = np.ones_like(line["time"])
    if kind == "answer":
        return line | {"answers": ones}
    figures = line | {"longest_queue": line["queue"]}
    if "window_usage" in line and "usage" in line:
        figures["usage"] = np.maximum(line["usage"], line["window_usage"])
    if kind == "decode":
        return figures | {"decodes": ones, "batch_sum": line["running"], "decoded_at": line["time"]}
    if "pending_tokens" in line:
        figures["tokens_per_waiting"] = line["pending_tokens"] / np.where(
            line["queue"] > 0, line["queue"], np.nan
        )
    # The line counts the requests that ran before this batch joined them.
    running = line["running"] + line["new_requests"]
    return figures | {"prefills": ones, "wakes": ones * (line["running"] == 0), "running": running}


def _table(parts: list[Columns]) -> pa.Table:
    ends = np.cumsum([len(part["time"]) for part in parts]).tolist()
    columns = {name: np.full(ends[-1], np.nan) for name in _NAMES}
    for part, start, end in zip(parts, [0, *ends], ends, strict=False):
        for name in part.keys() & columns.keys():
            columns[name][start:end] = part[name]
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
