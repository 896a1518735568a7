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
from sglscope.sglang.logs.lifecycle import Limits, Start
from sglscope.sglang.releases import pipeline_stages

_Bools = NDArray[np.bool_]

AMOUNTS = ("admitted", "generated", "running_s", "prefill_s", "first_token_s")
USUAL_STEPS_PER_LINE, USUAL_CHUNK_TOKENS = 40, 8192  # These are SGLang's defaults.

_READ = ["time", "place", "process", "running", "queue", "new_requests", "new_tokens"]
_READ += ["throughput", "input_throughput", "accept_length", "follows_step", "pending_tokens"]
_PAGE_TOKENS = 128  # A chunk can fall short of its size by up to a page.
_LONG_GAP_S = 10
_TIMED_S = 8  # A time stamp has whole seconds, so steps are timed over this long.


@dataclass
class _Scheduler:
    """What is carried from one block of a scheduler's lines to the next."""

    last: Columns = field(default_factory=dict)
    decoded_at: float = nan
    timed_s: float = 0  # How much longer than decode steps the prefills took that ran back to back.
    timed_tokens: float = 0
    prefills: float = 0  # This and the next are counted since the last decode line.
    wakes: float = 0
    timed_lines: Floats = field(default_factory=lambda: np.empty((2, 0)))  # Their seconds and their steps.


class BatchReader:
    """Takes the blocks of a log in order."""

    def __init__(self) -> None:
        self._chunk_tokens = USUAL_CHUNK_TOKENS  # Below 1, prompts are not cut into chunks.
        self._stages = 1  # With several pipeline stages, each line is of another micro-batch.
        self._schedulers: dict[float, _Scheduler] = {}
        self._steady = np.zeros(2)  # The tokens that were made, and the tokens of one step, of steady lines.

    @property
    def steps_per_line(self) -> int:
        """--decode-log-interval, for a log that does not reach back to its start."""
        made, per_step = self._steady.tolist()
        seen = made / per_step if made > 100 * USUAL_STEPS_PER_LINE else USUAL_STEPS_PER_LINE
        return USUAL_STEPS_PER_LINE if 0.7 < seen / USUAL_STEPS_PER_LINE < 1.4 else max(1, round(seen))

    def configure(self, records: Iterable[object]) -> None:
        """Take the settings of any launch among these records."""
        for record in records:
            if isinstance(record, Limits):
                self._chunk_tokens = record.chunk_tokens
            elif isinstance(record, Start):
                self._stages = pipeline_stages(record.info.settings)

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
        last = scheduler.last
        before = {name: np.concatenate([last.get(name, [nan]), each[:-1]]) for name, each in line.items()}
        scheduler.last = {name: values[-1:] for name, values in line.items()}
        gap_s = _known(line["time"] - before["time"])
        is_prefill, was_prefill = line["new_requests"] >= 0, before["new_requests"] >= 0
        # A prefill line counts the requests that ran before its batch joined them.
        ran = _known(before["running"] + _known(before["new_requests"]))
        # A prompt that is cut into chunks is counted as a new request in each of them.
        continues = (
            is_prefill
            & (self._chunk_tokens > 0)
            & (before["new_tokens"] + before["running"] > self._chunk_tokens - _PAGE_TOKENS)
            & (before["pending_tokens"] != 0)
            & (line["running"] < ran)
            & (before["queue"] - line["queue"] < line["new_requests"])
        )
        admitted = _known(line["new_requests"]) - continues
        # With more to prefill and no request leaving, SGLang runs one prefill step right after another.
        is_back_to_back = (
            is_prefill
            & was_prefill
            & ((before["queue"] > 0) & (self._stages == 1) | continues)
            & (line["running"] >= ran - continues)
        )
        was_idle = is_prefill & (line["running"] == 0) & ~(before["queue"] > 0)
        generated, step_s, has_idled = self._decoding(scheduler, line, before, was_idle)
        prefill_s = self._prefill_s(scheduler, line, before, gap_s, is_back_to_back, step_s)
        # New requests run from their prefill line on, or from the end of its step if that is yet to come.
        joined_s = _known(gap_s - _known(_previous(prefill_s)) * ~(before["follows_step"] > 0))
        joined_s *= _known(before["new_requests"]) - continues
        running_s = _known(gap_s * (before["running"] + line["running"]) + joined_s) / 2 * ~was_idle
        # The log does not tell when the last request left before an idle time, so the steps are counted.
        least_s = generated * step_s / np.fmax(line["accept_length"], 1)
        ahead_s = _ahead_s(line, prefill_s, is_back_to_back, step_s)
        first_token_s = _first_token_s(line, before, prefill_s * self._stages, ahead_s, continues)
        return {
            "admitted": admitted,
            "generated": generated,
            "running_s": running_s + _shortfall(running_s, least_s, line["throughput"] >= 0) * has_idled,
            "prefill_s": prefill_s,
            "first_token_s": first_token_s,
        }

    def _decoding(
        self, scheduler: _Scheduler, line: Columns, before: Columns, was_idle: _Bools
    ) -> tuple[Floats, Floats, _Bools]:
        """For each line: its tokens, the recent time of a step, and whether the rank idled before it."""
        rows = np.flatnonzero(line["throughput"] >= 0)
        times = line["time"][rows]
        gap_s = np.diff(times, prepend=scheduler.decoded_at)
        scheduler.decoded_at = times[-1] if len(rows) else scheduler.decoded_at
        prefills, scheduler.prefills = _between(rows, line["new_requests"] >= 0, scheduler.prefills)
        wakes, scheduler.wakes = _between(rows, was_idle, scheduler.wakes)
        generated, has_idled = np.zeros(len(was_idle)), np.zeros(len(was_idle), bool)
        generated[rows], has_idled[rows] = self._generated(line, before, rows, gap_s), wakes > 0
        is_timed = (wakes == 0) & (gap_s >= 0) & (gap_s < 6 * _LONG_GAP_S)
        earlier = scheduler.timed_lines
        timed = np.hstack([earlier, np.array([gap_s, self.steps_per_line + prefills])[:, is_timed]])
        sums = np.hstack([np.zeros((2, 1)), timed.cumsum(axis=1)])
        scheduler.timed_lines = timed[:, sums[0, 1:] > sums[0, -1] - _TIMED_S]
        # The steps around a line are those that the next decode line tells of.
        ends = earlier.shape[1] + rows[is_timed].searchsorted(np.arange(len(was_idle))) + 1
        ends = np.maximum(ends, sums[0].searchsorted(_TIMED_S)).clip(max=timed.shape[1])
        starts = (sums[0].searchsorted(sums[0, ends] - _TIMED_S, side="right") - 1).clip(min=0)
        seconds, steps = sums[:, ends] - sums[:, starts]
        return generated, seconds / np.where(seconds > 0, steps, nan), has_idled

    def _prefill_s(
        self,
        scheduler: _Scheduler,
        line: Columns,
        before: Columns,
        gap_s: Floats,
        is_timed: _Bools,
        step_s: Floats,
    ) -> Floats:
        """How long each prefill step took: as long as a decode step, and longer with each token."""
        # The input throughput is that of the last step that has ended, over the time between two lines.
        is_after = line["follows_step"] > 0
        tokens = np.where(is_after, line["new_tokens"], before["new_tokens"])
        exact_s = tokens / np.where(line["input_throughput"] > 0, line["input_throughput"], nan)
        fixed_s = _known(step_s)
        scheduler.timed_s += (np.where(exact_s > 0, exact_s, gap_s) - fixed_s)[is_timed].sum()
        scheduler.timed_tokens += tokens[is_timed].sum()
        token_s = max(0, scheduler.timed_s / scheduler.timed_tokens) if scheduler.timed_tokens else nan
        likely_s = np.fmax(fixed_s + line["new_tokens"] * token_s, step_s + 0 * line["new_tokens"])
        return np.where(is_after & (exact_s < likely_s), exact_s, likely_s)

    def _generated(self, line: Columns, before: Columns, rows: NDArray[np.intp], gap_s: Floats) -> Floats:
        """The throughput of a decode line is its tokens over the time since the decode line before."""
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
            * np.nanmax(line["running"] + _known(line["new_requests"]))
        )
        made = np.where(gap_s >= _LONG_GAP_S, np.minimum(made, most), made)
        return np.where(gap_s >= 0, made, steps * per_step)


