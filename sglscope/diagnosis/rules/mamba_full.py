"""Finds requests that wait for a state slot of a hybrid model."""

from typing import Any

from sglscope.common.words import sentence, whole
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import QueueRule, Seconds, Verdict, advise
from sglscope.model.records import Finding


class MambaFull(QueueRule, frozen=True):
    """For `kv_exhausted_s` seconds there has mostly been a queue with request slots free, and the Mamba state
    pool of a hybrid model is at `kv_full_usage`. Needs `--enable-metrics`.

    Raise `--max-mamba-cache-size`.
    """

    id = "mamba-full"
    kv_exhausted_s: Seconds = 15

    def detect(self, server: Observation) -> Verdict:
        if (
            not server.longest_queue
            or not (is_full := server.pool("mamba_usage") >= self.kv_full_usage).any()
        ):
            return None
        ranks = self.lasting(
            server,
            lambda then: (then.queue > 0) & ~self.classifier.has_full_slots(then),
            self.kv_exhausted_s,
            self.steady_share,
        )
        if not isinstance(ranks, Sustained) or not (ranks := ranks.only(is_full)):
            return None
        facts: dict[str, Any] = {
            "running": ranks.total(server.latest.running),
            "slots": ranks.total(server.latest.slots),
        }
        facts["mamba_usage"] = server.pool("mamba_usage")[ranks.columns].max()
        return self.firing(server, ranks, "max_mamba_cache_size", **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        taken = (
            whole(facts["running"]) + f" of {whole(facts['slots'])}" * bool(facts["slots"]) + " request slots"
        )
        why = (
            f"for a Mamba state slot: that pool is {facts['mamba_usage']:.0%} full, with only {taken} taken."
        )
        larger = advise(found, "raise", "max_mamba_cache_size") or "enlarge the Mamba state pool"
        return self.queueing(found, why), sentence(larger)
