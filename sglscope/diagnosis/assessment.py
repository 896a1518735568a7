"""Gives the verdict on some servers, at a moment or over a range. Every output only renders it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.common.words import counted, some_of
from sglscope.diagnosis.scrapes import FEWEST
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import LOADS
from sglscope.model.deployments import Deployment, covered
from sglscope.model.incidents import Incident, incidents_of
from sglscope.model.messages import Message, Text, code_of, message
from sglscope.model.records import (
    HARMED_STATES,
    LOG_SOURCE,
    WORST_FIRST,
    Finding,
    Service,
    ServiceState,
    TargetInfo,
)
from sglscope.storage.findings import active_findings, worst_findings
from sglscope.storage.history import History

_MOMENTS = 48  # A range is sampled this often, to learn the state of a server that has no finding.
_ROUTER_UNSEEN = ("router-metrics-unseen", "router-metrics-failed")
_NOW: dict[ServiceState, str] = {
    "failing": "Users of {} are not served well.",
    "degraded": "Users of {} are not served well.",
    "unknown": "Cannot tell whether the users of {} are fine.",
    "ok": "Users of {} are fine.",
    "idle": "No request has come to {} in the last minute.",
    "paused": "Paused: {}.",
    "starting": "Starting: {}.",
}
_THEN: dict[ServiceState, str] = {
    **dict.fromkeys(("failing", "degraded"), "Users of {} were not served well."),
    "unknown": "Too little was seen of {} to tell whether its users were fine.",
}


class Statement(NamedTuple):
    """What the users of some servers get, in a sentence."""

    state: ServiceState
    text: str
    detail: Text | None = None  # What it cannot take into account, or why it is unknown.


@dataclass(frozen=True)
class Assessment:
    """The state of each deployment and each server, and the findings that explain it."""

    services: Sequence[Service]  # Of the servers.
    findings: Sequence[Finding]
    is_of_range: bool = False
    deployments: Sequence[tuple[Deployment, Service]] = ()

    @cached_property
    def verdicts(self) -> list[Service]:
        """Those that decide the state: a deployment's stands for its servers'."""
        members = {name for deployment, _ in self.deployments for name in deployment.server_names}
        return [*(row for _, row in self.deployments), *(r for r in self.services if r.target not in members)]

    def about(self, names: Collection[str]) -> "Assessment":
        """The part that is about some deployments and servers."""
        return Assessment(
            [row for row in self.services if row.target in names],
            [found for found in self.findings if found.target in names or found.deployment in names],
            self.is_of_range,
            [pair for pair in self.deployments if pair[0].name in names],
        )

    @cached_property
    def incidents(self) -> list[Incident]:
        return incidents_of(self.findings)

    @cached_property
    def state(self) -> ServiceState:
        return min((row.state for row in self.verdicts), key=WORST_FIRST.index, default="unknown")

    @property
    def is_critical(self) -> bool:
        return self.state == "failing" or any(found.severity == "critical" for found in self.findings)

    @property
    def cannot_tell(self) -> bool:
        """Whether the users of some server could not be judged."""
        return not self.verdicts or any(row.state == "unknown" for row in self.verdicts)

    @property
    def text(self) -> str:
        """The verdict in a sentence."""
        if self.headline:
            return self.headline.text
        harmful = (each for each in self.incidents if each.worst.harm_state)
        return next(harmful, self.incidents[0]).summary

    @cached_property
    def headline(self) -> Statement | None:
        """The verdict, unless the findings already say it."""
        if not self.verdicts:
            return Statement("unknown", "No server was found.")
        if self.state in (*HARMED_STATES.values(), "unknown"):
            return next((each for each in self.unexplained if each.state == self.state), None)
        if self.state == "idle":
            return Statement(
                "idle", "There were no requests." if self.is_of_range else "No requests in the last minute."
            )
        if self.state != "ok":
            found_on = {found.target for found in self.findings}
            return next(
                iter(self._statements(row for row in self.verdicts if row.target not in found_on)), None
            )
        detail = next((row.detail for row in self.verdicts if row.state == "ok" and row.detail), None)
        if self.is_of_range:
            return Statement("ok", "No harm to users was seen.", detail)
        states = Counter(row.state for row in self.verdicts)
        others = ", ".join(f"{count:,} {state}" for state, count in states.items() if state != "ok")
        noun = "deployment" if self.deployments else "server"
        where = f" on {counted(states['ok'], noun)}; {others}" if others else ""
        return Statement("ok", f"Users are fine{where}.", detail)

    @cached_property
    def unexplained(self) -> list[Statement]:
        """The servers that are served badly or cannot be judged, and for which no finding says why."""
        harmed = {name for f in self.findings if f.harm_state for name in (f.target, f.deployment)}
        troubled = {found.target for found in self.findings if found.is_trouble}
        return self._statements(
            row
            for row in self.verdicts
            if (row.state in HARMED_STATES.values() and row.target not in harmed)
            or (row.state == "unknown" and row.target not in troubled)
        )

    @property
    def by_state(self) -> list[Statement]:
        return self._statements(self.verdicts)

    def _statements(self, services: Iterable[Service]) -> list[Statement]:
        """One for each state, the worst first."""
        groups = defaultdict(list)
        for row in sorted(services, key=lambda row: WORST_FIRST.index(row.state)):
            groups[row.state].append(row)
        phrases = _NOW | _THEN if self.is_of_range else _NOW
        return [
            Statement(state, phrases[state].format(some_of([row.target for row in rows])), rows[0].detail)
            for state, rows in groups.items()
        ]


def assess(
    history: History,
    at: float | None = None,
    targets: Sequence[TargetInfo] | None = None,
    findings: Sequence[Finding] | None = None,
    deployments: Sequence[Deployment] | None = None,
) -> Assessment:
    """Now, or as the live page had it at an earlier time. The rest is for a view that shows only some."""
    at = None if at is None or at >= history.now() else at
    targets = history.targets(at) if targets is None else targets
    if deployments is None:
        deployments = covered(history.deployments(at), [info.name for info in targets])
    if findings is None:
        names = {info.name for info in targets} | {each.name for each in deployments}
        findings = [found for found in active_findings(history, at) if found.target in names]
    known = {row.target: row for row in history.table(Service, at=at)}

    def service(name: str, is_watched: bool) -> Service:
        if not is_watched:
            return Service(name, detail=message("not-watched"))
        return known.get(name) or Service(name, detail=message("not-judged"))

    watched = {info.name: was_watched(history, info, at) for info in targets if info.state != "departed"}
    of_deployments = [
        (each, service(each.name, not each.present or any(watched.get(info.name) for info in each.present)))
        for each in deployments
    ]
    return Assessment([service(*pair) for pair in watched.items()], findings, False, of_deployments)


def assess_range(history: History, span: Span) -> Assessment:
    """Each has the state of its worst harm. Without any, it is fine if it was ever seen to be."""
    findings, final = worst_findings(history, *span), assess(history, span.end)
    at_end = {row.target: row for row in (*final.services, *final.verdicts)}
    seen = defaultdict(list)
    for at in moments_in(span):
        for row in history.table(Service, at=at):
            seen[row.target].append(row)
    harms = defaultdict(list)
    for found in findings:
        harms[found.target].append(found.harm_state)
        if found.deployment not in ("", found.target) and not found.is_unfelt:
            harms[found.deployment].append(found.harm_state)

    def service(name: str, measured: Measurement) -> Service | None:
        last = at_end.get(name)
        states = [*harms[name], last and last.state]
        if harmed := next((state for state in HARMED_STATES.values() if state in states), None):
            return Service(name, harmed)
        if doubt := _mostly_failed(measured):
            return Service(name, "unknown", doubt)
        if fine := [row for row in seen[name] if row.state in ("ok", "idle")]:
            return min(fine, key=lambda row: WORST_FIRST.index(row.state))
        is_unseen = last and code_of(last.detail) in _ROUTER_UNSEEN
        if measured.total("answered") > 0 and not _was_unwell(name, findings) and not is_unseen:
            return Service(name, "ok")  # Its traffic fell between the moments that were looked at.
        # One that had left before the range has no part in its verdict.
        return Service(name, "unknown", (last or seen[name][-1]).detail) if last or seen[name] else None

    rows = (service(info.name, Measurement(history, span, [info.name])) for info in history.targets(span.end))
    deployments = [
        (each, verdict)
        for each in history.deployments(span.end)
        if each.info and (verdict := service(each.name, Measurement(history, span, each.measured)))
    ]
    return Assessment(list(filter(None, rows)), findings, True, deployments)


def _mostly_failed(measured: Measurement) -> Message | None:
    """A server is not fine if most of its requests failed, even if they were too few for a rule to fire."""
    failed = measured.total("failed")
    if failed >= FEWEST and failed > (answered := np.nan_to_num(measured.total("answered"))):
        return message("mostly-failed", failed=round(failed), requests=round(failed + answered))
    return None


def _was_unwell(target: str, findings: Iterable[Finding]) -> bool:
    return any(found.target == target and found.is_trouble for found in findings)


def moments_in(span: Span) -> list[float]:
    return list(np.linspace(*span, _MOMENTS).tolist())


def was_watched(history: History, target: TargetInfo, at: float | None) -> bool:
    """Whether a server was being polled at that time. If not, its last state says nothing."""
    if at is None or target.source == LOG_SOURCE or target.state != "up":
        return True
    return bool(history.latest(target.name, LOADS, at) or history.minute_at(target.name, LOADS, at))
