"""Writes what a target's KV streams add up to into the store."""

from collections.abc import Callable, Mapping
from math import nan

import numpy as np

from sglscope.collectors.series.catalog import KV, LOADS, names_in
from sglscope.collectors.series.records import Event, KvStream
from sglscope.collectors.series.samples import Sample
from sglscope.collectors.series.store import Store
from sglscope.collectors.sources.kv.budget import Budget
from sglscope.collectors.sources.kv.cache import RankCache
from sglscope.collectors.sources.kv.meter import RankMeter
from sglscope.collectors.sources.kv.stream import RankStream


class KvWriter:
    def __init__(self, store: Store, target: str, budget: Budget, compare: Callable[[float], None]) -> None:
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

    def hush(self, silences: Mapping[int, str]) -> None:
        """`silences` says, for each rank that is not connected, why."""
        for rank, meter in self.meters.items():
            meter.silence = silences.get(rank)

    def write(self, now: float, silences: Mapping[int, str]) -> None:
        meters = [meter for _, meter in sorted(self.meters.items())]
        self.hush(silences)
        if not self._learn_about(meters):
            return
        self._compare(now)
        readings = [meter.read(now) for meter in meters]
        self._store.put_rows(KvStream, self._target, [row for row, _ in readings])
        if not meters:
            return
        values = np.array(
            [[figures.get(name, nan) for name in names_in(KV)] for _, figures in readings], float
        )
        sample = Sample(KV, now, tuple(meter.rank for meter in meters), values.T)
        self._store.append(self._target, sample)
        if cleared := [meter for meter in meters if meter.stream.cleared_live]:
            ranks = tuple(meter.rank for meter in cleared)
            self._store.add_event(Event(now, self._target, "clear", "Cache cleared", ranks))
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
