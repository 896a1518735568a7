"""Shows what is in the cache, whether routing wastes it, and whether it is too small."""

from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from sglscope.common import words
from sglscope.dashboard.absence import why_lacking
from sglscope.dashboard.charts.chart import Chart, combine
from sglscope.dashboard.selection import Rank
from sglscope.dashboard.views.view import View, by_reason
from sglscope.diagnosis.rules.kv_exhausted import KvExhausted
from sglscope.insights.cache import Sizing, sharing_advice, sizing
from sglscope.model.catalog import KV, POOL
from sglscope.model.records import EVICTION_AGE_EDGES_S, KvOverlap, KvSharing, KvStream

_POOL_PARTS = ("kv_used_tokens", "kv_evictable_tokens", "kv_available_tokens")
POOL_CHART = Chart(
    "The KV pool",
    _POOL_PARTS,
    "shares",
    ("in use", "reusable", "free"),
    "by the server's own gauges",
    "No pool gauges in this window. They need --enable-metrics and a recent SGLang.",
)
_FROM_EVENTS = [
    Chart("Cached tokens on the GPU", ("kv_gpu_tokens",), note="per rank, from KV events"),
    Chart("Stored", ("kv_stored_per_s",), note="tokens per second and rank"),
    Chart("Evicted", ("kv_evicted_per_s",), note="tokens per second and rank"),
    Chart(
        "Held by another rank too",
        ("kv_shared_share",),
        note="share of each rank's cache",
        empty="Nothing to compare in this window: it takes two ranks of one model with something cached.",
    ),
    Chart(
        "Computed twice",
        ("kv_restored_share",),
        note="share of stores that had been evicted before",
        empty="Too little was stored in this window.",
    ),
]
_LOWER_TIERS = [
    Chart("Cached tokens in host memory", ("kv_host_tokens",), note="per rank"),
    Chart("Cached tokens in storage", ("kv_storage_tokens",), note="per rank"),
]
_MOST_IN_OVERLAP = 16
_WORST_MARK_FIRST = ("partial", "sampled", "exact")


class CacheRow(NamedTuple):
    """One rank's row in the table of caches."""

    rank: Rank
    stream: KvStream | None
    kv: dict[str, float]
    pool: list[float]  # in use, reusable, free


class KvCache(View):
    """The tab that shows the contents and the turnover of the KV caches."""

    key, title = "kv", "KV cache"

    def charts(self) -> list[Chart]:
        if not self.streams:
            return [POOL_CHART]
        tiers = [chart for chart in _LOWER_TIERS if self.scope.knows(chart.metrics[0], KV)]
        return [POOL_CHART, *_FROM_EVENTS, *tiers]

    @cached_property
    def streams(self) -> dict[Rank, KvStream]:
        rows = (row for row in self.scope.table(KvStream) if self.scope.covers(row.target, (row.dp_rank,)))
        return {Rank(row.target, row.dp_rank): row for row in rows}

    @property
    def notices(self) -> list[tuple[str, str]]:
        disconnected = {
            self.scope.label(rank): row.detail
            for rank, row in self.streams.items()
            if row.state == "not-connected"
        }
        servers = {
            each.name: why_lacking(each, each.kv_detail)
            for each in self.scope.targets
            if each.state != "departed"
        }
        return by_reason(servers) + by_reason(disconnected, 2)

    @property
    def accuracy(self) -> str | None:
        states = {row.state for row in self.streams.values()}
        return next((mark for mark in _WORST_MARK_FIRST if mark in states), None)

    def total(self, metric: str) -> float:
        return float(combine(self.scope.latest(KV)[metric], "sum"))

    @property
    def pool_shares(self) -> list[float]:
        parts = np.array([combine(self.scope.latest(POOL)[name], "sum") for name in _POOL_PARTS])
        return words.rounded_shares(parts.tolist()) if parts.sum() > 0 else []

    @cached_property
    def sharing(self) -> KvSharing | None:
        """The sharing figures of the model with the most duplication."""
        return max(self.scope.table(KvSharing), key=lambda row: row.peer_duplicate_ratio or -1, default=None)

    @property
    def sharing_advice(self) -> str:
        return sharing_advice(self.sharing) if self.sharing else ""

    @property
    def requests_lack_memory(self) -> bool:
        return any(found.rule == KvExhausted.id for found in self.scope.findings)

    @property
    def sizing(self) -> Sizing | None:
        scope = self.scope
        return self.cached(
            "sizing", lambda: sizing(scope.history, scope.names, scope.start, scope.at, scope.dp_rank)
        )

    @property
    def rows(self) -> list[CacheRow]:
        def trouble(place: int) -> bool:
            stream = self.streams.get(ranks[place])
            return bool(
                stream and (stream.state == "not-connected" or stream.lost_batches or stream.decode_errors)
            )

        ranks, rows = self.scope.ranks, []
        for place in self.some(sorted(range(len(ranks)), key=trouble, reverse=True)):
            pool = [self.figures(place, POOL)[name] for name in _POOL_PARTS]
            rows.append(CacheRow(ranks[place], self.streams.get(ranks[place]), self.figures(place, KV), pool))
        return rows

    @property
    def overlap(self) -> tuple[list[Rank], dict[tuple[Rank, Rank], float]]:
        cells = {
            (Rank(row.target, row.dp_rank), Rank(row.other_target, row.other_dp_rank)): row.share
            for name in self.scope.names[:_MOST_IN_OVERLAP]
            for row in self.scope.table(KvOverlap, name)
        }
        return list(dict.fromkeys(rank for rank, _ in cells))[:_MOST_IN_OVERLAP], cells

    @staticmethod
    def server_spans(ranks: list[Rank]) -> list[tuple[str, int]]:
        """Each server, with how many columns of the overlap it has."""
        return [(name, len(list(columns))) for name, columns in groupby(rank.target for rank in ranks)]

    @property
    def eviction_ages(self) -> list[tuple[str, float]]:
        """Each range of ages, with its share of the evicted tokens."""
        counts = [row.eviction_ages for row in self.streams.values() if any(row.eviction_ages)]
        if not counts:
            return []
        totals = np.sum(counts, axis=0)
        edges = list(map(words.duration, EVICTION_AGE_EDGES_S))
        labels = [f"under {edges[0]}", *map(" to ".join, pairwise(edges)), "older"]
        return list(zip(labels, words.rounded_shares(totals.tolist()), strict=True))
