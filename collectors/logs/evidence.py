"""Keeps what a server's log shows about itself: when it was alive, and whether it holds every request."""

import re
import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from sglscope.common import clock
from sglscope.model.messages import Message, message
from sglscope.sglang.logs.blocks import shape_of
from sglscope.sglang.logs.extractors import Call, RouteWarning, extract_request, repetitions
from sglscope.sglang.logs.lifecycle import Start, extract_start
from sglscope.sglang.logs.reader import Line, unwrap

LONGEST_SILENCE_S = 600
"""A log that has no access line for longer may have been cut off, so that time does not count."""

_RETRY_S = 2  # A fallback follows its failed request within this time.
_MOST_SPANS = 4096
_ZONE_STEP_S, _WIDEST_ZONES_S, _DELAY_S = 900, 26 * 3600, 60
_START = re.compile("server_args=")
_MARK = b" HTTP"
_FOLD = re.compile(r"last message repeated \d|Suppressed \d+ messages")
# The routes that a client may try first. A legacy call that follows a 404 from one is a fallback.
_REPLACES = {"/v1/loads": "/get_load", "/server_info": "/get_server_info", "/model_info": "/get_model_info"}
_REPLACEMENT = re.compile("|".join(_REPLACES).encode())


class LogEvidence:
    """What all the files of one server's log show. One thread writes it, and any may read it."""

    def __init__(self, is_followed: bool = False) -> None:
        self.spans: list[tuple[float, float]] = []  # When the log was alive, oldest first.
        self.saw_access_line = self.is_folded = False
        self.damaged_files = 0
        self.is_caught_up = False
        self._is_followed = is_followed
        self._start_line: Line | None = None
        self._parsed: tuple[Line | None, Start | None] = (None, None)

    @property
    def start(self) -> Start | None:
        """The latest start. Only its line is parsed, since a server that keeps crashing writes thousands."""
        line, (parsed_line, start) = self._start_line, self._parsed
        if line is not None and line is not parsed_line:
            self._parsed = (line, start := extract_start(line))
        return start

    def saw_start(self, line: Line) -> None:
        latest = self._start_line.time if self._start_line else None
        if line.time is not None and line.time >= (latest or 0) and line.search(_START):
            self._start_line = line

    def saw_access_lines(self, first: float | None, last: float | None) -> None:
        now, self.saw_access_line = clock.now(), True
        # A server on this machine stamps its lines by the system clock, even if that has been stepped.
        if self.is_caught_up and (
            last is None or _is_now_in_some_zone(last, now) or _is_now_in_some_zone(last, time.time())
        ):
            first = last = now
        if first is None or last is None:
            return
        start, end = sorted((min(first, now), min(last, now)) if self._is_followed else (first, last))
        spans = self.spans
        low = bisect_left(spans, start - LONGEST_SILENCE_S, key=itemgetter(1))
        high = bisect_right(spans, end + LONGEST_SILENCE_S, key=itemgetter(0))
        if low < high:
            start, end = min(start, spans[low][0]), max(end, spans[high - 1][1])
        spans[low:high] = [(start, end)]
        del spans[:-_MOST_SPANS]

    def doubt(self, routes: Iterable[str], unlogged_paths: tuple[str, ...] | None = None) -> Message | None:
        """Why calls of these routes may be missing. A live server's `unlogged_paths` come first."""
        if unlogged_paths is None:
            unlogged_paths = self.start.info.unlogged_paths if self.start else ()
        if left_out := [route for route in routes if route.startswith(unlogged_paths)]:
            return message("log-filtered", routes=", ".join(left_out[:3]))
        if self.damaged_files:
            return message("log-damaged", files=self.damaged_files)
        return message("log-folded") if self.is_folded else None


def _is_now_in_some_zone(written: float, now: float) -> bool:
    apart = abs(now - written)
    return apart < _WIDEST_ZONES_S and (apart + _DELAY_S) % _ZONE_STEP_S < 2 * _DELAY_S


class _AccessLine(NamedTuple):
    place: int  # Where its mark is in the block.
    time: float | None


