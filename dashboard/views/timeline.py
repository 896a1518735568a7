"""Lists the incidents and events of a window, for the Overview's timeline."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from typing import NamedTuple

from sglscope.common.words import counted, duration, some_of
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import WORST
from sglscope.insights.rollouts import Rollout, rollouts_in, verdict_in_words, without_steps
from sglscope.model.deploys import DEPLOY, IN_WORDS, Deploy, deploys_in
from sglscope.model.incidents import Incident, incidents_of
from sglscope.model.messages import Message, Text
from sglscope.model.notes import NOTE, note_id
from sglscope.model.records import Event
from sglscope.notify.silences import SILENCE, in_zone

_FLAP_S = 120  # Outages that follow each other this closely share a row.
_MANY = 3
_FOLDED = ("gap", "recovery", "join", "restart", "start", "ready", "stop", "stall", "clear")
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
    note_id: str = ""  # Set for a note, which can be removed.


def timeline(scope: Scope) -> list[Entry]:
    """Trouble that goes on comes first, so that nothing pushes it out of sight. The rest is newest first."""
    rollouts = rollouts_in(scope.history, scope.events, scope.end)
    deploys = [each for each in deploys_in(scope.events) if each.is_notable]
    ongoing, others = [], [_rollout_entry(each, deploys) for each in rollouts]
    others += _event_entries(without_steps(scope.events, rollouts), scope.zone)
    others += (_deploy_entry(each) for each in deploys if not any(one.has_deploy(each) for one in rollouts))
    findings = (found for found in scope.past_findings if not any(one.explains(found) for one in rollouts))
    for incident in incidents_of(findings):
        if incident.until is None and incident.worst.is_trouble:
            ongoing.append(_entry(incident))
        else:
            others.append(_entry(incident))
    return ongoing + sorted(others, key=lambda entry: -entry.time)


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


def _deploy_entry(deploy: Deploy) -> Entry:
    """A verdict stands just after the restart that it is about, and not at the time when it was reached."""
    tone = {"worse": "warning", "better": "good"}.get(deploy.outcome, "neutral")
    verdict = f"{some_of(deploy.targets)}: {deploy.message.followed_by(None)}"
    return Entry(
        deploy.time + 0.001, tone, DEPLOY, verdict, str(deploy.message.then), IN_WORDS[deploy.outcome]
    )


def _rollout_entry(rollout: Rollout, deploys: list[Deploy]) -> Entry:
    outcome = f"took {duration(round(rollout.last - rollout.since))}" if rollout.is_over else "ongoing"
    verdict = rollout.verdict_among(deploys)
    tone = _deploy_entry(verdict).tone if verdict else "neutral"
    return Entry(rollout.since, tone, "rollout", rollout.summary, verdict_in_words(verdict), outcome)


def _event_entries(events: list[Event], zone: tzinfo) -> Iterator[Entry]:
    for event in events:
        about = f"{event.target}: " if event.target else ""
        if event.kind in ("crash", "settings"):  # Each has words of its own, which folding would lose.
            tone = "critical" if event.kind == "crash" else "neutral"
            yield Entry(event.time, tone, event.kind, f"{about}{event.message}")
        elif event.kind == NOTE:
            yield Entry(event.time, "noted", NOTE, f"{about}{event.message}", note_id=note_id(event))
        elif event.kind == SILENCE:
            yield Entry(event.time, "noted", SILENCE, f"{about}{in_zone(event.message, zone)}")
    for alike in _by_cause(events):
        for run in _runs(alike):
            yield from _folded(run)


def _by_cause(events: list[Event]) -> Iterable[list[Event]]:
    """Only events of one kind and cause can share a row. A recovery goes with the gap that it ends."""
    groups, gaps = defaultdict(list), {}
    for event in events:
        if event.kind in _FOLDED:
            cause = event.kind, _codes(event.message)
            if event.kind == "gap":
                gaps[event.target] = cause
            groups[gaps.pop(event.target, cause) if event.kind == "recovery" else cause].append(event)
    return groups.values()


def _codes(text: Text | None) -> tuple[str | None, ...]:
    return (text.code, *_codes(text.then)) if isinstance(text, Message) else (text,)


def _folded(run: list[Event]) -> Iterator[Entry]:
    """A connection that flaps is one row, and so is what happens to many servers at once."""
    onsets = [event for event in run if event.kind != "recovery"] or run
    first, times = onsets[0], Counter(event.target for event in onsets)
    if len(times) < _MANY and max(times.values()) < _MANY:
        yield from (Entry(each.time, "neutral", each.kind, f"{each.target}: {each.message}") for each in run)
        return
    last = {event.target: event.kind for event in run}
    outcome = "ongoing" if "gap" in last.values() else f"over {duration(round(run[-1].time - run[0].time))}"
    # The words of one server, with its own figures, are not said of another.
    same = {event.target for event in onsets if event.message == first.message}
    others = sorted(times.keys() - same)
    more = [f"Likewise {some_of(others)}."] if others else []
    more += [f"{counted(len(onsets), 'time')} in all."] * (len(onsets) > len(times))
    text = f"{some_of(sorted(same))}: {first.message}"
    text += "." * (bool(more) and not text.endswith("."))
    yield Entry(run[0].time, "neutral", first.kind, text, " ".join(more), outcome)


def _runs(events: list[Event]) -> list[list[Event]]:
    runs: list[list[Event]] = []
    for event in events:
        if not runs or event.time - runs[-1][-1].time > _FLAP_S:
            runs.append([])
        runs[-1].append(event)
    return runs
