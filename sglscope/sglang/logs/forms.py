"""Reads a log's frequent lines in bulk: those of batches, and those of answered requests.

Lines that differ only in their digits have one form. One of them is read the slow way, which tells where the
figures are in all of them. So no release's order of keys and no wrapper's prefix has to be known.
"""

import re
from collections.abc import Callable, Collection, Iterator
from datetime import tzinfo
from functools import lru_cache
from itertools import islice
from math import inf, nan
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sglscope.model.samples import Floats
from sglscope.sglang.logs.blocks import Block, Integers, Position, shape_of
from sglscope.sglang.logs.extractors import extract_request
from sglscope.sglang.logs.reader import CACHE_SIZE, WRITER, Line, unix_time, unwrap
from sglscope.sglang.metrics import GENERATION_ROUTES, PAUSES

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
    "input throughput (token/s)": "input_throughput",
    "accept len": "accept_length",
    "accept rate": "accept_rate",
    **dict.fromkeys(("#bootstrap-req", "#unbootstrapped-req"), "bootstrap"),
    **dict.fromkeys(("#inflight-req", "#transferring-req"), "inflight"),
    "#prealloc-req": "prealloc",
    "#transfer-req": "transfer",
    "#retracted-req": "retracted",
}
_REQUIRED = {"prefill": {"new_requests", "new_tokens", "cached_tokens"}, "decode": {"throughput"}}
_NUMBER = rb"\d{1,12}(?:\.\d{1,9})?"
_TWO_DIGITS = re.compile(rb"\d\d")
_BATCH = re.compile(r"(Prefill|Decode) batch(?: \[\d+\])?[.,] ")
_ERROR = re.compile(r"\[http_server\] Error: ")
_BATCH_END = re.compile(r"#queue-req: \d")
_PAIR = re.compile(rb"[.,] ([^,:]{1,40}): (%b)(?![\d.])" % _NUMBER)
_TAGS = re.compile(rb"\[\d{4}-\d\d-\d\d [\d:.,]+( [^\]]{1,80})\] +[A-Z]")
_REPEATS = re.compile(rb"\[repeated (\d+)x across cluster\]")  # Ray prints one line for so many.
_TARGET = re.compile(rb"[A-Z] (/[^ ?]*)\S* HTTP\S+ (?:\S{1,12}m)?(\d{3})")
# The fewest and the most bytes of each part of a line that is not garbled.
_WIDTHS = {"minute": (16, 16), "second": (2, 2), "status": (3, 3), "zone": (1, 9)}
_WIDTHS |= dict.fromkeys(("writer", "tags", "route"), (1, 200))
_WHOLE_WIDTHS, _DECIMAL_WIDTHS = (1, 12), (3, 22)
_MOST_FORMS, _MOST_TRIES, _LONGEST_FORM = 4096, 20, 2000


class Process(NamedTuple):
    """Who wrote a line. `writer` is what Ray, Compose or kubectl put first, where they join several logs."""

    writer: str
    rank: int
    is_copy: bool  # Later pipeline stages and context-parallel ranks log the same batches again.


class Rows(NamedTuple):
    """The lines of one form. Each has a `time`, a `place` in its block and a `process`, which is a number."""

    kind: str  # One of prefill, decode and answer.
    columns: Columns

    def within(self, start: float, end: float) -> "Rows":
        if (kept := (self.columns["time"] >= start) & (self.columns["time"] < end)).all():
            return self
        return Rows(self.kind, {name: values[kept] for name, values in self.columns.items()})


class _Form(NamedTuple):
    """Where the wanted parts are in the lines of one shape. The arrays follow the order of `names`."""

    kind: str
    names: tuple[str, ...]
    positions: Integers  # The start and then the end of each part.
    widths: Integers
    constants: dict[str, float]


