"""SGLang's `/metrics`: the few series that we use, with the copies that schedulers make removed."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.catalog import LATENCIES, POOL, SERVER

FIRST_TOKEN, LATER_TOKEN = "time_to_first_token_seconds", "inter_token_latency_seconds"
GENERATION_ROUTES = frozenset(
    {"/generate", "/encode", "/classify", "/invocations", "/vertex_generate", "/api/chat", "/api/generate"}
    | {"/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"}
    | {"/v1/classify", "/v1/score", "/v1/rerank"}
)
# Each way to stop a server on purpose, by its value of the metric `paused`: the routes that begin and end it.
PAUSES = {
    1: ("/pause_generation", "/continue_generation"),
    2: ("/release_memory_occupation", "/resume_memory_occupation"),
}
_PAUSE_ROUTES = frozenset(route for routes in PAUSES.values() for route in routes)

_PER_RANK = tuple(metric.name for metric in POOL.metrics if metric.scraped)
_PER_SERVER = (
    "num_requests_total",
    "num_aborted_requests_total",
    "prompt_tokens_total",
    "cached_tokens_total",
    "generation_tokens_total",
    *(f"{name}_{part}" for name in (FIRST_TOKEN, LATER_TOKEN) for part in ("sum", "count")),
    *(metric.name for metric in SERVER.metrics if metric.scraped),
)
_LARGEST = 2.0**63
_RESPONSES, _ACTIVE = "http_responses_total", "http_requests_active"
_NAMES = (*_PER_RANK, *_PER_SERVER, *(f"{name}_bucket" for name in LATENCIES), _RESPONSES, _ACTIVE)

# The full parser takes 100 ms for a typical body, so it sees only wanted lines, and each series only once.
_WANTED_LINE = re.compile(rb"\nsglang[:_](%b)(\{[^\n]{0,4096}\})? +(\S+)" % "|".join(_NAMES).encode())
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
    pause_calls: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True)
class _Labels:
    dp_rank: int
    scheduler: tuple[int, int]  # tp_rank and pp_rank
    status: str


class _Sample(NamedTuple):
    labels: _Labels
    upper_bound: float  # NaN unless it is a histogram's bucket
    value: float


def decode_metrics(body: bytes, routes: Collection[str]) -> Scrape:
    """Read a scrape. Only `routes` are counted by name, since scanners create any number of others."""
    if body.strip() and not _ANY_SERIES.search(body):
        raise DecodeError("an HTML page" if body.lstrip().startswith(b"<") else "no SGLang series")
    scrape = Scrape()
    series: dict[str, list[_Sample]] = defaultdict(list)
    for name, label_text, value in _wanted_lines(body):
        if name == _RESPONSES:
            _count_responses(scrape, label_text, value, routes)
        elif name == _ACTIVE:
            if _route(label_text) in GENERATION_ROUTES:
                scrape.open_requests = (scrape.open_requests or 0) + value
        else:
            series[name].append(_sample(label_text, value))
    for name, samples in series.items():
        for labels, upper_bound, value in _without_copies(samples):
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
    if scrape.routes is None and b"http_requests_total{" in body:  # no reply has been counted yet
        scrape.routes = {}
    return scrape


def _wanted_lines(body: bytes) -> Iterator[tuple[str, bytes, float]]:
    for match in _WANTED_LINE.finditer(b"\n" + body):
        if 0 <= (value := _number(match[3])) < _LARGEST:
            yield match[1].decode(), match[2] or b"", value


def _sample(label_text: bytes, value: float) -> _Sample:
    """With `le` cut out, all the buckets of a histogram share one entry in the cache of labels."""
    if bound := _UPPER_BOUND.search(label_text):
        others = label_text[: bound.start()] + label_text[bound.end() :]
        return _Sample(_labels(others), _number(bound[1]), value)
    return _Sample(_labels(label_text), math.nan, value)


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


def _without_copies(samples: list[_Sample]) -> list[_Sample]:
    """Keep each DP rank's lowest scheduler. Under DP attention its `tp_rank` is seldom 0."""
    lowest: dict[int, tuple[int, int]] = {}
    for labels, _, _ in samples:
        lowest[labels.dp_rank] = min(labels.scheduler, lowest.get(labels.dp_rank, labels.scheduler))
    return [sample for sample in samples if sample.labels.scheduler == lowest[sample.labels.dp_rank]]


@lru_cache(maxsize=32_768)
def _labels(text: bytes) -> _Labels:
    try:
        family = next(iter(text_string_to_metric_families(f"series{text.decode(errors='replace')} 0")))
        labels = family.samples[0].labels
    except (ValueError, IndexError, StopIteration):
        raise DecodeError("malformed labels") from None

    def rank(name: str) -> int:
        value = labels.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 7 else 0

    if rank("dp_rank") >= limits.RANKS_PER_TARGET:
        raise DecodeError(f"a `dp_rank` of {limits.RANKS_PER_TARGET:,} or more")
    return _Labels(rank("dp_rank"), (rank("tp_rank"), rank("pp_rank")), labels.get("status_code", ""))
