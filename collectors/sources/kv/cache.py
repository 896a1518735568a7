"""What one rank's cache holds, evicts and computes twice, as far as its events tell."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import filterfalse

from msgspec import Struct

from sglscope.collectors import limits
from sglscope.collectors.protocol.kv_events import Removed, Stored, level_of
from sglscope.collectors.series.catalog import SAVINGS
from sglscope.collectors.series.records import EVICTION_AGE_EDGES_S
from sglscope.collectors.sources.kv.budget import Budget, sample
from sglscope.collectors.sources.kv.evicted import Evicted


class Stamp(Struct, frozen=True, gc=False):
    """Shared by the blocks of one store. The garbage collector passes by a dict of these."""

    tokens: int  # per block
    time: float


@dataclass(slots=True)
class TierContents:
    level: str
    blocks: dict[int, Stamp] = field(default_factory=dict)  # the sample, by hash
    tokens: int = 0  # of the sample
    stored_tokens: int = 0  # these two count every block
    evicted_tokens: int = 0


@dataclass(slots=True)
class Turnover:
    """Running totals, in tokens scaled up from the sample. To be evicted is to leave the last tier."""

    computed: int = 0
    restored: int = 0
    saved: dict[float, int] = field(default_factory=lambda: dict.fromkeys(SAVINGS, 0))
    evicted_by_age: list[int] = field(default_factory=lambda: [0] * (len(EVICTION_AGE_EDGES_S) + 1))
    age_sum_s: float = 0.0


class RankCache:
    def __init__(self, budget: Budget) -> None:
        self.tiers: dict[str, TierContents] = {}
        self.turnover = Turnover()
        self.one_in = 1  # of the blocks, those that are tracked
        self.block_size = 0
        self.pool_tokens: int | None = None  # the GPU's capacity, once the server has told it
        self._peaks: dict[str, int] = {}  # the most tokens that a tier of each level has held
        self._evicted = Evicted()
        self._budget = budget

    @property
    def remembered(self) -> int:
        return len(self._evicted) + sum([len(tier.blocks) for tier in self.tiers.values()])

    @property
    def capacity_tokens(self) -> int:
        """Of the largest of GPU and host. Storage is left out: it is shared, and has no size that we see."""
        return max(self.pool_tokens or self._peaks.get("gpu", 0), self._peaks.get("host", 0))

    def apply(self, event: Stored | Removed, time: float) -> bool:
        """Returns False if the event names one tier too many."""
        tier = self.tiers.get(event.tier)
        if tier is None:
            if len(self.tiers) == limits.KV_TIERS_PER_RANK:
                return False
            tier = self.tiers[event.tier] = TierContents(level_of(event.tier))
        hashes = event.hashes if self.one_in == 1 else sample(event.hashes, self.one_in)
        if isinstance(event, Stored):
            self.block_size = event.block_size
            tier.stored_tokens += len(event.hashes) * self.block_size
            self._store(tier, hashes, time)
        else:
            # A removal has no size, and after a late join most are of blocks that we never saw stored.
            tier.evicted_tokens += len(event.hashes) * self.block_size
            self._remove(tier, hashes, time)
        self._budget.settle(self)
        return True

    def clear(self) -> None:
        """What a flush wipes is not evicted: no capacity would have kept it."""
        for tier in self.tiers.values():
            tier.blocks, tier.tokens = {}, 0
        self._evicted, self.one_in = Evicted(), 1
        self._budget.settle(self)

    def thin(self) -> None:
        self.one_in *= 2
        self._evicted.thin(self.one_in)
        for tier in self.tiers.values():
            tier.blocks = {block: tier.blocks[block] for block in sample(tier.blocks, self.one_in)}
            tier.tokens = sum(stamp.tokens for stamp in tier.blocks.values())

    def _store(self, tier: TierContents, hashes: list[int], time: float) -> None:
        new = dict.fromkeys(filterfalse(tier.blocks.__contains__, hashes), Stamp(self.block_size, time))
        for other in self.tiers.values():
            if other is not tier:
                for block in new.keys() & other.blocks.keys():  # a move keeps its age, and computes nothing
                    del new[block]
                    stamp = tier.blocks[block] = other.blocks[block]
                    tier.tokens += stamp.tokens
        tier.blocks.update(new)
        tier.tokens += len(new) * self.block_size
        self._peaks[tier.level] = max(self._peaks.get(tier.level, 0), tier.tokens * self.one_in)
        returned = self._evicted.take(new)
        if tier.level == "gpu":
            self._count_computed(len(new), returned)

    def _count_computed(self, blocks: int, returned: list[tuple[float, int]]) -> None:
        turnover, weight = self.turnover, self.block_size * self.one_in
        turnover.computed += blocks * weight
        for depth, count in returned:
            turnover.restored += count * weight
            # The request looked for its prefix before the evictions that made room for this store.
            lacking_tokens = (depth - blocks) * weight
            capacity = self.capacity_tokens
            for factor in SAVINGS:
                if lacking_tokens <= (factor - 1) * capacity:
                    turnover.saved[factor] += count * weight

    def _remove(self, tier: TierContents, hashes: list[int], time: float) -> None:
        elsewhere = [other.blocks for other in self.tiers.values() if other is not tier and other.blocks]
        gone: Collection[int] = hashes
        for held in elsewhere:
            for block in filter(held.__contains__, gone):
                if stamp := tier.blocks.pop(block, None):
                    tier.tokens -= stamp.tokens
            gone = list(filterfalse(held.__contains__, gone))
        pop = tier.blocks.pop
        for stamp, count in Counter([pop(block, None) for block in gone]).items():
            if stamp:
                tier.tokens -= stamp.tokens * count
                self._count_age(max(0.0, time - stamp.time), stamp.tokens * count * self.one_in)
        if self.block_size:
            self._evicted.add(gone, max(1, self.capacity_tokens // (self.block_size * self.one_in)))

    def _count_age(self, age_s: float, tokens: int) -> None:
        self.turnover.evicted_by_age[bisect_left(EVICTION_AGE_EDGES_S, age_s)] += tokens
        self.turnover.age_sum_s += age_s * tokens
