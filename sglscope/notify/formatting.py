"""Puts an alert into words, which are plain text for any service."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, tzinfo
from math import ceil
from pathlib import Path
from urllib.parse import urlencode

from sglscope.common import words
from sglscope.diagnosis.assessment import assess
from sglscope.model.incidents import Incident
from sglscope.model.records import Finding, Severity
from sglscope.notify.alerts import Alert, UpdateKind
from sglscope.storage.history import History

SNAPSHOTS_ROUTE = "api/snapshots/"

_MOST_CAUSES = 3
_LEAD_IN_S = 300
# Chat services find mentions and markup even in plain text, so those characters get look-alikes.
_LOOK_ALIKES = str.maketrans("@#<>*`[]~|&\\", "＠＃‹›∗′⟦⟧∼¦＆⧵")  # noqa: RUF001
_EMPHASIS = re.compile(r"(?<![^\W_])_|_(?![^\W_])")
_HEADINGS = {"begun": "{}", "worse": "Now {}", "spread": "Spreading, {}"}


@dataclass(frozen=True)
class Notification:
    """One message, with what a service needs in order to tie it to the others of its incident."""

    id: str
    severity: Severity
    title: str
    text: str
    since: float
    labels: dict[str, str]
    is_over: bool = False
    link: str | None = None
    snapshot: str | None = None
    replaces: dict[str, str] | None = None  # The labels under which the incident was last sent.

    @property
    def body(self) -> str:
        return "\n".join([self.text, *self._links])

    @property
    def _links(self) -> list[str]:
        return [f"{name}: {url}" for name, url in (("See it", self.link), ("Snapshot", self.snapshot)) if url]

    def cut_to(self, length: int) -> str:
        """The body within a service's limit. Links are kept whole if they leave half for the text."""
        if len(self.body) <= length:
            return self.body
        ending = "…"
        for link in self._links:
            if len(ending) + 1 + len(link) <= length / 2:
                ending += f"\n{link}"
        return self.text[: max(0, length - len(ending))] + ending


