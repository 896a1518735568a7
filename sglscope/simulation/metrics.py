"""What a simulated server counts, and the body of /metrics that reports it."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from sglscope.simulation.settings import KV_CAPACITY, MODEL_NAME

if TYPE_CHECKING:
    from sglscope.simulation.rank import Rank
    from sglscope.simulation.server import Server

Labels = dict[str, object]

COMPLETIONS = ("/v1/chat/completions", "POST")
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
    """Counts of observations in buckets, with their sum."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


@dataclass(slots=True)
class RankCounters:
    """The work that one rank has done since it started."""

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
    steps_without_graph: int = 0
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


class _Reading(NamedTuple):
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
        self._readings = deque([_Reading(now, 0, 0, 0)])

    def update(self, now: float, counters: RankCounters) -> None:
        if now - self._readings[-1].time < 0.5:
            return
        new = _Reading(now, counters.generated_tokens, counters.computed_tokens, counters.cached_tokens)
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


class Exposition:
    """A page of Prometheus text, which keeps the samples of each family together."""

    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}

    def counter(self, name: str, labels: Labels, value: float) -> None:
        """Like SGLang's, a counter is absent until it first moves."""
        if value:
            self._family(name, "counter").append(f"sglang:{name}{{{_format(labels)}}} {float(value)}\n")

    def gauges(self, labels: Labels, values: dict[str, float]) -> None:
        formatted = _format(labels)
        for name, value in values.items():
            self._family(name, "gauge").append(f"sglang:{name}{{{formatted}}} {float(value)}\n")

    def histogram(self, name: str, labels: Labels, histogram: Histogram) -> None:
        if not any(histogram.counts):
            return
        before, after = _format(labels | {"le": "?"}).split("?")
        lines = self._family(name, "histogram")
        lines.append(f"sglang:{name}_sum{{{_format(labels)}}} {histogram.sum}\n")
        for bound, count in zip([*histogram.bounds, "+Inf"], accumulate(histogram.counts), strict=True):
            lines.append(f"sglang:{name}_bucket{{{before}{bound}{after}}} {count}.0\n")
        lines.append(f"sglang:{name}_count{{{_format(labels)}}} {count}.0\n")

    def text(self) -> str:
        return "".join(map("".join, self._families.values()))

    def _family(self, name: str, kind: str) -> list[str]:
        if name not in self._families:
            self._families[name] = [f"# HELP sglang:{name} Simulated.\n# TYPE sglang:{name} {kind}\n"]
        return self._families[name]


def metrics(server: Server) -> str:
    page = Exposition()
    _add_http(page, server)
    _add_frontend(page, server)
    for number, rank in enumerate(server.ranks):
        _add_scheduler(page, server, number, rank)
    return page.text()


def _add_http(page: Exposition, server: Server) -> None:
    frontend = server.frontend
    requests = server.http_requests + Counter({COMPLETIONS: frontend.received})
    responses = server.http_responses + Counter(
        {(*COMPLETIONS, 200): frontend.closed_streams, (*COMPLETIONS, 500): frontend.failed}
    )
    for (endpoint, method), count in requests.items():
        page.counter("http_requests_total", {"endpoint": endpoint, "method": method}, count)
    for (endpoint, method, status), count in responses.items():
        labels: Labels = {"endpoint": endpoint, "method": method, "status_code": status}
        page.counter("http_responses_total", labels, count)
    # Older releases have this gauge too, but how they count a stream in it is not known.
    if server.release >= (1, 0, 0) and frontend.received:
        endpoint, method = COMPLETIONS
        page.gauges(
            {"endpoint": endpoint, "method": method}, {"http_requests_active": frontend.open_requests}
        )


def _add_frontend(page: Exposition, server: Server) -> None:
    frontend = server.frontend
    page.counter("process_cpu_seconds_total", {"component": "tokenizer"}, round(frontend.cpu_s, 2))
    labels: Labels = {"model_name": MODEL_NAME}
    if server.release >= (0, 5, 11):
        labels["engine_type"] = _engine_type(server)
    by_streaming = labels | {"is_streaming": "true"} if server.release >= (0, 5, 17) else labels
    by_source = labels | {"cache_source": "device"} if server.release >= (0, 5, 9) else labels
    page.counter("num_requests_total", by_streaming, frontend.finished)
    page.counter("num_aborted_requests_total", labels, frontend.aborted)
    page.counter("prompt_tokens_total", by_streaming, frontend.prompt_tokens)
    page.counter("generation_tokens_total", by_streaming, frontend.generated_tokens)
    page.counter("cached_tokens_total", by_source, frontend.cached_tokens)
    page.histogram("time_to_first_token_seconds", by_streaming, frontend.first_token)
    page.histogram("e2e_request_latency_seconds", by_streaming, frontend.end_to_end)
    page.histogram("inter_token_latency_seconds", labels, frontend.inter_token)


def _add_scheduler(page: Exposition, server: Server, number: int, rank: Rank) -> None:
    labels: Labels = {
        "model_name": MODEL_NAME,
        "engine_type": _engine_type(server),
        "tp_rank": 0,
        "pp_rank": 0,
        "moe_ep_rank": 0,
    }
    if server.settings.ranks > 1:
        labels["dp_rank"] = number
    counters = rank.counters
    page.gauges(labels, _scheduler_gauges(server, rank))
    page.counter("realtime_tokens_total", labels | {"mode": "prefill_compute"}, counters.computed_tokens)
    page.counter("realtime_tokens_total", labels | {"mode": "prefill_cache"}, counters.cached_tokens)
    page.counter("realtime_tokens_total", labels | {"mode": "decode"}, counters.generated_tokens)
    without_graph = counters.steps_without_graph
    for mode, steps in (
        ("decode_cuda_graph", counters.decode_steps - without_graph),
        ("decode_none", without_graph),
    ):
        page.counter("cuda_graph_passes_total", labels | {"mode": mode}, steps)
    page.counter("cuda_graph_passes_total", labels | {"mode": "prefill_none"}, counters.prefill_steps)
    page.counter("num_retracted_requests_total", labels, counters.retractions)
    page.histogram("queue_time_seconds", labels, counters.queue_time)


def _scheduler_gauges(server: Server, rank: Rank) -> dict[str, float]:
    pool, mamba_slots = rank.pool, server.settings.mamba_slots
    gauges = {
        "num_running_reqs": rank.running,
        "num_queue_reqs": 0 if server.settings.role == "decode" else len(rank.waiting),
        "num_used_tokens": pool.used_tokens,
        "max_total_num_tokens": KV_CAPACITY,
        "token_usage": round(pool.used_tokens / KV_CAPACITY, 2),
        "gen_throughput": rank.rates.throughput,
        "cache_hit_rate": rank.counters.latest_hit_rate,
        "is_cuda_graph": 0,  # SGLang exports it, and never sets it.
        "mamba_usage": rank.running / mamba_slots if mamba_slots else 0,
    }
    if server.release >= (0, 5, 11):
        gauges["kv_used_tokens"] = pool.used_tokens
        gauges["kv_evictable_tokens"] = pool.cache.evictable_tokens
        gauges["kv_available_tokens"] = pool.free_tokens
    if server.settings.speculative:
        gauges["spec_accept_length"] = rank.accept_length
        gauges["spec_accept_rate"] = rank.accept_rate
    return gauges


def _engine_type(server: Server) -> str:
    return "unified" if server.settings.role == "null" else server.settings.role


def _format(labels: Labels) -> str:
    return ",".join([f'{name}="{value}"' for name, value in sorted(labels.items())])
