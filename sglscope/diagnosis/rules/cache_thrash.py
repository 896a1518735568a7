"""Finds ranks that keep computing prefixes that they have only just evicted."""

from typing import Any

from sglscope.common.words import choices, subject
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Firing,
    Rule,
    Seconds,
    Share,
    Verdict,
    advise_hierarchical_cache,
    advise_larger_pool,
)
from sglscope.measurement.loads import onset
from sglscope.model.catalog import KV
from sglscope.model.records import Finding
from sglscope.model.samples import with_keys
from sglscope.storage.history import validity_s


class CacheThrash(Rule, frozen=True):
    """**Warning.** For `thrash_s` seconds, over `thrash_share` of what a rank stored had been evicted shortly
    before. Needs `--kv-events-config`.

    Use `--enable-hierarchical-cache`, raise `--mem-fraction-static`, or add replicas.
    """

    id = "cache-thrash"
    window = "thrash_s"
    thrash_share: Share = 0.2
    thrash_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        if (latest := server.history.latest(server.name, KV, server.now)) is None:
            return server.needs_kv_events
        shares = dict(zip(latest.keys, latest["kv_thrash_share"].tolist(), strict=True))
        high = [rank for rank, share in shares.items() if share > self.thrash_share]
        if not (suspects := tuple(rank for rank in high if server.states.get(rank) == "ok")):
            return (
                None
                if server.reports(latest["kv_thrash_share"])
                else Needs("more stored blocks in KV events")
            )
        series = server.recent(("kv_thrash_share",), 2 * self.thrash_s + validity_s(server.history, KV))
        (was_high,) = with_keys(series, suspects) > self.thrash_share
        onsets = {
            rank: onset(series.times, column) for rank, column in zip(suspects, was_high.T, strict=True)
        }
        if not (ranks := tuple(rank for rank in suspects if latest.time - onsets[rank] >= self.thrash_s)):
            return None
        flags = server.flags("enable_hierarchical_cache", server.pool_limit)
        return Firing(
            "warning", ranks, min(onsets.values()), share=max(shares[r] for r in ranks), flags=flags
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'keeps', 'keep')} recomputing evicted prefixes: "
            f"{'up to ' if len(found.dp_ranks) > 1 else ''}{facts['share']:.0%} "
            "of what was stored in the last minute had been evicted shortly before.",
            choices(advise_hierarchical_cache(found), advise_larger_pool(found), "add replicas"),
        )
