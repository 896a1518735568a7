"""Finds the calls to given routes in an access log, whatever has been done to the log on its way here."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from typing import NamedTuple

from sglscope.collectors.protocol.log_bytes import LineCutter, Transcoder, Unpacker
from sglscope.collectors.protocol.log_lines import Notice, Request, parse_line
from sglscope.collectors.protocol.log_records import PieceJoiner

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
