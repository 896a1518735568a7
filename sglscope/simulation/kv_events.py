"""A rank's KV event stream, in the dialect of its release."""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from sglscope.simulation.kv_pool import CLEARED, Change, Event, PrefixCache
from sglscope.simulation.settings import Release, Settings
from sglscope.simulation.workload import Segment

Batch = tuple[int, bytes]
"""A sequence number and a msgpack payload."""


class KvStream:
    def __init__(self, cache: PrefixCache, rank: int, settings: Settings, release: Release) -> None:
        self.drop_one_in: int | None = None
        self._batches_to_drop = 0
        self._cache = cache
        self._rank = rank
        self._dialect = Dialect(release, settings.page_size, paired_tokens=settings.speculative)
        self._next_seq = 0
        # Payloads are mostly token ids, so the buffer keeps the events and encodes them again on demand.
        self._buffer: deque[tuple[int, float, list[Event]]] = deque(maxlen=settings.replay_batches)

    def drop(self, batches: int) -> None:
        self._batches_to_drop += batches

    def publish(self, unix_time: float) -> Iterator[Batch]:
        """Batch what has happened since the last call. A stream opens with a clear, as at start-up."""
        opening = [CLEARED] if self._next_seq == 0 else []
        for events in filter(None, (opening, self._cache.take_events())):
            seq = self._next_seq
            self._next_seq += 1
            self._buffer.append((seq, unix_time, events))
            if self._batches_to_drop:
                self._batches_to_drop -= 1
            elif not self.drop_one_in or seq % self.drop_one_in:
                yield seq, self._dialect.encode(unix_time, events, self._rank)

    def replay(self, first_seq: int) -> Iterator[Batch]:
        for seq, unix_time, events in self._buffer:
            if seq >= first_seq:
                yield seq, self._dialect.encode(unix_time, events, self._rank)


class Dialect:
    def __init__(self, release: Release, page_size: int, paired_tokens: bool) -> None:
        self._page_size = page_size
        self._paired_tokens = paired_tokens
        self._medium = {"medium": "GPU"} if release >= (0, 5, 9) else {}
        self._joins_removals = release >= (0, 5, 15)
        self._joins_stores = release >= (0, 5, 18)
        self._uses_maps = release >= (0, 5, 20)

    def encode(self, unix_time: float, events: list[Event], rank: int) -> bytes:
        maps = [fields for change, segment in events for fields in self._describe(change, segment)]
        shaped = maps if self._uses_maps else [list(fields.values()) for fields in maps]
        return msgspec.msgpack.encode([unix_time, shaped, rank])

    def _describe(self, change: Change, segment: Segment) -> Iterator[dict[str, Any]]:
        if change is Change.CLEARED:
            yield {"type": change.value}
        elif change is Change.REMOVED:
            for hashes in self._hash_groups(segment, self._joins_removals):
                yield {"type": "BlockRemoved", "block_hashes": hashes, **self._medium}
        else:
            parent = None if segment.parent_end is None else _hash_at(segment.parent_end)
            for hashes in self._hash_groups(segment, self._joins_stores):
                yield {
                    "type": "BlockStored",
                    "block_hashes": hashes,
                    "parent_block_hash": parent,
                    "token_ids": _token_ids(len(hashes) * self._page_size, self._paired_tokens),
                    "block_size": self._page_size,
                    "lora_id": None,
                    **self._medium,
                }
                parent = hashes[-1]

    def _hash_groups(self, segment: Segment, joined: bool) -> list[list[int]]:
        page_ends = range(segment.start + self._page_size, segment.end + 1, self._page_size)
        hashes = list(map(_hash_at, page_ends))
        return [hashes] if joined else [[block] for block in hashes]


def _hash_at(position: int) -> int:
    """A signed 64-bit hash. The multiplier is odd, so no two positions collide."""
    return position * 0x9E3779B97F4A7C15 % 2**64 - 2**63


@lru_cache(maxsize=512)
def _token_ids(count: int, paired: bool) -> msgspec.Raw:
    """Filler, encoded once. Ids below 128 take one byte each."""
    ids = [index % 128 for index in range(count + 1)]
    return msgspec.Raw(msgspec.msgpack.encode([ids[i : i + 2] for i in range(count)] if paired else ids[:-1]))
