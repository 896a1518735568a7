"""A simulated rank's KV memory, its prefix cache, and the events that report changes to that cache."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import Any

import msgspec

from sglscope.simulation.settings import KV_CAPACITY, Release, Settings
from sglscope.simulation.workload import Prefix, Request, Segment

Batch = tuple[int, bytes]  # a sequence number and a msgpack payload


class Change(Enum):
    """A kind of KV event, by its name on the wire."""

    STORED = "BlockStored"
    REMOVED = "BlockRemoved"
    CLEARED = "AllBlocksCleared"


Event = tuple[Change, Segment]


class PrefixCache:
    """The cached segments of one rank. The least recently used are evicted first."""

    def __init__(self) -> None:
        self.held_tokens = 0
        self.evictable_tokens = 0
        self.evicted_tokens = 0
        self.eviction_age_s: float | None = None
        self._holders: dict[Segment, int] = {}
        self._last_used: OrderedDict[Segment, float] = OrderedDict()
        self._events: list[Event] | None = None

    @property
    def resident_tokens(self) -> int:
        return self.held_tokens + self.evictable_tokens

    def missing_tokens(self, prefix: Prefix) -> int:
        return sum(segment.tokens for segment in prefix if segment not in self._holders)

    def hold(self, prefix: Prefix) -> int:
        """Protect a prefix from eviction, storing what is missing. Return the tokens that were cached."""
        cached = 0
        for segment in prefix:
            holders = self._holders.get(segment)
            if holders is None:
                self._note(Change.STORED, segment)
            else:
                cached += segment.tokens
            if holders == 0:
                del self._last_used[segment]
                self.evictable_tokens -= segment.tokens
            if not holders:
                self.held_tokens += segment.tokens
            self._holders[segment] = (holders or 0) + 1
        return cached

    def release(self, prefix: Prefix, now: float) -> None:
        # Children go first, so that they are evicted before their parents.
        for segment in reversed(prefix):
            self._holders[segment] -= 1
            if self._holders[segment] == 0:
                self._last_used[segment] = now
                self.held_tokens -= segment.tokens
                self.evictable_tokens += segment.tokens

    def store(self, segment: Segment, now: float) -> None:
        """Cache a new segment that no request holds."""
        self._holders[segment] = 0
        self._last_used[segment] = now
        self.evictable_tokens += segment.tokens
        self._note(Change.STORED, segment)

    def evict_down_to(self, tokens: int, now: float) -> None:
        while self.evictable_tokens > tokens:
            segment, last_used = self._last_used.popitem(last=False)
            del self._holders[segment]
            self.evictable_tokens -= segment.tokens
            self.evicted_tokens += segment.tokens
            self.eviction_age_s = now - last_used
            self._note(Change.REMOVED, segment)

    def take_events(self) -> list[Event]:
        """The changes since the last call. The first call lists the contents, parents first."""
        events, self._events = self._events, []
        return [(Change.STORED, segment) for segment in self._holders] if events is None else events

    def _note(self, change: Change, segment: Segment) -> None:
        if self._events is not None:
            self._events.append((change, segment))


class KvPool:
    """A rank's KV memory: what requests use, what the cache keeps, and what is free."""

    def __init__(self, page_size: int, first_position: int) -> None:
        self.cache = PrefixCache()
        self._page_size = page_size
        self._private_tokens = 0
        self._next_position = first_position

    @property
    def used_tokens(self) -> int:
        return self._private_tokens + self.cache.held_tokens

    @property
    def spare_tokens(self) -> int:
        """Tokens that are free or could be freed by eviction."""
        return KV_CAPACITY - self._private_tokens - self.cache.held_tokens

    @property
    def free_tokens(self) -> int:
        return self.spare_tokens - self.cache.evictable_tokens

    def allocate(self, request: Request, now: float) -> None:
        request.cached_tokens = self.cache.hold(request.prefix)
        self.grow(request.private_tokens, now)

    def grow(self, tokens: int, now: float) -> None:
        self._private_tokens += tokens
        self.cache.evict_down_to(self.spare_tokens, now)

    def discard(self, request: Request, now: float) -> None:
        self._private_tokens -= request.private_tokens
        self.cache.release(request.prefix, now)

    def retire(self, request: Request, now: float) -> None:
        """Hand a finished request's whole pages over to the cache."""
        if tokens := request.private_tokens // self._page_size * self._page_size:
            self.cache.store(Segment(self._next_position, tokens, request.prefix[-1].end), now)
            self._next_position += tokens
        self.discard(request, now)


class KvStream:
    """One rank's numbered batches of KV events, with a buffer for replay."""

    def __init__(self, cache: PrefixCache, rank: int, settings: Settings, release: Release) -> None:
        self.drop_one_in: int | None = None
        self._cache = cache
        self._rank = rank
        self._dialect = Dialect(release, settings.page_size, paired_tokens=settings.speculative)
        self._next_seq = 0
        # Payloads are mostly token ids, so the buffer keeps the events and encodes them again on demand.
        self._buffer: deque[tuple[int, float, list[Event]]] = deque(maxlen=settings.replay_batches)

    def publish(self, unix_time: float) -> Iterator[Batch]:
        """Batch what has happened since the last call. A stream opens with a clear, as at start-up."""
        opening = [(Change.CLEARED, Segment(0, 0))] if self._next_seq == 0 else []
        for events in filter(None, (opening, self._cache.take_events())):
            seq = self._next_seq
            self._next_seq += 1
            self._buffer.append((seq, unix_time, events))
            if not self.drop_one_in or seq % self.drop_one_in:
                yield seq, self._dialect.encode(unix_time, events, self._rank)

    def replay(self, first_seq: int) -> Iterator[Batch]:
        for seq, unix_time, events in self._buffer:
            if seq >= first_seq:
                yield seq, self._dialect.encode(unix_time, events, self._rank)


class Dialect:
    """The encoding of KV events in one release of SGLang."""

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
    """Made-up ids, kept below 128 so that each takes one byte."""
    ids = [index % 128 for index in range(count + 1)]
    return msgspec.Raw(msgspec.msgpack.encode([ids[i : i + 2] for i in range(count)] if paired else ids[:-1]))
