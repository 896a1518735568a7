"""What the rules share that rest on a failure in a server's log."""

from math import inf
from typing import Any

from msgspec import convert, to_builtins
from msgspec.structs import replace

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule
from sglscope.model.records import Finding, Severity
from sglscope.model.runs import Failure, LogPlace
from sglscope.sglang.logs import explanations

_DYING_S = 60  # A server can go on answering for a while after a crash.


def failure_of(server: Observation) -> Failure | None:
    """The failure in its log, unless the server has answered since."""
    run, info = server.run if server.info.failed_polls else None, server.info
    return run.failure if run and (run.updated or 0) >= (info.last_reply or -inf) - _DYING_S else None


def evidence_of(server: Observation, failure: Failure) -> dict[str, Any]:
    flags = server.flags(*explanations.REMEDY_SETTINGS, "soft_watchdog_timeout")
    return {"failure": to_builtins(failure), "log": to_builtins(failure.log), "flags": flags}


def firing_for(server: Observation, failure: Failure, severity: Severity = "critical") -> Firing:
    since = min(failure.time, max(failure.since, server.now - server.watched_s))
    return Firing(severity, (), since, **evidence_of(server, failure))


def failure_in(facts: dict[str, Any]) -> Failure:
    return convert(facts["failure"], Failure)


def described(found: Finding) -> tuple[str, str]:
    failure = failure_in(found.evidence)
    message = f"{found.target} {explanations.headline(failure)} {explanations.details(failure)}"
    return message, explanations.remedy(failure, found.evidence["flags"])


class LogRule(Rule, frozen=True):
    """A rule whose findings can point to a line of a log, which they have as `log` in their evidence."""

    def in_words(self, found: Finding) -> Finding:
        found = super().in_words(found)
        place = convert(found.evidence.get("log"), LogPlace | None)
        headline = "failure" in found.evidence and explanations.headline(failure_in(found.evidence))
        headline = f"{found.target} {headline}"
        return replace(
            found,
            log=place if place and place.line else None,
            headline=headline if found.message.startswith(headline) else None,
        )
