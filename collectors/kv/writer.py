"""Turns each rank's stream of KV events into a table row and metrics, and writes those to the store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from math import isnan, nan

import numpy as np

from sglscope.collectors.kv.cache import Budget, RankCache
from sglscope.collectors.kv.stream import RankStream
from sglscope.model.catalog import KV, LOADS, SAVINGS
from sglscope.model.messages import Message, message
from sglscope.model.rates import TrailingWindow
from sglscope.model.records import Event, KvState, KvStream, Tier
from sglscope.model.samples import Sample
from sglscope.model.sink import Sink
from sglscope.sglang.kv_events import hashes_collide, level_of, miscounts

_RATE_WINDOW_S = 10.0
_SHARE_WINDOW_S = 60.0
_THRASH_FACTOR = 2.0  # A block counts as thrashed if a cache this many times larger would have kept it.
# With fewer stores than this in a minute, a share would be mostly noise and is left unknown.
_FEWEST_BLOCKS = 32
_LEAST_OF_CAPACITY = 0.02


class RankMeter:
    """Turns the state of one rank's cache into a table row and metrics."""

    def __init__(self, target: str, rank: int, stream: RankStream) -> None:
        self.target, self.rank, self.stream = target, rank, stream
        self.version: str | None = None
        self.why_disconnected: Message | None = None
        self.shared_share: float | None = None  # set by the comparison of ranks
        self._start_windows()

    def _start_windows(self) -> None:
        self._catch_ups = None if self.stream.catching_up else self.stream.catch_ups
        self._flows: dict[str, TrailingWindow] = defaultdict(lambda: TrailingWindow(_RATE_WINDOW_S))
        self._minute = TrailingWindow(_SHARE_WINDOW_S)

    @property
    def state(self) -> KvState:
        if self.why_disconnected:
            return "not-connected"
        return "partial" if self._why_partial else "sampled" if self.stream.cache.one_in > 1 else "exact"

    @property
    def _why_partial(self) -> Message | None:
        return self.stream.why_partial or (message("kv-miscounts") if miscounts(self.version) else None)

    def read(self, now: float) -> tuple[KvStream, dict[str, float]]:
        """A metric that is left out is unknown."""
        stream, cache = self.stream, self.stream.cache
        # Replayed batches are old, so they must not count towards a rate.
        if self.why_disconnected or self._catch_ups != stream.catch_ups:
            self._start_windows()
        sampled = message("kv-sampled", one_in=cache.one_in) if cache.one_in > 1 else None
        accuracy = self._why_partial.followed_by(sampled) if self._why_partial else sampled
        ages = cache.turnover.evicted_by_age
        row = KvStream(
            self.target,
            self.rank,
            self.state,
            self.why_disconnected or accuracy,
            {} if self.why_disconnected else self._tiers(now),
            stream.clears,
            stream.lost_batches,
            stream.decode_errors,
            stream.last_error,
            stream.restarts,
            cache.one_in,
            cache.capacity_tokens or None,
            tuple(ages) if any(ages) else (),
        )
        figures: dict[str, float] = {
            "kv_clears": row.clears,
            "kv_lost_batches": row.lost_batches,
            "kv_decode_errors": row.decode_errors,
        }
        if not self.why_disconnected:
            figures |= _contents(row)
            if self.shared_share is not None:
                figures["kv_shared_share"] = self.shared_share
        if not hashes_collide(self.version) and (cache.turnover.computed or not self.why_disconnected):
            figures |= self._turnover(now)
        return row, figures

    def _tiers(self, now: float) -> dict[str, Tier]:
        one_in, tiers = self.stream.cache.one_in, {}
        for name, tier in self.stream.cache.tiers.items():
            rates = self._flows[name].rate(now, (tier.stored_tokens, tier.evicted_tokens)).tolist()
            stored, evicted = (None if isnan(rate) else round(rate) for rate in rates)
            tiers[name] = Tier(len(tier.blocks) * one_in, tier.tokens * one_in, stored, evicted)
        return tiers

    def _turnover(self, now: float) -> dict[str, float]:
        cache, total = self.stream.cache, self.stream.cache.turnover
        figures: dict[str, float] = {
            "kv_computed_tokens": total.computed,
            "kv_restored_tokens": total.restored,
            **{name: total.saved[factor] for factor, name in SAVINGS.items()},
        }
        stores = (total.computed, total.restored, total.saved[_THRASH_FACTOR])
        grown, _ = self._minute.add(now, (*stores, sum(total.evicted_by_age), total.age_sum_s))
        computed, restored, thrashed, evicted, age_sum_s = grown.tolist()
        enough = max(
            _FEWEST_BLOCKS * cache.block_size * cache.one_in, _LEAST_OF_CAPACITY * cache.capacity_tokens
        )
        if computed > 0 and computed >= enough:
            figures["kv_restored_share"] = round(restored / computed, 4)
            figures["kv_thrash_share"] = round(thrashed / computed, 4)
        if evicted > 0:
            figures["kv_eviction_age_s"] = round(age_sum_s / evicted, 2)
        return figures


