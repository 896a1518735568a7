"""Finds a server that stands still because it compiles kernels."""

from typing import Any

from sglscope.diagnosis.failures import LogRule, failure_in, firing_for
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Verdict
from sglscope.model.records import Finding
from sglscope.sglang.logs import explanations


class Compiling(LogRule, frozen=True):
    """**Warning**, or worse if requests are stuck. A serving rank has stopped, and its log says that it
    compiles kernels. If it is still stopped `starting_s` seconds after the last such line, it is treated as
    hung. Needs the log.

    Do not restart it. Compile the kernels beforehand, and keep their cache from one launch to the next.
    """

    id = "compiling"
    category = "harm"
    needs, hides, recovers = "a reply", True, True
    explains, only_in_logs = KINDS, True

    def detect(self, server: Observation) -> Verdict:
        run = server.run
        if not (run and run.compiling and run.compiled) or run.compiling.is_of_start:
            return None
        # A server that has fallen idle since also logs no batch.
        has_stopped = run.stall or "silent" in server.states.values()
        is_long = run.compiled - run.compiling.time >= self.silent_s
        if not (has_stopped or is_long) or server.now - run.compiled > self.starting_s:
            return None
        return firing_for(server, run.compiling, "warning")

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        failure = failure_in(facts)
        return (
            f"{found.target} takes no step. {explanations.cause(failure)} {explanations.details(failure)}",
            explanations.remedy(failure, facts["flags"]),
        )
