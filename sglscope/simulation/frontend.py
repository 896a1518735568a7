"""The HTTP side of a simulated server's generation requests, all of which are streams."""

import heapq

from sglscope.simulation.metrics import END_TO_END_BOUNDS, FIRST_TOKEN_BOUNDS, INTER_TOKEN_BOUNDS, Histogram
from sglscope.simulation.workload import Request

LINGER_S = 2.0  # SGLang keeps a stream open for this long after its end


class Frontend:
    """A server's counts over all its ranks. The token counts grow when a request finishes."""

    def __init__(self) -> None:
        self.fail_one_in: int | None = None
        self.lag_s = 0.0  # how late the detokenizer passes on what the schedulers make
        self.cores, self.cpu_s, self._clock = 0.1, 0.0, 0.0  # The tokenizer process's use of the CPU.
        self.received = self.failed = self.finished = self.aborted = self.closed_streams = 0
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token = Histogram(FIRST_TOKEN_BOUNDS)
        self.inter_token = Histogram(INTER_TOKEN_BOUNDS)
        self.end_to_end = Histogram(END_TO_END_BOUNDS)
        self._closing_at: list[float] = []

    @property
    def open_requests(self) -> int:
        return self.received - self.failed - self.closed_streams

    def advance(self, until: float) -> None:
        self.cpu_s, self._clock = self.cpu_s + self.cores * (until - self._clock), until
        while self._closing_at and self._closing_at[0] <= until:
            heapq.heappop(self._closing_at)
            self.closed_streams += 1

    def accept(self) -> bool:
        """Count a new request. It reaches no scheduler if it fails here."""
        self.received += 1
        if self.fail_one_in and self.received % self.fail_one_in == 0:
            self.failed += 1
            return False
        return True

    def send_first_token(self, request: Request, now: float) -> None:
        self.first_token.observe(now + self.lag_s - request.arrived_at)

    def finish(self, request: Request, now: float) -> None:
        self.finished += 1
        self.prompt_tokens += request.prompt_tokens
        self.cached_tokens += request.cached_tokens
        self.generated_tokens += request.generated_tokens
        self.end_to_end.observe(now + self.lag_s - request.arrived_at)
        self.end_stream(now)

    def end_stream(self, now: float) -> None:
        """A stream has already sent 200, so that is its status even if it is refused or cut off."""
        heapq.heappush(self._closing_at, now + self.lag_s + LINGER_S)
