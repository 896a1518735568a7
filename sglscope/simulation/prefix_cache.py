"""A prefix cache with least-recently-used eviction."""

from collections import OrderedDict
from enum import Enum

import msgspec


class Segment(msgspec.Struct, frozen=True, gc=False):
    """A run of whole pages. All text lies on one endless line, so a position stands for its content."""

    start: int
    tokens: int
    parent_end: int | None = None

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Change(Enum):
    STORED = "BlockStored"
    REMOVED = "BlockRemoved"
    CLEARED = "AllBlocksCleared"


Prefix = tuple[Segment, ...]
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
