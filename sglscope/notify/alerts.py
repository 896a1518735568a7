"""Follows the incidents that one receiver should know of, and decides when a message is due.

Nothing is queued. A message is due for as long as an alert differs from what its receiver was last sent,
so a receiver that was down gets the present state once, and not everything that it missed.
"""

from collections.abc import Iterable
from math import inf
from typing import Literal

from msgspec import Struct, field

from sglscope.model.incidents import GATHER_S, QUIET_S, TOGETHER_S, Incident, urgency
from sglscope.model.records import SEVERITIES, CannotTell, Finding, Severity
from sglscope.notify.silences import silence_of
from sglscope.storage.history import History

UpdateKind = Literal["begun", "worse", "spread", "over"]

FLAPPING_QUIET_S = 600  # An alert that comes and goes is over only after this long without a finding.
FLAPS_WITHIN_S = 900
RESTART_GRACE_S = 90  # The rules need a while to find again what the last run had found.


class Member(Struct):
    """The finding of one rule on one server, as it was when it was last seen."""

    finding: Finding
    seen: float

    @property
    def key(self) -> tuple[str, str]:
        return self.finding.target, self.finding.rule


class LastSent(Struct, frozen=True):
    """What a receiver last heard of an alert."""

    time: float
    severity: Severity
    targets: list[str]
    labels: dict[str, str]  # Alertmanager knows an alert by these.


class Alert(Struct):
    """An incident as one receiver hears of it. It outlasts restarts, and the pauses of one that flaps."""

    opened: float
    since: float
    id: str
    members: list[Member] = []
    is_flapping: bool = False
    sent: LastSent | None = field(default=None, name="told")
    # The finding that it is named after. Deliveries do not change it, so all receivers use the same name.
    lead: Finding | None = None

    @property
    def seen(self) -> float:
        return max(member.seen for member in self.members)

    @property
    def incident(self) -> Incident:
        """The incident, made of the findings that were open the last time that any was."""
        last = self.seen
        return Incident(sorted((each.finding for each in self.members if each.seen == last), key=urgency))

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(member.finding.target for member in self.members))

    @property
    def quiet_s(self) -> float:
        return FLAPPING_QUIET_S if self.is_flapping else QUIET_S


class SavedAlerts(Struct):
    """What is kept over a restart."""

    version: Literal[1] = 1
    alerts: list[Alert] = []
    recovered: list[tuple[str, str, float]] = []  # Each is a target, a rule and a time.


class Alerts:
    """The open alerts of one receiver."""

    def __init__(self, history: History, min_severity: Severity, saved: SavedAlerts) -> None:
        self._history, self._least = history, SEVERITIES.index(min_severity)
        self.open = saved.alerts
        self._recovered = {(target, rule): time for target, rule, time in saved.recovered}
        self.started = history.now()

    def saved(self) -> SavedAlerts:
        recovered = [(*key, time) for key, time in self._recovered.items()]
        return SavedAlerts(alerts=self.open, recovered=recovered)

    def update(self, findings: Iterable[Finding], now: float) -> None:
        """Take in the findings that are open now."""
        found = {
            (each.target, each.rule): each
            for each in findings
            if SEVERITIES.index(each.severity) <= self._least
        }
        for alert in self.open:
            self._refresh(alert, found, now)
        self.open = [alert for alert in self.open if alert.members]
        for finding in self._unsilenced(
            (each for each in found.values() if (each.held_until or 0) <= now), now
        ):
            alert = self._alert_for(finding, now)
            alert.members.append(member := Member(finding, now))
            alert.is_flapping |= now - self._recovered.get(member.key, -inf) < FLAPS_WITHIN_S
            alert.since = min(alert.since, finding.since)
        for alert in self.open:
            worst = alert.incident.worst
            if not alert.lead or now - alert.opened < GATHER_S or _is_worse(worst, alert.lead.severity):
                alert.lead = worst

    def due(self, alert: Alert, now: float) -> UpdateKind | None:
        """The message that the receiver is owed about this alert, if any."""
        if now - alert.seen >= alert.quiet_s and not self._may_be_found_again(alert, now):
            return "over"
        if (sent := alert.sent) is None:
            return "begun" if now - alert.opened >= GATHER_S else None
        findings = self._unsilenced(alert.incident.findings, now)
        if any(_is_worse(each, sent.severity) for each in findings):
            return "worse"
        has_spread = any(_is_news(each, alert, sent) for each in findings)
        return "spread" if has_spread and now - sent.time >= TOGETHER_S else None

    def close(self, alert: Alert, now: float) -> None:
        self.open = [each for each in self.open if each is not alert]
        recovered = self._recovered | {member.key: now for member in alert.members}
        self._recovered = {key: time for key, time in recovered.items() if now - time < FLAPS_WITHIN_S}

    def _refresh(self, alert: Alert, found: dict[tuple[str, str], Finding], now: float) -> None:
        """Take the alert's own findings out of `found`."""
        if alert.sent is None:
            alert.members = [
                member for member in alert.members if not silence_of(self._history, member.finding, now)
            ]
        last = max((member.seen for member in alert.members), default=now)
        for member in alert.members:
            if finding := found.pop(member.key, None):
                # A finding that was interrupted only by a restart of sglscope does not count as flapping.
                alert.is_flapping |= finding.since != member.finding.since and self.started <= last < now - 2
                member.finding, member.seen = finding, now

    def _alert_for(self, finding: Finding, now: float) -> Alert:
        def continues(member: Member) -> bool:
            """After a restart, the rules may give another cause for the same server's trouble."""
            before = member.finding
            return (
                member.seen < self.started > now - RESTART_GRACE_S
                and before.target == finding.target
                and before.category == finding.category
            )

        for alert in self.open:
            if any(each.finding.incident == finding.incident or continues(each) for each in alert.members):
                return alert
        self.open.append(alert := Alert(now, finding.since, finding.incident))
        return alert

    def _may_be_found_again(self, alert: Alert, now: float) -> bool:
        """Whether the rules of this run have yet to watch for long enough."""
        if alert.seen >= self.started:
            return False
        waiting = {(row.target, row.rule) for row in self._history.table(CannotTell) if row.wait_s}
        return now - self.started < RESTART_GRACE_S or any(member.key in waiting for member in alert.members)

    def _unsilenced(self, findings: Iterable[Finding], now: float) -> list[Finding]:
        return [each for each in findings if not silence_of(self._history, each, now)]


def _is_worse(finding: Finding, severity: Severity) -> bool:
    return SEVERITIES.index(finding.severity) < SEVERITIES.index(severity)


def _is_news(finding: Finding, alert: Alert, sent: LastSent) -> bool:
    """Once a deployment's users are known to be failing, only a new cause is news, and no other symptom."""
    if finding.target in sent.targets:
        return False
    told = {each.finding.deployment for each in alert.members if each.finding.target in sent.targets}
    if finding.deployment not in told - {""} or sent.severity != "critical":
        return True
    outages = {each.target for each in alert.incident.findings if each.category == "outage"}
    return finding.category == "outage" and outages.isdisjoint(sent.targets)
