"""Reads back what the rules found. Nothing is derived again, so a file shows what was found at the time."""

from math import inf

from sglscope.model.records import Finding
from sglscope.storage.history import History

SEVERITIES = ("critical", "warning", "info")


def active_findings(history: History, at: float | None = None) -> list[Finding]:
    """Those in force now, or at an earlier time, worst first."""
    if at is None or at >= history.now():
        found = history.table(Finding)
    else:
        found = [finding for finding in findings_between(history, at, at) if finding.until != at]
    return sorted(found, key=_urgency)


def findings_between(history: History, start: float = -inf, end: float = inf) -> list[Finding]:
    """Each finding that overlaps the range, in its last known words, by onset."""
    recorded = [event.finding for event in history.events() if event.finding]
    latest = {found.identity: found for found in recorded + history.table(Finding)}
    overlapping = [found for found in latest.values() if found.since <= end and (found.until or inf) >= start]
    return sorted(overlapping, key=lambda finding: finding.since)


def _urgency(finding: Finding) -> tuple[int, bool, float]:
    """A legacy caller is a standing chore, so it gives way to an incident of the same severity."""
    return SEVERITIES.index(finding.severity), finding.rule == "legacy-caller", finding.since
