"""The records that are taken from a server's log, and the extractors that make them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec import Struct

from sglscope.collectors.logs.lines import CACHE_SIZE, MAX_PREFIX_CHARS, Line, is_quoting
from sglscope.collectors.logs.reader import Extractor

MAX_ADDRESS_CHARS = 64
MAX_USER_AGENT_CHARS = 256

_OWN_QUERY = "source=sglscope"
_REDIRECTS = frozenset({301, 302, 307, 308})
# The request is the first thing in quotes, which rules out a lookalike in a Referer or a User-Agent.
_REQUEST = re.compile(rf'([^"]{{0,{MAX_PREFIX_CHARS}}}+)"[A-Z]+ (\S+) HTTP/[\d.]+" ([0-9]{{3}})(.*)')
_STATUS_PHRASE = re.compile(r"(?:\s[A-Za-z \t\ufffd-]*)?")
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


class RouteWarning(Struct, frozen=True):
    """SGLang's warning that a deprecated route was called."""

    route: str


class ServerRelease(Struct, frozen=True):
    """The release of SGLang that a log names."""

    version: str


def extractors(routes: Iterable[str]) -> tuple[Extractor, ...]:
    """Every extractor that a log is read with. Calls are extracted for the given routes only."""
    by_path = {route.rstrip("/"): route for route in routes}
    names = b"|".join(re.escape(path.rpartition("/")[2].encode()) for path in by_path)
    return (
        Extractor(rb" HTTP\\?/", extract_request, ends_only=True),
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
    return Call(request.time, request.caller, route, request.status, request.user_agent, own)


def _extract_warning(routes: dict[str, str], line: Line) -> RouteWarning | None:
    found = line.search(_WARNING)
    return RouteWarning(routes[found[1]]) if found and found[1] in routes else None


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
