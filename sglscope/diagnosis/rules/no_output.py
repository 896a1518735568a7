"""Finds a server whose scheduler works, while nothing reaches its clients."""

from typing import Any

from sglscope.diagnosis.failures import LogRule, failure_in, firing_for
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Verdict
from sglscope.model.records import Finding
from sglscope.sglang.logs import explanations


class NoOutput(LogRule, frozen=True):
    """**Critical.** Two health checks in a row have failed with no output between them, although the
    scheduler ran batches. The detokenizer has hung, or one very long prompt holds everything up. Needs
    the log.

    Take the stack of the detokenizer process, then restart the server.
    """

    id = "no-output"
    category = "outage"
    needs, hides, recovers = "a reply", True, True
    explains, only_in_logs = KINDS, True

    def detect(self, server: Observation) -> Verdict:
        return firing_for(server, server.run.no_output) if server.run and server.run.no_output else None

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        failure = failure_in(facts)
        return (
            f"{found.target} answers nobody. {explanations.cause(failure)} {explanations.details(failure)}",
            explanations.remedy(failure, facts["flags"]),
        )