class EvidenceReader:
    """Reads the evidence in one file, and completes the calls that were found in the same blocks."""

    def __init__(self, evidence: LogEvidence, routes: Iterable[str], zone: tzinfo | None) -> None:
        self._evidence, self._routes, self._zone = evidence, frozenset(routes), zone
        self._misses: dict[tuple[str, str], deque[float]] = {}

    def read(self, block: bytes, shapes: bytes | None = None) -> None:
        """`shapes` has each kind of line in the block once, without digits, and is far quicker to search."""

        def lines_with(word: bytes, hints: Iterable[bytes] = ()) -> Iterator[bytes]:
            may_have = shapes is None or any(shape_of(each) in shapes for each in hints or [word])
            return _lines_with(word, block if may_have else b"")

        for raw in lines_with(b"server_args="):
            for line in unwrap(raw, self._zone):
                self._evidence.saw_start(line)
        if not self._evidence.is_folded:
            for raw in chain(lines_with(b"repeated "), lines_with(b"Suppressed ")):
                self._evidence.is_folded |= any(map(_is_fold, unwrap(raw, self._zone)))
        for raw in filter(_REPLACEMENT.search, lines_with(b"404 ", list(map(str.encode, _REPLACES)))):
            for line in unwrap(raw, self._zone):
                self._note_miss(line)
        if first := self._access_line(block, 0, len(block)):
            self._note_times(
                block, first, self._access_line(block, first.place, len(block), from_end=True) or first
            )

    def with_fallbacks(self, calls: list[Call]) -> list[Call]:
        """Mark each call that follows its own 404 from the route's replacement."""
        if not self._misses:
            return calls
        marked = [call._replace(is_fallback=True) if self._follows_miss(call) else call for call in calls]
        newest = max((misses[-1] for misses in self._misses.values() if misses), default=0)
        recent = (
            (key, deque(each for each in misses if each >= newest - _RETRY_S))
            for key, misses in self._misses.items()
        )
        self._misses = {key: misses for key, misses in recent if misses}
        return marked

    def _follows_miss(self, call: Call) -> bool:
        misses = self._misses.get((call.caller, call.route), deque())
        while misses and call.time is not None and misses[0] <= call.time:
            if call.time - misses.popleft() <= _RETRY_S:
                return True
        return False

    def _note_miss(self, line: Line) -> None:
        request = extract_request(line)
        if request and request.status == 404 and request.time is not None:
            route = _REPLACES.get(request.target.partition("?")[0])
            if route in self._routes:
                self._misses.setdefault((request.caller, route), deque()).append(request.time)

    def _note_times(self, block: bytes, first: _AccessLine, last: _AccessLine) -> None:
        """Find the silences between two access lines by bisection, so that most lines need no parsing."""
        if first.time is None or last.time is None or abs(last.time - first.time) <= LONGEST_SILENCE_S:
            self._evidence.saw_access_lines(first.time, last.time)
            return
        half = (first.place + last.place) // 2 + 1
        middle = self._access_line(block, half, last.place) or self._access_line(
            block, first.place + 1, min(half + len(_MARK), last.place), from_end=True
        )
        for pair in ((first, middle), (middle, last)) if middle else ((first, first), (last, last)):
            self._note_times(block, *pair)

    def _access_line(self, block: bytes, start: int, end: int, from_end: bool = False) -> _AccessLine | None:
        while (place := block.rfind(_MARK, start, end) if from_end else block.find(_MARK, start, end)) >= 0:
            for request in filter(None, map(extract_request, unwrap(_line_around(block, place), self._zone))):
                return _AccessLine(place, request.time)
            start, end = (start, place) if from_end else (place + 1, end)
        return None


def warned_calls(records: Iterable[object]) -> list[Call]:
    """SGLang's warnings, each as a call with no caller."""
    warnings = (each for each in records if isinstance(each, RouteWarning))
    return [Call(each.time, "", each.route, 0, None, False, each.times) for each in warnings]


def _is_fold(line: Line) -> bool:
    return bool(line.search(_FOLD) or (repetitions(line.text) > 1 and extract_request(line)))


def _lines_with(text: bytes, block: bytes) -> Iterator[bytes]:
    """`find` skips ahead, and so takes a fraction of the time of a regular expression."""
    place = 0
    while (place := block.find(text, place)) >= 0:
        yield _line_around(block, place)
        place = block.find(b"\n", place) + 1 or len(block)


def _line_around(block: bytes, place: int) -> bytes:
    end = block.find(b"\n", place)
    return block[block.rfind(b"\n", 0, place) + 1 : end if end >= 0 else None]
