"""Puts an alert into words, which are plain text for any service."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, tzinfo
from math import ceil
from pathlib import Path
from urllib.parse import urlencode

from sglscope.common import words
from sglscope.model.records import Finding, Service, Severity
from sglscope.notify.alerts import Alert, News
from sglscope.storage.findings import incidents_of
from sglscope.storage.history import History

SNAPSHOTS_ROUTE = "api/snapshots/"

_MOST_CAUSES = 3
_LEAD_IN_S = 300
_MOST_LABELS = 10
# Chat services find mentions and markup even in plain text, so those characters get look-alikes.
_LOOK_ALIKES = str.maketrans("@#<>*`[]~|&\\", "＠＃‹›∗′⟦⟧∼¦＆⧵")  # noqa: RUF001
_EMPHASIS = re.compile(r"(?<![^\W_])_|_(?![^\W_])")
_HEADINGS = {"begun": "{}", "worse": "Now {}", "spread": "Spreading, {}"}


@dataclass(frozen=True)
class Letter:
    """One message, with what a service needs in order to tie it to the others of its incident."""

    id: str
    severity: Severity
    title: str
    body: str
    since: float
    labels: dict[str, str]
    is_over: bool = False
    link: str | None = None
    replaces: dict[str, str] | None = None  # The labels under which the incident was last told.


@dataclass(frozen=True)
class LetterWriter:
    """Writes the letters of one History. `snapshot_at` finds the automatic snapshot that covers a range."""

    history: History
    page_url: str | None = None  # It ends in a slash.
    zone: tzinfo = UTC
    snapshot_at: Callable[[float, float], Path | None] | None = None

    def write(self, alert: Alert, news: News, now: float, started: float) -> Letter:
        """`started` is when this run of sglscope began."""
        worst, is_over = alert.findings[0], news == "over"
        targets = alert.targets
        where = targets[0] if len(targets) == 1 else words.counted(len(targets), "server")
        lasted = words.duration(round(alert.seen - alert.since))
        if is_over:
            title = f"Over after {lasted}: {worst.rule} on {where}"
            lines = [self._ending(alert, now, started), self._present(targets)]
            lines += [] if alert.told else ["This could not be sent while it lasted.", *self._causes(alert)]
        else:
            title = f"{_HEADINGS[news].format(worst.severity).capitalize()}: {worst.rule} on {where}"
            lines = [*self._causes(alert), f"Since {self._clock(alert.since, now)}."]
            if alert.is_flapping:
                lines.append(
                    f"It comes and goes, so it is over only after {words.duration(alert.hold_s)} without it."
                )
        link = self._link(alert, now if is_over else alert.seen)
        places = [link and f"See it: {link}", self._snapshot(alert)]
        told = alert.told.labels if alert.told else None
        labels = told if told and is_over else self._labels(alert, worst)
        body = "\n".join([*map(inert, lines), *filter(None, places)])
        return Letter(alert.id, worst.severity, inert(title), body, alert.since, labels, is_over, link, told)

    def _causes(self, alert: Alert) -> list[str]:
        """For each cause, what users get, why, and the remedy."""
        by_rule: dict[str, list[Finding]] = {}
        for incident in incidents_of(alert.findings):
            by_rule.setdefault(incident.worst.rule, []).extend(incident.findings)
        lines = []
        for first, *others in list(by_rule.values())[:_MOST_CAUSES]:
            likewise = f" Likewise {words.some_of([each.target for each in others], 10)}." if others else ""
            lines += [first.impact or self._present([first.target]), f"Cause: {first.message}{likewise}"]
            lines += [f"Remedy: {first.remedy}"] * bool(first.remedy)
        if more := list(by_rule)[_MOST_CAUSES:]:
            lines.append(f"Also found: {words.some_of(more, 10)}.")
        return lines

    def _ending(self, alert: Alert, now: float, started: float) -> str:
        span = f"from {self._clock(alert.since, now)} to {self._clock(alert.seen, now)}"
        if alert.seen < started:
            return f"It was seen {span}, when sglscope stopped, and has not been found since."
        return f"It lasted {span}."

    def _present(self, targets: list[str]) -> str:
        """What users get now. That a finding has ended does not prove that they are fine."""
        states = {row.target: row.state for row in self.history.table(Service)}
        phrases = {
            "failing": "Users of {} are not being served.",
            "degraded": "Users of {} are not served well.",
            "unknown": "Cannot tell whether the users of {} are fine.",
            "paused": "Paused: {}.",
            "starting": "Starting: {}.",
            None: "No longer watched: {}.",
            "ok": "Users of {} are fine.",
            "idle": "No request has come to {} in the last minute.",
        }
        names = {state: [name for name in targets if states.get(name) == state] for state in phrases}
        return " ".join(phrases[state].format(words.some_of(own)) for state, own in names.items() if own)

    def _link(self, alert: Alert, end: float) -> str | None:
        query = {"only": f"server:{alert.targets[0]}"} if len(alert.targets) == 1 else {}
        query |= {"start": f"{alert.since - _LEAD_IN_S:.0f}", "end": str(ceil(end))}
        if end > alert.seen:
            query["at"] = "worst"
        return self.page_url and f"{self.page_url}?{urlencode(query)}"

    def _snapshot(self, alert: Alert) -> str | None:
        if not (path := self.snapshot_at and self.snapshot_at(alert.opened, alert.seen)):
            return None
        return f"Snapshot: {self.page_url + SNAPSHOTS_ROUTE + path.name if self.page_url else path}"

    def _labels(self, alert: Alert, worst: Finding) -> dict[str, str]:
        """With those that all of its servers share, by which Alertmanager can route it."""
        own = [info.labels.items() for info in self.history.targets() if info.name in alert.targets]
        shared = sorted(set.intersection(*map(set, own)))[:_MOST_LABELS] if own else []
        labels = {
            re.sub(r"\W|^\d", "_", name, flags=re.ASCII): inert(value) for name, value in shared if name
        }
        labels |= {"target": inert(worst.target)} if len(alert.targets) == 1 else {}
        return labels | {
            "alertname": worst.rule,
            "severity": worst.severity,
            "job": "sglscope",
            "incident": alert.id,
        }

    def _clock(self, time: float, now: float) -> str:
        return f"{words.clock(time, now, self.zone)} {words.zone_at(time, self.zone)}"


def inert(text: str) -> str:
    """One line that mentions no one and has no markup, though servers and clients have put words in it."""
    return _EMPHASIS.sub("ˍ", words.printable(" ".join(text.split())).translate(_LOOK_ALIKES))


def trial_letter(now: float) -> Letter:
    labels = {"alertname": "sglscope-test", "severity": "info", "job": "sglscope"}
    body = "This is a test. Messages about incidents will arrive the same way."
    return Letter("sglscope-test", "info", "A test of sglscope", body, now, labels)
