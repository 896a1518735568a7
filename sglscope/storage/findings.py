"""Reads back what the rules found. Nothing is derived again, so a file shows what was found at the time."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from sglscope.model.records import Finding
from sglscope.storage.history import History

SEVERITIES = ("critical", "warning", "info")

MANY_SERVERS = 3


class Incident(NamedTuple):
    """The findings of one rule that overlap in time: one, or one for each of many servers."""

    findings: list[Finding]  # The worst comes first.

    @property
    def worst(self) -> Finding:
        return self.findings[0]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(found.target for found in self.findings))

    @property
    def since(self) -> float:
        return min(found.since for found in self.findings)

    @property
    def until(self) -> float | None:
        end = max(found.until or inf for found in self.findings)
        return None if end == inf else end


def incidents_of(findings: Iterable[Finding]) -> list[Incident]:
    """One cause on many servers is one incident. The worst comes first."""
    groups: list[list[Finding]] = []
    rule, end = "", -inf
    for found in sorted(findings, key=lambda found: (found.rule, found.since)):
        if found.rule != rule or found.since > end:
            groups.append([])
            rule, end = found.rule, -inf
        groups[-1].append(found)
        end = max(end, found.until or inf)
    incidents = []
    for group in groups:
        whole = Incident(sorted(group, key=_urgency))
        incidents += [whole] if len(whole.targets) >= MANY_SERVERS else [Incident([each]) for each in group]
    return sorted(incidents, key=lambda incident: _urgency(incident.worst))


def active_findings(history: History, at: float | None = None) -> list[Finding]:
    """Those in force now, or at an earlier time and in the words of that time. The worst comes first."""
    if at is None or at >= history.now():
        return sorted(history.table(Finding), key=_urgency)
    # A finding can start before the time at which it was first reported. Its first words are used then.
    events = [event for event in history.events() if event.finding]
    said = [*(e.finding for e in reversed(events)), *(e.finding for e in events if e.time <= at)]
    words = {found.identity: found for found in (*said, *history.table(Finding, at=at)) if found}
    in_force = (found for found in findings_between(history, at, at) if found.until != at)
    return sorted(
        (replace(words.get(f.identity, f), until=f.until, ending=f.ending) for f in in_force), key=_urgency
    )


def findings_between(history: History, start: float = -inf, end: float = inf) -> list[Finding]:
    """Each finding that overlaps the range, in its last known words, by onset."""
    recorded = [event.finding for event in history.events() if event.finding]
    latest = {found.identity: found for found in recorded + history.table(Finding)}
    overlapping = [found for found in latest.values() if found.since <= end and (found.until or inf) >= start]
    return sorted(overlapping, key=lambda finding: finding.since)


def _urgency(finding: Finding) -> tuple[int, bool, bool, float]:
    """Within a severity, harm to users comes first, and a legacy caller last, since that is a chore."""
    return (
        SEVERITIES.index(finding.severity),
        not finding.impact,
        finding.rule == "legacy-caller",
        finding.since,
    )
