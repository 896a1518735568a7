"""Finds requests that fail at a router, where no other rule has found why."""

from typing import Any

from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.harm import FAILURES
from sglscope.diagnosis.observation import Needs
from sglscope.diagnosis.rule import Firing, Verdict
from sglscope.model.records import Finding


class RouterErrors(DeploymentRule, frozen=True):
    """Enough requests fail at the router to [count as harm](#what-counts-as-harm), and no finding on the
    deployment or on one of its servers explains why. Needs the router's `/metrics` or its log.

    Read the router's log for the status that the finding gives. For a 5xx status, check the router's way to
    its workers. For a 4xx status, look at what the clients send.
    """

    id = "router-errors"
    category = "harm"
    explains = FAILURES

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        if any(not each.has_recent("new_failures") for each in deployment.routers):
            return Needs("the router's /metrics or its log")
        harm = deployment.worst_harm(self.explains)
        if not harm or deployment.may_soon_be_explained(harm):
            return None
        retries = deployment.router_figure("router_retries_per_s")
        is_ready = all(row.is_ready is not False for row in deployment.routings)
        return Firing("warning", (), harm.since, retries_per_s=retries, is_ready=is_ready)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        more = f" It retries {facts['retries_per_s']:.1f} a second." if facts["retries_per_s"] else ""
        more += " Its /readiness answers 503." * (not facts["is_ready"])
        if facts.get("no_worker"):
            return (
                f"{found.target} has no worker for some of the router's requests.{more}",
                "Check that it lists a healthy worker for each model that clients ask for.",
            )
        if facts["harm"] == "gave-up":
            return (
                f"{found.target} loses clients at the router, and no server shows why.",
                "Compare their timeout with the latency. Check the router's queue and its workers.",
            )
        if 400 <= (facts["status"] or 500) < 500:
            return (
                f"{found.target} rejects at the router what its clients send.",
                "Look at the error that they get: a wrong key, an unknown model, or a malformed request.",
            )
        return (
            f"{found.target} fails requests at the router, and no server shows why.{more}",
            "Read the errors in the router's log, and check its way to the workers.",
        )
