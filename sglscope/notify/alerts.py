"""Groups findings into alerts, so that one incident is one message, and decides when a message is due.

Nothing is queued. A message is due for as long as an alert differs from what its receiver was last told,
so a receiver that was down gets the present state once, and not everything that it missed.
"""

from collections.abc import Iterable
from math import inf
from secrets import token_hex
from typing import Literal

from msgspec import Struct, field

from sglscope.model.records import CannotTell, Finding, Severity
from sglscope.notify.silences import silence_of
from sglscope.storage.findings import SEVERITIES, active_findings, urgency
from sglscope.storage.history import History

News = Literal["begun", "worse", "spread", "over"]

GATHER_S = 8  # A message waits this long for the findings that begin with its first.
TOGETHER_S = 60  # For so long, the same finding on another server belongs to the same incident.
HOLD_S, FLAPPING_HOLD_S = 20, 600  # For so long nothing must be found before an alert is over.
FLAPS_WITHIN_S = 900
RESTART_GRACE_S = 90  # The rules need a while to find again what the last run had found.
_HANDOVER_S = 10
_OUTAGES = frozenset({"unreachable", "rank-silent", "rank-missing", "no-progress"})


class Member(Struct):
    """The finding of one rule on one server, as it was when it was last seen."""

    finding: Finding
    seen: float

    @property
    def key(self) -> tuple[str, str]:
        return self.finding.target, self.finding.rule


class Told(Struct, frozen=True):
    """What a receiver last heard of an alert."""

    time: float
    severity: Severity
    targets: list[str]
    labels: dict[str, str]  # Alertmanager knows an alert by these.


class Alert(Struct):
    """One incident, as one receiver hears of it."""

    opened: float
    since: float
    id: str = field(default_factory=lambda: token_hex(8))
    members: list[Member] = []
    is_flapping: bool = False
    told: Told | None = None

    @property
    def seen(self) -> float:
        return max(member.seen for member in self.members)

    @property
    def findings(self) -> list[Finding]:
        """Those that were there when any last was, worst first."""
        last = self.seen
        return sorted((member.finding for member in self.members if member.seen == last), key=urgency)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(member.finding.target for member in self.members))

    @property
    def hold_s(self) -> float:
        return FLAPPING_HOLD_S if self.is_flapping else HOLD_S


class Saved(Struct):
    """What is kept over a restart."""

    version: Literal[1] = 1
    alerts: list[Alert] = []
    recovered: list[tuple[str, str, float]] = []  # Each is a target, a rule and a time.


class Alerts:
    """The open alerts of one receiver."""

    def __init__(self, history: History, min_severity: Severity, saved: Saved) -> None:
        self._history, self._least = history, SEVERITIES.index(min_severity)
        self.open = saved.alerts
        self._recovered = {(target, rule): time for target, rule, time in saved.recovered}
        self.started = history.now()

    def saved(self) -> Saved:
        return Saved(alerts=self.open, recovered=[(*key, time) for key, time in self._recovered.items()])

    def update(self, now: float) -> list[tuple[Alert, News]]:
        """Take in the present findings, and return the messages that are due."""
        found = {
            (each.target, each.rule): each
            for each in active_findings(self._history)
            if SEVERITIES.index(each.severity) <= self._least
        }
        for alert in self.open:
            self._refresh(alert, found, now)
        self.open = [alert for alert in self.open if alert.members]
        for finding in self._unsilenced(found.values(), now):
            alert = self._alert_for(finding, now)
            alert.members.append(member := Member(finding, now))
            alert.is_flapping |= now - self._recovered.get(member.key, -inf) < FLAPS_WITHIN_S
            alert.since = min(alert.since, finding.since)
        return [(alert, news) for alert in self.open if (news := self._news(alert, now))]

    def close(self, alert: Alert, now: float) -> None:
        self.open.remove(alert)
        recovered = self._recovered | {member.key: now for member in alert.members}
        self._recovered = {key: time for key, time in recovered.items() if now - time < FLAPS_WITHIN_S}

    def _refresh(self, alert: Alert, found: dict[tuple[str, str], Finding], now: float) -> None:
        """Take the alert's own findings out of `found`."""
        if alert.told is None:
            alert.members = [
                member for member in alert.members if not silence_of(self._history, member.finding, now)
            ]
        last = max((member.seen for member in alert.members), default=now)
        for member in alert.members:
            if finding := found.pop(member.key, None):
                # A finding that a restart of sglscope has interrupted does not flap.
                alert.is_flapping |= finding.since != member.finding.since and self.started <= last < now - 2
                member.finding, member.seen = finding, now

    def _alert_for(self, finding: Finding, now: float) -> Alert:
        def is_its_incident(alert: Alert) -> bool:
            if _is_chore(alert.members[0].finding) != _is_chore(finding):
                return False
            if alert.told is None:
                return True
            # Whoever was told of slow or failing requests still has to hear that the server has stopped.
            if finding.rule in _OUTAGES and _OUTAGES.isdisjoint(each.finding.rule for each in alert.members):
                return False
            for member in alert.members:
                if member.finding.target != finding.target:
                    if member.finding.rule == finding.rule and now - alert.opened < TOGETHER_S:
                        return True
                # A finding that goes on and harms no one, such as a cold cache, must hide no other.
                elif member.finding.impact if member.seen == now else self._has_just_gone(member, now):
                    return True
            return False

        told_first = sorted(self.open, key=lambda alert: alert.told is None)
        if (alert := next(filter(is_its_incident, told_first), None)) is None:
            self.open.append(alert := Alert(now, finding.since))
        return alert

    def _has_just_gone(self, member: Member, now: float) -> bool:
        if member.seen < self.started:
            return now - self.started < RESTART_GRACE_S
        return now - member.seen < _HANDOVER_S

    def _news(self, alert: Alert, now: float) -> News | None:
        if now - alert.seen >= alert.hold_s and not self._may_be_found_again(alert, now):
            return "over"
        if (told := alert.told) is None:
            return "begun" if now - alert.opened >= GATHER_S else None
        findings = self._unsilenced(alert.findings, now)
        if any(SEVERITIES.index(each.severity) < SEVERITIES.index(told.severity) for each in findings):
            return "worse"
        has_spread = not {each.target for each in findings} <= set(told.targets)
        return "spread" if has_spread and now - told.time >= TOGETHER_S else None

    def _may_be_found_again(self, alert: Alert, now: float) -> bool:
        """Whether the rules of this run have yet to watch for long enough."""
        if alert.seen >= self.started:
            return False
        waiting = {(row.target, row.rule) for row in self._history.table(CannotTell) if row.wait_s}
        return now - self.started < RESTART_GRACE_S or any(member.key in waiting for member in alert.members)

    def _unsilenced(self, findings: Iterable[Finding], now: float) -> list[Finding]:
        return [each for each in findings if not silence_of(self._history, each, now)]


def _is_chore(finding: Finding) -> bool:
    """A legacy caller can go on for weeks, and must not keep an incident from being over."""
    return finding.rule == "legacy-caller"
