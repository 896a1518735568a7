"""Sums up who calls legacy routes, and which servers' callers could not be seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from msgspec.structs import replace

from sglscope.collectors.logs.files import Progress, by_server
from sglscope.collectors.logs.whole import ServerLog
from sglscope.common import clock, words
from sglscope.common.errors import InputError
from sglscope.common.times import Range, Span
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.deprecations.verdict import HOW_TO_SEE
from sglscope.deprecations.visibility import doubt_about
from sglscope.model.messages import message
from sglscope.model.records import Caller, TargetInfo, Visibility
from sglscope.sglang.logs.extractors import Call
from sglscope.storage.history import History


@dataclass
class CallerAudit:
    """The callers that a source shows, with remarks on what it does not show."""

    servers: list[str]
    span: Span | None  # None if no line of the logs has a time.
    rows: list[Caller] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    launches: list[TargetInfo] = field(default_factory=list)  # The servers whose launch flags are known.
    seen_s: dict[str, float] = field(default_factory=dict)  # For each server whose calls could all be seen.

    @property
    def unseen(self) -> list[str]:
        return [server for server in self.servers if server not in self.seen_s]


def audit_history(history: History, span: Span) -> CallerAudit:
    """A History counts calls from its start, so a range only leaves out the callers that ended before it."""
    targets = [info for info in history.targets(span.end) if info.state != "departed"]
    audit = CallerAudit([info.name for info in targets], span)
    audit.launches = [info for info in targets if info.flags is not None]
    for name in audit.servers:
        rows = history.table(Caller, name, span.end)
        audit.rows += [row for row in rows if (row.last_seen or inf) >= span.start or row.calls_before]
        seen = next(iter(history.table(Visibility, name, span.end)), Visibility(name))
        if times := [time for time in (seen.counted_since, seen.logged_since) if time is not None]:
            audit.seen_s[name] = max(0, span.end - max(min(times), span.start))
        else:
            audit.remarks.append(f"{name}: {seen.log_detail or HOW_TO_SEE}")
    return audit


def audit_logs(arguments: Sequence[str], settings: Settings, asked: Range, progress: Progress) -> CallerAudit:
    """Reads only the calls, which is several times as fast as opening the logs as a History."""
    names, logs, counters = AddressBook(settings.caller_names), {}, {}
    # What a range means depends on what the logs cover, so its calls are held until all have been read.
    held: dict[str, list[Call]] = {}
    for server, paths in by_server(arguments).items():
        counters[server] = CallCounter(server, settings.routes, names, clock.now())
        count = partial(counters[server].logged, backlog=True, now=0)
        on_calls = held.setdefault(server, []).extend if asked else count
        logs[server] = ServerLog(settings.routes, settings.log_zone, on_calls)
        logs[server].read(paths, progress)
    times = [time for log in logs.values() for span in log.evidence.spans for time in span]
    audit = CallerAudit(list(logs), Span(min(times), max(times)) if times else None)
    if asked:
        if audit.span is None:
            raise InputError("No line of these logs has a time, so --from and --to cannot choose among them.")
        start, end = audit.span = asked.within(audit.span)
        for server, calls in held.items():
            within = (call for call in calls if call.time is not None and start <= call.time <= end)
            counters[server].logged(within, backlog=True, now=0)
            if untimed := sum(call.time is None and not call.is_warning for call in calls):
                audit.remarks.append(f"{server}: left out {words.counted(untimed, 'call')} without a time.")
    for server, log in logs.items():
        counters[server].settle(inf)
        rows = [replace(row, calls_before=0) for row in counters[server].rows(log.release)]
        _add_log(audit, server, log, rows, settings, bool(asked))
    return audit


def _add_log(
    audit: CallerAudit, server: str, log: ServerLog, rows: list[Caller], settings: Settings, has_range: bool
) -> None:
    audit.rows += rows
    evidence, (start, end) = log.evidence, audit.span or (0, 0)
    overlaps = [min(last, end) - max(first, start) for first, last in evidence.spans]
    if log.garbled_lines:
        audit.remarks.append(f"{server}: {message('log-garbled', lines=log.garbled_lines)}")
    if not evidence.saw_access_line and not evidence.damaged_files:
        audit.remarks.append(f"{server}: {message('log-no-access-line')}")
    elif doubt := doubt_about([evidence], settings.routes, rows):
        audit.remarks.append(f"{server}: {doubt}")
    elif has_range and max(overlaps, default=-1) < 0:
        audit.remarks.append(f"{server}: its log has no access line in that range.")
    else:
        audit.seen_s[server] = sum(max(0, seconds) for seconds in overlaps)
    if evidence.start and (info := evidence.start.info).flags is not None:
        audit.launches.append(
            TargetInfo(server, "", version=log.release, flags=info.flags, possible_flags=info.possible_flags)
        )
