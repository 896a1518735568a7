"""Writes what a target's KV streams add up to into the store."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import isnan

from sglscope.collectors.protocol.kv_events import level_of
from sglscope.collectors.series.catalog import KV
from sglscope.collectors.series.rates import TrailingWindow
from sglscope.collectors.series.records import Event, KvState, KvStream, Tier
from sglscope.collectors.series.samples import Sample
from sglscope.collectors.series.store import Store
from sglscope.collectors.sources.kv.stream import RankStream

_RATE_WINDOW_S = 10.0
_CATCHING_UP = "Replaying the batches that the server still has."


class KvWriter:
    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self.streams: dict[int, RankStream] = {}
        self._flows: dict[tuple[int, str], TrailingWindow] = defaultdict(
            lambda: TrailingWindow(_RATE_WINDOW_S)
        )

    def stream(self, rank: int) -> RankStream:
        if rank not in self.streams:
            self.streams[rank] = RankStream(can_replay=False)
        return self.streams[rank]

    def write(self, now: float, silences: Mapping[int, str]) -> None:
        """`silences` says, for each rank that is not connected, why."""
        streams = dict(sorted(self.streams.items()))
        rows = [self._row(now, rank, stream, silences.get(rank)) for rank, stream in streams.items()]
        self._store.put_rows(KvStream, self._target, rows)
        if not rows:
            return
        sample = Sample.unknown(KV, now, tuple(streams))
        for column, row in enumerate(rows):
            for name, value in _figures(row).items():
                sample[name][column] = value
        self._store.append(self._target, sample)
        if cleared := tuple(rank for rank, stream in streams.items() if stream.cleared_live):
            self._store.add_event(Event(now, self._target, "clear", "Cache cleared", cleared))
            for rank in cleared:
                streams[rank].cleared_live = False

    def _row(self, now: float, rank: int, stream: RankStream, silence: str | None) -> KvStream:
        doubt = _CATCHING_UP if stream.catching_up else stream.doubt
        state: KvState = "not-connected" if silence else "partial" if doubt else "exact"
        tiers = {}
        for name, tier in stream.cache.tiers.items():
            if silence or stream.catching_up:
                self._flows.pop((rank, name), None)
            rates = self._flows[rank, name].rate(now, (tier.stored_tokens, tier.evicted_tokens)).tolist()
            stored, evicted = (None if isnan(rate) else round(rate) for rate in rates)
            tiers[name] = Tier(len(tier.sizes), tier.tokens, stored, evicted)
        return KvStream(
            self._target,
            rank,
            state,
            silence or doubt,
            {} if silence else tiers,
            stream.clears,
            stream.lost_batches,
            stream.decode_errors,
            stream.last_error,
        )


def _figures(row: KvStream) -> dict[str, float]:
    counters = {
        "kv_clears": row.clears,
        "kv_lost_batches": row.lost_batches,
        "kv_decode_errors": row.decode_errors,
    }
    if row.state == "not-connected":
        return {**counters}
    figures = Counter(
        {**counters, "kv_exact": int(row.state == "exact"), "kv_gpu_tokens": 0, "kv_gpu_blocks": 0}
    )
    for name, tier in row.tiers.items():
        level = level_of(name)
        figures[f"kv_{level}_tokens"] += tier.tokens
        if level == "gpu":
            figures["kv_gpu_blocks"] += tier.blocks
            if tier.stored_per_s is not None and tier.evicted_per_s is not None:
                figures["kv_stored_per_s"] += tier.stored_per_s
                figures["kv_evicted_per_s"] += tier.evicted_per_s
    return {**figures}
