"""Finds the calls to given routes in the access lines of uvicorn or nginx."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from sglscope.collectors.logs.lines import LineCutter, PieceJoiner, Transcoder, Unpacker, unwrap_json

MAX_PREFIX_CHARS = 2048
MAX_ADDRESS_CHARS = 64
MAX_USER_AGENT_CHARS = 256
UNKNOWN_ADDRESS = "unknown"

_CACHED = 1024
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The request is the first thing in quotes, which rules out a lookalike in a Referer or a User-Agent.
_REQUEST = re.compile(rf'([^"]{{0,{MAX_PREFIX_CHARS}}}+)"[A-Z]+ (\S+) HTTP/[\d.]+" ([0-9]{{3}})(.*)')
_STATUS_PHRASE = re.compile(r"(?:\s[A-Za-z \t\ufffd-]*)?")
_NGINX_HEAD = re.compile(r"(?<!\S)(\S+) - [^\[]{1,256} \[(\d\d/\w{3}/\d{4}:[\d:]{8} [+-]\d{4})\] $")
_NGINX_TAIL = re.compile(r' (?:\d+|-)(?: "(?:[^"\\]++|\\.)*+" "((?:[^"\\]++|\\.)*+)")?')
_NOTICE = re.compile(
    r"Endpoint '(?P<route>/[^' ]+)' is deprecated|SGLang [Vv]ersion:? v?(?P<release>\d+\.\d+\.\d[\w.]{0,20})"
)
_QUOTING = re.compile(r"""["']|\[\d{4}-\d\d-\d\d [^\]]*\] +(?!(?:INFO|WARNING)\W*$)[A-Za-z]""")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(Z|[+-]\d\d:?\d\d)?")
_ADDRESS = re.compile(r"[\w.:%-]+$", re.ASCII)


class Request(NamedTuple):
    time: float | None
    caller: str
    target: str
    status: int
    user_agent: str | None
    through_proxy: bool


class Notice(NamedTuple):
    deprecated_route: str | None
    release: str | None


def parse_line(raw: bytes, zone: tzinfo | None) -> list[Request | Notice]:
    """Read the entries of one line. There is usually one or none, but carriage returns can join several.

    Docker, Kubernetes, compose, journald, Ray, Slurm and progress bars all put text before a line. Any such
    text is accepted, unless it shows that another message, such as a logged prompt, quotes the rest.
    """
    line = raw.decode("utf-8", "replace").strip().lstrip("\ufeff")
    if line.startswith("{"):
        line = unwrap_json(line).rstrip()
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    if "\r" not in line:
        entry = _parse(line, zone)
        return [entry] if entry else []
    first, *others = line.split("\r")
    # A wrapper stamps only the start of the line.
    stamp = _TIME.search(first, 0, MAX_PREFIX_CHARS)
    wrapper = f"{stamp[0]} " if stamp and stamp[1] else ""
    parts = [first, *(wrapper + part for part in others)]
    return [entry for part in parts if (entry := _parse(part, zone))]


def _parse(text: str, zone: tzinfo | None) -> Request | Notice | None:
    request = _REQUEST.match(text)
    if request is None:
        return _parse_notice(text)
    head, target, status, tail = request.groups()
    if not head.endswith(" - "):
        return _parse_nginx(head, target, int(status), tail)
    prefix, _, client = head[:-3].rpartition(" ")
    host, colon, _ = client.rpartition(":")
    is_quoted, time = _read_prefix(prefix, zone)
    # The client is blank on a Unix socket.
    if is_quoted or (client and not colon) or not _STATUS_PHRASE.fullmatch(tail):
        return None
    return Request(time, _address(host), target, int(status), None, False)


def _parse_nginx(head: str, target: str, status: int, tail: str) -> Request | None:
    before, after = _NGINX_HEAD.search(head), _NGINX_TAIL.match(tail)
    if before is None or after is None or _QUOTING.search(head, 0, before.start()):
        return None
    agent = None if after[1] in (None, "", "-") else after[1][:MAX_USER_AGENT_CHARS]
    return Request(_nginx_time(before[2]), _address(before[1]), target, status, agent, True)


