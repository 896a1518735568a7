"""Ranks that do only one half of the work and exchange KV over a link.

The two sides see the same demand but draw their own requests, so they agree only in rate.
"""

from sglscope.simulation.rank import PREFILL_TOKENS_PER_S, Rank
from sglscope.simulation.settings import KV_BYTES_PER_TOKEN
from sglscope.simulation.workload import Request

LINK_GB_PER_S = 22.0
HANDSHAKE_S = 0.012


class LinkedRank(Rank):
    link_is_up = True
    transfer_s = 0.0
    transfer_gb_per_s = 0.0

    def _begin_transfer(self, request: Request, delay_s: float = 0.0) -> None:
        gigabytes = request.prompt_tokens * KV_BYTES_PER_TOKEN / 1e9
        seconds = HANDSHAKE_S + gigabytes / LINK_GB_PER_S
        if self.link_is_up:
            self.transfer_s, self.transfer_gb_per_s = seconds, gigabytes / seconds
        self.transfers.append((self._clock + delay_s + seconds, request))

    def _landed(self) -> list[Request]:
        landed = []
        while self.link_is_up and self.transfers and self.transfers[0][0] <= self._clock:
            landed.append(self.transfers.popleft()[1])
        return landed

    def _next_landing(self, horizon: float) -> float:
        return min(horizon, self.transfers[0][0]) if self.link_is_up and self.transfers else horizon


class PrefillRank(LinkedRank):
    def _work(self, horizon: float) -> None:
        for request in self._landed():
            self._frontend.first_token.observe(self._clock - request.arrived_at)
            self._finish(request)
        if batch := self._admit():
            self._prefill(batch)
            for request in batch:
                self._begin_transfer(request)
        else:
            self._clock = self._next_landing(horizon)


class DecodeRank(LinkedRank):
    """Its `waiting` queue is SGLang's prealloc queue: requests that have no KV slots yet."""

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.transfers)

    @property
    def arriving_tokens(self) -> int:
        return self.queued_tokens + sum(request.private_tokens for _, request in self.transfers)

    @property
    def queued_uncached_tokens(self) -> int:
        return 0

    def _work(self, horizon: float) -> None:
        for request in self._landed():
            self._join_batch(request)
        while batch := self._admit():
            for request in batch:
                self._begin_transfer(request, delay_s=request.own_tokens / PREFILL_TOKENS_PER_S)
        self._decode(self._next_landing(horizon))
