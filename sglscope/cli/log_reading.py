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
from sglscope.collectors import words
from sglscope.collectors.legacy.addresses import AddressBook
from sglscope.collectors.legacy.ledger import Ledger
from sglscope.collectors.protocol.access_log import LogDecoder
from sglscope.collectors.series.records import Caller
from sglscope.collectors.settings import Settings
from sglscope.collectors.sources.logs import NO_ACCESS_LINE, expand, read_log


@dataclass
class Reading:
    rows: list[Caller] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    saw_access_line: bool = False
    times: list[float] = field(default_factory=list)

    @property
    def span(self) -> str:
        if not self.times:
            return "in these logs"
        first, last = min(self.times), max(self.times)
        return f"from {words.clock(first)} to {words.clock(last, first)} UTC"


def read_logs(arguments: Sequence[str], settings: Settings) -> Reading:
    servers = _by_server(arguments)
    paths = [path for files in servers.values() for path in files]
    size = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    reading, errors = Reading(), console(stderr=True)
    columns = ("Reading", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=size)
        for server, files in servers.items():
            ledger = Ledger(server, settings.routes, AddressBook(settings.caller_names), time.time())
            release = None
            for path in files:
                decoder = LogDecoder(settings.routes, settings.log_zone)
                calls = read_log(path, decoder, lambda read: progress.advance(task, read))
                ledger.logged(calls, backlog=True, now=0)
                release = decoder.release or release
                _take_stock(reading, path, decoder)
            reading.rows += [replace(row, calls_before=0) for row in ledger.rows(release)]
    return reading


def _by_server(arguments: Sequence[str]) -> dict[str, list[str]]:
    """A log with no name in front is a server of its own. A file counts once, however often named."""
    servers: dict[str, list[str]] = {}
    seen = set()
    for argument in arguments:
        named = None if os.path.lexists(argument) else re.fullmatch(r"([^=/\\*]+)=(.+)", argument)
        for path in expand(named[2] if named else argument):
            if (real := Path(path).resolve()) not in seen:
                seen.add(real)
                servers.setdefault(named[1] if named else "stdin" if path == "-" else path, []).append(path)
    return servers


def _take_stock(reading: Reading, path: str, decoder: LogDecoder) -> None:
    reading.saw_access_line |= decoder.saw_access_line
    reading.times += filter(None, (decoder.first_time, decoder.last_time))
    if decoder.damage:
        reading.remarks.append(f"{path} was read only in part: {decoder.damage}")
    if decoder.overlong_lines:
        reading.remarks.append(f"{path}: {words.count(decoder.overlong_lines, 'overlong line')} cut short.")
    if not decoder.saw_access_line:
        warned = ", ".join(f"{count:,} of {route}" for route, count in decoder.warnings.items())
        reading.remarks.append(
            f"{path}: {NO_ACCESS_LINE}" + (f" Its warnings tell of calls: {warned}." if warned else "")
        )
