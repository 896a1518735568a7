"""Finds a router that does not answer."""

from typing import Any

from msgspec import convert, to_builtins

from sglscope.common.words import counted, duration
from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.rule import Count, Firing, Verdict
from sglscope.model.messages import Message, code_of
from sglscope.model.records import METRICS_SOURCE, Finding, TargetInfo


class RouterDown(DeploymentRule, frozen=True):
    """**Critical.** A router has failed `failed_polls` requests in a row for its list of workers. It is a
    **warning** if the deployment has another router that still answers.

    Check the router's process and its log, and start it again. The requests that it never received are in no
    count.
    """

    id = "router-down"
    category = "outage"
    recovers, explains = True, KINDS
    failed_polls: Count = 3

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        routers = [each.info for each in deployment.routers]
        silent = (info for info in routers if info.state in ("unreachable", "timeout"))
        if not (down := [info for info in silent if info.failed_polls >= self._failures_needed(info)]):
            return None
        first, left = down[0], len(routers) - len(down)
        since = first.last_reply or deployment.now
        facts = {"router_target": first.name, "down_s": deployment.now - since, "routers_left": left}
        facts |= {"cause": to_builtins(first.detail), "serving": deployment.left}
        return Firing("warning" if left else "critical", (), since, **facts)

    def _failures_needed(self, router: TargetInfo) -> int:
        """A Prometheus tries too seldom for many failures to be awaited."""
        return min(2, self.failed_polls) if router.source == METRICS_SOURCE else self.failed_polls

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        words = f"{facts['router_target']}, a router, has not answered for {duration(facts['down_s'])}"
        if facts["routers_left"]:
            words += f". {counted(facts['routers_left'], 'other router')} of {found.target} still can."
        else:
            words += ", so no request reaches the servers behind it." + " They are up." * bool(
                facts["serving"]
            )
        cause = convert(facts["cause"], Message | str | None)
        if code_of(cause) in ("refused", "hung-up", None):
            return words, "Its process has stopped. Read the end of its log, and start it again."
        return words, f"Check the router's process and the network. {cause}"
