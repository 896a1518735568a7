"""Reads back what the rules found. Nothing is derived again, so a file shows what was found at the time."""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sglscope.model.catalog import LOADS
from sglscope.model.incidents import urgency
from sglscope.model.records import Finding
from sglscope.model.samples import Series
from sglscope.storage.history import History, Steps

_MOST_COMPARED = 16  # Of equally severe findings, so many of the longest are searched for their queues.


def active_findings(history: History, at: float | None = None) -> list[Finding]:
    """Those that are open now, or that the live page showed at an earlier time. The worst comes first."""
    if at is None or at >= history.now():
        return sorted(history.table(Finding), key=urgency)
    return sorted((each for each in findings_between(history, at, at, at) if each.until is None), key=urgency)


def findings_between(
    history: History, start: float = -inf, end: float = inf, known_at: float = inf
) -> list[Finding]:
    """Each finding that overlaps the range, by onset, as it was last described by the time `known_at`.

    A finding is dated back to its onset, and so is its end, but neither is known until some seconds later.
    """
    if known_at >= history.now():
        # One that began earlier has either ended since, or is still in the table.
        recorded = [event.finding for event in history.events(start - 1) if event.finding]
        known = {found.identity: found for found in recorded + history.table(Finding)}
    else:
        known = _known_at(history, known_at)
    overlapping = [found for found in known.values() if found.since <= end and (found.until or inf) >= start]
    return sorted(overlapping, key=lambda finding: finding.since)


def worst_findings(history: History, start: float, end: float) -> list[Finding]:
    """The findings of a range. One that is still open, but has eased, is given as it was at its worst."""
    worst = {found.identity: found for found in findings_between(history, start, end, known_at=end)}
    still_open = {identity for identity, found in worst.items() if found.until is None}
    for event in history.events(start, end + 1e-6) if still_open else ():
        if (said := event.finding) and said.identity in still_open:
            last = worst[said.identity]
            if urgency(said)[0] < urgency(last)[0] and (said.until or inf) >= start:
                is_larger = (said.evidence.get("harm_size") or inf) > (last.evidence.get("harm_size") or 0)
                words = replace(said, until=None, ending=None, incident=last.incident) if is_larger else last
                worst[said.identity] = replace(words, severity=said.severity)
    return list(worst.values())


def _known_at(history: History, at: float) -> dict[tuple[str, str, float], Finding]:
    known = {each.finding.identity: each.finding for each in history.events(end=at + 1e-6) if each.finding}
    later = {each.finding.identity for each in history.events(at + 1e-6) if each.finding}
    for row in history.table(Finding, at=at):
        # The table has the fresher words, unless a file keeps it only for some moments.
        if said := known.get(row.identity):
            is_fresh = said.until is None and (said.severity, said.dp_ranks) == (row.severity, row.dp_ranks)
        else:  # Its onset may have expired.
            is_fresh = row.since <= at and (row.identity not in later or row.since < history.start())
        if is_fresh:
            known[row.identity] = replace(row, until=None)
    return known


class Moment(NamedTuple):
    """A time, and the finding that makes it the worst."""

    time: float
    finding: Finding


def worst_moment(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    dp_rank: int | None = None,
) -> Moment | None:
    """When the worst finding of a range was at its worst. None if nothing troubled the servers in it.

    The worst finding is the most severe, then one that harmed users, then by its length times its longest
    queue. Its moment is that of this queue, and `end` if it lasts until then and was never worse.
    """
    start, end = max(start, history.start()), min(end, history.now())
    spells = [
        (max(first, start), min(last, end), found)
        for first, last, found in _spells(history, start, end)
        if first <= end and last > start and (targets is None or found.target in targets)
        if found.is_trouble and (dp_rank is None or not found.dp_ranks or dp_rank in found.dp_ranks)
    ]
    if not spells:
        return None
    grade = min(urgency(found)[:2] for _, _, found in spells)
    spells = sorted((each for each in spells if urgency(each[2])[:2] == grade), key=lambda e: e[0] - e[1])
    weighed = []
    for first, last, found in spells[:_MOST_COMPARED]:
        lasts = last == end and (found.until or inf) > end
        peak = _longest_queue(history, found.target, first, last)
        time, queue = peak or (end if lasts else (first + last) / 2, 0)
        is_at_end = lasts and end - time <= 2 * max(history.origin.interval_s, 1)
        weighed.append(((last - first) * (1 + queue), Moment(end if is_at_end else round(time, 6), found)))
    return max(weighed, key=lambda each: each[0])[1]


def _spells(history: History, start: float, end: float) -> list[tuple[float, float, Finding]]:
    """The times for which each finding was reported with one severity and harm, and its last words."""
    changes: dict[tuple[str, str, float], list[tuple[float, Finding]]] = {}
    in_range = findings_between(history, start, end, known_at=end)
    for event in history.events(min((found.since for found in in_range), default=end) - 1, end + 1e-6):
        if said := event.finding:
            earlier = changes.setdefault(said.identity, [])
            time, last = earlier[-1] if earlier else (-inf, None)
            if said.until is not None:
                # A short finding may be reported only after the time to which its end is dated back.
                earlier.append((max(said.until, time + 1e-3), said))
            elif last is None or last.until is not None or urgency(last) != urgency(said):
                # It is counted from when it was seen, since the verdict before then did not show it.
                earlier.append((event.time, said))
    spells = []
    for found in in_range:
        steps = changes.get(found.identity, [])
        if all(said.until is not None for _, said in steps):
            steps = [(found.since, replace(found, until=None)), *steps]
        for (first, said), until in zip(steps, [*(time for time, _ in steps[1:]), inf], strict=True):
            if said.until is None:
                spells.append((first, until, replace(found, severity=said.severity, impact=said.impact)))
    return spells


def _longest_queue(history: History, target: str, start: float, end: float) -> tuple[float, float] | None:
    """The last time at which a server's longest queue was at its peak, and that peak; None if none waited."""
    metric, steps = ("num_waiting_reqs",), Steps.covering(start, end, history.origin.interval_s)
    if steps.seconds < 60 and len(raw := history.series(target, metric, start, end)):
        return _last_peak(raw)
    # The samples of a long range are too many to read, or have expired, so its steps are searched first.
    keys = {target: history.keys(target, LOADS, start, end)}
    if (peak := _last_peak(history.fleet_series(metric, steps, keys))) is None:
        return None
    first = max(start, peak[0])
    return _last_peak(history.series(target, metric, first, min(end, peak[0] + steps.seconds))) or (
        first,
        peak[1],
    )


def _last_peak(series: Series) -> tuple[float, float] | None:
    queues = np.nan_to_num(series.values[0]).max(axis=1, initial=0)
    if not queues.any():
        return None
    return float(series.times[np.flatnonzero(queues == queues.max())[-1]]), float(queues.max())
