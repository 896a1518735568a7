"""Finds KV transfers between prefill and decode that complete, but slowly."""

from typing import Any

from sglscope.common.words import duration, subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Firing, Rule, Seconds, Verdict
from sglscope.model.records import Finding


class SlowTransfer(Rule, frozen=True):
    """**Warning.** For `transfer_s` seconds, a rank's KV transfers have mostly taken `slow_factor` times
    their usual time, and at least `least_wait_s` seconds. Each first token is late by that much.

    Check the link between the prefill and the decode servers.
    """

    id = "slow-transfer"
    category = "harm"
    suspects_hardware = True
    shows_in_logs = False
    hides, explains = True, ("late-start", "waiting", "late-end", "gave-up")
    transfer_s: Seconds = 15

    def detect(self, server: Observation) -> Verdict:
        if server.info.role is None:
            return None
        usual_ms = server.usual["transfer_ms"]
        limit_ms = (
            max(1000 * self.least_wait_s, self.slow_factor * usual_ms)
            if usual_ms > 0
            else 3000 * self.least_wait_s
        )
        ranks = server.lasting(lambda then: then.transfer_ms >= limit_ms, self.transfer_s, self.steady_share)
        # The figure is that of the latest transfer, so on a rank with no work it may be long past.
        if not isinstance(ranks, Sustained) or not ranks.growth(ranks.window.steps + ranks.window.prefilled):
            return None
        transfer_s = server.latest.transfer_ms[ranks.columns].max() / 1000
        return Firing(
            "warning", ranks.ranks, ranks.since, transfer_s=transfer_s, usual_transfer_s=usual_ms / 1000
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        usual = f", usually {duration(facts['usual_transfer_s'])}" if facts["usual_transfer_s"] else ""
        return (
            f"{subject(found.target, found.dp_ranks, 'takes', 'take')} "
            f"{duration(facts['transfer_s'])} for a KV "
            f"transfer{usual}, and first tokens are late by that much.",
            "Check the link between the prefill and the decode servers: its errors, its congestion, "
            "and whether "
            "RDMA has fallen back to TCP.",
        )
