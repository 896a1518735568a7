"""Finds circuit breakers that keep a router from using servers that run."""

from typing import Any

from sglscope.common.words import counted, some_of
from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.rule import Firing, Verdict
from sglscope.model.records import Finding


class BreakersOpen(DeploymentRule, frozen=True):
    """**Critical.** A router's circuit breakers are open for all the replicas that run, so it answers 503
    although its `/readiness` and `/workers` look well. It is a **warning** if some replicas are left,
    whose message waits for `return_s` while no request fails. A breaker that opened because a server died or
    hangs is part of that server's finding. Needs the router's `/metrics` or its log.

    Find the requests that failed just before. A breaker opens after `--cb-failure-threshold` failures in a
    row, and sglang-router 0.3.2 counts a client's 400s among them. It closes by itself once
    `--cb-timeout-duration-secs` have passed and requests succeed.
    """

    id = "breakers-open"
    category = "outage"
    recovers, explains = True, ("refused", "errors")

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        cut_off = [each for each in deployment.servers if deployment.routing_of(each) == "breaker-open"]
        # In PD, the breakers of both sides open when either fails.
        names = [each.name for each in cut_off if each.is_working and not deployment.is_cut_off(each)]
        count = sum(state == "breaker-open" for state in deployment.routed.values())
        harm = next((each for each in deployment.failures if each.facts.get("no_worker")), None)
        if not names and (cut_off or deployment.has_lost_side or not (count and harm)):
            return None
        is_total = bool(harm) or (bool(names) and not deployment.left)
        # A breaker leaves its open state only when a request comes, so without traffic it tells nothing.
        if not deployment.has_traffic:
            return None
        facts: dict[str, Any] = {"server_target": names[:4], "breakers": len(names) or count}
        return Firing("critical" if is_total else "warning", (), is_total=is_total, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        names, count = facts["server_target"], facts["breakers"]
        whose = some_of(names) if len(names) == count else counted(count, "worker")
        outcome = (
            "has no replica to send requests to" if facts["is_total"] else "uses only some of its replicas"
        )
        words = f"{found.target} {outcome}, since the router's circuit breakers are open for {whose}."
        remedy = (
            "Find the client whose requests failed just before: a run of errors opens a breaker, and in "
            "sglang-router so does a run of 400s. Breakers close by themselves after "
            "--cb-timeout-duration-secs. If bad requests keep opening them, raise --cb-failure-threshold."
        )
        if not names:
            return words, f"Check first that the workers run, since a dead one opens its breaker. {remedy}"
        return f"{words} {'The server itself runs' if count == 1 else 'The servers themselves run'}.", remedy