def _parse_notice(text: str) -> Notice | None:
    notice = _NOTICE.search(text, 0, MAX_PREFIX_CHARS)
    if notice is None or _is_quoting(text[: notice.start()]):
        return None
    return Notice(notice["route"], notice["release"])


@lru_cache(_CACHED)
def _is_quoting(prefix: str) -> bool:
    return _QUOTING.search(prefix) is not None


@lru_cache(_CACHED)
def _read_prefix(prefix: str, zone: tzinfo | None) -> tuple[bool, float | None]:
    """Whether the prefix quotes what follows, and its time: the first with a zone, or else the last."""
    moment = None
    for stamp in _TIME.finditer(prefix):
        moment = stamp[0]
        if stamp[1]:
            break
    return _QUOTING.search(prefix) is not None, _unix_time(moment, zone) if moment else None


@lru_cache(_CACHED)
def _nginx_time(text: str) -> float | None:
    # strptime would expect the month in the user's language.
    day, month, year, clock, offset = text[:2], text[3:6], text[7:11], text[12:20], text[21:]
    if month not in _MONTHS:
        return None
    return _unix_time(f"{year}-{_MONTHS.index(month) + 1:02}-{day}T{clock}{offset}", None)


def _unix_time(text: str, zone: tzinfo | None) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError, OSError):
        return None


@lru_cache(_CACHED)
def _address(host: str) -> str:
    address = _ADDRESS.search(host.rstrip("]")[-MAX_ADDRESS_CHARS:])
    if address is None:
        return UNKNOWN_ADDRESS
    # A dual-stack listener writes IPv4 callers as IPv6.
    return address[0].removeprefix("::ffff:") if "." in address[0] else address[0]


_OWN_QUERY = "source=sglscope"
_REDIRECTS = frozenset({301, 302, 307, 308})
_ACCESS_LINE = re.compile(rb" HTTP\\?/.*")
_RELEASE_LINE = re.compile(rb"SGLang [Vv]ersion.*")


class Call(NamedTuple):
    time: float | None
    caller: str
    route: str
    status: int
    user_agent: str | None = None
    own: bool = False


