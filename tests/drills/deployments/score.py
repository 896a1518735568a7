"""Scores sglscope's verdict on a deployment against what the clients got through its router."""

from dataclasses import dataclass
from math import inf

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.measurement import Measurement
from sglscope.model.incidents import incidents_of
from sglscope.storage.findings import findings_between
from tests.drills.deployments.plan import Drill
from tests.drills.deployments.recording import url_of
from tests.drills.score import DEADLINE_S, TOLERANCE


@dataclass
class Score:
    drill: Drill
    findings: list  # Those of a warning or worse, as they were at their worst.
    delay_s: float | None  # From the staging to the first critical finding.
    counts: dict[str, tuple[int | None, int]]  # What sglscope counted, and what the clients did.
    titles: list[str] | None  # Of the messages that began an incident, if any receiver listened.

    @property
    def misses(self):
        drill, incidents = self.drill, incidents_of(self.findings)
        if not drill.causes:
            alarms = [
                each.rule for each in self.findings if not (drill.may_warn and each.severity == "warning")
            ]
            return [f"false alarm: {each}" for each in alarms] + [f"message: {t}" for t in self.titles or ()]
        if self.delay_s is None:
            return ["no critical finding"]
        cause = incidents[0].worst
        at_fault = url_of(drill.at_fault).removeprefix("http://") if drill.at_fault else "router"
        checks = {
            f"found after {self.delay_s:.0f} s": self.delay_s <= DEADLINE_S,
            f"{len(incidents)} incidents": len(incidents) == 1,
            f"wrong cause: {cause.rule} on {cause.target}": cause.rule in drill.causes
            and cause.target == at_fault,
            f"messages: {self.titles}": self.titles is None or len(self.titles) == 1,
        }
        return [miss for miss, holds in checks.items() if not holds]

    @property
    def miscounts(self):
        return [
            f"{name}: {ours} for {theirs}"
            for name, (ours, theirs) in self.counts.items()
            if self.drill.is_counted and (ours is None or abs(ours - theirs) > TOLERANCE * theirs)
        ]


def scores(session, recording, history, messages=None):
    drills = {drill.name: drill for drill in session.drills}
    return [_score(drills[span.name], span, recording, history, messages) for span in recording.spans]


def _score(drill, span, recording, history, messages):
    sent = [each for each in recording.requests if span.start <= each.sent < span.end]
    critical = [
        event.time
        for event in history.events(span.start, span.end)
        if event.kind == "finding" and event.finding.severity == "critical"
    ]
    began = {e.finding.identity for e in history.events(span.start, span.end) if e.kind == "finding"}
    findings = [
        f for f in findings_between(history, span.start, span.end) if f.is_trouble and f.identity in began
    ]
    (deployment,) = history.deployments(span.end)
    start, end = (_last_scraped(history, deployment.measured, edge) for edge in (span.start, span.end))
    totals = Measurement(history, Span(start, end), deployment.measured).totals
    counts = {
        "requests": (totals.requests, len(sent)),
        "failures": (totals.failed, int(np.sum([each.outcome != "ok" for each in sent]))),
    }
    titles = (
        None
        if messages is None
        else [
            each.title
            for each in messages
            if span.start <= each.time < span.end and each.title.startswith(("Warning", "Critical"))
        ]
    )
    delay_s = min(critical, default=inf) - span.staged
    return Score(drill, findings, delay_s if critical else None, counts, titles)


def _last_scraped(history, names, edge):
    """A scrape's counts are spread over the time since the one before, which no range may cut under load."""
    scrapes = (history.series(name, ["new_requests"], edge - 11, edge).times for name in names)
    return float(min((times[-1] for times in scrapes if len(times)), default=edge))