def _contents(row: KvStream) -> dict[str, float]:
    figures = Counter(
        kv_exact=int(row.state == "exact"),
        kv_sampled_one_in=row.sampled_one_in,
        kv_gpu_tokens=0,
        kv_gpu_blocks=0,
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


class KvWriter:
    """Writes the KV figures of one target's ranks to the store."""

    def __init__(self, store: Sink, target: str, budget: Budget, compare: Callable[[float], None]) -> None:
        """`compare` brings the figures that span targets up to a time."""
        self._store, self._target, self._budget, self._compare = store, target, budget, compare
        self.meters: dict[int, RankMeter] = {}

    def stream(self, rank: int) -> RankStream:
        if rank not in self.meters:
            self.meters[rank] = RankMeter(self._target, rank, RankStream(RankCache(self._budget)))
            self._learn_about([self.meters[rank]])
        return self.meters[rank].stream

    def drop(self, rank: int) -> None:
        self._budget.release(self.meters.pop(rank).stream.cache)

    def mark_disconnected(self, reasons: Mapping[int, Message]) -> None:
        """`reasons` says, for each rank that is not connected, why."""
        for rank, meter in self.meters.items():
            meter.why_disconnected = reasons.get(rank)

    def write(self, now: float, reasons: Mapping[int, Message]) -> None:
        meters = [meter for _, meter in sorted(self.meters.items())]
        self.mark_disconnected(reasons)
        if not self._learn_about(meters):
            return
        self._compare(now)
        readings = [meter.read(now) for meter in meters]
        self._store.put_rows(KvStream, self._target, [row for row, _ in readings])
        if not meters:
            return
        values = np.array([[figures.get(name, nan) for name in KV.names] for _, figures in readings], float)
        sample = Sample(KV, now, tuple(meter.rank for meter in meters), values.T)
        self._store.append(self._target, sample)
        if cleared := [meter for meter in meters if meter.stream.cleared_live]:
            ranks = tuple(meter.rank for meter in cleared)
            self._store.add_event(Event(now, self._target, "clear", message("cache-cleared"), ranks))
            for meter in cleared:
                meter.stream.cleared_live = False

    def _learn_about(self, meters: list[RankMeter]) -> bool:
        """Pass on what polling has found. Returns False if the store has dropped the target."""
        try:
            info = self._store.target(self._target)
        except KeyError:
            return False
        loads = self._store.latest(self._target, LOADS)
        pools = dict(zip(loads.keys, loads["max_total_num_tokens"].tolist(), strict=True)) if loads else {}
        for meter in meters:
            meter.version = info.version
            for pool in (info.settings.get("max_total_num_tokens"), pools.get(meter.rank)):
                if isinstance(pool, int | float) and 0 < pool < 1 << 63:
                    meter.stream.cache.pool_tokens = int(pool)
        return True
