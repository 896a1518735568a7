"""Reads back what the rules found. Nothing is derived again, so a file shows what was found at the time."""

from math import inf

from msgspec.structs import replace

from sglscope.model.records import Finding
from sglscope.storage.history import History

SEVERITIES = ("critical", "warning", "info")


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


def _urgency(finding: Finding) -> tuple[int, bool, float]:
    """A legacy caller is seldom urgent, so it comes after other findings of the same severity."""
    return SEVERITIES.index(finding.severity), finding.rule == "legacy-caller", finding.since
