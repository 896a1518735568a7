"""Works out what a scheduler did between its batch lines, from how each line follows the one before.

Every figure here is an amount that can be added up, so it stays right however long a log's steps become.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from math import nan

import numpy as np
from numpy.typing import NDArray

from sglscope.model.samples import Floats
from sglscope.sglang.logs.forms import Columns, Rows

AMOUNTS = ("admitted", "generated", "running_s", "prefill_s", "first_token_s")
USUAL_STEPS_PER_LINE, USUAL_CHUNK_TOKENS = 40, 8192  # These are SGLang's defaults.

_READ = ["time", "place", "process", "running", "queue", "new_requests", "new_tokens"]
_READ += ["throughput", "input_throughput", "accept_length"]
_PAGE_TOKENS = 128  # A chunk can fall short of its size by up to a page.
_LONG_GAP_S = 10


@dataclass
class _Scheduler:
    """What is carried from one block of a scheduler's lines to the next."""

    last: Columns = field(default_factory=dict)
    decoded_at: float = nan
    timed_s: float = 0  # This and the next are of the prefill steps that ran back to back.
    timed_tokens: float = 0


class BatchReader:
    """Takes the blocks of a log in order."""

    def __init__(self) -> None:
        self.chunk_tokens = USUAL_CHUNK_TOKENS  # Below 1, prompts are not cut into chunks.
        self._schedulers: dict[float, _Scheduler] = {}
        self._steady = np.zeros(2)  # The tokens that were made, and the tokens of one step, of steady lines.

    @property
    def steps_per_line(self) -> int:
        """--decode-log-interval, for a log that does not reach back to its start."""
        made, per_step = self._steady.tolist()
        seen = made / per_step if made > 100 * USUAL_STEPS_PER_LINE else USUAL_STEPS_PER_LINE
        return USUAL_STEPS_PER_LINE if 0.7 < seen / USUAL_STEPS_PER_LINE < 1.4 else max(1, round(seen))

    def amounts(self, block: Iterable[Rows]) -> Columns:
        """The time, place and process of each batch line, with its AMOUNTS."""
        parts = [columns for kind, columns in block if kind != "answer" and len(columns["time"])]
        if not parts:
            return {}
        lines = {
            name: np.concatenate([part.get(name, part["time"] * nan) for part in parts]) for name in _READ
        }
        order = np.lexsort([lines["place"], lines["process"]])
        lines = {name: values[order] for name, values in lines.items()}
        edges = [0, *(np.flatnonzero(np.diff(lines["process"])) + 1).tolist(), len(order)]
        each = [
            self._follow({name: values[first:end] for name, values in lines.items()})
            for first, end in pairwise(edges)
        ]
        amounts = {name: np.concatenate([part[name] for part in each]) for name in AMOUNTS}
        return amounts | {name: lines[name] for name in ("time", "place", "process")}

    def _follow(self, line: Columns) -> Columns:
        scheduler = self._schedulers.setdefault(line["process"][0], _Scheduler())
        before = {
            name: np.append(scheduler.last.get(name, nan), values[:-1]) for name, values in line.items()
        }
        scheduler.last = {name: values[-1:] for name, values in line.items()}
        gap_s = np.nan_to_num(line["time"] - before["time"]).clip(min=0)
        is_prefill, was_prefill = line["new_requests"] >= 0, before["new_requests"] >= 0
        # A prefill line counts the requests that ran before its batch joined them.
        ran = np.nan_to_num(before["running"] + np.nan_to_num(before["new_requests"]))
        # A prompt that is cut into chunks is counted as a new request in each of them.
        continues = (
            is_prefill
            & (self.chunk_tokens > 0)
            & (before["new_tokens"] + before["running"] > self.chunk_tokens - _PAGE_TOKENS)
            & (line["running"] < ran)
            & (before["queue"] - line["queue"] < line["new_requests"])
        )
        admitted = np.nan_to_num(line["new_requests"]) - continues
        # With more to prefill and no request leaving, SGLang runs one prefill step right after another.
        is_back_to_back = (
            is_prefill
            & was_prefill
            & ((before["queue"] > 0) | continues)
            & (line["running"] >= ran - continues)
        )
        prefill_s = self._prefill_s(scheduler, line, before, gap_s, is_back_to_back)
        was_idle = is_prefill & (line["running"] == 0)
        return {
            "admitted": admitted,
            "generated": self._generated(scheduler, line, before),
            "running_s": np.nan_to_num(gap_s * (before["running"] + line["running"]) / 2) * ~was_idle,
            "prefill_s": prefill_s,
            "first_token_s": _first_token_s(line, before, prefill_s, is_back_to_back),
        }

    def _prefill_s(
        self,
        scheduler: _Scheduler,
        line: Columns,
        before: Columns,
        gap_s: Floats,
        is_timed: NDArray[np.bool_],
    ) -> Floats:
        """How long each prefill step took. It is unknown until some have run back to back."""
        # A line with the input throughput is written after its step, and has the time since the last one.
        is_after = line["input_throughput"] > 0
        exact_s = line["new_tokens"] / np.where(is_after, line["input_throughput"], nan)
        scheduler.timed_s += np.where(is_after, exact_s, gap_s)[is_timed].sum()
        scheduler.timed_tokens += np.where(is_after, line["new_tokens"], before["new_tokens"])[is_timed].sum()
        token_s = scheduler.timed_s / scheduler.timed_tokens if scheduler.timed_s else nan
        return np.asarray(np.fmin(line["new_tokens"] * token_s, exact_s + 0 * token_s))

    def _generated(self, scheduler: _Scheduler, line: Columns, before: Columns) -> Floats:
        """The throughput of a decode line is its tokens over the time since the decode line before."""
        generated = np.zeros(len(line["time"]))
        if not len(rows := np.flatnonzero(line["throughput"] >= 0)):
            return generated
        times = line["time"][rows]
        gap_s, scheduler.decoded_at = np.diff(times, prepend=scheduler.decoded_at), times[-1]
        accepted = np.fmax(line["accept_length"][rows], 1)
        made, per_step = line["throughput"][rows] * gap_s, line["running"][rows] * accepted
        is_steady = (before["throughput"][rows] >= 0) & (before["running"][rows] == line["running"][rows])
        is_steady &= (gap_s >= 0) & (gap_s < _LONG_GAP_S)
        self._steady += (made[is_steady].sum(), per_step[is_steady].sum())
        # A long gap may hold a restart, after which the throughput is of a shorter time.
        steps = self.steps_per_line
        most = (
            max(steps, USUAL_STEPS_PER_LINE)
            * accepted
            * np.nanmax(line["running"] + np.nan_to_num(line["new_requests"]))
        )
        made = np.where(gap_s >= _LONG_GAP_S, np.minimum(made, most), made)
        generated[rows] = np.where(gap_s >= 0, made, steps * per_step)
        return generated


def _first_token_s(
    line: Columns, before: Columns, prefill_s: Floats, is_back_to_back: NDArray[np.bool_]
) -> Floats:
    """The time to a first token that the queue does not show, summed over a batch's requests.

    A request waits for its own step. The scheduler also prepares a batch while the step before still runs.
    """
    ahead_s = np.append(prefill_s[:1], prefill_s[:-1]) * is_back_to_back
    ahead_s = np.where(np.isnan(ahead_s), prefill_s * is_back_to_back, ahead_s)
    # Where the line follows its step, a request that was seen in the queue was counted there until the end.
    unseen = (line["new_requests"] - np.nan_to_num(before["queue"])).clip(min=0)
    is_after = line["input_throughput"] >= 0
    return np.where(
        is_after, unseen * (prefill_s + ahead_s / 2), line["new_requests"] * (prefill_s + ahead_s)
    )
