"""Finds requests that fail, where no other rule has found why."""

from typing import Any

from msgspec import convert, to_builtins

from sglscope.diagnosis.failures import LogRule
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Verdict, flag
from sglscope.diagnosis.signals import RESPONSES
from sglscope.model.records import Finding
from sglscope.model.runs import Failure
from sglscope.sglang.logs import explanations
from sglscope.sglang.logs.failures import BY_CODE


class RequestsFail(LogRule, frozen=True):
    """Enough requests fail or are refused to [count as harm](#what-counts-as-harm), and no earlier rule
    explains why. Needs `--enable-metrics`, or a log with access lines.

    For a 5xx status, read the server's log. For a 4xx status, look at what the clients send. If the log shows
    that requests are refused for their length, the finding gives the limit.
    """

    id = "requests-fail"
    category = "harm"
    rests_on = RESPONSES
    needs, explains = "a reply", ("errors", "refused")

    def detect(self, server: Observation) -> Verdict:
        if server.info.metrics_detail is not None and not server.has_recent("new_failures"):
            return server.needs_metrics
        harm = server.worst_harm(self.explains)
        if not harm or (harm.kind == "refused" and server.may_soon_be_explained(harm)):
            return None
        for each in server.run.errors if server.run else ():
            if BY_CODE[each.code].is_refusal and each.last >= harm.since:
                refusal, flags = to_builtins(each.failure), server.flags(*explanations.REMEDY_SETTINGS)
                return Firing("warning", (), harm.since, refusal=refusal, log=refusal["log"], flags=flags)
        return Firing("warning", (), harm.since, flags=server.flags("max_queued_requests"))

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        if "refusal" in facts and (facts["status"] or 400) < 500:
            refusal = convert(facts["refusal"], Failure)
            message = f"{explanations.cause(refusal)} {explanations.pointer(refusal.log)}"
            return message, explanations.remedy(refusal, facts["flags"])
        if facts["harm"] == "refused":
            limit = facts["flags"].get("max_queued_requests") and flag(found, "max_queued_requests")
            remedy = "Look at the error that clients get, such as for a prompt over the context length."
            return (
                f"{found.target} turns requests away or ends their streams with an error, though no "
                f"queue stands.",
                f"Bursts may overflow {limit}: raise it. {remedy}" if limit else remedy,
            )
        if (facts["status"] or 500) >= 500:
            return (
                f"{found.target} answers generation requests with errors.",
                "Read the exception in the server's log.",
            )
        return (
            f"{found.target} rejects what its clients send.",
            "Look at the error that they get: a prompt over the context length, an unknown model or adapter, "
            "a wrong key, or a parameter that this server lacks. If every chat request fails, the fault is "
            "probably the server's: check its --chat-template.",
        )