class LogDecoder:
    """Decodes a log chunk by chunk, in constant memory. After `finish`, it can take another log.

    Times without a zone are taken to be in `zone`, by default the local one.
    """

    def __init__(self, routes: Iterable[str], zone: tzinfo | None = None) -> None:
        self.saw_access_line = False
        self.warnings: Counter[str] = Counter()
        """SGLang's deprecation warnings by route. Each stands beside an access line, so none is a call."""
        self.release: str | None = None
        self.damage: str | None = None
        """What was wrong with a compressed log, if it could not be read to its end."""
        self.first_access_line: bytes | None = None
        """With its time and its client's port, this tells a copy of a log from another log."""

        self._routes = {route.rstrip("/"): route for route in routes}
        self._zone = zone
        names = b"|".join(re.escape(path.rpartition("/")[2].encode()) for path in self._routes)
        self._route_line = re.compile(rb"/(?:%b)(?![\w-]).*" % names)
        self._span: list[float] = []
        self._closing_time: float | None = None
        self._overlong_before = 0
        self._start_log()

    @property
    def first_time(self) -> float | None:
        return min(self._known_times(), default=None)

    @property
    def last_time(self) -> float | None:
        return max(self._known_times(), default=None)

    @property
    def overlong_lines(self) -> int:
        return self._overlong_before + self._cutter.overlong_lines + self._joiner.overlong_lines

    def feed(self, chunk: bytes) -> list[Call]:
        """Raises InputError if the log is compressed with something other than gzip."""
        return [call for batch in self.batches(chunk) for call in batch]

    def batches(self, chunk: bytes) -> Iterator[list[Call]]:
        """Like `feed`, in lists of bounded length: gzip can hide a million calls in a small chunk."""
        for piece in self._unpacker.feed(chunk):
            yield from self._read_piece(piece)
        self.damage = self.damage or self._unpacker.damage

    def flush(self) -> list[Call]:
        """Take a last line that lacks only its line break, while the log may yet grow."""
        if self._request_in(self._cutter.unfinished) is None:
            return []
        return self._read_block(self._joiner.feed(self._cutter.finish()))

    def finish(self) -> list[Call]:
        calls = [call for batch in self._read_piece(self._unpacker.finish()) for call in batch]
        calls += self._read_block(self._joiner.feed(self._cutter.finish()))
        calls += self._read_block(self._joiner.finish())
        self.damage = self.damage or self._unpacker.damage
        self._overlong_before = self.overlong_lines
        self._widen_span([self._closing_time])
        self._start_log()
        return calls

    def _start_log(self) -> None:
        self._unpacker = Unpacker()
        self._transcoder = Transcoder()
        self._cutter = LineCutter()
        self._joiner = PieceJoiner()
        self._opened = False

    def _read_piece(self, piece: bytes) -> Iterator[list[Call]]:
        for block in self._cutter.feed(self._transcoder.feed(piece)):
            yield self._read_block(self._joiner.feed(block))

    def _read_block(self, block: bytes) -> list[Call]:
        """Parses only the lines that name a route, and the first and last access line."""
        self._note_opening(block)
        self._note_closing(block)
        self._note_release(block)
        calls = []
        for line in _lines_with(self._route_line, block):
            for entry in parse_line(line, self._zone):
                if isinstance(entry, Request):
                    if call := self._as_call(entry):
                        calls.append(call)
                elif entry.deprecated_route in self._routes:
                    self.warnings[self._routes[entry.deprecated_route]] += 1
        # The logs of several pods, one after the other, are not in order of time.
        self._widen_span(call.time for call in calls)
        return calls

    def _as_call(self, request: Request) -> Call | None:
        time, caller, target, status, user_agent, through_proxy = request
        if status in _REDIRECTS:
            return None  # the request that follows it is the call
        path, _, query = target.partition("?")
        path = path.removesuffix("/")
        route = self._routes.get(path)
        # SGLang answers under a prefix only with --fastapi-root-path; a 404 there is someone's guess.
        if route is None and (through_proxy or status != 404):
            route = next((route for end, route in self._routes.items() if end and path.endswith(end)), None)
        if route is None:
            return None
        return Call(time, caller, route, status, user_agent, _OWN_QUERY in query.split("&"))

    def _note_opening(self, block: bytes) -> None:
        if self._opened:
            return
        for line in _lines_with(_ACCESS_LINE, block):
            if request := self._request_in(line):
                self._opened = self.saw_access_line = True
                self.first_access_line = line.strip()
                self._widen_span([request.time])
                return

    def _note_closing(self, block: bytes) -> None:
        start = len(block)
        while (found := block.rfind(b" HTTP", 0, start)) >= 0:
            start = block.rfind(b"\n", 0, found) + 1
            end = block.find(b"\n", found)
            if request := self._request_in(block[start : end if end >= 0 else None], last=True):
                self._closing_time = request.time
                return

    def _note_release(self, block: bytes) -> None:
        for line in _lines_with(_RELEASE_LINE, block):
            for entry in parse_line(line, self._zone):
                if isinstance(entry, Notice) and entry.release:
                    self.release = entry.release

    def _request_in(self, line: bytes, last: bool = False) -> Request | None:
        requests = [entry for entry in parse_line(line, self._zone) if isinstance(entry, Request)]
        return requests[-1 if last else 0] if requests else None

    def _widen_span(self, times: Iterable[float | None]) -> None:
        if known := self._span + [time for time in times if time is not None]:
            self._span = [min(known), max(known)]

    def _known_times(self) -> list[float]:
        return self._span if self._closing_time is None else [*self._span, self._closing_time]


def _lines_with(pattern: re.Pattern[bytes], block: bytes) -> Iterator[bytes]:
    """The lines in which `pattern`, which must run to the end of the line, is found."""
    for match in pattern.finditer(block):
        start, end = match.span()
        yield block[block.rfind(b"\n", 0, start) + 1 : end]
