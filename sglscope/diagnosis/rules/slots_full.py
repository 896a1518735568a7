"""Finds requests that wait for a place in the running batch."""

from math import ceil
from typing import Any

import numpy as np

from sglscope.common.words import choices, percent
from sglscope.diagnosis.baseline import COMPUTE_BOUND
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    QueueRule,
    Seconds,
    Verdict,
    advise,
    flag,
    suggestion,
)
from sglscope.diagnosis.signals import SLOTS
from sglscope.measurement.loads import Bools, RankLoads
from sglscope.model.records import Finding
from sglscope.sglang.releases import attention_ranks

_MAMBA_FLAGS = ("mamba_full_memory_ratio", "max_mamba_cache_size")


class SlotsFull(QueueRule, frozen=True):
    """Requests have mostly been waiting for `slots_full_s` seconds, and the running requests are at
    `slots_full_share` of their cap. If the queue is growing and its wait is already harm, `harm_s` seconds
    are enough. Short requests finish too quickly to keep the slots that full. For them, the rule fires when
    decode batches average 70% of the cap. Under pipeline parallelism the cap is that of one micro-batch.

    Raise `--max-running-requests` if KV memory has room. Otherwise add replicas. A hybrid model's Mamba state
    pool can set a lower cap than that flag, and the remedy then names the pool's flags.
    """

    id = "slots-full"
    rests_on = SLOTS
    window = "slots_full_s"
    slots_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if not server.reports(latest.slots):
            return Needs("max_running_requests from /v1/loads (SGLang 0.5.8)")
        if not server.longest_queue:
            return None
        queued = self.lasting(server, _has_queue, self.slots_full_s, self.steady_share)
        # A queue that grows while users already wait needs to be watched no longer than that harm.
        if not isinstance(queued, Sustained) and server.worst_harm(("waiting",)):
            lately = self.lasting(server, _has_queue, self.harm_s, self.steady_share)
            if isinstance(lately, Sustained) and lately.growth(lately.window.queue) > 0:
                queued = lately
        if not isinstance(queued, Sustained):
            return queued
        if not (ranks := queued.only(self.classifier.lacks_slots(queued.window))):
            return None
        # If a step takes time in proportion to its batch, more slots would finish no more requests.
        paces = [server.paces[rank] for rank in ranks.ranks if rank in server.paces]
        if paces and all(
            server.usual.step_growth(pace.batch, pace.step_s) >= COMPUTE_BOUND for pace in paces
        ):
            return None
        usage = ranks.window.usage[ranks.window.first :, ranks.columns].mean(axis=0).max()
        facts: dict[str, Any] = {
            "slots": ranks.total(latest.slots),
            "usage": usage,
            "has_memory": bool(usage < self.kv_full_usage),
        }
        settings = server.info.settings
        cap, is_hybrid = settings.get("max_running_requests"), bool((server.pool("mamba_usage") > 0).any())
        slots = latest.cap[ranks.columns].max()
        # SGLang lowers the cap to what its pools can hold, and /set_internal_state can change it too.
        is_overridden = slots < cap // attention_ranks(settings) if isinstance(cap, int) else is_hybrid
        factor = min(4, self.kv_full_usage / max(usage, 0.01))
        if is_overridden:
            facts |= {"overridden": True, "hybrid": is_hybrid}
        elif factor >= 1.25 and isinstance(cap, int) and not _is_filling(ranks):
            facts |= {"try_flag": "max_running_requests", "try_value": ceil(cap * factor)}
        return self.firing(server, ranks, "max_running_requests", *_MAMBA_FLAGS, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        taken = f"all {facts['slots']:,.0f} are taken"
        words = self.queueing(
            found, f"for a request slot: {taken}, at a KV usage of {percent(facts['usage'])}."
        )
        if facts["has_memory"] and facts.get("overridden"):
            larger = [advise(found, "raise", name) for name in _MAMBA_FLAGS]
            if facts["hybrid"]:
                return f"{words} The Mamba state pool sets that cap.", choices(*larger, "add replicas")
            return words, (
                f"The cap is below {flag(found, 'max_running_requests')}, so raising that would not help. "
                "If the start of the log says that the Mamba state cache caps it, raise "
                "--mamba-full-memory-ratio. Otherwise look for a call of /set_internal_state, or add "
                "replicas."
            )
        if facts["has_memory"]:
            return words, choices(
                advise(found, "raise", "max_running_requests"), "add replicas"
            ) + suggestion(found)
        cap = flag(found, "max_running_requests") or "cap"
        return words, f"Add replicas. KV memory is nearly full too, so a higher {cap} would not help."


def _has_queue(then: RankLoads) -> Bools:
    return then.queue > 0


def _is_filling(ranks: Sustained) -> bool:
    """While long answers still grow, the memory that more of them would need cannot be told."""
    usage = ranks.window.usage[ranks.window.first :, ranks.columns]
    return bool(((np.diff(usage, axis=0) >= 0).all(axis=0) & (usage[-1] > usage[0])).any())
