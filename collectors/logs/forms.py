"""Reads a log's frequent lines in bulk: those of batches, and those of answered requests.

Lines that differ only in their digits have one form. One of them is read the slow way, which gives a pattern
that reads them all at once. So no release's order of keys and no wrapper's prefix has to be known.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import tzinfo
from functools import lru_cache
from itertools import compress
from math import nan
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sglscope.collectors.logs.extractors import extract_request
from sglscope.collectors.logs.reader import CACHE_SIZE, WRITER, Line, unix_time, unwrap
from sglscope.collectors.protocol.metrics import GENERATION_ROUTES, PAUSES
from sglscope.model.samples import Floats

ROUTES = sorted(GENERATION_ROUTES) + [route for pair in PAUSES.values() for route in pair]
ERROR_LINE = 0  # The status that stands for a line about a request's error.
Columns = dict[str, Floats]

_FIGURES = {
    "#new-seq": "new_requests",
    "#new-token": "new_tokens",
    "#cached-token": "cached_tokens",
    "#running-req": "running",
    "#queue-req": "queue",
    "#pending-token": "pending_tokens",
    **dict.fromkeys(("#token", "#full token"), "used"),
    **dict.fromkeys(("token usage", "full token usage"), "usage"),
    "swa token usage": "window_usage",
    "mamba usage": "mamba_usage",
    "gen throughput (token/s)": "throughput",
    "accept len": "accept_length",
    "accept rate": "accept_rate",
    **dict.fromkeys(("#bootstrap-req", "#unbootstrapped-req"), "bootstrap"),
    **dict.fromkeys(("#inflight-req", "#transferring-req"), "inflight"),
    "#prealloc-req": "prealloc",
    "#transfer-req": "transfer",
    "#retracted-req": "retracted",
}
_REQUIRED = {"prefill": {"new_requests", "new_tokens", "cached_tokens"}, "decode": {"throughput"}}
_DIGITS = b"0123456789"
_NUMBER = rb"\d{1,12}(?:\.\d{1,9})?"
_BATCH = re.compile(r"(Prefill|Decode) batch(?: \[\d+\])?[.,] ")
_ERROR = re.compile(r"\[http_server\] Error: ")
_BATCH_END = re.compile(r"#queue-req: \d")
_PAIR = re.compile(rb"[.,] ([^,:]{1,40}): (%b)(?![\d.])" % _NUMBER)
_TAGS = re.compile(rb"\[\d{4}-\d\d-\d\d [\d:.,]+( [^\]]{1,80})\] +[A-Z]")
_TARGET = re.compile(rb"[A-Z] (/[^ ?]*)\S* HTTP\S+ (?:\S{1,12}m)?(\d{3})")
_MOST_FORMS, _MOST_TRIES, _LONGEST_FORM = 4096, 20, 2000


class Process(NamedTuple):
    """Who wrote a line. `writer` is what Ray, Compose or kubectl put first, where they join several logs."""

    writer: str
    rank: int
    stage: int  # Its pipeline stage.


class Rows(NamedTuple):
    """The lines of one form. Each has a `time`, a `place` in its block and a `process`, which is a number."""

    kind: str  # One of prefill, decode and answer.
    columns: Columns

    def within(self, start: float, end: float) -> "Rows":
        if (kept := (self.columns["time"] >= start) & (self.columns["time"] < end)).all():
            return self
        return Rows(self.kind, {name: values[kept] for name, values in self.columns.items()})


class _Form(NamedTuple):
    kind: str
    pattern: re.Pattern[bytes]
    names: tuple[str, ...]
    constants: dict[str, float]


class BulkReader:
    """Turns blocks of lines into columns of numbers, and gives back the lines that it has no form for."""

    def __init__(self, zone: tzinfo | None, rare_routes: Collection[str]) -> None:
        """Requests for `rare_routes` are given back too."""
        self.processes: dict[Process, int] = {}
        self.garbled_lines = 0
        self.assumed_zone = self.saw_access_line = False
        self._zone = zone
        self._rare = [route.rstrip("/").encode().translate(None, _DIGITS) for route in rare_routes]
        self._forms: dict[bytes, _Form | None] = {}  # None stands for a line of no interest.
        self._time = lru_cache(CACHE_SIZE)(self._parse_time)
        self._process = lru_cache(CACHE_SIZE)(self._parse_process)

    def read(self, block: bytes) -> tuple[list[Rows], bytes]:
        block = block.replace(b"\r[", b"\n[")  # Some logs end their lines with a carriage return alone.
        block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # Web pages and chats put those in.
        lines, places = block.split(b"\n"), defaultdict(list)
        for place, shape in enumerate(block.translate(None, _DIGITS).split(b"\n")):
            places[shape].append(place)
        rows, rest = [], []
        for shape, alike in places.items():
            if shape not in self._forms and not self._learn(shape, (lines[each] for each in alike)):
                self.garbled_lines += len(alike) * _is_batch(lines[alike[0]])
                rest += alike
            elif form := self._forms[shape]:
                rows.append(self._rows(form, alike, b"\n".join([lines[each] for each in alike])))
        return rows, b"\n".join([lines[each] for each in sorted(rest)])

    def _learn(self, shape: bytes, samples: Iterator[bytes]) -> bool:
        if len(shape) > _LONGEST_FORM or not (
            b" batch" in shape or b" HTTP" in shape or b"] Error: " in shape
        ):
            return False
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        for _, raw in zip(range(_MOST_TRIES), samples, strict=False):
            for line in unwrap(raw, self._zone):
                if form := _batch_form(raw, line):
                    self._forms[shape] = form
                    return True
                if line.search(_ERROR):
                    self._forms[shape] = _form("answer", raw, line, {}, {"status": ERROR_LINE})
                    return True
                if extract_request(line) and (target := _TARGET.search(raw)):
                    self.saw_access_line = True
                    path = target[1].translate(None, _DIGITS).rstrip(b"/")
                    if path.endswith(tuple(self._rare)):
                        return False
                    spans = {"route": (target.span(1), rb"[^ ?]+"), "status": (target.span(2), rb"\d{3}")}
                    is_wanted = path in _ROUTE_SHAPES
                    self._forms[shape] = _form("answer", raw, line, spans, {}) if is_wanted else None
                    return True
        return False

    def _rows(self, form: _Form, places: list[int], text: bytes) -> Rows:
        found = form.pattern.findall(text + b"\n")
        groups = zip(*found, strict=True) if len(form.names) > 1 else [tuple(found)]
        texts = dict(zip(form.names, groups, strict=True))
        blank = (b"",) * len(places)
        times = np.array(list(map(self._time, texts.pop("time"), texts.pop("zone", blank))))
        columns = {"time": times, "place": np.array(places, dtype=np.float64)}
        columns["process"] = _floats(self._process, texts.pop("writer", blank), texts.pop("tags", blank))
        if not (whole := ~np.isnan(times)).all():
            self.garbled_lines += int((~whole).sum())
            columns = {name: values[whole] for name, values in columns.items()}
            texts = {name: tuple(compress(values, whole)) for name, values in texts.items()}
        for name, values in texts.items():
            columns[name] = _floats(_route_number, values) if name == "route" else _numbers(values)
        count = len(columns["time"])
        return Rows(form.kind, columns | {name: np.full(count, n) for name, n in form.constants.items()})

    def _parse_time(self, written: bytes, zone: bytes) -> float:
        self.assumed_zone |= bool(written) and not zone
        return unix_time((written + zone).decode(), self._zone) or nan

    def _parse_process(self, writer: bytes, tags: bytes) -> float:
        rank, stage = (re.search(rb" %b(\d{1,4})\b" % tag, tags) for tag in (b"DP", b"PP"))
        process = Process(writer.decode(), int(rank[1]) if rank else 0, int(stage[1]) if stage else 0)
        return self.processes.setdefault(process, len(self.processes))


_ROUTE_NUMBERS = {route.encode(): number for number, route in enumerate(ROUTES)}
_ROUTE_SHAPES = {route.translate(None, _DIGITS) for route in _ROUTE_NUMBERS}
_Spans = dict[str, tuple[tuple[int, int], bytes]]  # Where each wanted part is in a line, and its regex.


@lru_cache(CACHE_SIZE)
def _route_number(path: bytes) -> float:
    return _ROUTE_NUMBERS.get(path.rstrip(b"/"), nan)


def _floats(convert: Callable[..., float], *texts: tuple[bytes, ...]) -> Floats:
    return np.fromiter(map(convert, *texts), np.float64, len(texts[0]))


def _numbers(texts: tuple[bytes, ...]) -> Floats:
    """Arrow takes a third of the time of `float`."""
    return np.asarray(pa.array(texts, pa.binary()).cast(pa.float64()))


def _is_batch(raw: bytes) -> bool:
    """Whether it is a batch line or the end of one."""
    if b" batch" not in raw and b"#queue-req" not in raw:
        return False
    return any(line.search(_BATCH) or line.search(_BATCH_END) for line in unwrap(raw, None))


def _batch_form(raw: bytes, line: Line) -> _Form | None:
    if not (batch := line.search(_BATCH)):
        return None
    kind, start = batch[1].lower(), raw.find(batch[0].encode())
    pairs = {_FIGURES.get(pair[1].decode("latin-1")): pair for pair in _PAIR.finditer(raw, start)}
    spans: _Spans = {name: (pair.span(2), _NUMBER) for name, pair in pairs.items() if name}
    if not _REQUIRED[kind] | {"running", "queue"} <= spans.keys():
        return None
    if kind == "prefill" and "prealloc" in spans:  # That is what older releases call the bootstrap queue.
        spans["bootstrap"] = spans.pop("prealloc")
    if tags := _TAGS.search(raw, max(0, start - 120), start + 1):
        spans["tags"] = tags.span(1), rb"[^\]\n]*"
    graph = re.search(rb"cuda graph: (True|False)", raw) if kind == "decode" else None
    return _form(kind, raw, line, spans, {"cuda_graph": float(graph[1] == b"True")} if graph else {})


def _form(kind: str, raw: bytes, line: Line, spans: _Spans, constants: dict[str, float]) -> _Form | None:
    time = re.fullmatch(rb"(.{19})(?:[.,]\d+)?(.*)", line.written_time.encode())
    if time is None or line.time is None or (at := raw.find(time[0])) < 0:
        return None
    spans["time"] = (at, at + 19), rb"\d{4}-\d\d-\d\d.\d\d:\d\d:\d\d"
    if time[2]:
        spans["zone"] = (at + time.start(2), at + time.end(2)), rb"Z|[+-][\d:]+"
    if (writer := WRITER.match(raw)) and writer.lastindex:
        spans["writer"] = writer.span(writer.lastindex), _any_digits(writer[writer.lastindex])
    names, pattern, end = sorted(spans, key=spans.__getitem__), b"", 0
    for name in names:
        (start, stop), regex = spans[name]
        pattern, end = pattern + _any_digits(raw[end:start]) + b"(%b)" % regex, stop
    # A line that does not match gives empty groups, so that there is one match for each line.
    return _Form(kind, re.compile(b"(?:%b)?.*\n" % pattern), tuple(names), constants)


def _any_digits(text: bytes) -> bytes:
    return rb"\d*+".join(map(re.escape, re.split(rb"\d+", text)))