class BulkReader:
    """Turns blocks of lines into columns of numbers, and gives back the lines that it has no form for."""

    def __init__(self, zone: tzinfo | None, rare_routes: Collection[str]) -> None:
        """Requests for `rare_routes` are given back too."""
        self.processes: dict[Process, int] = {}
        self.garbled_lines = self.folded_batches = 0
        self.assumed_zone = self.saw_access_line = False
        self._zone = zone
        self._rare = [shape_of(route.rstrip("/").encode()) for route in rare_routes]
        self._forms: dict[bytes, _Form | None] = {}  # None stands for a line of no interest.
        self._minute = lru_cache(CACHE_SIZE)(self._parse_minute)
        self._process = lru_cache(CACHE_SIZE)(self._parse_process)

    def read(self, text: bytes) -> tuple[list[Rows], bytes, bytes]:
        """The rows, the other lines, and the shapes of all lines."""
        if not text.isascii():
            text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # Web pages and chats put those in.
        block, rows, rest = Block(text), [], []
        for number, shape in enumerate(block.shapes):
            lines = block.lines_of(number)
            if shape not in self._forms and not self._learn(shape, map(block.line, lines)):
                if (b" batch" in shape or b"#queue-req" in shape) and _is_batch(block.line(lines[0])):
                    self.garbled_lines += len(lines)
                rest.append(number)
            elif (form := self._forms[shape]) and (found := self._rows(form, block, lines)):
                rows.append(found)
                if b"] Error: " in shape and b" tokens" in shape:
                    rest.append(number)  # It may name the limit on the length of a request.
        return rows, block.text_of(rest), b"\n".join(block.shapes)

    def _learn(self, shape: bytes, samples: Iterator[bytes]) -> bool:
        if len(shape) > _LONGEST_FORM or not (
            b" batch" in shape or b" HTTP" in shape or b"] Error: " in shape
        ):
            return False
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        for raw in islice(samples, _MOST_TRIES):
            for line in unwrap(raw, self._zone):
                if form := _batch_form(raw, line):
                    self._forms[shape] = form
                    return True
                if line.search(_ERROR):
                    self._forms[shape] = _form("answer", raw, line, {}, {"status": ERROR_LINE})
                    return True
                if extract_request(line) and (target := _TARGET.search(raw)):
                    self.saw_access_line = True
                    path = shape_of(target[1]).rstrip(b"/")
                    if path.endswith(tuple(self._rare)):
                        return False
                    spans = {"route": target.span(1), "status": target.span(2)}
                    is_wanted = path in _ROUTE_SHAPES
                    self._forms[shape] = _form("answer", raw, line, spans, {}) if is_wanted else None
                    return True
        return False

    def _rows(self, form: _Form, block: Block, lines: Integers) -> Rows | None:
        spans = block.locate(lines, form.positions).reshape(len(lines), -1, 2)
        widths = spans[..., 1] - spans[..., 0]
        fits = ((widths >= form.widths[:, 0]) & (widths <= form.widths[:, 1])).all(axis=1)
        if not fits.all():
            self.garbled_lines += int((~fits).sum())
            return self._rows(form, block, lines[fits]) if fits.any() else None
        texts = {name: block.cut(spans[:, part]) for part, name in enumerate(form.names)}
        columns = {
            "place": lines.astype(np.float64),
            "time": _converted(self._minute, texts.pop("minute"), texts.pop("zone", b"")),
        }
        if "route" in texts:
            columns["route"] = _converted(_route_number, texts.pop("route"))
        if {"writer", "tags"} & texts.keys():
            columns["process"] = _converted(self._process, texts.pop("writer", b""), texts.pop("tags", b""))
        else:
            columns["process"] = np.full(len(lines), self._process(b"", b""), np.float64)
        columns |= {name: each.cast(pa.float64()).to_numpy() for name, each in texts.items()}
        columns |= {name: np.full(len(lines), value) for name, value in form.constants.items()}
        if "repeats" in columns and form.kind == "answer":
            columns["answers"] = columns.pop("repeats")
        elif "repeats" in columns:
            self.folded_batches += int((columns.pop("repeats") - 1).sum())
        seconds = columns.pop("second")
        columns["time"] += np.where(seconds < 60, seconds, nan)
        self.garbled_lines += int(np.isnan(columns["time"]).sum())
        return Rows(form.kind, columns).within(-inf, inf)

    def _parse_minute(self, written: bytes, zone: bytes) -> float:
        self.assumed_zone |= not zone
        return unix_time((written + zone).decode(), self._zone) or nan

    def _parse_process(self, writer: bytes, tags: bytes) -> float:
        rank, is_copy = re.search(rb" DP(\d{1,4})\b", tags), re.search(rb" (?:PP|ATTN_CP)[1-9]", tags)
        process = Process(writer.decode(), int(rank[1]) if rank else 0, bool(is_copy))
        return self.processes.setdefault(process, len(self.processes))


