"""Extracts calls, warnings and the release from a server's log, and sums up what the log shows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, tzinfo
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec import Struct

from sglscope.sglang.logs.reader import (
    CACHE_SIZE,
    MAX_PREFIX_CHARS,
    Extractor,
    Line,
    LogReader,
    PassageReader,
    is_quoting,
)

MAX_ADDRESS_CHARS = 64
MAX_USER_AGENT_CHARS = 256

_OWN_QUERY = "source=sglscope"
_REDIRECTS = frozenset({301, 302, 307, 308})
# The request is the first thing in quotes, which rules out a lookalike in a Referer or a User-Agent.
_REQUEST = re.compile(rf'([^"]{{0,{MAX_PREFIX_CHARS}}}+)"[A-Z]+ (\S+) HTTP/[\d.]+" ([0-9]{{3}})(.*)')
_STATUS_PHRASE = re.compile(r"(?:\s[A-Za-z \t\ufffd-]*)?(?:\]|\[repeated \d+x across cluster\].*)?")
_REPEATED = re.compile(r"\[repeated (\d{1,9})x across cluster\]|message repeated (\d{1,9}) times: \[")
_NGINX_HEAD = re.compile(r"(?<!\S)(\S+) - [^\[]{1,256} \[(\d\d/\w{3}/\d{4}:[\d:]{8} [+-]\d{4})\] $")
_NGINX_TAIL = re.compile(r' (?:\d+|-)(?: "(?:[^"\\]++|\\.)*+" "((?:[^"\\]++|\\.)*+)")?')
_ADDRESS = re.compile(r"[\w.:%-]+$", re.ASCII)
_WARNING = re.compile(r"Endpoint '(/[^' ]+)' is deprecated")
_RELEASE = re.compile(r"SGLang [Vv]ersion:? v?(\d+\.\d+\.\d[\w.]{0,20})")


class Request(Struct, frozen=True, gc=False):
    """An access line of uvicorn or nginx."""

    time: float | None
    caller: str
    target: str
    status: int
    user_agent: str | None
    through_proxy: bool
    text: str


class Call(NamedTuple):
    """A request to one of the routes that we look for. It is `own` if sglscope made it."""

    time: float | None
    caller: str
    route: str
    status: int
    user_agent: str | None = None
    own: bool = False
    times: int = 1  # Ray and syslog fold several lines into one.
    is_fallback: bool = False

    @property
    def is_warning(self) -> bool:
        """Whether this is only SGLang's warning of a call, which names no caller."""
        return not self.caller


class RouteWarning(Struct, frozen=True):
    """SGLang's warning that a deprecated route was called."""

    route: str
    time: float | None
    times: int


class ServerRelease(Struct, frozen=True):
    """The release of SGLang that a log names."""

    version: str


def extractors(routes: Iterable[str]) -> tuple[Extractor, ...]:
    """Every extractor that a log is read with. Calls are extracted for the given routes only."""
    return (Extractor(rb" HTTP\\?/", extract_request, ends_only=True), *call_extractors(routes))


def call_extractors(routes: Iterable[str]) -> tuple[Extractor, ...]:
    by_path = {route.rstrip("/"): route for route in routes}
    names = b"|".join(re.escape(path.rpartition("/")[2].encode()) for path in by_path)
    return (
        Extractor(rb"/(?:%b)(?![\w'-])" % names, partial(_extract_call, by_path)),
        Extractor(rb"Endpoint ", partial(_extract_warning, by_path)),
        Extractor(rb"SGLang [Vv]ersion", _extract_release),
    )


def extract_request(line: Line) -> Request | None:
    request = _REQUEST.match(line.text)
    if request is None:
        return None
    head, target, status, tail = request.groups()
    if head.endswith(" - "):
        prefix, _, client = head[:-3].rpartition(" ")
        host, colon, _ = client.rpartition(":")
        # The client is blank on a Unix socket.
        if is_quoting(prefix) or (client and not colon) or not _STATUS_PHRASE.fullmatch(tail):
            return None
        return Request(line.time, _address(host), target, int(status), None, False, line.text)
    before, after = _NGINX_HEAD.search(head), _NGINX_TAIL.match(tail)
    if before is None or after is None or is_quoting(head[: before.start()]):
        return None
    agent = None if after[1] in (None, "", "-") else after[1][:MAX_USER_AGENT_CHARS]
    return Request(_nginx_time(before[2]), _address(before[1]), target, int(status), agent, True, line.text)


