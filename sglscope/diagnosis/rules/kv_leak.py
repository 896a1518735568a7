"""Finds KV memory that stays in use on a rank with no requests."""

from typing import Any

import numpy as np

from sglscope.common.words import duration, subject, whole
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    NEEDS_USAGE,
    Firing,
    Rule,
    Seconds,
    Share,
    Verdict,
)
from sglscope.measurement.loads import Bools, RankLoads
from sglscope.model.records import Finding

_DRIFT = 0.01  # A long prompt in chunked prefill is in no count of requests, but its usage keeps growing.


class KvLeak(Rule, frozen=True):
    """**Warning.** A rank has had no request at all for `leak_s` seconds, yet its KV usage stays above
    `leak_usage`. Memory that open streaming sessions hold is not counted. On a PD decode server the usage may
    also be rising, and the finding then names any failed transfers.

    Take a snapshot for the bug report, then restart.
    """

    id = "kv-leak"
    shows_in_logs = False
    window = "leak_s"
    leak_s: Seconds = 60
    leak_usage: Share = 0.05

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if not server.reports(latest.usage):
            return NEEDS_USAGE
        if 0 not in latest.running.tolist():
            return None

        if not (latest.usage > self.leak_usage).any():
            return None
        in_sessions = server.pool("streaming_session_held_tokens")
        if server.info.settings.get("enable_streaming_session") and not server.reports(in_sessions):
            return Needs("--enable-metrics, to tell a leak from an open streaming session")
        least = self.leak_usage + np.nan_to_num(in_sessions / latest.capacity)
        # A PD decode server has no chunked prefill, so there the usage may also rise.
        rises = server.info.role == "decode"

        def leaking(then: RankLoads) -> Bools:
            idle: Bools = then.running + then.waiting + np.nansum(then.stages, axis=0) == 0
            level = (np.abs(then.usage - latest.usage) <= _DRIFT) | (rises & (then.usage < latest.usage))
            return np.asarray(idle & (then.usage > least) & level)

        if not isinstance(
            ranks := server.lasting(leaking, self.leak_s, self.steady_share if rises else 1), Sustained
        ):
            return ranks
        facts = {"usage": latest.usage[ranks.columns].mean(), "tokens": ranks.total(latest.used)}
        if ranks.growth(ranks.window.usage) > _DRIFT:
            facts["failed_transfers"] = ranks.total(
                server.pool_growth("num_transfer_failed_reqs_total", self.leak_s)
            )
        return Firing("warning", ranks.ranks, ranks.since, window_s=self.leak_s, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        if facts.get("failed_transfers"):
            return (
                f"{subject(found.target, found.dp_ranks, 'leaks', 'leak')} KV memory with failed transfers: "
                f"{facts['failed_transfers']:.0f} failed in {duration(facts['window_s'])}, and "
                f"usage has risen to "
                f"{facts['usage']:.0%} with no request in any stage.",
                "Mend the transfer link, then restart the server. A larger pool would only fill up later.",
            )
        return (
            f"{subject(found.target, found.dp_ranks, 'has', 'have')} had no request for over "
            f"{duration(facts['window_s'])}, yet {facts['usage']:.0%} of the KV pool "
            f"({whole(facts['tokens'])} tokens) is still held.",
            "Take a snapshot for the bug report, then restart the server to get the memory back.",
        )
