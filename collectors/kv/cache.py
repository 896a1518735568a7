"""Tracks what one rank's cache holds, evicts and computes twice, within one memory budget for all ranks."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from operator import attrgetter

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sglscope.common import limits
from sglscope.common.limits import KV_MEMORY_BYTES
from sglscope.model.catalog import SAVINGS
from sglscope.model.records import EVICTION_AGE_EDGES_S
from sglscope.sglang.kv_events import Removed, Stored, level_of

BYTES_PER_BLOCK = 200  # the hash, its place in a dict that churns, and scratch; see benchmarks/kv_events.py

# Only its hash decides whether a block is sampled, so all ranks and all events agree on the sample.
# Multiplying spreads hashes that are not random, and the sample of one in 2n lies within that of one in n.
_SPREAD = 0xD6E8FEB86659FD93
_TOP = (1 << 64) - 1
REMEMBERED_CAPACITIES = 4
_GENERATIONS_PER_CAPACITY = 32  # Evictions are ordered in groups, with this many groups per cache size.
_MOST_GENERATIONS = 1024  # Old generations empty out as their blocks return, and would pile up.
_SLACK = 1.03  # Finding a busy dict's oldest keys is slow, so many are trimmed at once.


def sample(hashes: Iterable[int], one_in: int) -> list[int]:
    cut = _cut(one_in)
    return [block for block in hashes if block * _SPREAD & _TOP >= cut]


def sample_array(hashes: NDArray[np.int64], one_in: int) -> NDArray[np.int64]:
    return hashes[hashes.view(np.uint64) * np.uint64(_SPREAD) >= _cut(one_in)]


def _cut(one_in: int) -> int:
    return (1 << 64) - (1 << 64) // one_in


class Budget:
    """Limits how many block hashes the caches of all ranks remember together."""

    def __init__(self, memory_bytes: int = KV_MEMORY_BYTES) -> None:
        self.most_blocks = memory_bytes // BYTES_PER_BLOCK
        self.blocks = 0
        self._blocks_of: dict[RankCache, int] = {}

    def enforce(self, cache: "RankCache") -> None:
        """Call after each change. The largest cache is sampled first, so that small ones stay exact."""
        self._recount(cache)
        while self.blocks > self.most_blocks:
            largest = max(self._blocks_of, key=attrgetter("remembered"))
            largest.thin()
            self._recount(largest)

    def release(self, cache: "RankCache") -> None:
        self.blocks -= self._blocks_of.pop(cache, 0)

    def _recount(self, cache: "RankCache") -> None:
        remembered = cache.remembered
        self.blocks += remembered - self._blocks_of.get(cache, 0)
        self._blocks_of[cache] = remembered


class Evicted:
    """The blocks that a rank evicted lately, and how far back each was.

    A larger LRU cache would hold what this one holds, plus its latest evictions. So a block that comes back
    from behind n other evicted blocks would have been kept by a cache with room for n more.
    """

    def __init__(self) -> None:
        self._generation_of: dict[int, int] = {}  # by hash, oldest first
        self._sizes = [0]  # of each generation, oldest first
        self._oldest = 0

    def __len__(self) -> int:
        return len(self._generation_of)

    def add(self, hashes: Iterable[int], capacity: int) -> None:
        """`capacity` is the cache's, in blocks of the sample."""
        known, sizes = self._generation_of, self._sizes
        full = max(1, capacity // _GENERATIONS_PER_CAPACITY)
        unknown = filterfalse(known.__contains__, hashes)
        while True:
            if sizes[-1] >= full:
                sizes.append(0)
            added = dict.fromkeys(islice(unknown, full - sizes[-1]), self._oldest + len(sizes) - 1)
            if not added:
                break
            known.update(added)
            sizes[-1] += len(added)
        most = REMEMBERED_CAPACITIES * capacity
        if len(known) > most * _SLACK or len(sizes) > _MOST_GENERATIONS * _SLACK:
            self._trim(most)

    def take(self, hashes: Iterable[int]) -> list[tuple[float, int]]:
        """Forget those of the blocks that are here. Returns them in groups, as depth and number of blocks."""
        known, sizes = self._generation_of, self._sizes
        generations = [known.pop(block) - self._oldest for block in hashes if block in known]
        if not generations:
            return []
        counts = Counter(generations)
        groups = [(sum(sizes[place:]) - sizes[place] / 2, count) for place, count in counts.items()]
        for place, count in counts.items():
            sizes[place] -= count
        return groups

    def thin(self, one_in: int) -> None:
        known = self._generation_of
        self._generation_of = {block: known[block] for block in sample(known, one_in)}
        counts = Counter(self._generation_of.values())
        self._sizes = [counts[self._oldest + place] for place in range(len(self._sizes))]

    def _trim(self, most: int) -> None:
        known, sizes = self._generation_of, self._sizes
        blocks = generations = 0
        while len(known) - blocks - sizes[generations] > most or len(sizes) - generations > _MOST_GENERATIONS:
            blocks += sizes[generations]
            generations += 1
        for block in list(islice(known, blocks)):
            del known[block]
        del sizes[:generations]
        self._oldest += generations


class StoredBlock(Struct, frozen=True, gc=False):
    """When blocks were stored, and their size. `gc=False` saves the garbage collector much work."""

    tokens: int  # per block
    time: float


@dataclass(slots=True)
class TierContents:
    """The blocks that one tier of a rank's cache holds."""

    level: str
    blocks: dict[int, StoredBlock] = field(default_factory=dict)  # the sample, by hash
    tokens: int = 0  # of the sample
    stored_tokens: int = 0  # These two count every block, and not only the sample.
    evicted_tokens: int = 0


@dataclass(slots=True)
class Turnover:
    """Running totals in tokens, scaled up from the sample. A block is evicted once no tier holds it."""

    computed: int = 0
    restored: int = 0
    saved: dict[float, int] = field(default_factory=lambda: dict.fromkeys(SAVINGS, 0))
    evicted_by_age: list[int] = field(default_factory=lambda: [0] * (len(EVICTION_AGE_EDGES_S) + 1))
    age_sum_s: float = 0.0


class RankCache:
    """A model of one rank's cache, built from its KV events."""

    def __init__(self, budget: Budget) -> None:
        self.tiers: dict[str, TierContents] = {}
        self.turnover = Turnover()
        self.one_in = 1  # One block in this many is tracked.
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
        """The larger of the GPU's and the host's capacity. Storage is shared, and its size is unknown."""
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
        self._budget.enforce(self)
        return True

    def clear(self) -> None:
        """Flushed blocks do not count as evicted, since a larger cache would have lost them too."""
        for tier in self.tiers.values():
            tier.blocks, tier.tokens = {}, 0
        self._evicted, self.one_in = Evicted(), 1
        self._budget.enforce(self)

    def thin(self) -> None:
        """Keep half as many blocks from now on."""
        self.one_in *= 2
        self._evicted.thin(self.one_in)
        for tier in self.tiers.values():
            tier.blocks = {block: tier.blocks[block] for block in sample(tier.blocks, self.one_in)}
            tier.tokens = sum(stamp.tokens for stamp in tier.blocks.values())

    def _store(self, tier: TierContents, hashes: list[int], time: float) -> None:
        new = dict.fromkeys(filterfalse(tier.blocks.__contains__, hashes), StoredBlock(self.block_size, time))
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