def _known(amounts: Floats) -> Floats:
    """An amount that is unknown counts as 0, and none can be negative."""
    return np.fmax(amounts, 0)


def _previous(values: Floats) -> Floats:
    return np.concatenate([values[:1], values[:-1]])


def _between(rows: NDArray[np.intp], amounts: Floats | _Bools, carried: float = 0) -> tuple[Floats, float]:
    """The sum of the amounts up to each of these rows since the one before, and the sum after the last."""
    sums = np.cumsum(amounts, dtype=float) + carried
    return np.diff(sums[rows], prepend=0), sums[-1] - (sums[rows[-1]] if len(rows) else 0)


def _shortfall(amounts: Floats, least: Floats, is_end: _Bools) -> Floats:
    """At each end, how far the amounts since the end before fall short of the least."""
    rows, lacking = np.flatnonzero(is_end), np.zeros(len(amounts))
    lacking[rows] = np.fmax(0, least[rows] - _between(rows, amounts)[0])
    return lacking


def _ahead_s(line: Columns, prefill_s: Floats, is_back_to_back: _Bools, step_s: Floats) -> Floats:
    """The step ahead of each prefill. The scheduler prepares a batch while the step before it still runs."""
    earlier_s = np.where(np.isnan(_previous(prefill_s)), prefill_s, _previous(prefill_s))
    return np.where(is_back_to_back, earlier_s, _known(step_s) * (line["running"] > 0))


def _first_token_s(
    line: Columns, before: Columns, step_s: Floats, ahead_s: Floats, continues: _Bools
) -> Floats:
    """The time to a first token that the queue does not show, summed over a batch's requests."""
    # Where the line follows its step, a request that was seen in the queue was counted there until the end.
    unseen = _known(line["new_requests"] - _known(before["queue"]))
    requests = np.where(line["follows_step"] > 0, np.fmax(unseen, continues), line["new_requests"])
    return np.asarray(requests * step_s + (requests - continues) * ahead_s)
