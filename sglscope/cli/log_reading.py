"""Reads whole logs into caller rows, with a progress bar."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from sglscope.cli.printing import console
from sglscope.collectors.logs.extractors import LogDecoder
from sglscope.collectors.logs.follower import expand, read_log
from sglscope.collectors.logs.tails import KnownLogs, NewCallDecoder
from sglscope.common import words
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.model.messages import message
from sglscope.model.records import Caller

_ROTATION = re.compile(r"([-_.]\d[\d_-]*)?(\.gz)?$")


@dataclass
class Reading:
    """The callers that a set of logs shows, with remarks on what could not be read."""

    servers: int
    rows: list[Caller] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    blind: list[str] = field(default_factory=list)  # the servers whose logs have no access line
    times: list[float] = field(default_factory=list)

    @property
    def span(self) -> str:
        if not self.times:
            return "in these logs"
        first, last = min(self.times), max(self.times)
        return f"from {words.clock(first)} to {words.clock(last, first)} UTC"


def read_logs(arguments: Sequence[str], settings: Settings) -> Reading:
    servers, names = _by_server(arguments), AddressBook(settings.caller_names)
    paths = [path for files in servers.values() for path in files]
    size = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    reading, errors = Reading(len(servers)), console(stderr=True)
    columns = ("Reading", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=size)
        for server, files in servers.items():
            call_counter = CallCounter(server, settings.routes, names, time.time())
            known_logs, release = KnownLogs(settings.routes, settings.log_zone), None
            for path in sorted(files, key=_modified):  # so that the last release and status are the newest
                decoder = NewCallDecoder(path, known_logs)
                calls = read_log(path, decoder, lambda read: progress.advance(task, read))
                call_counter.logged(calls, backlog=True, now=0)
                release = decoder.release or release
                _note_contents(reading, path, decoder)
            reading.rows += [replace(row, calls_before=0) for row in call_counter.rows(release)]
            reading.blind += [] if known_logs.saw_access_line else [server]
    return reading


def _by_server(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Group the files by server. A log without `NAME=` is a server of its own, with its rotations."""
    files: dict[str, tuple[str | None, str]] = {}
    for argument in arguments:
        named = None if os.path.lexists(argument) else re.fullmatch(r"([^=/\\*]+)=(.+)", argument)
        for path in expand(named[2] if named else argument):
            files.setdefault(os.path.realpath(path), (named and named[1], path))
    unnamed = {path for name, path in files.values() if name is None}
    servers: dict[str, list[str]] = {}
    for name, path in files.values():
        current = _ROTATION.sub("", path, count=1)
        server = name or ("stdin" if path == "-" else current if current in unnamed else path)
        servers.setdefault(server, []).append(path)
    return servers


def _modified(path: str) -> float:
    try:
        return Path(path).stat().st_mtime
    except OSError:  # Reading the file will report the error.
        return 0


def _note_contents(reading: Reading, path: str, decoder: LogDecoder) -> None:
    reading.times += filter(None, (decoder.first_time, decoder.last_time))
    if decoder.buffer.damage:
        reading.remarks.append(f"{path} was read only in part: {decoder.buffer.damage}")
    if decoder.buffer.overlong_lines:
        reading.remarks.append(
            f"{path}: {words.counted(decoder.buffer.overlong_lines, 'overlong line')} cut short."
        )
    if not decoder.saw_access_line:
        warned = ", ".join(f"{count:,} of {route}" for route, count in decoder.warnings.items())
        hint = f"Its warnings tell of calls: {warned}." if warned else None
        reading.remarks.append(f"{path}: {message('log-no-access-line').followed_by(hint)}")
