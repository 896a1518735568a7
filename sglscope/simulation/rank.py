"""A scheduler queues requests, prefills them and decodes them as a batch, or does one half of that."""

import heapq
import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sglscope.simulation.kv_pool import KvPool
from sglscope.simulation.settings import (
    DRAFT_TOKENS,
    KV_BYTES_PER_TOKEN,
    MAX_QUEUED,
    MAX_RUNNING,
    PREFILL_BATCH_TOKENS,
)
from sglscope.simulation.workload import Arrivals, Request

FIRST_TOKEN_BOUNDS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
END_TO_END_BOUNDS = (*FIRST_TOKEN_BOUNDS, 600, 1200, 1800, 2400)
INTER_TOKEN_BOUNDS = (
    *(ms / 1000 for ms in (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800)),
    *(1, 2, 4, 6, 8),
)
QUEUE_BOUNDS = (
    *(0, 0.001, 0.005, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 3, 4, 5, 10, 15),
    *range(20, 100, 10),
    *range(100, 1000, 100),
    *range(1000, 2000, 200),
    *(2000, 2500, 3000),
)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


@dataclass(slots=True)
class FrontendCounters:
    """Shared by all ranks of a server. The token counts move when a request finishes."""

    received: int = 0
    refused: int = 0
    finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token: Histogram = field(default_factory=lambda: Histogram(FIRST_TOKEN_BOUNDS))
    inter_token: Histogram = field(default_factory=lambda: Histogram(INTER_TOKEN_BOUNDS))
    end_to_end: Histogram = field(default_factory=lambda: Histogram(END_TO_END_BOUNDS))


@dataclass(slots=True)
class RankCounters:
    prefill_steps: int = 0
    prefill_s: float = 0.0
    computed_tokens: int = 0
    cached_tokens: int = 0
    latest_hit_rate: float = 0.0
    decode_steps: int = 0
    decode_s: float = 0.0
    batch_sum: int = 0
    batch_squared_sum: int = 0
    batch_seconds: float = 0.0
    generated_tokens: int = 0
    retractions: int = 0
    queue_time: Histogram = field(default_factory=lambda: Histogram(QUEUE_BOUNDS))

    def count_prefill(self, computed: int, cached: int, seconds: float) -> None:
        self.prefill_steps += 1
        self.prefill_s += seconds
        self.computed_tokens += computed
        self.cached_tokens += cached
        self.latest_hit_rate = cached / (cached + computed)

    def count_decode(self, steps: int, batch: int, seconds: float, tokens: int) -> None:
        self.decode_steps += steps
        self.decode_s += seconds
        self.batch_sum += steps * batch
        self.batch_squared_sum += steps * batch * batch
        self.batch_seconds += seconds * batch
        self.generated_tokens += tokens


class Reading(NamedTuple):
    time: float
    generated_tokens: int
    computed_tokens: int
    cached_tokens: int


class RecentRates:
    """The gauges that SGLang derives from its counters over a short window."""

    THROUGHPUT_WINDOW_S = 4.0
    HIT_RATE_WINDOW_S = 15.0

    def __init__(self, now: float) -> None:
        self.throughput = 0.0
        self.hit_rate = 0.0
        self._readings = deque([Reading(now, 0, 0, 0)])

    def update(self, now: float, counters: RankCounters) -> None:
        if now - self._readings[-1].time < 0.5:
            return
        new = Reading(now, counters.generated_tokens, counters.computed_tokens, counters.cached_tokens)
        while len(self._readings) > 1 and now - self._readings[1].time >= self.HIT_RATE_WINDOW_S:
            self._readings.popleft()
        oldest = self._readings[0]
        cached = new.cached_tokens - oldest.cached_tokens
        self.hit_rate = cached and cached / (cached + new.computed_tokens - oldest.computed_tokens)
        for earlier in reversed(self._readings):
            if now - earlier.time >= self.THROUGHPUT_WINDOW_S:
                break
        self.throughput = (new.generated_tokens - earlier.generated_tokens) / (now - earlier.time)
        self._readings.append(new)


PREFILL_TOKENS_PER_S = 14_000
DECODE_STEP_S = 0.018
DECODE_STEP_PER_REQUEST_S = 0.00015
SPECULATIVE_STEP_COST = 2.2
DECODE_TURN_S = 0.18
"""Decoding goes on for this long between two prefill batches."""
HEADROOM_PER_REQUEST = 100
"""Tokens kept free for each request's output. It is a bet, and a retraction is the bet lost."""


class Rank:
    """One scheduler. Time jumps from event to event, so the cost follows the number of requests."""

    def __init__(
        self, arrivals: Arrivals, pool: KvPool, frontend: FrontendCounters, speculative: bool, now: float
    ) -> None:
        self.arrivals = arrivals
        self.pool = pool
        self.counters = RankCounters()
        self.rates = RecentRates(now)
        self.waiting: deque[Request] = deque()
        self.transfers: deque[tuple[float, Request]] = deque()
        """Requests whose KV is on its way between a prefill and a decode server, with the time it lands."""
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
        # All running requests gain tokens together, so one odometer tells when each of them ends.
        self._odometer = 0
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
        return self.accept_length / DRAFT_TOKENS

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
        while self._retrying and len(self.waiting) < MAX_QUEUED:
            self._enqueue(self._retrying.pop())
        while self.arrivals.next_at <= now:
            if request := self.arrivals.take(len(self.waiting) + len(self.transfers)):
                self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._frontend.received += 1
        if len(self.waiting) < MAX_QUEUED:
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
        budget = PREFILL_BATCH_TOKENS
        admitted = len(self._running) + len(self.transfers)
        while self.waiting and admitted < MAX_RUNNING:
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
        ends_at = self._odometer + request.output_tokens - request.generated_tokens
        heapq.heappush(self._running, (ends_at, next(self._admission_order), request))

    def _leave_batch(self, entry: tuple[int, int, Request]) -> Request:
        ends_at, _, request = entry
        request.generated_tokens = request.output_tokens - (ends_at - self._odometer)
        return request

    def _decode(self, horizon: float) -> None:
        """Decode until the horizon, the end of a request or the end of memory."""
        batch = len(self._running)
        if batch == 0:
            self._clock = horizon
            return
        limit = min(self._running[0][0] - self._odometer, self.pool.spare_tokens // batch)
        if limit == 0:
            self._retract()
            return
        step_s, per_step = DECODE_STEP_S + DECODE_STEP_PER_REQUEST_S * batch, 1.0
        if self._speculative:
            step_s, per_step = step_s * SPECULATIVE_STEP_COST, self.accept_length
        steps = math.ceil(min((horizon - self._clock) / step_s, limit / per_step))
        gained = min(limit, round(steps * per_step))
        self._clock += steps * step_s
        self._odometer += gained
        self.pool.grow(gained * batch, self._clock)
        self.counters.count_decode(steps, batch, steps * step_s, gained * batch)
        self._time_tokens(steps * step_s / gained, gained, batch)
        while self._running and self._running[0][0] == self._odometer:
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


LINK_GB_PER_S = 22.0
HANDSHAKE_S = 0.012


class LinkedRank(Rank):
    """One side of a PD pair. Both see the same demand but draw their own requests, so only rates agree."""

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
