"""Finds a deployment, or one side of it, that has no replica left to serve."""

from typing import Any

from sglscope.common.words import some_of
from sglscope.diagnosis.deployment import DeploymentObservation, Side
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.rule import Firing, Verdict
from sglscope.model.records import Finding

_REMEDIES = {
    "left": "Bring one back. If it runs, register it with the router again, or check the service discovery.",
    "unlisted": "Register a replica with the router, or check the service discovery.",
    "draining": "Stop the rollout, and let a new replica become ready before the last old one is removed.",
    "unhealthy": "Check that they run, the router's way to them, and its --health-check-timeout-secs.",
    "starting": "Wait. In a rollout, let a new replica become ready before the last old one is removed.",
}


class NoReplica(DeploymentRule, frozen=True):
    """**Critical.** A deployment, or its prefill or decode side, has no replica that takes requests, and no
    server is to blame. The replicas have left the router or the discovery source, are draining or still
    starting, or have failed the router's health checks. If the last replica has died or hangs instead, that
    server's own finding is the critical one.

    Bring a replica back, or register it with the router again. In a rollout, let a new replica become ready
    before the last old one is removed.
    """

    id = "no-replica"
    category = "outage"
    recovers, explains = True, KINDS

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        for side in deployment.sides:
            if side.is_known and not side.left and (reason := _reason(deployment, side)):
                gone = [info for info in deployment.members.servers if (info.role or "") == side.role]
                last = max(gone, key=lambda info: info.last_reply or 0, default=None)
                names = [each.name for each in side.servers] or ([last.name] if last else [])
                return Firing("critical", (), role=side.role, reason=reason, server_target=names[:4])
        return None

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        replica = f"{facts['role']} replica".strip()
        names, words = facts["server_target"], f"{found.target} has no {replica} left."
        if names:
            what = {
                "left": "was the last, and has left",
                "unlisted": "is not among the router's workers"
                if len(names) == 1
                else "are not among its workers",
                "draining": "is draining" if len(names) == 1 else "are draining",
                "unhealthy": "failed the router's health checks",
                "starting": "is still starting" if len(names) == 1 else "are still starting",
            }
            words += f" {some_of(names)} {what[facts['reason']]}."
        return words, _REMEDIES[facts["reason"]]


def _reason(deployment: DeploymentObservation, side: Side) -> str | None:
    """None if a server's own finding tells why, or soon will."""
    if any(
        each.has_outage or (not each.is_working and each.info.state != "starting") for each in side.servers
    ):
        return None
    if not side.servers:
        return "unhealthy" if side.total else "left"
    if all(each.info.state == "starting" for each in side.servers):
        has_served = len(deployment.members.servers) > len(deployment.servers)
        return "starting" if has_served or deployment.failures or not side.is_listed else None
    states = {deployment.routing_of(each) for each in side.servers}
    if not side.is_listed or states == {"left"}:
        return "unlisted"
    return None if "breaker-open" in states else min(states - {"routed", "left"}, default=None)
