"""Tells a rank that is in one long step, as it often is, from one that hangs."""

from typing import Any

import numpy as np

from sglscope.common.words import duration, subject
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.diagnosis.signals import HEARTBEAT
from sglscope.model.records import Finding

_LOOK_BACK_S = 3600
_MARGIN = 1.5


class LongStep(Rule, frozen=True):
    """**Info.** A rank is silent, but it is probably in one very long prefill step. That is assumed if two
    prefill steps in the last hour took over `silent_s` seconds, and the silence is at most one and a half
    times the longest of them.

    Nothing needs to be done. A smaller `--chunked-prefill-size` makes prefill steps shorter.
    """

    id = "long-step"
    shows_in_logs = False
    rests_on = HEARTBEAT
    needs, hides, recovers, state = "a reply", True, True, "ok"

    def detect(self, server: Observation) -> Verdict:
        if not (
            silent := server.unhidden(rank for rank, state in server.states.items() if state == "silent")
        ):
            return None
        usual_s = self._longest_prefill_s(server)
        ages = dict(zip(server.sample.keys, server.sample["heartbeat_age_s"].tolist(), strict=True))
        if not (ranks := tuple(rank for rank in silent if ages[rank] <= _MARGIN * usual_s)):
            return None
        age_s = max(ages[rank] for rank in ranks)
        return Firing("info", ranks, server.sample.time - age_s, step_s=age_s, usual_step_s=usual_s)

    def _longest_prefill_s(self, server: Observation) -> float:
        """A silence was a prefill step if the prefill time that the rank then reported accounts for it."""
        ages, busy_us = server.recent(("heartbeat_age_s", "total_prefill_busy_us"), _LOOK_BACK_S).values
        ended = (ages[:-1] >= self.silent_s) & (np.diff(busy_us, axis=0) >= 0.8e6 * ages[:-1])
        return float(ages[:-1][ended].max()) if ended.any(axis=1).sum() >= 2 else 0

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'is', 'are')} in a long step, for "
            f"{duration(facts['step_s'])} "
            f"so far. Up to {duration(facts['usual_step_s'])} is usual here.",
            "Nothing needs to be done.",
        )
