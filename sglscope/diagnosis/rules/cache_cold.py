"""Finds a prefix cache whose hit rate has fallen far below its usual level."""

from math import isnan
from statistics import median
from typing import Any

import numpy as np

from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Amount, Firing, Rule, Seconds, Share, Verdict, advise_hierarchical_cache
from sglscope.measurement.loads import onset
from sglscope.model.catalog import SERVER
from sglscope.model.records import Finding

_LONGEST_SCRAPE_GAP_S = 90.0


class CacheCold(Rule, frozen=True):
    """**Warning.** For `cold_s` seconds, the prefix cache's hit rate has been under `cold_share` times its
    median of the last `cold_baseline_s` seconds. The finding lasts until the rate recovers, or sglscope
    restarts. SGLang counts a request when it finishes, so the finding begins a little after its cause.

    It needs `--enable-metrics`, `cold_min_baseline_s` seconds of history, a median of at least
    `cold_min_hit_rate`, and `cold_min_tokens_per_s` prompt tokens a second.

    Check for a change in routing, or in how prompts begin. If prefixes are being evicted, use
    `--enable-hierarchical-cache`.
    """

    id = "cache-cold"
    cold_share: Share = 0.5
    cold_s: Seconds = 20
    cold_baseline_s: Seconds = 900
    cold_min_baseline_s: Seconds = 300
    cold_min_hit_rate: Share = 0.1
    cold_min_tokens_per_s: Amount = 100

    def detect(self, server: Observation) -> Verdict:
        if server.info.metrics_detail is not None and not server.has_recent("prompt_tokens_per_s"):
            return server.needs_metrics
        if server.now - server.history.raw_start(server.name, SERVER) < self.cold_min_baseline_s:
            return Needs.samples(self.cold_min_baseline_s)
        latest = server.history.latest(server.name, SERVER, server.now)
        if latest and not latest["token_hit_rate"][0] < self.cold_share:  # No median is above 1.
            return None
        series = server.recent(("token_hit_rate", "prompt_tokens_per_s"), self.cold_baseline_s)
        if not len(series) or series.times[-1] < server.now - _LONGEST_SCRAPE_GAP_S:
            return Needs("a reply from /metrics")
        rates, traffic = series.values[..., 0]
        if isnan(rates[-1]):
            return None
        # While the cache is cold, its low rate must not become the usual one.
        found = server.open_finding(self.id)
        usual = found.evidence["usual_hit_rate"] if found else median(rates[~np.isnan(rates)].tolist())
        cold = rates < self.cold_share * usual
        if not cold[-1] or usual < self.cold_min_hit_rate:
            return None
        since = onset(series.times, cold)
        tokens_per_s = np.nan_to_num(traffic[series.times >= since]).mean()
        if series.times[-1] - since < self.cold_s or tokens_per_s < self.cold_min_tokens_per_s:
            return None
        facts = {"hit_rate": rates[-1], "usual_hit_rate": usual, "tokens_per_s": tokens_per_s}
        return Firing("warning", (), since, flags=server.flags("enable_hierarchical_cache"), **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        hierarchy = advise_hierarchical_cache(found)
        return (
            f"{found.target} finds {facts['hit_rate']:.0%} of prompt tokens in its prefix cache, down from a "
            f"usual {facts['usual_hit_rate']:.0%}, at {facts['tokens_per_s']:,.0f} prompt tokens/s.",
            "Check whether the routing or the start of the prompts has changed."
            + (f" If prefixes are being evicted, {hierarchy}." if hierarchy else ""),
        )
