"""Measures how long each rank's decode steps take, and tells when that is unusually long."""

from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from sglscope.diagnosis.baseline import Baseline, Pace, Work
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.model.records import LOG_SOURCE

EVERY_S = 4.5
_LASTS_S, _DRAINS_S = 60, 30
_STEPS_PER_REPORT, _STEPS_TO_NEXT_LINE = 15, 100


class _Load(NamedTuple):
    """What decides the time of a rank's steps. Under DP attention, that is the work of all ranks."""

    running: float
    prefilled: float
    prefill_s: float
    largest_batch: float = 0
    most_tokens: float = 0


class PaceJudge:
    """Under DP attention all ranks step together, so each step takes as long as the slowest rank needs."""

    def __init__(self, limits: SharedThresholds) -> None:
        self._limits = limits
        self._work: dict[int, tuple[Work, _Load]] = {}
        self._shrank_at: dict[int, float] = {}
        self._measured_at = 0.0
        self.paces: dict[int, Pace] = {}

    @property
    def reports_every_s(self) -> float:
        """A busy rank publishes its figures only after so many decode steps."""
        return _STEPS_PER_REPORT * max([pace.step_s for pace in self.paces.values()], default=0)

    @property
    def slow(self) -> dict[int, Pace]:
        return {rank: pace for rank, pace in self.paces.items() if pace.time - pace.slow_since >= 2 * EVERY_S}

    def measure(self, server: Observation, usual: Baseline) -> None:
        now, latest = server.now, server.latest
        if now - self._measured_at < EVERY_S:
            return
        self._measured_at, earlier, self.paces = now, self.paces, {}
        is_logged = server.info.source == LOG_SOURCE
        shared = _shared_load(server) if latest.is_lockstep else None
        rows = [latest.running, latest.used, latest.prefilled]
        rows += [latest.steps, latest.batch_sum, latest.decode_us, latest.generated]
        for rank, (running, tokens, prefilled, *counters) in zip(
            server.sample.keys, np.array(rows).T.tolist(), strict=True
        ):
            work, load, last = Work(now, *counters), shared or _Load(running, prefilled, 0), earlier.get(rank)
            before, load_before = self._work.get(rank, (None, load))
            pace = before and Pace.between(before, work)
            if pace or before is None or running == 0 or work.steps < before.steps or isnan(before.steps):
                self._work[rank] = work, load
            if not (before and pace):
                # A rank with no work logs nothing, so its pace holds only until its next line is overdue.
                lasts_s = min(_LASTS_S, _STEPS_TO_NEXT_LINE * last.step_s) if last and is_logged else _LASTS_S
                if last and running != 0 and now - last.time < max(lasts_s, 2 * EVERY_S):
                    self.paces[rank] = last
                continue
            if self._is_draining(server, rank, load_before, load):
                self.paces[rank] = last or pace
                continue
            batch = max(pace.batch, load.largest_batch)
            held = max(tokens / max(1, running) * pace.batch, load.most_tokens)
            usual_s, is_slow = self._judge(pace.step_s, batch, held, usual)
            steps = work.steps - before.steps
            prefill_per_step = (load.prefilled - load_before.prefilled) / steps if shared else nan
            waited_s = (load.prefill_s - load_before.prefill_s) / steps
            waits_for_prefill = waited_s > 0 and waited_s >= (pace.step_s - usual_s) / 2
            if is_logged or not waited_s:  # Where prefills cannot be timed, their number has to tell.
                waits_for_prefill |= prefill_per_step > 2 * max(0, usual["prefill_per_step"])
            since = min(before.time, last.slow_since if last else inf) if is_slow else inf
            self.paces[rank] = pace._replace(
                usual_s=usual_s, slow_since=since, waits_for_prefill=bool(waits_for_prefill)
            )
            if running > 0 and not is_slow:
                usual.note_step(now, batch, pace.step_s, held)
                usual.note(now, "accept_length", pace.accept_length)
                usual.note(now, "prefill_per_step", prefill_per_step)
        if server.info.role:
            usual.note(now, "transfer_ms", np.fmax.reduce(latest.transfer_ms, initial=nan))

    def _is_draining(self, server: Observation, rank: int, before: _Load, load: _Load) -> bool:
        """Steps are slow at the end of a burst, where each new batch size can compile kernels."""
        is_decode = server.info.role == "decode"
        if load.running > before.running if is_decode else load.prefilled > before.prefilled:
            self._shrank_at.pop(rank, None)
        elif load.running < before.running:
            self._shrank_at[rank] = server.now
        return server.now - self._shrank_at.get(rank, -inf) < _DRAINS_S

    def _judge(self, step_s: float, batch: float, tokens: float, usual: Baseline) -> tuple[float, bool]:
        """The usual time of such a step, and whether this one is slow. Steady steps allow a finer test."""
        limits, usual_s = self._limits, usual.step_s(batch, tokens)
        factor = max(limits.least_slowdown, min(limits.slow_step_factor, usual.step_noise(batch, tokens)))
        return usual_s, usual_s > 0 and step_s >= max(limits.least_step_s, factor * usual_s)


def _shared_load(server: Observation) -> _Load:
    """The sample, unlike the latest figures, still has the counters of a rank that has gone quiet."""
    names = ("num_running_reqs", "total_prefill_uncached_tokens", "total_prefill_busy_us")
    running, prefilled, busy_us = (float(np.nansum(server.sample[name])) for name in names)
    largest = np.fmax.reduce([server.latest.running, server.latest.used], axis=1, initial=0).tolist()
    return _Load(running, prefilled, busy_us / 1e6, *largest)
