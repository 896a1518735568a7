"""Extracts responses, circuit breakers and empty pools from the log of smg or sglang-router."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from datetime import UTC
from typing import Literal

from msgspec.structs import replace

from sglscope.sglang.logs.lifecycle import Record
from sglscope.sglang.logs.reader import Extractor, Line, is_quoting, unix_time, writer_of
from sglscope.sglang.metrics import GENERATION_ROUTES
from sglscope.sglang.router import PD_ROLES, without_rank
from sglscope.sglang.router_metrics import BROKEN_STREAM, CLIENT_CLOSED, NO_WORKER, Response, RouterScrape

_HEAD = re.compile(
    r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) +(?:INFO|WARN|ERROR) "
    r"(?:http_request\{(.{0,4096}?)\}: )?smg::[\w:]+: \S+ "
)
# A client chooses the path and the request's id, so the figures are taken only from the end.
_RESPONSE = re.compile(
    r'method=POST (?:path|uri)=([^\s?]+).* status_code=(\d{3}) latency=(\d{1,15})[^=]*(?:="ERROR")?'
)
_BREAKER = re.compile(r"Circuit breaker state transition: (\w+) -> (\w+)(?: worker_url=(\S+))?")
_POOL = re.compile(r"(?:(prefill|decode) )?\d{1,9}/(\d{1,9}) available")
_URL_LIST = re.compile(r"\b(worker|prefill|decode)_urls: \[(.{0,65536}?)\](?:,| \})")
_WHOLE_LINE = re.compile(rb"""(?m)^[^\n"']{0,400}?\d:\d\d(?:\x1b\[\d+m| )+(?:INFO|WARN|ERROR).*""")
_SUPPRESSED = re.compile(r" suppressed=(\d{1,9})$")
_SAME_REQUEST_S = 1


class RouterLine(Record, frozen=True):
    """One line of a router's log."""

    kind: Literal["start", "response", "revised", "opened", "closed", "no-worker"]
    status: int = 0
    latency_s: float = 0
    worker: str = ""  # sglang-router does not say whose breaker it is.
    pools: tuple[tuple[str, int], ...] = ()
    count: int = 1  # Like responses of one second can be joined. Their latencies are then added up.


def extract_router_line(line: Line) -> RouterLine | None:
    head = _HEAD.search(line.text)
    # Both routers log in UTC, whatever the zone of their machine.
    if not head or is_quoting(line.text[: head.start()]) or (time := unix_time(head[1], UTC)) is None:
        return None
    place, text = (time, writer_of(line.text), None), line.text[head.end() :]
    if (response := _RESPONSE.fullmatch(head[2] or "")) and response[1].rstrip("/") in GENERATION_ROUTES:
        # A stream's 200 is logged with its headers. If it ends badly, a second line follows.
        if response[2] == "200" and text.startswith(("client closed", "Stream ended by the worker")):
            return RouterLine(*place, "revised", CLIENT_CLOSED if text.startswith("client") else 200)
        if "smg::response" in head[0]:
            return RouterLine(*place, "response", int(response[2]), int(response[3]) / 1e6)
    if (breaker := _BREAKER.match(text)) and "open" in breaker.group(1, 2):
        kind: Literal["opened", "closed"] = "opened" if breaker[2] == "open" else "closed"
        return RouterLine(*place, kind, worker=without_rank(breaker[3] or ""))
    if text.startswith("No available workers"):
        pools = _POOL.findall(text.rpartition(" pool=")[2])
        count = 1 + int(more[1]) if (more := _SUPPRESSED.search(text)) else 1
        sizes = tuple((role, int(size)) for role, size in pools)
        return RouterLine(*place, "no-worker", 503, pools=sizes, count=count)
    if text.startswith("Starting router on"):
        lists = (each for each in _URL_LIST.findall(text) if each[1])
        listed = tuple((role if role in PD_ROLES else "", urls.count("://")) for role, urls in lists)
        return RouterLine(*place, "start", pools=listed)
    return None


def joined(lines: Iterable[RouterLine]) -> list[RouterLine]:
    """The lines, with one for all the responses that have the same second and status."""
    kept: dict[object, RouterLine] = {}
    for place, line in enumerate(lines):
        key = (line.time, line.kind, line.status, line.pools) if line.status else place
        if first := kept.get(key):
            line = replace(first, count=first.count + line.count, latency_s=first.latency_s + line.latency_s)
        kept[key] = line
    return list(kept.values())


def without_router_lines(block: bytes) -> bytes:
    """They are left empty, so that the other lines keep their numbers."""
    return _WHOLE_LINE.sub(b"", block)


ROUTER_LINES = Extractor(b"smg::", extract_router_line)  # Both routers name their loggers so.


class RouterLog:
    """Adds up a router's lines to the counters that its /metrics would have had."""

    def __init__(self) -> None:
        self._totals = RouterScrape()
        self._open: list[str] = []
        self._no_worker_at: float | None = None
        self._first_pools = Counter[str]()

    @property
    def has_responses(self) -> bool:
        return bool(self._totals.responses)

    def add(self, line: RouterLine) -> None:
        totals = self._totals
        if line.kind == "response":
            self._add_responses(line)
        elif line.kind == "revised":
            totals.revised[BROKEN_STREAM if line.status == 200 else Response(line.status)] += line.count
        elif line.kind == "opened":
            self._open += [line.worker] * (not line.worker or line.worker not in self._open)
        elif line.kind == "closed":
            with suppress(ValueError):
                self._open.remove(line.worker)
        elif line.kind == "no-worker":
            self._no_worker_at, totals.pools = line.time, Counter(dict(line.pools))
            totals.responses[Response(503, NO_WORKER)] += line.count
        else:
            self._open, self._no_worker_at = [], None
            totals.pools = self._first_pools = Counter(dict(line.pools))

    def scrape(self) -> RouterScrape:
        scrape = deepcopy(self._totals)
        scrape.workers = {worker or str(place): "breaker-open" for place, worker in enumerate(self._open)}
        return scrape

    def _add_responses(self, line: RouterLine) -> None:
        totals = self._totals
        # smg logs its warning in place of the response. sglang-router logs only the response.
        was_warned = self._no_worker_at is not None and line.time - self._no_worker_at <= _SAME_REQUEST_S
        if line.status == 503 and was_warned:
            return
        totals.responses[Response(line.status, NO_WORKER * (line.status == 503 and bool(self._open)))] += (
            line.count
        )
        totals.timed += line.count
        totals.waited_s += line.latency_s
        if line.status == 200 and not was_warned:  # The log does not say how many workers have come back.
            totals.pools = self._first_pools
