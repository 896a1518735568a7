"""Finds requests that a router's own limit turns away."""

from typing import Any

import numpy as np

from sglscope.common.words import counted
from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.rule import Firing, Verdict
from sglscope.model.records import Finding

_FULL_SHARE = 0.9


class RouterOverloaded(DeploymentRule, frozen=True):
    """Enough requests to [count as harm](#what-counts-as-harm) are refused by the router's own admission
    limit: with 429 when its queue is full, or with 503 or 408 after a wait in it. No server sees them. Needs
    the router's `/metrics` or its log.

    If the servers have room, raise the router's `--max-concurrent-requests`. If they are full too, add
    replicas, since a higher limit would only move the queue.
    """

    id = "router-overloaded"
    category = "harm"
    explains = ("refused",)

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        harm = deployment.worst_harm(self.explains)
        # Requests that hang on a stopped server fill the router too.
        if not harm or not harm.facts.get("over_limit") or deployment.has_lost_side:
            return None
        servers = [each for each in deployment.sides[-1].servers if each.is_live]
        running, slots = (
            sum(float(np.sum(getattr(s.latest, n))) for s in servers) for n in ("running", "slots")
        )
        is_full = (
            any(each.queued_s >= self.harm_s / 2 for each in deployment.servers)
            or running >= _FULL_SHARE * slots > 0
        )
        facts = {"running": running, "slots": slots, "is_full": is_full if servers else None}
        return Firing(
            "warning", (), harm.since, queued=deployment.router_figure("router_queue_reqs"), **facts
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        words = f"{found.target} turns requests away at the router's own limit"
        words += f", with {counted(facts['queued'], 'request')} in its queue." if facts["queued"] else "."
        if facts["is_full"]:
            return (
                f"{words} The servers are full too.",
                "Add replicas, or send less. A higher --max-concurrent-requests would only move the queue.",
            )
        remedy = "Raise the router's --max-concurrent-requests, and its --queue-size for bursts."
        if not facts["slots"]:
            return words, f"{remedy} If the servers are full too, add replicas instead."
        return (
            f"{words} The servers use {facts['running']:,.0f} of their {counted(facts['slots'], 'slot')}.",
            remedy,
        )
