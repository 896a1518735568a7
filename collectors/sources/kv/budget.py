"""One limit on the block hashes that the whole process remembers. Past it, ranks keep a sample."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.limits import KV_MEMORY_BYTES

BYTES_PER_BLOCK = 200  # the hash, its place in a dict that churns, and scratch; see benchmarks/kv_events.py

# A block's draw depends on its hash alone, so every rank samples the same blocks, at every store and removal.
# Multiplying spreads hashes that are not random, and the sample of one in 2n lies within that of one in n.
_SPREAD = 0xD6E8FEB86659FD93
_TOP = (1 << 64) - 1


def sample(hashes: Iterable[int], one_in: int) -> list[int]:
    cut = _cut(one_in)
    return [block for block in hashes if block * _SPREAD & _TOP >= cut]


def sample_array(hashes: NDArray[np.int64], one_in: int) -> NDArray[np.int64]:
    return hashes[hashes.view(np.uint64) * np.uint64(_SPREAD) >= _cut(one_in)]


def _cut(one_in: int) -> int:
    return (1 << 64) - (1 << 64) // one_in


class Spender(Protocol):
    @property
    def remembered(self) -> int: ...

    def thin(self) -> None:
        """Keep half as many blocks from now on."""


class Budget:
    def __init__(self, memory_bytes: int = KV_MEMORY_BYTES) -> None:
        self.most_blocks = memory_bytes // BYTES_PER_BLOCK
        self.blocks = 0
        self._accounts: dict[Spender, int] = {}

    def settle(self, spender: Spender) -> None:
        """Call after each change. The largest spender gives way, so small caches stay exact."""
        self._book(spender)
        while self.blocks > self.most_blocks:
            largest = max(self._accounts, key=attrgetter("remembered"))
            largest.thin()
            self._book(largest)

    def release(self, spender: Spender) -> None:
        self.blocks -= self._accounts.pop(spender, 0)

    def _book(self, spender: Spender) -> None:
        remembered = spender.remembered
        self.blocks += remembered - self._accounts.get(spender, 0)
        self._accounts[spender] = remembered
