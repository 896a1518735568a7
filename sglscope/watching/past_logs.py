"""Opens servers' logs as a History, with the findings that watching them would have given."""

import heapq
import os
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby, pairwise
from math import inf
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from sglscope.collectors.logs.files import Progress, by_server
from sglscope.collectors.logs.summary import Step, Summary
from sglscope.collectors.logs.whole import FullServerLog, latest_plausible_time
from sglscope.collectors.logs.writer import LogWriter
from sglscope.collectors.routers.logged import LoggedRouter
from sglscope.common import limits, words
from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.deployments import ROUTER_LABEL
from sglscope.model.messages import Message, message
from sglscope.model.records import LOG_SOURCE, TargetInfo, Visibility
from sglscope.model.requests import Requests
from sglscope.model.runs import NO_PLACE
from sglscope.sglang.logs.lifecycle import Limits, LoggedError, LoggedStack, Mark, Record, Retraction, Start
from sglscope.sglang.logs.routers import RouterLine
from sglscope.storage.memory import Store
from sglscope.storage.requests import RequestLog, thinned
from sglscope.watching.past_calls import PastCalls
from sglscope.watching.past_nodes import join_nodes
from sglscope.watching.replay import INTERVALS_S, MOST_MOMENTS, Replay, interval_for, most_moments

_LEAD_IN_S = 900  # The log is read from this long before the range, to learn what is usual.
_SILENCE_S = 90  # The rules judge the beginning of a silence for this long. The rest of it is a gap.
_CLOCKS_DIFFER_S = 900
_Entry = tuple[float, str, int, Record | Step]  # Its step of time, its server, its rank and itself.


