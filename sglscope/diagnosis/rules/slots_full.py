"""Finds requests that wait for a place in the running batch."""

from typing import Any

from sglscope.common.words import choices, percent
from sglscope.diagnosis.observation import Bools, Figures, Needs, Observation, Sustained
from sglscope.diagnosis.rule import QueueRule, Seconds, Verdict, advise, flag
from sglscope.model.records import Finding


class SlotsFull(QueueRule, frozen=True):
    """For `slots_full_s` seconds there has mostly been a queue, with running requests at `slots_full_share`
    of the cap.

    Raise `--max-running-requests` if KV memory has room. Otherwise add replicas.
    """

    id = "slots-full"
    window = "slots_full_s"
    slots_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if not server.reports(latest.slots):
            return Needs("max_running_requests from /v1/loads (SGLang 0.5.8)")
        if not server.longest_queue:
            return None
        if not isinstance(
            ranks := server.lasting(self._is_full, self.slots_full_s, self.steady_share), Sustained
        ):
            return ranks
        usage = latest.usage[ranks.columns].max()
        facts = {"running": ranks.total(latest.running), "slots": ranks.total(latest.slots), "usage": usage}
        return self.firing(
            server, ranks, "max_running_requests", has_memory=bool(usage < self.kv_full_usage), **facts
        )

    def _is_full(self, then: Figures) -> Bools:
        return (then.queue > 0) & self.has_full_slots(then)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        taken = f"{facts['running']:,.0f} of {facts['slots']:,.0f} are taken"
        words = self.queueing(
            found, f"for a request slot: {taken}, at a KV usage of {percent(facts['usage'])}."
        )
        if facts["has_memory"]:
            return words, choices(advise(found, "raise", "max_running_requests"), "add replicas")
        cap = flag(found, "max_running_requests") or "cap"
        return words, f"Add replicas. KV memory is nearly full too, so a higher {cap} would not help."
