"""Sums up the batches and answers of a log by rank and step of time, in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from sglscope.sglang.logs.batches import AMOUNTS, BatchReader
from sglscope.sglang.logs.forms import Columns, Rows

Step = dict[str, float]  # What one process logged in one step of time. What it did not log is absent.

_SUMS = ("prefills", "new_tokens", "cached_tokens", "wakes", "decodes", "batch_sum", "answers", *AMOUNTS)
_HIGHEST = ("time", "decoded_at", "longest_queue", "place")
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
_MERGE_AFTER_ROWS = 50_000
_ROWS_PER_PART = 20  # A part's arrays take as much memory as so many rows, even if they are short.
_BLOCK_LINES = 1 << 24


class Summary:
    """Takes rows in any order. Its steps get longer, through `intervals_s`, to stay under `most_steps`."""

    def __init__(self, intervals_s: Sequence[int], most_steps: int) -> None:
        self._intervals_s, self._most_steps = list(intervals_s), most_steps
        self.batches = BatchReader()
        self._merged: Columns = {}
        self._new: list[Columns] = []
        self._new_rows = self._blocks = 0

    @property
    def interval_s(self) -> int:
        return self._intervals_s[0]

    def add(self, block: Sequence[Rows]) -> None:
        self._blocks += 1
        parts = [_derived(kind, columns) for kind, columns in block]
        for columns in (*parts, self.batches.amounts(block)):
            if len(columns.get("time", ())):
                places = {"place": columns["place"] + self._blocks * _BLOCK_LINES}
                self._new.append(_summed(columns | places, self.interval_s))
                self._new_rows += len(self._new[-1]["time"]) + _ROWS_PER_PART
        if self._new_rows >= _MERGE_AFTER_ROWS:
            self.merge(self._most_steps)

    def merge(self, most_steps: int, at_least_s: int = 1) -> None:
        if not (parts := list(filter(None, [self._merged, *self._new]))):
            return
        rows, self._new, self._new_rows = _joined(parts), [], 0
        times = np.sort(rows["time"])
        while len(self._intervals_s) > 1 and (
            self.interval_s < at_least_s or np.count_nonzero(np.diff(times // self.interval_s)) > most_steps
        ):
            del self._intervals_s[0]
        self._merged = _summed(rows, self.interval_s)

    def steps(self) -> Iterator[Step]:
        """In order of time. Call `merge` first."""
        for first in range(0, len(self._merged.get("time", ())), 4096):
            columns = [values[first : first + 4096].tolist() for values in self._merged.values()]
            for row in zip(*columns, strict=True):
                yield {name: value for name, value in zip(self._merged, row, strict=True) if value == value}


def _derived(kind: str, line: Columns) -> Columns:
    ones = np.ones_like(line["time"])
    if kind == "answer":
        return {"answers": ones} | line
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


def _joined(parts: list[Columns]) -> Columns:
    ends = np.cumsum([len(part["time"]) for part in parts]).tolist()
    columns = {name: np.full(ends[-1], np.nan) for name in sorted(set[str]().union(*parts))}
    for part, start, end in zip(parts, [0, *ends], ends, strict=False):
        for name, values in part.items():
            columns[name][start:end] = values
    return columns


def _summed(rows: Columns, interval_s: int) -> Columns:
    """One row for each step, process, route and status, in order of time."""
    rows = rows | {"step": rows["time"] // interval_s}
    keys = np.array([np.fmax(rows[name], -1) for name in _KEYS if name in rows])
    order = np.lexsort([rows["place"], rows["time"], *keys[::-1]])
    firsts = np.flatnonzero(np.diff(keys[:, order], prepend=-np.inf).any(axis=0))
    lasts = np.append(firsts[1:], len(order)) - 1
    summed = {}
    for name in rows.keys() & {*_KEYS, *_SUMS, *_HIGHEST, *_LAST}:
        values = rows[name][order]
        if name in _HIGHEST:
            summed[name] = np.fmax.reduceat(values, firsts)
        elif not (is_unknown := np.isnan(values)).any():
            summed[name] = np.add.reduceat(values, firsts) if name in _SUMS else values[lasts]
        else:
            known = np.maximum.reduceat(np.where(is_unknown, -1, np.arange(len(values))), firsts)
            found = (
                np.add.reduceat(np.where(is_unknown, 0, values), firsts) if name in _SUMS else values[known]
            )
            summed[name] = np.where(known < 0, np.nan, found)
    return summed
