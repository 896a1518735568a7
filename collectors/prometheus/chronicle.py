"""Findings and other events, as read back from their series."""

from collections import defaultdict
from operator import attrgetter

from msgspec.structs import replace

from sglscope.collectors import limits
from sglscope.collectors.prometheus import layouts, wording
from sglscope.collectors.prometheus.rows import Rows, record
from sglscope.collectors.series.records import Event, Finding

_Key = tuple[str, str, float]


class Chronicle:
    def __init__(self) -> None:
        self.events: list[Event] = []  # by time; replaced, never changed
        self._onsets: dict[_Key, Finding] = {}
        self._last_words: dict[_Key, Finding] = {}  # `until` is when it was last seen
        self._others: dict[tuple[str, str, float], Event] = {}

    def note(self, rows: Rows) -> list[Finding]:
        """Take in series of the past or the present. Returns their findings."""
        figures: dict[_Key, dict[int, float]] = defaultdict(dict)
        for row in rows.of(layouts.FINDING_FIGURES):
            figures[row["target"], row["rule"], float(row["since"])][int(row["position"])] = row["figure"]
        found = {}
        for row in sorted(rows.of(layouts.FINDINGS), key=lambda row: row["seen"]):
            finding = record(Finding, row)
            key = (finding.target, finding.rule, finding.since)
            self._onsets.setdefault(key, finding)
            if key in figures:
                message, _, remedy = wording.fill(row.get("wording", ""), figures[key]).rpartition("\n")
                finding = replace(finding, message=message, remedy=remedy)
            found[key] = finding
            self._last_words[key] = replace(finding, until=row["seen"])
        for row in rows.of(layouts.EVENTS):
            event = record(Event, row)
            self._others[event.target, event.kind, event.time] = event
        return list(found.values())

    def publish(self, present: Rows) -> list[Finding]:
        """Returns the findings in force. Every other has ended."""
        active = self.note(present)
        in_force = {(finding.target, finding.rule, finding.since) for finding in active}
        events = list(self._others.values())
        for key, onset in self._onsets.items():
            events.append(_event(onset.since, "finding", onset))
            if key not in in_force:
                last = self._last_words[key]
                events.append(_event(max(last.since, last.until or 0), "finding-end", last))
        events.sort(key=attrgetter("time"))
        for event in events[: -limits.EVENTS]:
            if event.finding is None:
                del self._others[event.target, event.kind, event.time]
            elif event.kind == "finding-end":
                key = (event.target, event.finding.rule, event.finding.since)
                del self._onsets[key], self._last_words[key]
        self.events = events[-limits.EVENTS :]
        return active


def _event(time: float, kind: str, finding: Finding) -> Event:
    return Event(time, finding.target, kind, finding.message, finding.dp_ranks, finding)
