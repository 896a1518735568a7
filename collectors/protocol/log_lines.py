"""What one line of a log says: a request as uvicorn or nginx records it, or one of SGLang's notices.

Docker, Kubernetes, compose, journald, Ray, Slurm and progress bars all put text before a line. Any such
text is accepted, unless it shows that the rest is being quoted by another message, such as a logged prompt.
"""

import re
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from sglscope.collectors.protocol.log_records import unwrap_json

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
    """Usually one entry or none, but carriage returns can put several on a line."""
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
