"""Opens servers' logs as a History, with the findings that watching them would have given."""

import heapq
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from math import inf
from operator import itemgetter
from pathlib import Path

from sglscope.collectors.logs.files import Progress, by_server
from sglscope.collectors.logs.summary import Step, Summary
from sglscope.collectors.logs.whole import FullServerLog, latest_plausible_time
from sglscope.collectors.logs.writer import LogWriter
from sglscope.common import limits, words
from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.messages import Message, message
from sglscope.model.records import LOG_SOURCE, TargetInfo, Visibility
from sglscope.model.requests import Requests
from sglscope.sglang.logs.lifecycle import Limits, Record, Start
from sglscope.storage.memory import Store
from sglscope.storage.requests import RequestLog, thinned
from sglscope.watching.past_calls import PastCalls
from sglscope.watching.replay import INTERVALS_S, MOST_MOMENTS, Replay, most_moments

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
        if not (log.bulk.processes or log.records):
            raise InputError(_nothing_found(paths, log))
    servers = {name: _servers_in(name, log) for name, log in logs.items()}
    if (count := sum(len(set(each.values())) for each in servers.values())) > limits.TARGETS:
        raise InputError(f"The logs have {count:,} servers, which is over the limit of {limits.TARGETS:,}.")
    for _ in range(2):  # The second round brings all logs to the longest interval of the first.
        interval_s = max(log.summary.interval_s for log in logs.values())
        for log in logs.values():
            log.summary.merge(most_moments(count), interval_s)

    title = words.some_of([Path(path).name for path in files])
    replay = Replay(title, interval_s, settings)
    for name in logs:
        replay.store.add_requests(requests.pop(name).renamed("target", servers[name]))
    entries = [each for name, log in logs.items() for each in _entries(log, servers[name], span)]
    log_of = {server: logs[name] for name, each in servers.items() for server in each.values()}
    began = _play(replay, heapq.merge(*entries, key=itemgetter(0)), log_of, settings, start)
    if not replay.store.targets():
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
    """The server of each writer. A log is that of one server, unless several writers ran batches."""
    writers = {process.writer for process in log.bulk.processes} | log.records.keys()
    named = sorted(writers - {""})
    if len(named) < 2:
        return dict.fromkeys(writers, name)
    return {writer: writer.replace("pid=", f"{name}-").replace(", ip=", "@") or name for writer in writers}


def _entries(
    log: FullServerLog, servers: dict[str, str], span: tuple[float, float]
) -> list[Iterator[_Entry]]:
    interval_s, processes = log.summary.interval_s, list(log.bulk.processes)
    records = sorted((each for listed in log.records.values() for each in listed), key=lambda each: each.time)
    # The settings and limits from before the range still hold in it.
    records = [
        r for r in records if r.time < span[1] and (r.time >= span[0] or isinstance(r, Start | Limits))
    ]
    if log.last_time > -inf and log.last_time >= max([span[0], *(each.time for each in records[-1:])]):
        records.append(Record(log.last_time, next(iter(servers)), None))
    steps = ((step, processes[int(step["process"])]) for step in log.summary.steps())
    return [
        ((each.time // interval_s, servers[each.writer], 0, each) for each in records),
        ((step["step"], servers[by.writer], by.rank, step) for step, by in steps if not by.is_copy),
    ]


def _play(
    replay: Replay,
    entries: Iterator[_Entry],
    log_of: dict[str, FullServerLog],
    settings: Settings,
    start: float | None,
) -> dict[str, float]:
    """Returns the time at which each server first appeared."""
    store, interval_s = replay.store, replay.store.origin.interval_s
    writers: dict[str, LogWriter] = {}
    began: dict[str, float] = {}

    def finish_step(step: float, is_last: bool) -> None:
        replay.now = (step + 1) * interval_s
        for writer in writers.values():
            # The counts from before a range must not share a sample with those in it.
            writer.write(replay.now, is_last or (start is not None and step + 1 == start // interval_s))
        replay.judge(is_last)

    last = None
    for step, group in groupby(entries, key=itemgetter(0)):
        if last is not None:
            stop = min(step, last + 1 + _SILENCE_S // interval_s + 2)
            for each in range(int(last), int(stop)):
                finish_step(each, is_last=each + 1 == stop < step)
        last, replay.now = step, (step + 1) * interval_s
        # A start in the middle of a step must come between the lines around it.
        for _, name, rank, entry in sorted(
            group, key=lambda e: e[3]["time"] if isinstance(e[3], dict) else e[3].time
        ):
            if name not in writers:
                log, began[name] = log_of[name], replay.now
                store.put_target(_target(name, log))
                blind = Visibility(name, log_detail=message("log-no-access-line"))
                seen = Visibility(name, logged_since=replay.now) if log.bulk.saw_access_line else blind
                store.put_rows(Visibility, name, [seen])
                remark = _remark(log, replay.now, interval_s, settings)
                ranks = len({each.rank for each in log.bulk.processes})
                writers[name] = LogWriter(
                    store,
                    name,
                    interval_s,
                    remark,
                    log.bulk.saw_access_line,
                    log.summary.batches.steps_per_line,
                    ranks,
                )
            if isinstance(entry, Record):
                writers[name].add_record(entry)
            else:
                writers[name].add_step(rank, entry)
    if last is not None:
        finish_step(last, is_last=True)
    return began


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
        message("log-zone-assumed", zone=str(zone))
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
        "crashes, request records, and access lines of generation routes, each with its time. "
        "SGLang writes them to standard error and standard output, at --log-level info."
    )
