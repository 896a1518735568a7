"""Extracts a server's starts, stops, crashes, retractions and requests from its log.

These lines can hold keys and prompts. So only allowed settings, numbers, names of code and phrases that are
listed here are taken from them, and nothing is evaluated.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import nan
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sglscope.model.messages import Message, message
from sglscope.sglang.logs.reader import Extractor, Line, writer_of
from sglscope.sglang.request_records import RECORD_START, RequestRecord, decode_record
from sglscope.sglang.server_info import ServerInfo, decode_server_info

_START = re.compile(r"server_args=(?:ServerArgs\(|\{)")
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# Every value is matched whole, so that a name within another setting's text is not taken for a setting.
_SETTING = re.compile(rf"(?:'(\w++)': |(\w++)=)({_STRING}|[-\w.]++)?(?:, )?|{_STRING}")
_UNLOGGED = re.compile(r"(uvicorn_access_log_exclude_prefixes)(?:=|': )\[([^\]]*)\]")
_CONSTANTS = {"None": None, "True": True, "False": False}
_LIMITS = re.compile(r"max_total_num_tokens=(\d{1,12}), .*max_running_requests=(\d{1,9})")
_RETRACTION = re.compile(
    r"(?:KV cache pool is full\. Retract requests|Decode out of memory happened)\. #retracted_reqs: (\d{1,9})"
)
_TENSOR_RANK = re.compile(r"\[[^\]]* TP(\d{1,4})\b")
_LATER_STAGE = re.compile(r"\[[^\]]* PP[1-9]")
_EXCEPTION = re.compile(r"\b([A-Z]\w{1,40}) hit an exception")
_WATCHDOG = re.compile(
    r"\b(?:\w{1,40} w|W)atchdog timeout \(self.watchdog_timeout=(\d{1,9}(?:\.\d+)?)(, self.soft=True)?"
)
_EXIT = re.compile(
    r"(?:Subprocess \S+ \(pid=\d+\) crashed with exit code"
    r"|Scheduler or DataParallelController \d+ terminated with) (-?\d{1,4})"
)
_CHILD_FAILED = re.compile(r"Received sigquit from a child process|SIGQUIT received")
_STOP = re.compile(r"SIGTERM received|INFO: +Shutting down")
_UNHEALTHY = re.compile(r"Health check failed\. Server couldn.t get a response")
_CLEAR = re.compile("Cache flushed successfully")
_FRAME = re.compile(r'File "[^"]*?(\w{1,60}\.py)", line (\d{1,6}), in ([\w<>]{1,80})')
_RAISED = re.compile(r"(?:^|\s)(?:[a-z_][\w.]*\.)?([A-Z]\w{0,60}(?:Error|Exception)|Exception)(?::|$)")
_OUT_OF_MEMORY = re.compile(
    r"(?:CUDA|HIP|NPU|Prefill|Decode) out of memory(?:\. Tried to allocate [\d.]{1,9} [KMG]iB)?"
    r"|Not enough memory|[Oo]ut of memory"
)
_ONE_END_S = 60  # Crashes and stops that follow each other this closely are one.
_NO_POOL = "Not enough memory"
_KNOWN_FAULT = re.compile(
    "an illegal memory access|device-side assert triggered|unspecified launch failure|uncorrectable ECC error"
    "|NCCL error|memory leak detected|Connection (?:closed|reset) by peer|Address already in use"
    "|No space left on device"
)


class Record(Struct, frozen=True):
    """One line about a server's life."""

    time: float
    writer: str
    rank: int | None


OnRecord = Callable[[Record], None]


class Start(Record, frozen=True):
    """The server was launched."""

    info: ServerInfo
    steps_per_line: int


class Limits(Record, frozen=True):
    """A scheduler has its KV pool."""

    capacity: int
    slots: int
    chunk_tokens: int  # Below 1, prompts are not cut into chunks.


