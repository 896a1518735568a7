"""SGLang's `/metrics`: the few series that we use, with the copies that schedulers make removed."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.catalog import LATENCIES, POOL, SERVER
from sglscope.model.families import Labels
from sglscope.sglang.series import WORKER_LABEL

FIRST_TOKEN, LATER_TOKEN = "time_to_first_token_seconds", "inter_token_latency_seconds"
PROCESS_CPU = "sglang:process_cpu_seconds_total"
GENERATION_ROUTES = frozenset(
    {"/generate", "/encode", "/classify", "/invocations", "/vertex_generate", "/api/chat", "/api/generate"}
    | {"/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"}
    | {
        "/v1/classify",
        "/v1/score",
        "/v1/rerank",
        "/v1/audio/transcriptions",
        "/v1/decisions",
        "/v1/systemone",
    }
)
# Each way to stop a server on purpose, by its value of the metric `paused`: the routes that begin and end it.
PAUSES = {
    1: ("/pause_generation", "/continue_generation"),
    2: ("/release_memory_occupation", "/resume_memory_occupation"),
}
_PAUSE_ROUTES = frozenset(route for routes in PAUSES.values() for route in routes)

_PER_RANK = tuple(metric.name for metric in POOL.metrics if metric.scraped)
BOOTSTRAP_FAILURES = "num_bootstrap_failed_reqs_total"
_PER_SERVER = (
    BOOTSTRAP_FAILURES,
    "num_requests_total",
    "num_aborted_requests_total",
    "prompt_tokens_total",
    "cached_tokens_total",
    "generation_tokens_total",
    *(f"{name}_{part}" for name in (FIRST_TOKEN, LATER_TOKEN) for part in ("sum", "count")),
    *(metric.name for metric in SERVER.metrics if metric.scraped),
)
DECODE_PASSES = ("decode_cuda_graph", "decode_none")  # The decode steps with a graph, and those without.
ITERATIONS = "scheduler_iterations_total"
# With priority scheduling, each of these has a series per priority beside its total.
_QUEUES = (
    *("num_running_reqs", "num_queue_reqs", "num_grammar_queue_reqs"),
    *(
        "num_prefill_bootstrap_queue_reqs",
        "num_prefill_prealloc_queue_reqs",
        "num_prefill_inflight_queue_reqs",
    ),
    *("num_decode_prealloc_queue_reqs", "num_decode_transfer_queue_reqs"),
)
# These stand in for a load route. They are read only where there is none.
_LOADS = frozenset(
    {*_QUEUES, "token_usage", "num_used_tokens", "max_total_num_tokens", "max_running_requests_under_SLO"}
    | {"gen_throughput", "cache_hit_rate", "spec_accept_length", "spec_accept_rate"}
    | {"lora_pool_slots_used", "lora_pool_slots_total"}
    | {"kv_transfer_latency_ms", "kv_transfer_latency_ms_sum", "kv_transfer_latency_ms_count"}
    | {"realtime_tokens_total", "realtime_spec_verify_calls_total"}
    | {"scheduler_idle_seconds_total", "scheduler_stage_seconds_total"}
    | {"per_stage_req_latency_seconds_sum", "per_stage_req_latency_seconds_count"}
)
_COPY_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
_LARGEST, _HEAD_BYTES = 2.0**63, 8192
_ARRIVALS, _RESPONSES, _ACTIVE = _HTTP = "http_requests_total", "http_responses_total", "http_requests_active"
_PASSES = "cuda_graph_passes_total"
_NAMES = (_PASSES, *_PER_RANK, *_PER_SERVER, *(f"{name}_bucket" for name in LATENCIES), *_HTTP)
SERIES_NAMES = (*_NAMES, *sorted(_LOADS))

# The full parser takes 100 ms for a typical body, so it sees only wanted lines, and each series only once.
_WANTED_LINE, _LINE_WITH_LOADS = (
    re.compile(rb"\nsglang[:_](%b)(\{[^\n]{0,4096}\})? +(\S+)" % "|".join(names).encode())
    for names in (_NAMES, SERIES_NAMES)
)
_ENDPOINT = re.compile(rb'[{,]endpoint="([^"]*)"')
_UPPER_BOUND = re.compile(rb'(?<=[{,])le="([^"]*)",?')
_ANY_SERIES = re.compile(rb"^(?:# (?:HELP|TYPE) )?sglang[:_]", re.MULTILINE)


@dataclass(slots=True)
class RouteCount:
    calls: int = 0
    not_found: int = 0


@dataclass(slots=True)
class Scrape:
    ranks: dict[str, dict[int, float]] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, dict[float, float]] = field(default_factory=dict)  # cumulative, by upper bound
    routes: dict[str, RouteCount] | None = None  # None if the server does not count its requests
    server_errors: float = 0
    answers: Counter[int] = field(default_factory=Counter)  # On the generation routes, by status.
    open_requests: float | None = None  # On those routes too.
    arrivals: float = 0  # Likewise.
    pause_calls: Counter[str] = field(default_factory=Counter)
    # The rest is read only with the loads. A series that has modes or stages is named `name:mode` here.
    loads: dict[int, dict[str, float]] = field(default_factory=dict)
    model: str | None = None
    role: str | None = None
    pipeline_stages: int = 1
    body: bytes = field(default=b"", repr=False, compare=False)  # For the families, which are decoded later.

    @property
    def reporting_ranks(self) -> list[int]:
        """The ranks that have reported a batch, or at least the size of their pool."""
        wanted = {"num_running_reqs", "max_total_num_tokens"}
        return sorted(rank for rank, series in self.loads.items() if wanted & series.keys())

    def series_of(self, rank: int) -> dict[str, float]:
        iterations = self.ranks.get(ITERATIONS, {})
        return self.loads[rank] | ({ITERATIONS: iterations[rank]} if rank in iterations else {})


@dataclass(frozen=True, slots=True)
class _Labels:
    dp_rank: int
    scheduler: tuple[int, int]  # tp_rank and pp_rank
    status: str
    mode: str  # Or the stage, for a series that has stages.
    has_priority: bool
    model: str
    engine: str
    pairs: Labels  # All but those that tell a scheduler's copies apart.


_Sample = tuple[_Labels, float, float]  # With the upper bound of a bucket or NaN, and the value.


def decode_metrics(body: bytes, routes: Collection[str], with_loads: bool = False) -> Scrape:
    """Read a scrape. Only `routes` are counted by name, since scanners create any number of others."""
    if body.strip() and not _ANY_SERIES.search(body):
        raise DecodeError("an HTML page" if body.lstrip().startswith(b"<") else "no SGLang series")
    if f'{WORKER_LABEL}="'.encode() in body[:_HEAD_BYTES]:
        raise DecodeError("the series of all the workers of a router; give the router's own address instead")
    scrape = decode_series(_lines(body, _LINE_WITH_LOADS if with_loads else _WANTED_LINE), routes)
    scrape.body = body
    return scrape


def decode_series(lines: Iterable[tuple[str, bytes, float]], routes: Collection[str]) -> Scrape:
    """Read a scrape that is already split into names without their prefix, labels in braces, and values."""
    scrape = Scrape()
    series: dict[str, list[_Sample]] = defaultdict(list)
    for name, label_text, value in lines:
        if not 0 <= value < _LARGEST:
            continue
        if name == _RESPONSES:
            _count_responses(scrape, label_text, value, routes)
        elif name == _ARRIVALS:
            scrape.routes = scrape.routes or {}  # It counts its requests, even if it has answered none yet.
            scrape.arrivals += value * (_route(label_text) in GENERATION_ROUTES)
        elif name == _ACTIVE:
            if _route(label_text) in GENERATION_ROUTES:
                scrape.open_requests = (scrape.open_requests or 0) + value
        else:
            series[name].append((*labels_and_bound(label_text), value))
    for name, samples in series.items():
        if name == _PASSES:
            _add_passes(scrape, samples)
        if name in _LOADS or name == _PASSES:
            _add_loads(scrape, name, samples)
            continue
        for labels, upper_bound, value in without_copies(samples):
            if name in _PER_RANK:
                by_rank = scrape.ranks.setdefault(name, {})
                by_rank[labels.dp_rank] = by_rank.get(labels.dp_rank, 0) + value
            elif name in _PER_SERVER:
                scrape.totals[name] = scrape.totals.get(name, 0) + value
            elif 0 <= upper_bound < _LARGEST or upper_bound == math.inf:
                buckets = scrape.histograms.setdefault(name.removesuffix("_bucket"), {})
                buckets[upper_bound] = buckets.get(upper_bound, 0) + value
    if any(len(buckets) > limits.HISTOGRAM_BUCKETS for buckets in scrape.histograms.values()):
        raise DecodeError(f"a histogram with over {limits.HISTOGRAM_BUCKETS} buckets")
    return scrape


def _lines(body: bytes, wanted: re.Pattern[bytes]) -> Iterator[tuple[str, bytes, float]]:
    for match in wanted.finditer(b"\n" + body):
        yield match[1].decode(), match[2] or b"", _number(match[3])


def _add_passes(scrape: Scrape, samples: list[_Sample]) -> None:
    """SGLang exports the gauge `is_cuda_graph` but never sets it, so only this counter tells of graphs."""
    for labels, _, value in without_copies(samples):
        if labels.mode in DECODE_PASSES:
            scrape.ranks.setdefault(labels.mode, {})[labels.dp_rank] = value


def _add_loads(scrape: Scrape, name: str, samples: list[_Sample]) -> None:
    if name == "num_running_reqs":
        first = samples[0][0]
        scrape.model = first.model[: limits.TEXT_CHARS] or None
        scrape.role = first.engine if first.engine in ("prefill", "decode") else None
        scrape.pipeline_stages = 1 + max(labels.scheduler[1] for labels, _, _ in samples)
    for labels, _, value in without_copies(samples):
        if not (labels.has_priority and name in _QUEUES):
            # A pass counts the same with a CUDA graph and without one.
            mode = labels.mode.partition("_")[0] if name == _PASSES else labels.mode
            of_rank, key = scrape.loads.setdefault(labels.dp_rank, {}), f"{name}:{mode}" if mode else name
            of_rank[key] = of_rank.get(key, 0) + value


@lru_cache(maxsize=32_768)
def labels_and_bound(label_text: bytes) -> tuple[_Labels, float]:
    """With `le` cut out, all the buckets of a histogram share one entry in the cache of labels."""
    if bound := _UPPER_BOUND.search(label_text):
        others = label_text[: bound.start()] + label_text[bound.end() :]
        return _labels(others), _number(bound[1])
    return _labels(label_text), math.nan


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        raise DecodeError("a sample that is not a number") from None


def _route(label_text: bytes) -> str:
    endpoint = _ENDPOINT.search(label_text)
    return endpoint[1].decode(errors="replace").rstrip("/") if endpoint else ""


def _count_responses(scrape: Scrape, label_text: bytes, value: float, routes: Collection[str]) -> None:
    if scrape.routes is None:
        scrape.routes = {}
    if b'status_code="5' in label_text:
        scrape.server_errors += value
    route = _route(label_text)
    if route in GENERATION_ROUTES and (code := _labels(label_text).status).isdecimal() and len(code) == 3:
        scrape.answers[int(code)] += int(value)
    if route in _PAUSE_ROUTES and _labels(label_text).status == "200":
        scrape.pause_calls[route] += int(value)
    if route in routes and (status := _labels(label_text).status) != "307":  # its follow-up is the call
        count = scrape.routes.setdefault(route, RouteCount())
        count.calls += int(value)
        count.not_found += int(value) if status == "404" else 0


def without_copies(samples: list[_Sample]) -> list[_Sample]:
    """Keep each DP rank's lowest scheduler. Under DP attention its `tp_rank` is seldom 0."""
    lowest: dict[int, tuple[int, int]] = {}
    for labels, _, _ in samples:
        lowest[labels.dp_rank] = min(labels.scheduler, lowest.get(labels.dp_rank, labels.scheduler))
    return [sample for sample in samples if sample[0].scheduler == lowest[sample[0].dp_rank]]


def parse_labels(text: bytes) -> dict[str, str]:
    """Reads the labels of a series, as they stand in braces."""
    try:
        family = next(iter(text_string_to_metric_families(f"series{text.decode(errors='replace')} 0")))
        return family.samples[0].labels
    except (ValueError, IndexError, StopIteration):
        raise DecodeError("malformed labels") from None


@lru_cache(maxsize=32_768)
def _labels(text: bytes) -> _Labels:
    labels = parse_labels(text)

    def rank(name: str) -> int:
        value = labels.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 7 else 0

    if rank("dp_rank") >= limits.RANKS_PER_TARGET:
        raise DecodeError(f"a `dp_rank` of {limits.RANKS_PER_TARGET:,} or more")
    return _Labels(
        rank("dp_rank"),
        (rank("tp_rank"), rank("pp_rank")),
        labels.get("status_code", ""),
        labels.get("mode") or labels.get("stage", ""),
        bool(labels.get("priority")),
        labels.get("model_name", ""),
        labels.get("engine_type", ""),
        tuple(
            sorted(
                (name, value[: limits.TEXT_CHARS])
                for name, value in labels.items()
                if name not in _COPY_LABELS
            )
        ),
    )
