"""Finds requests that fail, where no other rule has found why."""

from typing import Any

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict, flag
from sglscope.diagnosis.signals import RESPONSES
from sglscope.model.records import Finding


class RequestsFail(Rule, frozen=True):
    """Enough requests fail or are refused to [count as harm](#what-counts-as-harm), and no earlier rule
    explains why. Needs `--enable-metrics`, or a log with access lines.

    For a 5xx status, read the server's log. For a 4xx status, look at what the clients send.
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
        return Firing("warning", (), harm.since, flags=server.flags("max_queued_requests"))

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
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