class Retraction(Record, frozen=True):
    """Requests were put back in the queue. Every tensor-parallel rank writes this line."""

    requests: int
    tensor_rank: int


class Occurrence(Record, frozen=True):
    """Something that belongs on the timeline as it is."""

    kind: Literal["crash", "stall", "stop", "clear"]
    what: Message


class RequestLine(Record, frozen=True):
    """A request has arrived or ended. An export's lines have no time, and a garbled one has no record."""

    record: RequestRecord | None


class _TracebackLine(Struct, frozen=True):
    writer: str
    where: str = ""
    raised: str = ""
    fault: str = ""
    is_memory: bool = False


def extract_start(line: Line) -> Start | None:
    if line.time is None or not (found := line.search(_START)):
        return None
    fields: dict[str, object] = {}
    for quoted, bare, text in _SETTING.findall(line.text, found.end()):
        if not text or (name := quoted or bare) in fields:
            continue
        if text in _CONSTANTS:
            fields[name] = _CONSTANTS[text]
        elif text[0] in "'\"":
            fields[name] = text[1:-1]
        else:
            with suppress(msgspec.DecodeError):
                fields[name] = msgspec.json.decode(text)
    if unlogged := _UNLOGGED.search(line.text):
        fields[unlogged[1]] = re.findall("'([^']+)'", unlogged[2])
    steps = fields.get("decode_log_interval")
    info = decode_server_info(msgspec.json.encode(fields))
    return Start(line.time, writer_of(line.text), None, info, steps if isinstance(steps, int) else 40)


def _limits(line: Line) -> Limits | None:
    if line.time is None or not (found := line.search(_LIMITS)):
        return None
    chunk = re.search(r"chunked_prefill_size=(\d{1,9})", found[0])
    sizes = int(found[1]), int(found[2]), int(chunk[1]) if chunk else 0
    return Limits(line.time, writer_of(line.text), line.rank, *sizes)


def _retraction(line: Line) -> Retraction | None:
    if line.time is None or not (found := line.search(_RETRACTION)) or _LATER_STAGE.search(line.text):
        return None
    tensor = _TENSOR_RANK.search(line.text)
    return Retraction(
        line.time, writer_of(line.text), line.rank, int(found[1]), int(tensor[1]) if tensor else 0
    )


def _occurrence(line: Line) -> Occurrence | None:
    if (time := line.time) is None:
        return None
    writer = writer_of(line.text)
    if found := line.search(_EXCEPTION):
        return Occurrence(time, writer, line.rank, "crash", message("crash-exception", process=found[1]))
    if found := line.search(_WATCHDOG):
        # The rank that writes the line may only have waited for another, so it is not named.
        what = message("watchdog-soft" if found[2] else "crash-watchdog", seconds=float(found[1]))
        return Occurrence(time, writer, None, "stall" if found[2] else "crash", what)
    if found := line.search(_EXIT):
        what = message("crash-killed") if found[1] == "-9" else message("crash-exit", status=int(found[1]))
        return Occurrence(time, writer, None, "crash", what)
    if line.search(_CHILD_FAILED):
        return Occurrence(time, writer, None, "crash", message("crash-child"))
    if line.search(_STOP):
        return Occurrence(time, writer, None, "stop", message("stopped"))
    if line.search(_UNHEALTHY):
        return Occurrence(time, writer, None, "stall", message("health-check-failed"))
    if line.search(_CLEAR):
        return Occurrence(time, writer, line.rank, "clear", message("cache-cleared"))
    return None


def _request(line: Line) -> RequestLine | None:
    if not (found := line.search(RECORD_START)):
        return None
    return RequestLine(
        line.time or nan, writer_of(line.text), None, decode_record(line.text[found.start() :])
    )


