"""Finds requests that wait for KV memory."""

from math import nan
from typing import Any

from sglscope.common.words import choices, counted, duration, percent
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    NEEDS_USAGE,
    Count,
    QueueRule,
    Seconds,
    Verdict,
    advise,
    advise_larger_pool,
    suggestion,
)
from sglscope.diagnosis.signals import DEMAND
from sglscope.measurement.limits import free_tokens
from sglscope.model.records import Finding


class KvExhausted(QueueRule, frozen=True):
    """Requests wait although request slots are free, because KV memory is short. Memory is short if the usage
    is at `kv_full_usage`, or if the free tokens would not hold `kv_free_reqs` average queued requests. That
    must be so now, and for at least `kv_exhausted_share` of the last `kv_exhausted_s` seconds. High usage
    without a queue is healthy, and PD prefill servers are not checked.

    The finding is also critical if there were `retractions` retractions in `retractions_s` seconds, which
    needs `--enable-metrics`.

    Raise `--mem-fraction-static`, use an 8-bit `--kv-cache-dtype`, or add replicas. Against retractions,
    raise `--schedule-conservativeness`. If `--max-total-tokens` caps the pool, every remedy names that flag
    instead, since more memory would go unused.
    """

    id = "kv-exhausted"
    rests_on = DEMAND
    window = "kv_exhausted_s"
    kv_exhausted_s: Seconds = 15
    retractions: Count = 3
    retractions_s: Seconds = 60

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if server.info.role == "prefill":
            return None
        if not server.reports(latest.usage):
            return NEEDS_USAGE
        if not server.longest_queue:
            return None
        # /metrics does not say how long the queued prompts are, so the latest ones stand in for them.
        prompt = server.scrapes.typical_prompt_tokens if server.scrapes and not server.is_polled else nan
        ranks = self.lasting(
            server,
            lambda then: self.classifier.lacks_memory(then, prompt),
            self.kv_exhausted_s,
            self.kv_exhausted_share,
            False,
        )
        if ranks is None and not server.reports(latest.total):
            return Needs("num_total_tokens (SGLang 0.5.11), to see whether queued prompts fit")
        if not isinstance(ranks, Sustained):
            return ranks
        worst = ranks.columns[int(latest.queue[ranks.columns].argmax())]
        retracted = ranks.total(server.pool_growth("num_retracted_requests_total", self.retractions_s))
        facts = {"worst_rank": server.sample.keys[worst], "usage": latest.usage[worst]}
        facts |= {"free_tokens": free_tokens(latest)[worst], "retracted": retracted}
        facts["tokens_per_request"] = (latest.total - latest.used)[worst] / latest.queue[worst]
        # On an accelerator, SGLang would cut a larger value down to the memory that is free.
        if server.pool_limit == "max_total_tokens" and server.info.settings.get("device") == "cpu":
            facts |= {"try_flag": "max_total_tokens", "try_value": 2 * latest.capacity[worst]}
        flags = (server.pool_limit, "kv_cache_dtype", "schedule_conservativeness")
        critical = bool(retracted >= self.retractions)
        return self.firing(server, ranks, *flags, critical=critical, window_s=self.retractions_s, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        why = f"usage is {percent(facts['usage'])}, with {counted(facts['free_tokens'] or 0, 'token')} free"
        if (facts["tokens_per_request"] or 0) > 0:
            why += f" and {facts['tokens_per_request']:,.0f} needed per request"
        if len(found.dp_ranks) > 1:
            why = f"on rank {facts['worst_rank']:.0f}, {why}"
        quantized = facts["flags"].get("kv_cache_dtype") not in ("", "auto", "bf16", "bfloat16")
        capped = "max_total_tokens" in facts["flags"]
        smaller = None if quantized or capped else advise(found, "use an 8-bit", "kv_cache_dtype")
        remedy, harm = choices(advise_larger_pool(found), smaller, "add replicas") + suggestion(found), None
        if facts["retracted"]:
            retracted = counted(facts["retracted"], "request was", "requests were")
            harm = f"{retracted} retracted in the last {duration(facts['window_s'])}"
            if caution := advise(found, "raise", "schedule_conservativeness"):
                remedy += f" Against retractions, {caution}."
        return self.queueing(found, f"for KV memory: {why}.", harm), remedy
