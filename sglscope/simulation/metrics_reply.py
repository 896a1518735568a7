"""The body of /metrics."""

from collections import Counter
from itertools import accumulate

from sglscope.simulation.rank import Histogram, Rank
from sglscope.simulation.server import Server
from sglscope.simulation.settings import KV_CAPACITY, MODEL_NAME

Labels = dict[str, object]

COMPLETIONS = ("/v1/chat/completions", "POST")


class Exposition:
    """Prometheus text, with the samples of each family kept together."""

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
        {(*COMPLETIONS, 200): frontend.finished, (*COMPLETIONS, 503): frontend.refused}
    )
    for (endpoint, method), count in requests.items():
        page.counter("http_requests_total", {"endpoint": endpoint, "method": method}, count)
    for (endpoint, method, status), count in responses.items():
        labels: Labels = {"endpoint": endpoint, "method": method, "status_code": status}
        page.counter("http_responses_total", labels, count)


def _add_frontend(page: Exposition, server: Server) -> None:
    frontend = server.frontend
    labels: Labels = {"model_name": MODEL_NAME}
    if server.release >= (0, 5, 11):
        labels["engine_type"] = _engine_type(server)
    by_streaming = labels | {"is_streaming": "true"} if server.release >= (0, 5, 17) else labels
    by_source = labels | {"cache_source": "device"} if server.release >= (0, 5, 9) else labels
    page.counter("num_requests_total", by_streaming, frontend.finished)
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
    page.counter("num_retracted_requests_total", labels, counters.retractions)
    page.histogram("queue_time_seconds", labels, counters.queue_time)


def _scheduler_gauges(server: Server, rank: Rank) -> dict[str, float]:
    pool = rank.pool
    gauges = {
        "num_running_reqs": rank.running,
        "num_queue_reqs": 0 if server.settings.role == "decode" else len(rank.waiting),
        "num_used_tokens": pool.used_tokens,
        "max_total_num_tokens": KV_CAPACITY,
        "token_usage": round(pool.used_tokens / KV_CAPACITY, 2),
        "gen_throughput": rank.rates.throughput,
        "cache_hit_rate": rank.counters.latest_hit_rate,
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