def _traceback_line(line: Line) -> _TracebackLine | None:
    if found := line.search(_FRAME):
        return _TracebackLine(writer_of(line.text), where=f"{found[3]} ({found[1]}:{found[2]})")
    if not (found := line.search(_RAISED)) or line.text[: found.start()].rstrip().endswith(
        ("raise", "except")
    ):
        return None
    memory = _OUT_OF_MEMORY.search(line.text)
    fault = memory or _KNOWN_FAULT.search(line.text)
    return _TracebackLine(writer_of(line.text), "", found[1], fault[0] if fault else "", memory is not None)


_OCCURRENCE_WORDS: tuple[bytes, ...] = (
    b"hit an exception",
    b"watchdog t",
    b"Watchdog t",
    b"crashed with",
    b"terminated with",
    b"Received sigquit",
)
_OCCURRENCE_WORDS += (b"S(?:IGQUIT|IGTERM|hutting down)", b"Cache flushed", b"Health check failed")
EXTRACTORS = (
    Extractor(rb"server_args=", extract_start),
    Extractor(rb"max_total_num_tokens=", _limits),
    Extractor(rb"#retracted_reqs", _retraction),
    *(Extractor(word, _request) for word in (rb'"request(?:\.[rf]|_param)', b": obj=")),
    # A search for each word takes a fraction of the time of one search for any of them.
    *(Extractor(word, _occurrence) for word in _OCCURRENCE_WORDS),
    *(Extractor(word, _traceback_line) for word in (rb'File \\?"', b"E(?:rror|xception)")),
)


class Lifecycle:
    """Joins each crash to the end of its traceback, and tells each crash once, whatever follows from it."""

    def __init__(self) -> None:
        self._open: dict[str, Occurrence] = {}  # By writer, the crash whose traceback is being read.
        self._frames: dict[str, str] = {}  # The last frame so far.
        self._ended_at: dict[str, float] = {}
        # A launch fails with a plain traceback, which counts only if no KV pool follows it.
        self._launches: dict[str, Occurrence] = {}

    def add(self, records: Iterable[object]) -> Iterator[Record]:
        for record in records:
            if isinstance(record, _TracebackLine):
                yield from self._follow_traceback(record)
            elif isinstance(record, Occurrence) and record.kind in ("crash", "stop"):
                is_new = abs(record.time - self._ended_at.get(record.writer, 0)) > _ONE_END_S
                self._ended_at[record.writer] = record.time
                self._launches.pop(record.writer, None)
                if is_new and record.what.code == "crash-exception":
                    yield from self.finish(record.writer)
                    self._open[record.writer] = record
                elif is_new:
                    yield record
            elif isinstance(record, Start):
                yield from (*self.finish(record.writer), record)
                self._ended_at.pop(record.writer, None)
                what = message("crash-exception", process="launch")
                self._launches[record.writer] = Occurrence(record.time, record.writer, None, "crash", what)
            elif isinstance(record, Record):
                self._launches.pop(record.writer, None)
                yield record

    def finish(self, writer: str | None = None) -> list[Occurrence]:
        """The crashes whose tracebacks were cut off, and the launches that raised and never came up."""
        cut_off, launches = (
            [held.pop(name) for name in list(held) if writer in (None, name)]
            for held in (self._open, self._launches)
        )
        return cut_off + [each for each in launches if each.what.code != "crash-exception"]

    def _follow_traceback(self, line: _TracebackLine) -> Iterator[Occurrence]:
        if not line.raised:
            self._frames[line.writer] = line.where
            return
        where = self._frames.pop(line.writer, "")
        if crash := self._open.pop(line.writer, None):
            yield _with_cause(crash, line, where)
        elif where and (launch := self._launches.get(line.writer)):
            self._launches[line.writer] = _with_cause(launch, line, where)


def _with_cause(crash: Occurrence, line: _TracebackLine, where: str) -> Occurrence:
    raised = f"{line.raised} ({line.fault})" if line.fault else line.raised
    values = crash.what.values | {"raised": f"{raised} in {where}" if where else raised}
    code = "crash-no-pool" if line.fault == _NO_POOL else "crash-memory" if line.is_memory else "crash-raised"
    return replace(crash, what=Message(code, values))
