"""What the top of the Overview says about users, and the timeline of how it came to that."""

from collections import Counter
from collections.abc import Iterator
from math import nan
from typing import NamedTuple, Self

from sglscope.common.words import counted, duration, some_of
from sglscope.dashboard.absence import was_watched
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import WORST
from sglscope.model.messages import message
from sglscope.model.records import Event, Service
from sglscope.notify.silences import SILENCE
from sglscope.storage.findings import Incident, incidents_of
from sglscope.storage.notes import NOTE

_FLAP_S = 120  # Outages that follow each other this closely share a row.
_MANY = 3
_FOLDED = (("gap", "recovery"), ("restart",), ("start",), ("stop",), ("stall",), ("clear",))
_ENDINGS = {
    "cleared": "cleared after",
    "replaced": "replaced after",
    "restarted": "restarted after",
    "unseen": "lost from view after",
}


class Headline(NamedTuple):
    """The verdict, where no finding tells of harm."""

    tone: str
    state: str
    text: str
    detail: str = ""


class Users(NamedTuple):
    """The service of the chosen servers, summed up. NaN is unknown."""

    rows: list[Service]
    requests_per_s: float
    failed: float
    tokens_per_s: float

    @classmethod
    def of(cls, scope: Scope) -> Self:
        known = {row.target: row for row in scope.table(Service)}
        rows = [
            (known.get(t.name) or Service(t.name, detail=message("not-judged")))
            if was_watched(scope, t)
            else Service(t.name, detail=message("not-watched"))
            for t in scope.targets
            if t.state != "departed"
        ]

        def total(values: list[float | None]) -> float:
            return sum(filter(None, values)) if any(value is not None for value in values) else nan

        rates = [
            row.requests / row.window_s if row.window_s and row.requests is not None else None for row in rows
        ]
        failed, tokens = total([row.failed for row in rows]), total([row.output_tokens_per_s for row in rows])
        return cls(rows, total(rates), failed, tokens)

    def headline(self, incidents: list[Incident], of_rank: bool = False) -> Headline | None:
        told = {name for incident in incidents for name in incident.targets}
        serious = {name for each in incidents if each.worst.severity != "info" for name in each.targets}
        states = Counter(row.state for row in self.rows)

        def rows_that(*wanted: str) -> list[Service]:
            return [row for row in self.rows if row.state in wanted]

        if harmed := rows_that("failing", "degraded"):
            if not (names := [row.target for row in harmed if row.target not in serious]):
                return None
            tone, state = ("critical", "failing") if states["failing"] else ("warning", "degraded")
            cause = "No finding is about this rank." if of_rank else "The cause is being sought."
            return Headline(tone, state, f"Users of {some_of(names)} are not served well.", cause)
        if unknown := rows_that("unknown"):
            if all(row.target in serious for row in unknown):
                return None
            text = f"Cannot tell whether the users of {some_of([row.target for row in unknown])} are fine."
            return Headline("", "unknown", text, str(unknown[0].detail or ""))
        if not (serving := rows_that("ok")):
            if states["idle"]:
                return Headline("", "idle", "No requests in the last minute.")
            untold = [row for row in self.rows if row.target not in told]
            return (
                Headline("", untold[0].state, f"{untold[0].target} is {untold[0].state}.") if untold else None
            )
        others = ", ".join(f"{count:,} {state}" for state, count in states.items() if state != "ok")
        where = f" on {counted(len(serving), 'server')}; {others}" if others else ""
        return Headline(
            "good", "ok", f"Users are fine{where}.", str(next((r.detail for r in serving if r.detail), ""))
        )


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
    found, until, targets = incident.worst, incident.until, incident.targets
    many = f"On {counted(len(targets), 'server')}. " if len(targets) > 1 else ""
    more = " ".join([found.message] * bool(found.impact) + [found.remedy] * bool(until))
    ending = _ENDINGS.get(
        max(incident.findings, key=lambda each: each.until or 0).ending or "", "ended after"
    )
    outcome = f"{ending} {duration(round(until - incident.since))}" if until else "ongoing"
    query = f"start={incident.since}&end={until or 'now'}&at={WORST}&moved=1"
    query = (
        "" if found.rule == "legacy-caller" or found.severity == "info" else query
    )  # No series explains them.
    text = many + (found.impact or found.message)
    return Entry(incident.since, found.severity, found.rule, text, more, outcome, query)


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
