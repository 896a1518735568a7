"""Finds ranks that are alive and have work, but run no step."""

from typing import Any

from sglscope.common.words import counted, duration, subject
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    Firing,
    Rule,
    Seconds,
    Verdict,
)
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding


class NoProgress(Rule, frozen=True):
    """**Critical.** The heartbeat is fresh and requests wait, but the prefill and decode counters have been
    flat for `no_progress_s` seconds. Needs 0.5.17.

    Look for KV memory that is never freed, and at the PD stages. Otherwise take a snapshot and restart.
    """

    id = "no-progress"
    category = "outage"
    suspects_hardware = True
    shows_in_logs = False
    rests_on = STEP_TIMES
    window, hides, explains = "no_progress_s", True, KINDS
    no_progress_s: Seconds = 30

    def detect(self, server: Observation) -> Verdict:
        if not server.reports(server.latest.prefill_us):
            return Needs("the step counters of /v1/loads (SGLang 0.5.17)")
        if not server.longest_queue:
            return None
        ranks = server.lasting(
            lambda then: (then.waiting > 0) & server.no_step_since(then), self.no_progress_s
        )
        if not isinstance(ranks, Sustained):
            return ranks
        waiting = ranks.total(server.latest.waiting)
        return Firing("critical", ranks.ranks, ranks.since, waiting=waiting, window_s=self.no_progress_s)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'is', 'are')} alive, "
            f"with {counted(facts['waiting'], 'request')} waiting, "
            f"but no prefill or decode step has run for over {duration(facts['window_s'])}.",
            "Look at the KV cache for memory that is never freed, and at any PD stage queues. "
            "If neither explains it, take a snapshot and restart the server.",
        )
