"""Chooses the records of a History that a snapshot holds: those of its end, and some earlier states."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil, inf
from typing import Any, Self

import msgspec
import numpy as np

from sglscope.common.times import Span
from sglscope.model.deployments import covered, deployments_of
from sglscope.model.records import TABLES, WHOLE_FLEET, Event, Finding, Row, TargetInfo
from sglscope.model.requests import Requests
from sglscope.storage import formats, tables
from sglscope.storage.detail import Detail
from sglscope.storage.findings import active_findings, findings_between, worst_moment
from sglscope.storage.history import History

RECORD_TYPES: dict[str, Any] = {formats.TARGETS_TABLE: TargetInfo, **TABLES}

_PAST_MOMENTS = 16  # At how many times in its range a snapshot holds the targets and the tables.
_MOST_TURNS = 500
_ROUND_S = 0.5  # A verdict is stored a moment after the event of its finding.
# After these events and so many seconds, a server's new settings are known.
_NEW_SETUP = {"settings": _ROUND_S, "restart": 10, "join": 10}
_STILL_NOW_S = 2.0  # A live clock has always moved on a little since the caller read it.


@dataclass(frozen=True)
class Excerpt:
    """A History's records for a range of time, as they stood at its end."""

    start: float
    end: float  # The range does not include it.
    now: float
    targets: list[TargetInfo]
    events: list[Event]
    rows: dict[type[Row], list[Row]]
    requests: Requests
    rank: int | None = None
    detail: Detail | None = None  # None keeps every sample.

    @property
    def names(self) -> list[str]:
        return [info.name for info in self.targets]

    def spans(self, target: str) -> list[Span]:
        """The spans in which it holds a target's raw samples."""
        start, end = self.start, self.end
        spans = self.detail.spans(target) if self.detail else [Span(start, end)]
        return [
            Span(max(first, start), min(last, end)) for first, last in spans if first < end and last > start
        ]

    @property
    def thinned_before(self) -> float:
        return self.spans(WHOLE_FLEET)[-1].start if self.detail else -inf

    @classmethod
    def of(
        cls,
        history: History,
        start: float,
        end: float,
        targets: Collection[str] | None,
        rank: int | None = None,
    ) -> Self:
        present = history.now()
        now = end
        if end >= present:
            now = max(present, round(present, 6))  # A sample of this moment was rounded likewise.
            end = tables.just_after(now)
        at = None if now >= present - (_STILL_NOW_S if history.origin.live else 0) else now
        infos = _with_deployments(history.subjects(at), targets)
        names = {info.name for info in infos}
        covers = partial(_covers, names, rank)
        rows = {kind: [row for row in history.table(kind, at=at) if covers(row)] for kind in TABLES.values()}
        if at is not None:
            rows[Finding] = list(filter(covers, active_findings(history, at)))
        earliest = (
            min([start, *(found.since for found in findings_between(history, start, now, known_at=now))]) - 1
        )
        events = [
            each
            for each in history.events(earliest, max(end, now + 1e-6))
            if covers(each) or each.target == WHOLE_FLEET
        ]
        requests = history.requests(start, end).of_targets(list(names))
        if rank is not None:
            requests = requests.where(requests["dp_rank"] == rank)
        return cls(start, end, now, infos, _events_for(events, start), rows, requests, rank)


def _with_deployments(subjects: list[TargetInfo], targets: Collection[str] | None) -> list[TargetInfo]:
    """The chosen servers, with each deployment that they make up in full and with its routers."""
    if targets is None:
        return subjects
    names = {
        *targets,
        *(name for each in covered(deployments_of(subjects), targets) for name in each.subjects),
    }
    return [info for info in subjects if info.name in names]


def _covers(targets: Collection[str], rank: int | None, record: Row | Event) -> bool:
    """Whether a record is about these targets, and about this rank or no rank in particular."""
    ranks = getattr(record, "dp_ranks", ()) or (getattr(record, "dp_rank", rank),)
    return record.target in targets and (rank is None or rank in ranks)


class PastState(msgspec.Struct):
    """One target's rows of one table, as they stood from `time` on."""

    time: float
    table: str
    target: str
    rows: list[dict[str, Any]]


def past_states(history: History, excerpt: Excerpt) -> Iterator[tuple[float, str, str, list[Any]]]:
    """The time, table, target and records of each state that differs from the one before."""
    before: dict[tuple[str, str], list[Any]] = {}
    for at, wanted in sorted(_moments(history, excerpt).items()):
        state: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for table in {table for table, _ in wanted}:
            if table == formats.TARGETS_TABLE:
                state |= {(table, info.name): [info] for info in history.subjects(at)}
                continue
            for row in history.table(TABLES[table], at=at):
                state[table, row.target] += [row] * _covers([row.target], excerpt.rank, row)
        for table, name in wanted:
            if (rows := state.get((table, name), [])) != before.get((table, name), []):
                before[table, name] = rows
                yield at, table, name, rows


def _moments(history: History, excerpt: Excerpt) -> dict[float, list[tuple[str, str]]]:
    """Which states to keep: all at a few times, and a server's verdict or settings when they change."""
    start, names = max(excerpt.start, history.start()), excerpt.names
    moments: dict[float, list[tuple[str, str]]] = defaultdict(list)
    for event in [each for each in excerpt.events if each.finding][-_MOST_TURNS:]:
        # Changes within one second share a time, since each time costs a read of the whole table.
        if start <= (at := ceil(event.time + _ROUND_S)) < excerpt.now:
            moments[at] += [("service", event.target), ("findings", event.target)]
    for event in [each for each in excerpt.events if each.kind in _NEW_SETUP][-_MOST_TURNS:]:
        if start <= (at := ceil(event.time + _NEW_SETUP[event.kind])) < excerpt.now:
            moments[at].append((formats.TARGETS_TABLE, event.target))
    times = np.linspace(start, excerpt.now, _PAST_MOMENTS, False).round(6).tolist()
    # The file opens on its worst moment, so the tables have to be those of that very time.
    if (worst := worst_moment(history, excerpt.start, excerpt.now, names)) and worst.time < excerpt.now:
        times.append(round(worst.time, 6))
    return moments | {at: list(product(RECORD_TYPES, names)) for at in times}


def _events_for(events: list[Event], start: float) -> list[Event]:
    """The events from `start` on, and the earlier ones of findings that lasted until then."""
    ends = {event.finding.identity: event.finding.until or inf for event in events if event.finding}
    return [
        each
        for each in events
        if each.time >= start or (each.finding and ends[each.finding.identity] >= start)
    ]