def _extract_call(routes: dict[str, str], line: Line) -> Call | None:
    request = extract_request(line)
    if request is None or request.status in _REDIRECTS:  # After a redirect, the next request is the call.
        return None
    path, _, query = request.target.partition("?")
    path = path.removesuffix("/")
    route = routes.get(path)
    # SGLang answers under a prefix only with --fastapi-root-path, so a 404 there is a mistyped URL.
    if route is None and (request.through_proxy or request.status != 404):
        route = next((route for end, route in routes.items() if end and path.endswith(end)), None)
    if route is None:
        return None
    own = _OWN_QUERY in query.split("&")
    times = 1 if request.through_proxy else repetitions(line.text)
    return Call(request.time, request.caller, route, request.status, request.user_agent, own, times)


def repetitions(text: str) -> int:
    found = _REPEATED.search(text) if "repeated" in text else None
    return max(1, int(found[1] or found[2])) if found else 1


def _extract_warning(routes: dict[str, str], line: Line) -> RouteWarning | None:
    found = line.search(_WARNING)
    if found is None or found[1] not in routes:
        return None
    return RouteWarning(routes[found[1]], line.time, repetitions(line.text))


def _extract_release(line: Line) -> ServerRelease | None:
    return ServerRelease(found[1]) if (found := line.search(_RELEASE)) else None


@lru_cache(CACHE_SIZE)
def _nginx_time(text: str) -> float | None:
    # strptime would expect the month in the user's language, which the parser for mail does not.
    with suppress(ValueError):
        moment = parsedate_to_datetime(text.replace("/", " ").replace(":", " ", 1))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


@lru_cache(CACHE_SIZE)
def _address(host: str) -> str:
    address = _ADDRESS.search(host.rstrip("]")[-MAX_ADDRESS_CHARS:])
    if address is None:
        return "unknown"
    # A dual-stack listener writes IPv4 callers as IPv6.
    return address[0].removeprefix("::ffff:") if "." in address[0] else address[0]


class LogDecoder:
    """Decodes the calls in one log, chunk by chunk. Its methods follow those of LogReader."""

    def __init__(
        self,
        routes: Iterable[str],
        zone: tzinfo | None = None,
        more: Iterable[Extractor] = (),
        on_block: Callable[[bytes], None] | None = None,
        passages: PassageReader | None = None,
        file: str | None = None,
    ) -> None:
        self.warnings: Counter[str] = Counter()
        """SGLang's deprecation warnings by route. Each stands beside an access line, so none is a call."""
        self.release: str | None = None
        self.first_access_line: str | None = None
        """With its time and its client's port, this tells a copy of a log from another log."""
        self.first_time: float | None = None
        self.last_time: float | None = None
        self._span: list[float] = []
        self._closing_time: float | None = None
        self._reader = LogReader((*extractors(routes), *more), zone, on_block, passages, file)
        self.buffer = self._reader.buffer

    @property
    def saw_access_line(self) -> bool:
        return self.first_access_line is not None

    def feed(self, chunk: bytes) -> list[Call]:
        return [call for batch in self.batches(chunk) for call in batch]

    def batches(self, chunk: bytes) -> Iterator[list[Call]]:
        return map(self._take, self._reader.feed(chunk))

    def flush(self) -> list[Call]:
        return self._take(self._reader.flush(extract_request))

    def finish(self) -> list[Call]:
        return self._take(self._reader.finish())

    def _take(self, records: list[object]) -> list[Call]:
        calls, times = [], list[float | None](self._span)
        for record in records:
            if isinstance(record, Call):
                calls.append(record)
                times.append(record.time)  # The logs of several pods, joined, are not in order of time.
            elif isinstance(record, RouteWarning):
                self.warnings[record.route] += 1
            elif isinstance(record, ServerRelease):
                self.release = record.version
            elif isinstance(record, Request):
                self._closing_time = record.time
                if self.first_access_line is None:
                    self.first_access_line = record.text
                    times.append(record.time)
        known = [time for time in times if time is not None]
        self._span = [min(known), max(known)] if known else []
        ends = [time for time in (*self._span, self._closing_time) if time is not None]
        self.first_time, self.last_time = min(ends, default=None), max(ends, default=None)
        return calls