_ROUTE_NUMBERS = {route.encode(): number for number, route in enumerate(ROUTES)}
_ROUTE_SHAPES = set(map(shape_of, _ROUTE_NUMBERS))
_Spans = dict[str, tuple[int, int]]  # Where each wanted part is in one line.


def _route_number(path: bytes) -> float:
    return _ROUTE_NUMBERS.get(path.rstrip(b"/"), nan)


def _converted(convert: Callable[..., float], *texts: pa.Array | bytes) -> Floats:
    """Calls `convert` once for each distinct row of these columns. Bytes stand for a whole column."""
    coded = pc.binary_join_element_wise(*texts, b"\n").dictionary_encode()
    values = np.array([convert(*row.split(b"\n")) for row in coded.dictionary.to_pylist()], np.float64)
    return np.asarray(values[coded.indices.to_numpy()])


def _is_batch(raw: bytes) -> bool:
    """Whether it is a batch line or the end of one."""
    return any(line.search(_BATCH) or line.search(_BATCH_END) for line in unwrap(raw, None))


def _batch_form(raw: bytes, line: Line) -> _Form | None:
    if not (batch := line.search(_BATCH)):
        return None
    kind, start = batch[1].lower(), raw.find(batch[0].encode())
    pairs = {_FIGURES.get(pair[1].decode("latin-1")): pair for pair in _PAIR.finditer(raw, start)}
    spans = {name: pair.span(2) for name, pair in pairs.items() if name}
    if not _REQUIRED[kind] | {"running", "queue"} <= spans.keys():
        return None
    if kind == "prefill" and "prealloc" in spans:  # That is what older releases call the bootstrap queue.
        spans["bootstrap"] = spans.pop("prealloc")
    if tags := _TAGS.search(raw, max(0, start - 120), start + 1):
        spans["tags"] = tags.span(1)
    if not (graph := re.search(rb" graph: (True|False)", raw)):
        return _form(kind, raw, line, spans, {})
    # A prefill line can tell of its graph only in the releases that write it after its step.
    constants = {"cuda_graph": float(graph[1] == b"True")} if kind == "decode" else {"follows_step": 1.0}
    return _form(kind, raw, line, spans, constants)


def _form(kind: str, raw: bytes, line: Line, spans: _Spans, constants: dict[str, float]) -> _Form | None:
    time = re.fullmatch(rb"(.{19})(?:[.,]\d+)?(.*)", line.written_time.encode())
    if time is None or line.time is None or (at := raw.find(time[0])) < 0:
        return None
    spans["minute"], spans["second"] = (at, at + 16), (at + 17, at + 19)
    if time[2]:
        spans["zone"] = at + time.start(2), at + time.end(2)
    if repeats := _REPEATS.search(raw):
        spans["repeats"] = repeats.span(1)
    if (writer := WRITER.match(raw)) and writer.lastindex:
        spans["writer"] = writer.span(writer.lastindex)
    if any(_TWO_DIGITS.match(raw, index - 1) for span in spans.values() for index in span if index):
        return None  # Such a part has no position that holds for the other lines.
    positions = [Position.of(index, raw) for span in spans.values() for index in span]
    widths = [
        _WIDTHS.get(name, _DECIMAL_WIDTHS if b"." in raw[start:end] else _WHOLE_WIDTHS)
        for name, (start, end) in spans.items()
    ]
    return _Form(kind, tuple(spans), np.array(positions), np.array(widths), constants)
