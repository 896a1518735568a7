"""The scheduler of one simulated rank, which queues, prefills and decodes requests."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable

from sglscope.simulation import settings
from sglscope.simulation.kv_cache import KvPool
from sglscope.simulation.metrics import FrontendCounters, RankCounters, RecentRates
from sglscope.simulation.workload import Arrivals, Request

PREFILL_TOKENS_PER_S = 14_000
DECODE_STEP_S = 0.018
DECODE_STEP_PER_REQUEST_S = 0.00015
SPECULATIVE_STEP_COST = 2.2
DECODE_TURN_S = 0.18  # how long decoding goes on between two prefill batches
HEADROOM_PER_REQUEST = 100  # tokens kept free for its output; longer outputs can force a retraction
LINK_GB_PER_S = 22.0
HANDSHAKE_S = 0.012


class Rank:
    """One scheduler. Its clock jumps from event to event, so idle time costs nothing to simulate."""

    def __init__(
        self, arrivals: Arrivals, pool: KvPool, frontend: FrontendCounters, speculative: bool, now: float
    ) -> None:
        self.arrivals = arrivals
        self.pool = pool
        self.counters = RankCounters()
        self.rates = RecentRates(now)
        self.waiting: deque[Request] = deque()
        self.transfers: deque[tuple[float, Request]] = deque()  # KV in transit, with its time of arrival
        self.heartbeat = now
        self.frozen = False
        self.stalled = False
        self.reported = True
        self._frontend = frontend
        self._speculative = speculative
        self._clock = now
        self._retrying: deque[Request] = deque(maxlen=8)
        self._next_prefill_at = now
        self._decode_paused_s = 0.0
        # All running requests gain tokens together, so one count tells when each of them ends.
        self._tokens_decoded = 0
        self._running: list[tuple[int, int, Request]] = []
        self._admission_order = itertools.count()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return len(self.waiting)

    @property
    def queued_tokens(self) -> int:
        return _full_length(self.waiting)

    @property
    def arriving_tokens(self) -> int:
        """Tokens whose KV another server has yet to send."""
        return 0

    @property
    def queued_uncached_tokens(self) -> int:
        missing = self.pool.cache.missing_tokens
        return sum(request.private_tokens + missing(request.prefix) for request in self.waiting)

    @property
    def accept_length(self) -> float:
        """Tokens that a request gains in one decode step."""
        return 2.8 + 0.25 * math.sin(self._clock / 45) if self._speculative else 1.0

    @property
    def accept_rate(self) -> float:
        return self.accept_length / settings.DRAFT_TOKENS

    @property
    def adapters_in_use(self) -> int:
        """Each system prompt belongs to a product with its own LoRA adapter."""
        return len({request.prefix[0] for _, _, request in self._running})

    def advance(self, until: float) -> None:
        if self.frozen:
            return
        while self._clock < until:
            self._receive(self._clock)
            horizon = min(until, self.arrivals.next_at)
            if self.stalled:
                self._clock = horizon
            else:
                self._work(horizon)
        self._receive(until)
        self.rates.update(self._clock, self.counters)
        self.heartbeat = until

    def freeze(self) -> None:
        self.frozen = True

    def thaw(self, now: float) -> None:
        """Go on from where the rank froze. The requests that it missed went elsewhere."""
        self.frozen = False
        self._clock = max(self._clock, now)
        self.arrivals.switch(self.arrivals.workload, now)

    def drain(self) -> None:
        """End every request at once, with the output that it has."""
        while self._running:
            self._finish(self._leave_batch(self._running.pop()))
        while self.transfers:
            self._finish(self.transfers.pop()[1])
        self._frontend.refused += len(self.waiting)
        self.waiting.clear()
        self._retrying.clear()
        self.rates.throughput = 0.0

    def _receive(self, now: float) -> None:
        while self._retrying and len(self.waiting) < settings.MAX_QUEUED:
            self._enqueue(self._retrying.pop())
        while self.arrivals.next_at <= now:
            if request := self.arrivals.take(len(self.waiting) + len(self.transfers)):
                self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._frontend.received += 1
        if len(self.waiting) < settings.MAX_QUEUED:
            self.waiting.append(request)
        else:
            self._frontend.refused += 1
            self._retrying.append(request)

    def _work(self, horizon: float) -> None:
        """Do the next piece of work. It may run a little past the horizon."""
        if self.waiting and self._clock < self._next_prefill_at:
            horizon = min(horizon, self._next_prefill_at)
        elif self.waiting and (batch := self._admit()):
            self._prefill(batch)
            for request in batch:
                self._join_batch(request)
            self._next_prefill_at = self._clock + DECODE_TURN_S
            return
        self._decode(horizon)

    def _admit(self) -> list[Request]:
        batch: list[Request] = []
        budget = settings.PREFILL_BATCH_TOKENS
        admitted = len(self._running) + len(self.transfers)
        while self.waiting and admitted < settings.MAX_RUNNING:
            request = self.waiting[0]
            needed = request.prompt_tokens + request.generated_tokens + HEADROOM_PER_REQUEST * (admitted + 1)
            budget -= request.private_tokens
            if needed > self.pool.spare_tokens or (batch and budget < 0):
                break
            self.pool.allocate(self.waiting.popleft(), self._clock)
            if not request.was_retracted:
                self.counters.queue_time.observe(self._clock - request.arrived_at)
            batch.append(request)
            admitted += 1
        return batch

    def _prefill(self, batch: list[Request]) -> None:
        cached = sum([request.cached_tokens for request in batch])
        computed = _full_length(batch) - cached
        seconds = computed / PREFILL_TOKENS_PER_S
        self.counters.count_prefill(computed, cached, seconds)
        self._clock += seconds
        if self._running:
            self._decode_paused_s += seconds

    def _join_batch(self, request: Request) -> None:
        if not request.was_retracted:
            self._frontend.first_token.observe(self._clock - request.arrived_at)
        ends_at = self._tokens_decoded + request.output_tokens - request.generated_tokens
        heapq.heappush(self._running, (ends_at, next(self._admission_order), request))

    def _leave_batch(self, entry: tuple[int, int, Request]) -> Request:
        ends_at, _, request = entry
        request.generated_tokens = request.output_tokens - (ends_at - self._tokens_decoded)
        return request

    def _decode(self, horizon: float) -> None:
        """Decode until the horizon, the end of a request or the end of memory."""
        batch = len(self._running)
        if batch == 0:
            self._clock = horizon
            return
        limit = min(self._running[0][0] - self._tokens_decoded, self.pool.spare_tokens // batch)
        if limit == 0:
            self._retract()
            return
        step_s, per_step = DECODE_STEP_S + DECODE_STEP_PER_REQUEST_S * batch, 1.0
        if self._speculative:
            step_s, per_step = step_s * SPECULATIVE_STEP_COST, self.accept_length
        steps = math.ceil(min((horizon - self._clock) / step_s, limit / per_step))
        gained = min(limit, round(steps * per_step))
        self._clock += steps * step_s
        self._tokens_decoded += gained
        self.pool.grow(gained * batch, self._clock)
        self.counters.count_decode(steps, batch, steps * step_s, gained * batch)
        self._time_tokens(steps * step_s / gained, gained, batch)
        while self._running and self._running[0][0] == self._tokens_decoded:
            self._finish(self._leave_batch(heapq.heappop(self._running)))

    def _time_tokens(self, gap_s: float, gained: int, batch: int) -> None:
        if self._decode_paused_s:
            self._frontend.inter_token.observe(gap_s + self._decode_paused_s, batch)
            self._decode_paused_s = 0.0
            gained -= 1
        self._frontend.inter_token.observe(gap_s, gained * batch)

    def _retract(self) -> None:
        newest = max(self._running, key=lambda entry: entry[1])
        self._running.remove(newest)
        heapq.heapify(self._running)
        request = self._leave_batch(newest)
        request.was_retracted = True
        self.pool.discard(request, self._clock)
        self.waiting.appendleft(request)
        self.counters.retractions += 1

    def _finish(self, request: Request) -> None:
        self.pool.retire(request, self._clock)
        frontend = self._frontend
        frontend.finished += 1
        frontend.prompt_tokens += request.prompt_tokens
        frontend.cached_tokens += request.cached_tokens
        frontend.generated_tokens += request.generated_tokens
        frontend.end_to_end.observe(self._clock - request.arrived_at)


def _full_length(requests: Iterable[Request]) -> int:
    return sum([request.prompt_tokens + request.generated_tokens for request in requests])


class LinkedRank(Rank):
    """One side of a prefill-decode pair. Each side draws its own requests, so only their rates agree."""

    link_is_up = True
    transfer_s = 0.0
    transfer_gb_per_s = 0.0

    def _begin_transfer(self, request: Request, delay_s: float = 0.0) -> None:
        gigabytes = request.prompt_tokens * settings.KV_BYTES_PER_TOKEN / 1e9
        seconds = HANDSHAKE_S + gigabytes / LINK_GB_PER_S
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
            self._frontend.first_token.observe(self._clock - request.arrived_at)
            self._finish(request)
        if batch := self._admit():
            self._prefill(batch)
            for request in batch:
                self._begin_transfer(request)
        else:
            self._clock = self._next_arrival(horizon)


class DecodeRank(LinkedRank):
    """A rank that only decodes. Its `waiting` queue is SGLang's prealloc queue."""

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
                self._begin_transfer(request, delay_s=request.own_tokens / PREFILL_TOKENS_PER_S)
        self._decode(self._next_arrival(horizon))
