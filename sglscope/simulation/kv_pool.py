"""A rank's KV memory: what requests use, what its LRU prefix cache keeps, and what is free."""

from collections import OrderedDict
from enum import Enum

from sglscope.simulation.settings import KV_CAPACITY
from sglscope.simulation.workload import Prefix, Request, Segment


class Change(Enum):
    STORED = "BlockStored"
    REMOVED = "BlockRemoved"
    CLEARED = "AllBlocksCleared"


Event = tuple[Change, Segment]

CLEARED: Event = (Change.CLEARED, Segment(0, 0))


class PrefixCache:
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
        """Keep new text that no request holds."""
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

    def clear(self) -> None:
        """Forget everything. No request may hold a prefix."""
        self._holders.clear()
        self._last_used.clear()
        self.evictable_tokens = 0
        self._note(*CLEARED)

    def take_events(self) -> list[Event]:
        """The changes since the last call. The first call lists the contents, parents first."""
        events, self._events = self._events, []
        return [(Change.STORED, segment) for segment in self._holders] if events is None else events

    def _note(self, change: Change, segment: Segment) -> None:
        if self._events is not None:
            self._events.append((change, segment))


class KvPool:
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
