"""A rank's KV memory: what requests use, what the cache keeps, and what is free."""

from sglscope.simulation.prefix_cache import PrefixCache, Segment
from sglscope.simulation.settings import KV_CAPACITY
from sglscope.simulation.workload import Request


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
