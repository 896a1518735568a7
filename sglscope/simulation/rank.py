"""The scheduler of one simulated rank, which queues, prefills and decodes requests."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable

from sglscope.simulation import settings
from sglscope.simulation.frontend import Frontend
from sglscope.simulation.kv_cache import KvPool
from sglscope.simulation.metrics import RankCounters, RecentRates
from sglscope.simulation.workload import Arrivals, Request, Segment

PREFILL_TOKENS_PER_S = 14_000
DECODE_STEP_S = 0.018
DECODE_STEP_PER_REQUEST_S = 0.00015
KERNEL_LAUNCHES_S = 0.09  # what a decode step costs besides, outside a CUDA graph
SPECULATIVE_STEP_COST = 2.2
DECODE_TURN_S = 0.18  # how long decoding goes on between two prefill batches
HEADROOM_PER_REQUEST = 100  # tokens kept free for its output; longer outputs can force a retraction


class Rank:
    """One scheduler. Its clock jumps from event to event, so idle time costs nothing to simulate."""

    def __init__(
        self, arrivals: Arrivals, pool: KvPool, frontend: Frontend, flags: settings.Settings, now: float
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
        self.step_slowdown = 1.0
        self.encoder_s = 0.0  # what images or video add to each prefill batch
        self.drafts_fit = True
        self.client_timeout_s: float | None = None
        self._frontend = frontend
        self._flags = flags
        self._slots = min(settings.MAX_RUNNING, flags.mamba_slots or settings.MAX_RUNNING)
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
        if self._flags.speculative and self.drafts_fit:
            return 2.8 + 0.25 * math.sin(self._clock / 45)
        return 1.0

    @property
    def accept_rate(self) -> float:
        return self.accept_length / settings.DRAFT_TOKENS

    @property
    def adapters(self) -> set[Segment]:
        """Each system prompt belongs to a product with its own LoRA adapter."""
        return {request.prefix[0] for _, _, request in self._running}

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
        if self.client_timeout_s:
            self._abort_older_than(until - self.client_timeout_s)
        self.rates.update(self._clock, self.counters)
        self.heartbeat = until

    def submit(self, request: Request) -> None:
        if not self._frontend.accept():
            return
        if len(self.waiting) < settings.MAX_QUEUED:
            self.waiting.append(request)
        else:
            self._frontend.end_stream(self._clock)
            self._retrying.append(request)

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
        while self.waiting:
            self.waiting.pop()
            self._frontend.end_stream(self._clock)
        self._retrying.clear()
        self.rates.throughput = 0.0

    def orphan(self, count: int, output_tokens: int) -> None:
        """The clients of some requests leave, but their aborts are lost and the requests run on."""
        for _ in range(min(count, len(self._running))):
            request = self._leave_batch(heapq.heappop(self._running))
            request.output_tokens, request.is_orphan = output_tokens, True
            self._run(request)
            self._frontend.aborted += 1
            self._frontend.end_stream(self._clock)

    def _abort_older_than(self, time: float) -> None:
        for entry in [entry for entry in self._running if entry[2].arrived_at < time]:
            self._running.remove(entry)
            self._frontend.aborted += 1
            self._finish(self._leave_batch(entry))
        heapq.heapify(self._running)

    def _receive(self, now: float) -> None:
        while self._retrying and len(self.waiting) < settings.MAX_QUEUED:
            self.submit(self._retrying.pop())
        while self.arrivals.next_at <= now:
            if request := self.arrivals.take(len(self.waiting) + len(self.transfers)):
                self.submit(request)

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
        while self.waiting and admitted < self._slots:
            place = self._first_with_adapter_slot(batch) if self._flags.lora else 0
            if place is None:
                break
            request = self.waiting[place]
            needed = request.prompt_tokens + request.generated_tokens + HEADROOM_PER_REQUEST * (admitted + 1)
            budget -= request.private_tokens
            if needed > self.pool.spare_tokens or (batch and budget < 0):
                break
            del self.waiting[place]
            self.pool.allocate(request, self._clock)
            if not request.was_retracted:
                self.counters.queue_time.observe(self._clock - request.arrived_at)
            batch.append(request)
            admitted += 1
        return batch

    def _first_with_adapter_slot(self, batch: list[Request]) -> int | None:
        loaded = self.adapters | {request.prefix[0] for request in batch}
        if len(loaded) < settings.LORA_SLOTS:
            return 0
        return next((place for place, each in enumerate(self.waiting) if each.prefix[0] in loaded), None)

    def _prefill(self, batch: list[Request]) -> None:
        cached = sum([request.cached_tokens for request in batch])
        computed = _full_length(batch) - cached
        seconds = computed / PREFILL_TOKENS_PER_S + self.encoder_s
        self.counters.count_prefill(computed, cached, seconds)
        self._clock += seconds
        if self._running:
            self._decode_paused_s += seconds

    def _join_batch(self, request: Request) -> None:
        if not request.was_retracted:
            self._frontend.send_first_token(request, self._clock)
        self._run(request)

    def _run(self, request: Request) -> None:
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
        step_s, per_step = (DECODE_STEP_S + DECODE_STEP_PER_REQUEST_S * batch) * self.step_slowdown, 1.0
        in_graph = batch <= self._flags.graph_batch
        if not in_graph:
            step_s += KERNEL_LAUNCHES_S
        if self._flags.speculative:
            step_s, per_step = step_s * SPECULATIVE_STEP_COST, self.accept_length
        steps = math.ceil(min((horizon - self._clock) / step_s, limit / per_step))
        self.counters.steps_without_graph += 0 if in_graph else steps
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
        if not request.is_orphan:
            self._frontend.finish(request, self._clock)


def _full_length(requests: Iterable[Request]) -> int:
    return sum([request.prompt_tokens + request.generated_tokens for request in requests])
