"""Finds KV memory that stays in use on a rank with no requests."""

from typing import Any

import numpy as np

from sglscope.common.words import duration, subject, whole
from sglscope.diagnosis.observation import Bools, Figures, Observation, Sustained
from sglscope.diagnosis.rule import NEEDS_USAGE, Firing, Rule, Seconds, Share, Verdict
from sglscope.model.records import Finding

_DRIFT = 0.01  # A long prompt in chunked prefill is in no count of requests, but its usage keeps growing.


class KvLeak(Rule, frozen=True):
    """**Warning.** A rank has had no request in any queue or stage for `leak_s` seconds, yet its usage stays
    level above `leak_usage`.

    Take a snapshot for the bug report, then restart.
    """

    id = "kv-leak"
    window = "leak_s"
    leak_s: Seconds = 60
    leak_usage: Share = 0.05

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if not server.reports(latest.usage):
            return NEEDS_USAGE
        if 0 not in latest.running.tolist():
            return None

        def leaking(then: Figures) -> Bools:
            idle: Bools = then.running + then.waiting + np.nansum(then.stages, axis=0) == 0
            return idle & (then.usage > self.leak_usage) & (np.abs(then.usage - latest.usage) <= _DRIFT)

        if not isinstance(ranks := server.lasting(leaking, self.leak_s), Sustained):
            return ranks
        facts = {"usage": latest.usage[ranks.columns].mean(), "tokens": ranks.total(latest.used)}
        return Firing("warning", ranks.ranks, ranks.since, window_s=self.leak_s, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'has', 'have')} had no request for over "
            f"{duration(facts['window_s'])}, yet {facts['usage']:.0%} of the KV pool "
            f"({whole(facts['tokens'])} tokens) is still held.",
            "Take a snapshot for the bug report, then restart the server to get the memory back.",
        )
