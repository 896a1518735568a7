"""Finds requests that wait for a place for their LoRA adapter."""

from typing import Any

from sglscope.common.words import choices
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import QueueRule, Seconds, Verdict, advise
from sglscope.measurement.loads import Bools, RankLoads
from sglscope.model.records import Finding


class AdaptersFull(QueueRule, frozen=True):
    """For `adapters_full_s` seconds there has mostly been a queue with every LoRA adapter slot in use, while
    request slots and KV memory had room and prefill took under half of the time.

    Raise `--max-device-loras` (`--max-loras-per-batch` in older releases), or route by adapter.
    """

    id = "adapters-full"
    shows_in_logs = False
    adapters_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        if not server.longest_queue:
            return None
        if not isinstance(
            ranks := self.lasting(server, self._is_full, self.adapters_full_s, self.steady_share), Sustained
        ):
            return None
        name = "max_device_loras" if "max_device_loras" in server.info.settings else "max_loras_per_batch"
        return self.firing(server, ranks, name, adapters=server.latest.adapter_slots[ranks.columns].max())

    def _is_full(self, then: RankLoads) -> Bools:
        other_limit = (
            self.classifier.has_full_slots(then)
            | (then.usage >= self.kv_full_usage)
            | (then.prefill_share >= 0.5)
        )
        return (
            (then.queue > 0) & (then.adapters >= then.adapter_slots) & (then.adapter_slots > 0) & ~other_limit
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        more = advise(found, "raise", "max_device_loras") or advise(found, "raise", "max_loras_per_batch")
        why = (
            f"for a LoRA adapter slot: all {facts['adapters']:.0f} are in use, while request slots are free."
        )
        return self.queueing(found, why), choices(more, "send each adapter's requests to fewer servers")
