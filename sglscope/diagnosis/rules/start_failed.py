"""Finds a launch that never became ready."""

from typing import Any

from sglscope.diagnosis.failures import LogRule, described, failure_of, firing_for
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Verdict
from sglscope.model.records import Finding


class StartFailed(LogRule, frozen=True):
    """**Critical.** The server's log shows a launch that failed, was stopped, or was replaced by another
    before it became ready. It is a **warning** if the log only ends there, as the server may still be
    starting. Needs the log.

    The finding names the stage, the first cause and its line. [Starts, crashes and hangs](failures.md) has
    the remedies.
    """

    id = "start-failed"
    category = "outage"
    needs, hides, recovers = "nothing", True, True
    explains = KINDS

    def detect(self, server: Observation) -> Verdict:
        if not (failure := failure_of(server)) or not failure.is_of_start:
            return None
        return firing_for(server, failure, "warning" if failure.code == "start-unfinished" else "critical")

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return described(found)