@dataclass(frozen=True)
class NotificationFormatter:
    """Words the alerts of one History. `snapshot_at` finds the automatic snapshot that covers a range."""

    history: History
    page_url: str | None = None  # It ends in a slash.
    zone: tzinfo = UTC
    snapshot_at: Callable[[float, float], Path | None] | None = None

    def format(self, alert: Alert, kind: UpdateKind, now: float, started: float) -> Notification:
        """`started` is when this run of sglscope began."""
        incident, is_over = alert.incident, kind == "over"
        worst = incident.worst
        if is_over:
            title = f"Over after {words.duration(round(alert.seen - alert.since))}: {_subject(alert)}"
            lines = [
                self._ending(alert, now, started),
                self._present([each.finding for each in alert.members]),
            ]
            lines += (
                [] if alert.sent else ["This could not be sent while it lasted.", *self._causes(incident)]
            )
        else:
            title = f"{_HEADINGS[kind].format(worst.severity).capitalize()}: {_subject(alert)}"
            lines = [*self._causes(incident), f"Since {self._clock(alert.since, now)}."]
            if alert.is_flapping:
                lines.append(
                    f"It comes and goes, so it is over only after {words.duration(alert.quiet_s)} without it."
                )
        sent_labels = alert.sent.labels if alert.sent else None
        return Notification(
            alert.id,
            worst.severity,
            inert(title),
            "\n".join(map(inert, lines)),
            alert.since,
            labels=sent_labels if sent_labels and is_over else self._labels(alert),
            is_over=is_over,
            link=self._link(alert, now if is_over else alert.seen),
            snapshot=self._snapshot(alert),
            replaces=sent_labels,
        )

    def _causes(self, incident: Incident) -> list[str]:
        """For each cause, what users get, why, and the remedy."""
        lines, causes = [], incident.by_rule
        for cause in causes[:_MOST_CAUSES]:
            first, others = cause.worst, cause.targets[1:]
            likewise = f" Likewise {words.some_of(others, 10)}." if others else ""
            lines += [self._impact(first), f"Cause: {first.message}{likewise}"]
            lines += [f"Remedy: {first.remedy}"] * bool(first.remedy)
        if more := [cause.worst.rule for cause in causes[_MOST_CAUSES:]]:
            lines.append(f"Also found: {words.some_of(more, 10)}.")
        return lines

    def _impact(self, found: Finding) -> str:
        is_made_up_for = found.deployment and found.severity != "critical"
        if found.impact or found.category != "outage" or is_made_up_for:
            return found.impact or self._present([found])
        if found.deployment:
            return f"Users of {found.deployment} are not being served well."
        if found.dp_ranks:
            return f"{words.subject(found.target, found.dp_ranks, 'is', 'are')} not serving requests."
        return f"Users of {found.target} are not being served."

    def _ending(self, alert: Alert, now: float, started: float) -> str:
        span = f"from {self._clock(alert.since, now)} to {self._clock(alert.seen, now)}"
        if alert.seen < started:
            return f"It was seen {span}, when sglscope stopped, and has not been found since."
        return f"It lasted {span}."

    def _present(self, findings: list[Finding]) -> str:
        """What their users get now. That a finding has ended does not prove that those are fine."""
        names = {found.deployment or found.target for found in findings}
        watched = assess(self.history).about(names)
        gone = sorted(names - {row.target for row in watched.verdicts})
        sentences = [each.text for each in watched.by_state]
        return " ".join(sentences + [f"No longer watched: {words.some_of(gone)}."] * bool(gone))

    def _link(self, alert: Alert, end: float) -> str | None:
        places = {_place(member.finding) for member in alert.members}
        query = {"only": places.pop()} if len(places) == 1 else {}
        query |= {"start": f"{alert.since - _LEAD_IN_S:.0f}", "end": str(ceil(end))}
        if end > alert.seen:
            query["at"] = "worst"
        return self.page_url and f"{self.page_url}?{urlencode(query)}"

    def _snapshot(self, alert: Alert) -> str | None:
        if not (path := self.snapshot_at and self.snapshot_at(alert.opened, alert.seen)):
            return None
        return self.page_url + SNAPSHOTS_ROUTE + path.name if self.page_url else str(path)

    def _labels(self, alert: Alert) -> dict[str, str]:
        """The alert's labels. Those that its servers share pass unaltered, as Alertmanager routes by them."""
        lead, targets = alert.lead or alert.incident.worst, alert.targets
        of_servers = [set(info.labels.items()) for info in self.history.subjects() if info.name in targets]
        shared = sorted(set.intersection(*of_servers)) if of_servers else []
        labels = {re.sub(r"\W|^\d", "_", name, flags=re.ASCII): value for name, value in shared if name}
        labels |= {"target": targets[0]} if len(targets) == 1 else {}
        labels |= {"deployment": lead.deployment} if lead.deployment else {}
        return labels | {
            "alertname": lead.rule,
            "severity": lead.severity,
            "job": "sglscope",
            "incident": alert.id,
        }

    def _clock(self, time: float, now: float) -> str:
        return f"{words.clock(time, now, self.zone)} {words.zone_at(time, self.zone)}"


def _place(found: Finding) -> str:
    return f"deployment:{found.deployment}" if found.deployment else f"server:{found.target}"


def _subject(alert: Alert) -> str:
    """The worst rule with the servers that it found, and how many more servers have other findings."""
    rule = alert.incident.worst.rule
    names = [member.finding.target for member in alert.members if member.finding.rule == rule]
    where = names[0] if len(names) == 1 else words.counted(len(names), "server")
    if (deployment := alert.incident.worst.deployment) not in ("", where):
        where += f" of {deployment}"
    others = len(alert.targets) - len(names)
    return f"{rule} on {where}" + f", and other findings on {others:,} more" * bool(others)


def inert(text: str) -> str:
    """One line that mentions no one and has no markup, though servers and clients have put words in it."""
    return _EMPHASIS.sub("ˍ", words.printable(" ".join(text.split())).translate(_LOOK_ALIKES))


def sample_notification(now: float) -> Notification:
    labels = {"alertname": "sglscope-test", "severity": "info", "job": "sglscope"}
    body = "This is a test. Messages about incidents will arrive the same way."
    return Notification("sglscope-test", "info", "A test of sglscope", body, now, labels)
