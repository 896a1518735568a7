"""Extracts the lines of a log that mark a server's life: its starts and their stages, stalls and stops.

These lines can hold keys and prompts. So only allowed settings and numbers are taken from them, and nothing
is evaluated.
"""

import re
from collections.abc import Callable
from functools import partial
from math import nan

import msgspec
from msgspec import UNSET, Struct

from sglscope.model.runs import Failure, LogPlace
from sglscope.sglang.logs.reader import MAX_PREFIX_CHARS, Extractor, Line, writer_of
from sglscope.sglang.logs.stacks import Stack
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
_SECRET_FIELDS = ("api_key", "admin_api_key", "ssl_keyfile_password")
# For each kind of mark, a word that finds its lines quickly, and the message itself.
_MARKS = (
    ("process-group", b"Init ", r"Init (?:torch distributed|parallel) begin"),
    ("connected", b"Init ", r"Init (?:torch distributed|parallel) ends"),
    ("weights", b"Load weight", r"Load weight begin"),
    ("weights-loaded", b"Load weight", r"Load weight end"),
    ("graphs", b"Memory pool end", r"Memory pool end"),
    ("graphs", b"Capture ", r"Capture [\w ]{1,40} (?:begin|end)"),
    ("warm-up", b"Uvicorn running", r"INFO: +Uvicorn running on"),
    ("serving", b"fired up", r"The server is fired up"),
    ("serving", b"Dummy health", r"Dummy health check server (?:started|scheduled)"),
    ("compiling", b"JIT", r"(?:Entering|Try) DeepGEMM JIT|DeepGEMM JIT Compiling|(?:Loading|Building) JIT"),
    ("soft-watchdog", b"atchdog ", r"(?:Scheduler|DetokenizerManager) watchdog timeout \D+(\d{1,9}).*=True"),
    ("health-check-failed", b"ailed", r"Health check failed\. Server couldn.t get a(?:.*time: ([\d:]{8}))?"),
    ("stop", b"SIGTERM", r"SIGTERM received"),
    ("stop", b"Shutting down", r"INFO: +Shutting down"),
    ("clear", b"Cache flushed", r"Cache flushed successfully"),
    ("dump", b"crash to", r"Dumped \d+ finished and \d+ unfinished requests before crash to (\S{1,300})$"),
)
_BATCH = re.compile(r"(Prefill|Decode) batch")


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
    place: LogPlace
    port: object
    node: object
    secrets: tuple[str, ...]  # The keys among its arguments, which have to be masked wherever they recur.
    rendezvous: object = None  # The address that the nodes of one server share.
    overlaps: bool = False  # Whether the log shows that the server launched before it went on serving.

    def is_beside(self, other: "Start") -> bool:
        """Whether both could run at the same time."""
        return (self.port, self.node) != (other.port, other.node)


class Limits(Record, frozen=True):
    """A scheduler has its KV pool."""

    capacity: int
    slots: int
    chunk_tokens: int  # Below 1, prompts are not cut into chunks.
    place: LogPlace


class Retraction(Record, frozen=True):
    """Requests were put back in the queue. Every tensor-parallel rank writes this line."""

    requests: int
    tensor_rank: int


class Mark(Record, frozen=True):
    """A line of one of the kinds in _MARKS, a batch line (prefill or decode), or the log's end (end)."""

    kind: str
    place: LogPlace
    value: str = ""


class LoggedError(Record, frozen=True):
    """An error, with the failure that it would be if it turned out to be the cause of an end."""

    failure: Failure
    weight: int
    source: str | int  # It is the same for all errors that one place in the code logs.
    is_fatal: bool
    is_traceback: bool
    is_of_start: bool  # Whether its frames show that no request was being handled.
    follows_error: bool  # Whether it could be part of the message of the error before it.

    @property
    def place(self) -> LogPlace:
        return self.failure.log


class LoggedStack(Record, frozen=True):
    """A stack that py-spy or the fault handler wrote."""

    stack: Stack
    place: LogPlace


class RequestLine(Record, frozen=True):
    """A request has arrived or ended. An export's lines have no time, and a garbled one has no record."""

    record: RequestRecord | None


def extract_start(line: Line) -> Start | None:
    if line.time is None or not (found := line.search(_START)):
        return None
    fields: dict[str, object] = {}
    for quoted, bare, text in _SETTING.findall(line.text, found.end()):
        if text and (name := quoted or bare) not in fields and (value := _value_of(text)) is not UNSET:
            fields[name] = value
    if unlogged := _UNLOGGED.search(line.text):
        fields[unlogged[1]] = re.findall("'([^']+)'", unlogged[2])
    steps = fields.get("decode_log_interval")
    info = decode_server_info(msgspec.json.encode(fields))
    secrets = tuple(each for each in map(fields.get, _SECRET_FIELDS) if isinstance(each, str) and each)
    return Start(
        line.time,
        writer_of(line.text[:MAX_PREFIX_CHARS]),
        None,
        info,
        steps if isinstance(steps, int) else 40,
        line.place,
        port=fields.get("port"),
        node=fields.get("node_rank"),
        secrets=secrets,
        rendezvous=fields.get("dist_init_addr"),
    )


def _value_of(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text[0] in "'\"":
        return text[1:-1]
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return UNSET


def _limits(line: Line) -> Limits | None:
    if line.time is None or not (found := line.search(_LIMITS)):
        return None
    chunk = re.search(r"chunked_prefill_size=(\d{1,9})", found[0])
    sizes = int(found[1]), int(found[2]), int(chunk[1]) if chunk else 0
    return Limits(line.time, writer_of(line.text), line.rank, *sizes, line.place)


def _retraction(line: Line) -> Retraction | None:
    if line.time is None or not (found := line.search(_RETRACTION)) or _LATER_STAGE.search(line.text):
        return None
    tensor = _TENSOR_RANK.search(line.text)
    return Retraction(
        line.time, writer_of(line.text), line.rank, int(found[1]), int(tensor[1]) if tensor else 0
    )


def _mark(kind: str, pattern: re.Pattern[str], line: Line) -> Mark | None:
    if line.time is None or not (found := line.search(pattern)):
        return None
    return Mark(
        line.time, writer_of(line.text), line.rank, kind, line.place, found[1] if found.lastindex else ""
    )


def _batch(line: Line) -> Mark | None:
    if line.time is None or not (found := line.search(_BATCH)):
        return None
    return Mark(line.time, writer_of(line.text), line.rank, found[1].lower(), line.place)


def _request(line: Line) -> RequestLine | None:
    if not (found := line.search(RECORD_START)):
        return None
    return RequestLine(
        line.time or nan, writer_of(line.text), None, decode_record(line.text[found.start() :])
    )


EXTRACTORS = (
    Extractor(rb"server_args=", extract_start, is_long=True),
    Extractor(rb"max_total_num_tokens=", _limits),
    Extractor(rb"#retracted_reqs", _retraction),
    *(Extractor(word, _request) for word in (rb'"request(?:\.[rf]|_param)', b": obj=")),
    # A search for each word takes a fraction of the time of one search for any of them.
    *(Extractor(word, partial(_mark, kind, re.compile(pattern))) for kind, word, pattern in _MARKS),
)
# For a reader that does not read batches in bulk, this tells that a server is still at work.
BATCHES = Extractor(rb" batch[.,]", _batch, ends_only=True)
