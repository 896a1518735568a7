"""Follows how long each rank's decode steps take, and tells which are slow for the work that they do."""

from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from sglscope.diagnosis.baseline import Baseline, Pace, Work
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.sglang.releases import has_dp_attention

EVERY_S = 4.5
_LASTS_S = 60
_STEPS_PER_REPORT = 15


class _Prefill(NamedTuple):
    """How much all the ranks of a server have prefilled."""

    tokens: float
    busy_s: float


class PaceJudge:
    """Under DP attention all ranks step together, so each step takes as long as the slowest rank needs."""

    def __init__(self, limits: SharedThresholds) -> None:
        self._limits = limits
        self._work: dict[int, tuple[Work, _Prefill]] = {}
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
        is_lockstep = has_dp_attention(server.info.settings)
        prefill = _Prefill(0, 0)
        if is_lockstep:  # The sample still has the counters of a rank that has gone quiet.
            tokens, busy_us = (
                server.sample[name] for name in ("total_prefill_uncached_tokens", "total_prefill_busy_us")
            )
            prefill = _Prefill(float(np.nansum(tokens)), float(np.nansum(busy_us)) / 1e6)
            largest = np.fmax.reduce([latest.running, latest.used], axis=1, initial=0).tolist()
        rows = (
            latest.running,
            latest.used,
            latest.steps,
            latest.batch_sum,
            latest.decode_us,
            latest.generated,
        )
        for rank, (running, tokens, *counters) in zip(
            server.sample.keys, np.array(rows).T.tolist(), strict=True
        ):
            work, last = Work(now, *counters), earlier.get(rank)
            before, prefilled = self._work.get(rank, (None, prefill))
            pace = before and Pace.between(before, work)
            if pace or before is None or running == 0 or work.steps < before.steps or isnan(before.steps):
                self._work[rank] = work, prefill
            if not (before and pace):
                if last and running != 0 and now - last.time < _LASTS_S:
                    self.paces[rank] = last
                continue
            batch, held = pace.batch, tokens / max(1, running) * pace.batch
            if is_lockstep:
                batch, held = max(batch, largest[0]), max(held, largest[1])
            usual_s, steps = usual.step_s(batch, held), work.steps - before.steps
            factor = max(
                self._limits.least_slowdown, min(self._limits.slow_step_factor, usual.step_noise(batch, held))
            )
            is_slow = usual_s > 0 and pace.step_s >= max(self._limits.least_step_s, factor * usual_s)
            tokens_per_step = (prefill.tokens - prefilled.tokens) / steps
            waited_s = (prefill.busy_s - prefilled.busy_s) / steps
            # Where prefill steps could not be timed, it is enough that there were far more than usual.
            is_shared = (
                waited_s >= (pace.step_s - usual_s) / 2
                if waited_s > 0
                else tokens_per_step > 2 * np.nan_to_num(usual["prefill_per_step"])
            )
            since = min(before.time, last.slow_since if last else inf) if is_slow else inf
            self.paces[rank] = pace._replace(
                usual_s=usual_s, slow_since=since, waits_for_prefill=bool(is_lockstep and is_shared)
            )
            if running > 0 and not is_slow:
                usual.note_step(now, batch, pace.step_s, held)
                usual.note(now, "accept_length", pace.accept_length)
                usual.note(now, "prefill_per_step", tokens_per_step if is_lockstep else nan)
        if server.info.role:
            usual.note(now, "transfer_ms", np.fmax.reduce(latest.transfer_ms, initial=nan))