def open_logs(
    arguments: Sequence[str],
    settings: Settings,
    start: float | None = None,
    end: float | None = None,
    on_progress: Progress = lambda _: None,
) -> Store:
    """Each argument is `[NAME=]PATH`, where the path may be a glob or `-`."""
    files = by_server(arguments)
    span = (start - _LEAD_IN_S if start else -inf, end or latest_plausible_time())
    logs, calls, requests = {}, {}, {}
    for name, paths in zip(_short_names(list(files)), files.values(), strict=True):
        calls[name] = PastCalls(settings, end)
        summary, kept = Summary(INTERVALS_S, MOST_MOMENTS), RequestLog()
        log = logs[name] = FullServerLog(
            settings.routes,
            settings.log_zone,
            calls[name].add,
            summary,
            kept.add,
            settings.client_header,
            span,
        )
        log.read(paths, on_progress)
        requests[name] = kept.read()
        _mark_requests(log, requests[name])
        if len(files) > 1:  # Each log may hold no more than its share until they are joined.
            requests[name] = thinned(
                requests[name], max(limits.SNAPSHOT_REQUESTS, limits.REQUESTS // len(files))
            )
        if not _servers_in(name, log) and not log.router_lines:
            raise InputError(_nothing_found(paths, log))
    servers = {name: _servers_in(name, log) for name, log in logs.items()}
    log_of = join_nodes(logs, servers)
    routers = {
        name + "-router" * (name in log_of): log.router_lines
        for name, log in logs.items()
        if log.router_lines
    }
    if (count := len(log_of) + len(routers)) > limits.TARGETS:
        raise InputError(f"The logs have {count:,} servers, which is over the limit of {limits.TARGETS:,}.")
    routed_s = max((lines[-1].time - lines[0].time for lines in routers.values()), default=0)
    for _ in range(2):  # The first round finds each log's interval, and the second applies the longest.
        interval_s = max(interval_for(routed_s, count), *(log.summary.interval_s for log in logs.values()))
        for log in logs.values():
            log.summary.merge(most_moments(count), interval_s)

    title = words.some_of([Path(path).name for path in files])
    replay = Replay(title, interval_s, settings)
    for name in logs:
        replay.store.add_requests(requests.pop(name).renamed("target", servers[name]))
    entries = [each for name, log in logs.items() for each in _entries(log, servers[name], span)]
    entries += [_router_entries(name, lines, interval_s, span[0]) for name, lines in routers.items()]
    ranks = Counter(
        server
        for server, _ in {
            (servers[name][each.writer], each.rank)
            for name, log in logs.items()
            for each in log.bulk.processes
        }
    )
    fleet = _LoggedFleet(replay, log_of, ranks, list(routers), settings, start)
    began = fleet.play(heapq.merge(*entries, key=itemgetter(0)))
    if not replay.store.subjects():
        raise InputError(_nothing_in_range(title, logs.values(), settings))
    for name, log in logs.items():
        if played := [server for server in began if log_of[server] is log]:
            calls[name].write(replay, log, played, began[played[0]])
    return replay.store


def _short_names(paths: list[str]) -> list[str]:
    """Each path's file name without its suffix, or with its folders where those tell servers apart."""
    bare = [path.removesuffix(".log").removesuffix(".out").removesuffix(".txt") for path in paths]
    bare = bare if len(set(bare)) == len(bare) else paths
    for names in ([Path(each).name for each in bare], [Path(each).absolute().parent.name for each in bare]):
        if len(set(names)) == len(names):
            return names
    shared = os.path.commonpath(list(map(os.path.abspath, bare)))
    return [os.path.relpath(each, shared) for each in bare]


def _mark_requests(log: FullServerLog, requests: Requests) -> None:
    """Make the log reach from its first request to its last, since it may have no other line."""
    for writer in set(requests["target"]):
        written = requests.of_targets([writer])
        last = written.ends.max()
        log.records[writer] += [Record(at, writer, None) for at in (written["time"][0] - 1, float(last))]


def _servers_in(name: str, log: FullServerLog) -> dict[str, str]:
    """The server of each writer. A log is that of one server, unless several writers run SGLang."""
    writers = {process.writer for process in log.bulk.processes}
    writers |= {writer for writer, records in log.records.items() if any(map(_is_of_sglang, records))}
    if not writers:  # A traceback may be all that was kept of a server.
        writers = {w for w, records in log.records.items() if any(map(_is_traceback, records))}
    if len(writers - {""}) < 2:
        return dict.fromkeys([*writers, *({""} & log.records.keys() if writers else ())], name)
    return {writer: writer.replace("pid=", f"{name}-").replace(", ip=", "@") or name for writer in writers}


def _is_of_sglang(record: Record) -> bool:
    """The other programs that write to a joined log have errors too."""
    return record.is_fatal if isinstance(record, LoggedError) else not isinstance(record, LoggedStack)


def _is_traceback(record: Record) -> bool:
    return isinstance(record, LoggedError) and record.is_traceback


def _entries(
    log: FullServerLog, servers: dict[str, str], span: tuple[float, float]
) -> list[Iterator[_Entry]]:
    interval_s, processes = log.summary.interval_s, list(log.bulk.processes)
    records_of = defaultdict[str, list[Record]](list)
    for writer, server in servers.items():
        records_of[server] += log.records.get(writer, ())
    entries: list[Iterator[_Entry]] = []
    for server, records in records_of.items():
        records = _within(_with_overlaps(sorted(records, key=attrgetter("time")), log), log.last_time, span)
        entries.append(iter([(each.time // interval_s, server, 0, each) for each in records]))
    steps = ((step, processes[int(step["process"])]) for step in log.summary.steps())
    return [
        *entries,
        ((step["step"], servers[by.writer], by.rank, step) for step, by in steps if not by.is_copy),
    ]


def _within(records: list[Record], last_time: float, span: tuple[float, float]) -> list[Record]:
    """The records of the range, with the launch that was running at its start and a record at its end."""
    start, end = span
    last_time = max([last_time, *(each.time for each in records[-1:] if each.time < latest_plausible_time())])
    before = [each for each in records if each.time < start and not isinstance(each, Retraction)]
    launches = [n for n, each in enumerate(before) if isinstance(each, Start) and not each.overlaps]
    kept = [each for each in before[max(launches, default=0) :] if _is_of_sglang(each)]
    kept += [each for each in records if start <= each.time < end]
    if last_time >= end:
        return [*kept, Record(end - 0.001, "", None)]
    return (
        [*kept, Mark(last_time, "", None, "end", NO_PLACE)] if last_time >= start and last_time > 0 else kept
    )


def _with_overlaps(records: list[Record], log: FullServerLog) -> list[Record]:
    """Mark each launch on another port during whose start batches ran, since those were not its own."""
    launches = [n for n, each in enumerate(records) if isinstance(each, Start)]
    batch_times: list[float] | None = None
    for earlier, later in pairwise(launches):
        first, second = cast(Start, records[earlier]), cast(Start, records[later])
        if second.is_beside(first):
            if batch_times is None:
                batch_times = sorted(step["time"] for step in log.summary.steps() if "answers" not in step)
            pool = next((each.time for each in records[later:] if isinstance(each, Limits)), second.time)
            overlaps = bisect_right(batch_times, second.time) < bisect_left(batch_times, pool)
            records[later] = replace(second, overlaps=overlaps)
    return records


def _router_entries(name: str, lines: list[RouterLine], interval_s: float, start: float) -> Iterator[_Entry]:
    """Its lines from before the range tell of its breakers and its workers."""
    ordered = sorted(lines, key=attrgetter("time"))
    return ((max(each.time, start) // interval_s, name, 0, each) for each in ordered)


@dataclass
class _LoggedFleet:
    """Writes the servers and routers of some logs, step by step. All servers are behind the routers."""

    replay: Replay
    log_of: dict[str, FullServerLog]
    logging_ranks: Mapping[str, int]
    router_names: list[str]
    settings: Settings
    start: float | None
    _servers: dict[str, LogWriter] = field(default_factory=dict)
    _routers: dict[str, LoggedRouter] = field(default_factory=dict)

    def play(self, entries: Iterator[_Entry]) -> dict[str, float]:
        """Returns the time at which each server first appeared."""
        replay, interval_s = self.replay, self.replay.store.origin.interval_s
        began: dict[str, float] = {}
        last = None
        for step, group in groupby(entries, key=itemgetter(0)):
            if last is not None:
                stop = min(step, last + 1 + _SILENCE_S // interval_s + 2)
                for each in range(int(last), int(stop)):
                    self._finish_step(each, is_last=each + 1 == stop < step)
            last, replay.now = step, (step + 1) * interval_s
            # A start in the middle of a step must come between the lines around it.
            for _, name, rank, entry in sorted(
                group, key=lambda e: e[3]["time"] if isinstance(e[3], dict) else e[3].time
            ):
                if isinstance(entry, RouterLine):
                    (self._routers.get(name) or self._add_router(name)).add(replay.now, entry)
                    continue
                if name not in began:
                    began[name], self._servers[name] = replay.now, self._new_server(name)
                if isinstance(entry, Record):
                    self._servers[name].add_record(entry)
                else:
                    self._servers[name].add_step(rank, entry)
        if last is not None:
            self._finish_step(last, is_last=True)
        return began

    def _finish_step(self, step: float, is_last: bool) -> None:
        interval_s = self.replay.store.origin.interval_s
        self.replay.now = now = (step + 1) * interval_s
        # The counts from before a range must not share a sample with those in it.
        ends_counts = is_last or (self.start is not None and step + 1 == self.start // interval_s)
        for server in self._servers.values():
            server.write(now, ends_counts)
        for router in self._routers.values():
            router.write(now, ends_counts)
        self.replay.judge(is_last)

    def _new_server(self, name: str) -> LogWriter:
        store, now, log = self.replay.store, self.replay.now, self.log_of[name]
        interval_s, has_answers = store.origin.interval_s, log.bulk.saw_access_line
        store.put_target(replace(_target(name, log), labels=self._labels))
        blind = Visibility(name, log_detail=message("log-no-access-line"))
        store.put_rows(Visibility, name, [Visibility(name, logged_since=now) if has_answers else blind])
        remark, steps_per_line = (
            _remark(log, now, interval_s, self.settings),
            log.summary.batches.steps_per_line,
        )
        return LogWriter(
            store, name, interval_s, remark, has_answers, steps_per_line, self.logging_ranks[name]
        )

    def _add_router(self, name: str) -> LoggedRouter:
        store = self.replay.store
        store.put_target(TargetInfo(name, "", self._labels, source=LOG_SOURCE, kind="router"))
        return self._routers.setdefault(name, LoggedRouter(store, name, store.origin.interval_s))

    @property
    def _labels(self) -> dict[str, str]:
        return {ROUTER_LABEL: self.router_names[0]} if self.router_names else {}


def _target(name: str, log: FullServerLog) -> TargetInfo:
    return TargetInfo(
        name,
        "",
        version=log.release,
        source=LOG_SOURCE,
        info_detail=message("log-no-start"),
        metrics_detail=message("log-no-metrics"),
        kv_detail=message("log-no-kv"),
    )


def _remark(log: FullServerLog, now: float, interval_s: float, settings: Settings) -> Message:
    zone = settings.log_zone or datetime.fromtimestamp(now).astimezone().tzname()
    damaged, backwards = log.evidence.damaged_files, log.runs_backwards_after
    remarks = [
        message("log-untimed")
        if log.is_dated_by_file
        else message("log-zone-assumed", zone=str(zone))
        if log.bulk.assumed_zone or not log.bulk.processes
        else None,
        message("log-steps", seconds=interval_s) if interval_s > 1 else None,
        message("log-garbled", lines=log.garbled_lines) if log.garbled_lines else None,
        message("log-damaged", files=damaged) if damaged else None,
        message("log-batches-folded", lines=log.bulk.folded_batches) if log.bulk.folded_batches else None,
        message("log-backwards", time=words.clock(backwards)) if backwards else None,
        message("log-future") if log.future_time else None,
        message("log-ahead") if log.last_time > time.time() + _CLOCKS_DIFFER_S else None,
    ]
    remark = None
    for each in reversed([message("from-log"), *filter(None, remarks)]):
        remark = each.followed_by(remark)
    assert remark
    return remark


def _nothing_in_range(title: str, logs: Iterable[FullServerLog], settings: Settings) -> str:
    if future := next((log.future_time for log in logs if log.future_time), None):
        return (
            f"{title} is dated {words.clock(future, zone=settings.log_zone or UTC)}, which is more than "
            "a year in the future. Check this machine's clock and the server's."
        )
    return f"{title} has no line of SGLang in that range of time."


def _nothing_found(paths: list[str], log: FullServerLog) -> str:
    name = "Standard input" if paths == ["-"] else words.some_of(paths)
    if log.evidence.damaged_files:
        return f"Cannot read {name}: its compressed data is cut short or corrupt."
    if log.bulk.garbled_lines:
        return (
            f"{name} has batch lines of SGLang, but none is whole and has its time, as in "
            f"[2026-01-05 10:00:04]."
        )
    return (
        f"{name} has no line of SGLang. Looked for: 'Prefill batch' and 'Decode batch' lines, "
        f"'server_args=', "
        "request records and access lines of generation routes, each with its time; tracebacks; "
        "and a router's lines. "
        "SGLang writes them to standard error and standard output, at --log-level info."
    )
