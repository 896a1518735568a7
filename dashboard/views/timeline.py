"""Lists the incidents and events of a window, for the Overview's timeline."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sglscope.common.words import counted, duration, some_of
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import WORST
from sglscope.model.incidents import Incident, incidents_of
from sglscope.model.records import Event
from sglscope.notify.silences import SILENCE
from sglscope.storage.notes import NOTE

_FLAP_S = 120  # Outages that follow each other this closely share a row.
_MANY = 3
_FOLDED = (("gap", "recovery"), ("restart",), ("start",), ("ready",), ("stop",), ("stall",), ("clear",))
_ENDINGS = {
    "cleared": "cleared after",
    "replaced": "replaced after",
    "restarted": "restarted after",
    "unseen": "lost from view after",
}


class Entry(NamedTuple):
    """A row of the timeline."""

    time: float
    tone: str
    kind: str
    text: str
    more: str = ""
    outcome: str = ""
    query: str = ""  # What a viewer chooses to see what moved in it.


def timeline(scope: Scope) -> list[Entry]:
    """Newest first."""
    entries = [*map(_entry, incidents_of(scope.past_findings)), *_event_entries(scope.events)]
    return sorted(entries, key=lambda entry: -entry.time)


def _entry(incident: Incident) -> Entry:
    found, until = incident.worst, incident.until
    symptoms = [part.worst.rule for part in incident.by_rule[1:]]
    more = [incident.details] * bool(incident.details) + [found.remedy] * bool(until)
    more += [f"Also found: {some_of(symptoms)}."] * bool(symptoms)
    last = max(incident.findings, key=lambda each: each.until or 0)
    ending = _ENDINGS.get(last.ending or "", "ended after")
    outcome = f"{ending} {duration(round(until - incident.since))}" if until else "ongoing"
    # An `info` finding or a deprecation gets no link, since no series would explain it.
    query = f"start={incident.since}&end={until or 'now'}&at={WORST}&moved=1" * found.is_trouble
    return Entry(incident.since, found.severity, found.rule, incident.summary, " ".join(more), outcome, query)


def _event_entries(events: list[Event]) -> Iterator[Entry]:
    """A connection that flaps is one row, and so is what happens to many servers at once."""
    for event in events:
        if event.kind in ("crash", "settings"):  # Each has words of its own, which folding would lose.
            tone = "critical" if event.kind == "crash" else "neutral"
            yield Entry(event.time, tone, event.kind, f"{event.target}: {event.message}")
        elif event.kind in (NOTE, SILENCE):
            about = f"{event.target}: " if event.target else ""
            yield Entry(event.time, "noted", event.kind, f"{about}{event.message}")
    for run in (run for kinds in _FOLDED for run in _runs([e for e in events if e.kind in kinds])):
        first, targets = run[0], list(dict.fromkeys(event.target for event in run))
        times = Counter(event.target for event in run if event.kind != "recovery")
        if len(targets) < _MANY and max(times.values(), default=0) < _MANY:
            yield from (
                Entry(event.time, "neutral", event.kind, f"{event.target}: {event.message}") for event in run
            )
            continue
        last = {event.target: event.kind for event in run}
        outcome = (
            "ongoing" if "gap" in last.values() else f"over {duration(round(run[-1].time - first.time))}"
        )
        first = next((event for event in run if event.kind != "recovery"), first)
        yield Entry(
            run[0].time,
            "neutral",
            first.kind,
            f"{some_of(targets)}: {first.message}",
            f"{counted(times.total() or len(run), 'time')} in all.",
            outcome,
        )


def _runs(events: list[Event]) -> list[list[Event]]:
    runs: list[list[Event]] = []
    for event in events:
        if not runs or event.time - runs[-1][-1].time > _FLAP_S:
            runs.append([])
        runs[-1].append(event)
    return runs
