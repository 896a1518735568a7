"""The schedulers of prefill and decode servers, between which KV travels."""

from sglscope.simulation import settings
from sglscope.simulation.rank import PREFILL_TOKENS_PER_S, Rank
from sglscope.simulation.workload import Request

HANDSHAKE_S = 0.012


class LinkedRank(Rank):
    """One side of a prefill-decode pair. Each side draws its own requests, so only their rates agree."""

    link_is_up = True
    link_gb_per_s = 22.0
    transfer_s = 0.0
    transfer_gb_per_s = 0.0

    def _begin_transfer(self, request: Request, delay_s: float = 0.0) -> None:
        gigabytes = request.prompt_tokens * settings.KV_BYTES_PER_TOKEN / 1e9
        seconds = HANDSHAKE_S + gigabytes / self.link_gb_per_s
        if self.link_is_up:
            self.transfer_s, self.transfer_gb_per_s = seconds, gigabytes / seconds
        self.transfers.append((self._clock + delay_s + seconds, request))

    def _arrived(self) -> list[Request]:
        arrived = []
        while self.link_is_up and self.transfers and self.transfers[0][0] <= self._clock:
            arrived.append(self.transfers.popleft()[1])
        return arrived

    def _next_arrival(self, horizon: float) -> float:
        return min(horizon, self.transfers[0][0]) if self.link_is_up and self.transfers else horizon


class PrefillRank(LinkedRank):
    """A rank that prefills requests and sends their KV to a decode server."""

    def _work(self, horizon: float) -> None:
        for request in self._arrived():
            self._frontend.send_first_token(request, self._clock)
            self._finish(request)
        if batch := self._admit():
            self._prefill(batch)
            for request in batch:
                self._begin_transfer(request)
        else:
            self._clock = self._next_arrival(horizon)


class DecodeRank(LinkedRank):
    """A rank that only decodes. Its `waiting` queue is SGLang's prealloc queue."""

    prefill_queue_s = 0.0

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
        for request in self._arrived():
            self._join_batch(request)
        while batch := self._admit():
            for request in batch:
                self._begin_transfer(
                    request, self.prefill_queue_s + request.own_tokens / PREFILL_TOKENS_PER_S
                )
        self._decode(self._next_arrival(horizon))
