"""Finds clients that leave before their answer is complete."""

from typing import Any

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.diagnosis.signals import RESPONSES
from sglscope.model.records import Finding


class ClientsGiveUp(Rule, frozen=True):
    """Enough clients leave before the end of their answers to [count as harm](#what-counts-as-harm), and no
    earlier rule has found the server slow. Needs `--enable-metrics`.

    Raise the timeout of the clients or of a proxy, or ask for shorter answers.
    """

    id = "clients-give-up"
    category = "harm"
    follows_load = True
    rests_on = RESPONSES
    needs, explains = "a reply", ("gave-up",)

    def detect(self, server: Observation) -> Verdict:
        if server.info.metrics_detail is not None:
            return server.needs_metrics
        if not (harm := server.worst_harm(self.explains)) or server.may_soon_be_explained(harm):
            return None
        return Firing("warning", (), harm.since)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{found.target} loses its clients before their answers end, though nothing queues and "
            f"its steps are not slow.",
            "Their answers take longer than they wait. Raise the timeout of the clients or of a "
            "proxy, or lower max_tokens.",
        )
