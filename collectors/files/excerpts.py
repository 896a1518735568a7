"""A History's records for a range of time, as they stood at its end."""

from collections.abc import Collection
from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np
from msgspec.structs import replace

from sglscope.collectors.files.layouts import just_after
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.series.history import History
from sglscope.collectors.series.records import TABLES, Event, Finding, Row, TargetInfo

_STILL_NOW_S = 2.0  # a live clock has always moved on a little since the caller read it

Identity = tuple[str, str, float]


def identity(finding: Finding) -> Identity:
    """What stays the same while a finding's words change."""
    return finding.target, finding.rule, finding.since


@dataclass(frozen=True)
class Excerpt:
    start: float
    end: float  # excluded
    now: float
    targets: list[TargetInfo]
    events: list[Event]
    tables: dict[type[Row], list[Row]]

    @classmethod
    def of(cls, history: History, start: float, end: float, targets: Collection[str] | None) -> Self:
        present = history.now()
        now = end
        if end >= present:
            now = max(present, round(present, 6))  # as a sample of this moment was rounded
            end = just_after(now)
        infos = [info for info in history.targets() if targets is None or info.name in targets]
        names = {info.name for info in infos}
        tables = {
            row_type: [row for row in history.table(row_type) if row.target in names]
            for row_type in TABLES.values()
        }
        events = [event for event in history.events() if event.target in names]
        open_now = [row for row in tables[Finding] if isinstance(row, Finding)]
        if now < present:
            lag_s = _STILL_NOW_S if history.origin.live else 0
            tables[Finding] = [*_in_force(events, open_now, now, present <= now + lag_s)]
        if now < present - _STILL_NOW_S:
            infos = [_as_it_was(history, info, events, now) for info in infos]
        return cls(start, end, now, infos, _events_for(events, start, end, now), tables)


def _in_force(events: list[Event], open_now: list[Finding], at: float, is_now: bool) -> list[Finding]:
    """Each in the last words that it had by then."""
    said = [(event.time <= at, event.finding) for event in events if event.finding]
    said += [(is_now, finding) for finding in open_now]
    words: dict[Identity, Finding] = {}
    ends: dict[Identity, float] = {}
    for in_time, finding in said:
        ends[identity(finding)] = finding.until or inf
        if in_time or identity(finding) not in words:
            words[identity(finding)] = finding
    return [replace(found, until=None) for key, found in words.items() if found.since <= at < ends[key]]


def _events_for(events: list[Event], start: float, end: float, now: float) -> list[Event]:
    """Those in the range, and those outside it that begin or end a finding in it."""
    ends = {identity(event.finding): event.finding.until or inf for event in events if event.finding}
    kept = []
    for event in events:
        until = ends[identity(event.finding)] if event.finding else None
        if start <= event.time < end or (until is not None and event.time < start <= until):
            kept.append(event)
        elif until is not None and event.time >= end and start <= until <= now:
            kept.append(replace(event, time=now))  # an end is noticed some time after it came
    return kept


def _as_it_was(history: History, info: TargetInfo, events: list[Event], at: float) -> TargetInfo:
    """Only the latest word on a target is kept, but its samples and events tell whether it answered."""
    info = replace(info, aggregate={}, last_reply=None if (info.last_reply or 0) > at else info.last_reply)
    sample = history.latest(info.name, LOADS, at)
    if sample is None:
        return info
    if not np.isnan(sample.values).all():
        detail = info.detail if info.state == "up" else None
        return replace(info, state="up", detail=detail, failed_polls=0, last_reply=sample.time)
    gaps = [e.message for e in events if e.target == info.name and e.kind == "gap" and e.time <= at]
    if not gaps or gaps[-1] == info.detail:
        return info
    return replace(info, state="unreachable", detail=gaps[-1], failed_polls=max(1, info.failed_polls))
