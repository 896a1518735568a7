"""The blocks that a rank evicted lately, and how far back each was.

A larger LRU cache would hold what this one holds, plus its latest evictions. So a block that comes back from
behind n other evicted blocks would have been kept by a cache with room for n more.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import filterfalse, islice

from sglscope.collectors.sources.kv.budget import sample

REMEMBERED_CAPACITIES = 4
_GENERATIONS_PER_CAPACITY = 32  # the resolution of a depth
_MOST_GENERATIONS = 1024  # returning blocks leave old ones nearly empty
_SLACK = 1.03  # reaching the front of a dict that churns is slow, so it is trimmed in large steps


class Evicted:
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
