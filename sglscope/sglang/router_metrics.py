"""Decodes the `/metrics` of smg and of sglang-router, which both name their series `smg_`."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import nan
from typing import NamedTuple

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.records import Routed
from sglscope.sglang.metrics import GENERATION_ROUTES, parse_labels
from sglscope.sglang.router import PD_ROLES, without_rank

DEFAULT_METRICS_PORT = 29000
MARKER = "smg_http_connections_active"  # Both routers have it from their first request on.
SERIES_NAMES = (
    MARKER,
    *("smg_http_responses_total", "smg_router_request_errors_total", "smg_admission_queue_depth"),
    *("smg_http_request_duration_seconds_sum", "smg_http_request_duration_seconds_count"),
    *("smg_worker_retries_total", "smg_worker_pool_size", "smg_worker_health", "smg_worker_cb_state"),
)
CLIENT_CLOSED = 499
NO_WORKER, STREAM_ERROR = "no_available_workers", "stream_error"

_LINE = re.compile(rb"\n(%b)(\{[^\n]{0,4096}\})? +(\S+)" % "|".join(SERIES_NAMES).encode())
_labels = lru_cache(maxsize=32_768)(parse_labels)
_BREAKER_OPEN = 1
# sglang-router answers these with a bare 503 while it has no worker, and does not count responses by path.
_PROBES = ("/readiness", "/health_generate", "/get_server_info", "/get_model_info", "/v1/models")


class Response(NamedTuple):
    """How a router answered. `code` is its own reason, and is empty where it passed a worker's reply on."""

    status: int
    code: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status >= 400 or self.code == STREAM_ERROR

    @property
    def is_backend_error(self) -> bool:
        return self.code == STREAM_ERROR or (
            self.status >= 500 and self.code != NO_WORKER and not self.is_over_limit
        )

    @property
    def is_over_limit(self) -> bool:
        """Whether the router's own admission limit turned the request away. sglang-router gives no code."""
        return self.code.startswith("admission_") or (self.status in (408, 429) and not self.code)


BROKEN_STREAM = Response(200, STREAM_ERROR)


@dataclass(slots=True)
class RouterScrape:
    """A router's counters and gauges. The counters are of generation requests only, except as noted."""

    responses: Counter[Response] = field(default_factory=Counter)
    unplaced: Counter[Response] = field(default_factory=Counter)  # These are of any path.
    revised: Counter[Response] = field(default_factory=Counter)  # These are also among the responses, as 200.
    backend_errors: float = 0  # The streams that a worker broke off, and some of the responses with a 5xx.
    probes: float = 0
    timed: float = 0  # The requests whose headers have been sent.
    waited_s: float = 0  # The time until then, summed over them.
    retries: float = 0
    queued: float = nan
    pools: Counter[str] = field(default_factory=Counter)  # Workers by role. The unified ones have none.
    workers: dict[str, Routed] = field(default_factory=dict)  # By URL.

    def responses_since(self, before: "RouterScrape") -> Counter[Response]:
        if self.unplaced:
            return self._placed_since(before)
        responses, revised = self.responses - before.responses, self.revised - before.revised
        errors = sum(count for each, count in responses.items() if each.is_backend_error)
        revised[BROKEN_STREAM] += max(0, round(self.backend_errors - before.backend_errors) - errors)
        responses.update(revised)
        responses[Response(200)] -= revised.total()  # It falls below 0 if their 200 was in an earlier scrape.
        return responses

    def _placed_since(self, before: "RouterScrape") -> Counter[Response]:
        """The responses to generation requests, as far as a router that names no path lets them be told."""
        responses = Counter(
            {
                response: count
                for response, count in (self.unplaced - before.unplaced).items()
                if response.is_failure and response.status not in (404, 405)
            }
        )
        responses[Response(503)] -= round(self.probes - before.probes)
        responses, requests = +responses, round(self.timed - before.timed)
        # What is over the number of generation requests must have been the answer to another path.
        surplus = responses.total() - requests
        for response in sorted(responses, key=lambda each: bool(each.code) or each.is_over_limit):
            responses[response] -= (taken := max(0, min(surplus, responses[response])))
            surplus -= taken
        responses[Response(200)] = requests - responses.total()
        return +responses

    def has_restarted_since(self, before: "RouterScrape") -> bool:
        return self.timed < before.timed or bool(before.responses - self.responses)


def decode_router_metrics(body: bytes) -> RouterScrape:
    if not re.search(rb"(?m)^smg_", body):
        raise DecodeError("no series of a router")
    try:
        lines = [(line[1].decode(), line[2] or b"", float(line[3])) for line in _LINE.finditer(b"\n" + body)]
    except ValueError:
        raise DecodeError("a sample that is not a number") from None
    return decode_router_series(lines)


def decode_router_series(lines: Iterable[tuple[str, bytes, float]]) -> RouterScrape:
    """Read a scrape that is already split into names, labels in braces, and values."""
    scrape, health, breakers = RouterScrape(), dict[str, float](), dict[str, float]()
    for name, label_text, value in lines:
        if not 0 <= value < 2**53:  # sglang-router marks a worker that it has removed with -1.
            continue
        labels = _labels(label_text)
        is_generation = labels.get("path", "").rstrip("/") in GENERATION_ROUTES
        match name.removeprefix("smg_"):
            case "http_responses_total" if is_generation or "path" not in labels:
                if re.fullmatch(r"[1-5]\d\d", status := labels.get("status_code", ""), re.ASCII):
                    response = Response(int(status), labels.get("error_code", "")[: limits.TEXT_CHARS])
                    (scrape.responses if is_generation else scrape.unplaced)[response] += int(value)
            case "http_request_duration_seconds_count":
                scrape.timed += value * is_generation
                scrape.probes += value * (labels.get("path") in _PROBES)
            case "http_request_duration_seconds_sum" if is_generation:
                scrape.waited_s += value
            case "worker_retries_total" if labels.get("worker_type") != "prefill":  # Decode counts them too.
                scrape.retries += value
            case "router_request_errors_total" if labels.get("error_type") == "backend_error":
                scrape.backend_errors += value
            case "admission_queue_depth":
                scrape.queued = value
            case "worker_pool_size":
                role = labels.get("worker_type", "")
                scrape.pools[role if role in PD_ROLES else ""] += int(value)
            case "worker_health":
                health[labels.get("worker", "")] = value
            case "worker_cb_state":
                breakers[labels.get("worker", "")] = value
    for rank, is_healthy in health.items():
        # Under --dp-aware each rank is listed, and a worker takes requests while any of its ranks does.
        if scrape.workers.get(url := without_rank(rank)) != "routed":
            is_open = breakers.get(rank) == _BREAKER_OPEN
            scrape.workers[url] = "unhealthy" if not is_healthy else "breaker-open" if is_open else "routed"
    return scrape
