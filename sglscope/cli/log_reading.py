"""Reads whole logs into caller rows, with a progress bar."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from math import inf
from pathlib import Path

from msgspec.structs import replace

from sglscope.cli.sources import progress_bar
from sglscope.collectors.logs.evidence import LogEvidence
from sglscope.collectors.logs.files import by_server, read_log
from sglscope.collectors.logs.tails import KnownLogs, NewCallDecoder
from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import Range, Span
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.deprecations.visibility import doubt_about
from sglscope.model.messages import message
from sglscope.model.records import Caller, TargetInfo
from sglscope.sglang.logs.extractors import Call, LogDecoder


@dataclass
class Reading:
    """The callers that a set of logs shows, with remarks on what could not be read."""

    servers: int
    zone: tzinfo
    rows: list[Caller] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    blind: list[str] = field(default_factory=list)  # the servers whose logs may lack calls
    launches: list[TargetInfo] = field(default_factory=list)  # from each server's latest start line
    spans: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # when each log was alive
    times: list[float] = field(default_factory=list)

    @property
    def span(self) -> str:
        if not self.times:
            return "in these logs"
        return f"from {Span(min(self.times), max(self.times)).in_words(self.zone)}"

    @property
    def alive_s(self) -> float:
        """For how long the log was alive, of the server for which that is shortest."""
        first, last = min(self.times, default=0), max(self.times, default=0)
        seen = (spans for server, spans in self.spans.items() if server not in self.blind)
        return min(
            (sum(max(0, min(end, last) - max(start, first)) for start, end in spans) for spans in seen),
            default=0,
        )


def read_logs(arguments: Sequence[str], settings: Settings, asked: Range) -> Reading:
    servers, names = by_server(arguments), AddressBook(settings.caller_names)
    paths = [path for files in servers.values() for path in files]
    reading = Reading(len(servers), asked.zone)
    counters = {server: CallCounter(server, settings.routes, names, time.time()) for server in servers}
    releases, evidence = dict.fromkeys(servers), {server: LogEvidence() for server in servers}
    # What a range means depends on what the logs cover, so its calls are held until all have been read.
    held: dict[str, list[Call]] = {server: [] for server in servers}
    size = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    with progress_bar("bytes", size) as on_progress:
        for server, files in servers.items():
            known_logs, is_whole = KnownLogs(settings.routes, settings.log_zone, evidence[server]), True
            for path in sorted(files, key=_modified):  # so that the last release and status are the newest
                decoder = NewCallDecoder(path, known_logs)
                calls = read_log(path, decoder, on_progress)
                if asked:
                    held[server] += calls
                else:
                    counters[server].logged(calls, backlog=True, now=0)
                releases[server] = decoder.release or releases[server]
                _note_contents(reading, path, decoder)
                is_whole &= not decoder.buffer.damage
            reading.blind += [] if known_logs.saw_access_line and is_whole else [server]
    if asked:
        _count_within(asked, held, counters, reading)
    for server, counter in counters.items():
        counter.settle(inf)
        rows, log = counter.rows(releases[server]), evidence[server]
        reading.rows += [replace(row, calls_before=0) for row in rows]
        reading.spans[server] = list(log.spans)
        if server not in reading.blind and (doubt := doubt_about([log], settings.routes, rows)):
            reading.blind.append(server)
            reading.remarks.append(f"{server}: {doubt}")
        if asked and server not in reading.blind and not _overlaps(log.spans, *reading.times):
            reading.blind.append(server)
            reading.remarks.append(f"{server}: its log has no access line in that range.")
        if log.start and (info := log.start.info).flags is not None:
            launch = TargetInfo(
                server, "", version=releases[server], flags=info.flags, possible_flags=info.possible_flags
            )
            reading.launches.append(launch)
    return reading


def _count_within(
    asked: Range, held: dict[str, list[Call]], counters: dict[str, CallCounter], reading: Reading
) -> None:
    if not reading.times:
        raise InputError("No line of these logs has a time, so --from and --to cannot choose among them.")
    start, end = reading.times = list(asked.within(Span(min(reading.times), max(reading.times))))
    for server, calls in held.items():
        within = (call for call in calls if call.time is not None and start <= call.time <= end)
        counters[server].logged(within, backlog=True, now=0)
        if untimed := sum(call.time is None and not call.is_warning for call in calls):
            reading.remarks.append(f"{server}: left out {words.counted(untimed, 'call')} without a time.")


def _overlaps(spans: list[tuple[float, float]], start: float, end: float) -> bool:
    return any(first <= end and start <= last for first, last in spans)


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
