"""Finds a server that keeps logging the same error."""

from typing import Any

from msgspec import convert, to_builtins

from sglscope.common.words import duration
from sglscope.diagnosis.failures import LogRule
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Count, Firing, Verdict
from sglscope.model.records import Finding
from sglscope.model.runs import Failure, LogPlace
from sglscope.sglang.logs import explanations
from sglscope.sglang.logs.failures import BY_CODE
from sglscope.sglang.logs.runs import RECENT_ERRORS_S
from sglscope.storage.findings import findings_between


class ErrorFlood(LogRule, frozen=True):
    """**Warning.** One process has logged `flood_errors` errors from one place within five minutes, and the
    server has gone on. Needs the log.

    Read the line that the finding points to. Its text is not shown, because it could hold a prompt.
    """

    id = "error-flood"
    category = "harm"
    needs = "nothing"
    flood_errors: Count = 20

    def detect(self, server: Observation) -> Verdict:
        errors = (
            [each for each in server.run.errors if not BY_CODE[each.code].is_refusal] if server.run else []
        )
        most = max(errors, key=lambda each: each.recent, default=None)
        if most is None or most.recent < self.flood_errors:
            return None
        if most.code == "transfer-failed" and any(
            (found.target, found.rule) == (server.name, "transfers-fail")
            for found in findings_between(server.history, most.recent_since)
        ):
            return None
        facts = {"errors": most.recent, "code": most.code, "raised": most.raised, "where": most.where}
        flags = server.flags(*explanations.REMEDY_SETTINGS)
        return Firing("warning", (), most.recent_since, log=to_builtins(most.log), flags=flags, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        failure = Failure(facts["code"], found.since, convert(facts["log"], LogPlace), "serving")
        what = " in ".join(filter(None, [facts["raised"], facts["where"]]))
        message = f"{found.target} logged the same error {facts['errors']:,} times within "
        message += duration(RECENT_ERRORS_S) + (f": {what}." if what else ".")
        pointer = explanations.pointer(failure.log)
        if failure.code == "unknown":
            remedy = "Read that line, and check whether the requests that set it off get their answers."
            return f"{message} {pointer}", remedy
        return f"{message} {explanations.cause(failure)} {pointer}", explanations.remedy(
            failure, facts["flags"]
        )
