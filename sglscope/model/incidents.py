"""Defines an incident: the findings that belong to one episode of trouble, and are shown and sent as one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from sglscope.model.records import SEVERITIES, Finding

GATHER_S = 8  # Findings that begin on one server within this time are one incident.
TOGETHER_S = 60  # Within this time, the same finding on another server belongs to the same incident.
QUIET_S = 20  # An incident is over once nothing has been found for this long.

_HANDOVER_S = 8  # Within this time after one finding ends, another on that server takes over from it.
_MANY_SERVERS = 3  # From this many servers on, one cause is shown once and not for each server.


def urgency(finding: Finding) -> tuple[int, bool, int, float]:
    """Sorts the worst first. Within a severity, harm to users comes first and a deprecation last.

    In a deployment, an outage comes before the harm that it does elsewhere.
    """
    is_cause = bool(finding.deployment) and finding.category == "outage"
    return (
        SEVERITIES.index(finding.severity),
        not (finding.impact or (is_cause and finding.severity == "critical")),
        -1 if is_cause else finding.category == "deprecation",
        finding.since,
    )


class Incident(NamedTuple):
    """The worst finding gives an incident its harm and its cause. The others are its symptoms."""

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

    @property
    def by_rule(self) -> list["Incident"]:
        """Its findings divided by rule, the worst first."""
        groups = defaultdict(list)
        for found in self.findings:
            groups[found.rule].append(found)
        return [Incident(group) for group in groups.values()]

    @property
    def parts(self) -> list["Incident"]:
        """What a reader is shown in turn: each finding, except that a rule on many servers is shown once."""
        parts = []
        for part in self.by_rule:
            is_widespread = len(part.targets) >= _MANY_SERVERS
            parts += [part] if is_widespread else [Incident([found]) for found in part.findings]
        return parts

    @property
    def summary(self) -> str:
        """One line on the worst finding, with the number of servers that have it."""
        servers = len(self.by_rule[0].targets)
        return f"On {servers:,} servers. " * (servers > 1) + (
            self.worst.impact or self.worst.headline or self.worst.message
        )

    @property
    def details(self) -> str:
        """The part of the worst finding's message that the summary leaves out."""
        worst = self.worst
        return worst.message.removeprefix("" if worst.impact else worst.headline or worst.message).strip()


@dataclass(slots=True)
class _Member:
    finding: Finding
    joined: float
    ended: float = inf


@dataclass(slots=True)
class _OpenIncident:
    first: Finding  # The finding that opened it, as it was then.
    opened: float
    members: dict[tuple[str, str], _Member] = field(default_factory=dict)  # By target and rule.

    def takes(self, finding: Finding, now: float) -> bool:
        # Information and deprecations can last for weeks, and would keep an incident from ending.
        if not (finding.is_trouble and self.first.is_trouble):
            return (self.first.rule, self.first.is_serious) == (finding.rule, finding.is_serious)
        if any(_is_same_trouble(member, finding, now) for member in self.members.values()):
            return True
        is_gathering = now - self.opened < GATHER_S
        # Whoever knows of slow or failing requests still has to hear that the server has stopped.
        has_outage = any(member.finding.category == "outage" for member in self.members.values())
        if finding.category == "outage" and not (has_outage or is_gathering):
            return False
        for member in self.members.values():
            other = member.finding
            if other.target != finding.target:
                is_related = other.rule == finding.rule and now - member.joined < TOGETHER_S
            elif member.ended <= now:
                is_related = now - member.ended < (QUIET_S if other.rule == finding.rule else _HANDOVER_S)
            else:  # A finding that goes on and harms no one, such as a cold cache, must not hide a new one.
                is_related = bool(other.impact) or other.category == "outage" or is_gathering
            if is_related:
                return True
        return False


def _is_same_trouble(member: _Member, finding: Finding, now: float) -> bool:
    """The harm to a deployment's users is one incident, whether it shows at a router or on either PD side."""
    other = member.finding
    if not finding.deployment or finding.deployment != other.deployment or now - member.ended >= QUIET_S:
        return False
    is_along_path = finding.deployment in (finding.target, other.target) or finding.side != other.side
    is_felt = all(each.impact or each.severity == "critical" for each in (finding, other))
    return is_felt and (is_along_path or other.severity == "critical")


class IncidentTracker:
    """Decides which incident a finding belongs to, from the findings that are open or have just ended."""

    def __init__(self) -> None:
        self._open: dict[str, _OpenIncident] = {}

    def assign(self, finding: Finding, now: float) -> Finding:
        """The finding, with the id of the open incident that it belongs to, or else of a new one."""
        self._open = {
            name: incident
            for name, incident in self._open.items()
            if any(now - member.ended < QUIET_S for member in incident.members.values())
        }
        new = f"{finding.rule}-{round(now * 1000):x}" + "-info" * (not finding.is_serious)
        name = next((name for name, incident in self._open.items() if incident.takes(finding, now)), new)
        finding = replace(finding, incident=name)
        incident = self._open.setdefault(name, _OpenIncident(finding, now))
        incident.members[finding.target, finding.rule] = _Member(finding, now)
        return finding

    def update(self, finding: Finding, before: Finding, now: float) -> Finding:
        """A finding stays in its incident as it changes, unless it turns from information into trouble."""
        incident = self._open[before.incident]
        if finding.is_serious and not incident.first.is_serious:
            self.end(before, now)
            return self.assign(finding, now)
        member = incident.members[finding.target, finding.rule]
        member.finding = replace(finding, incident=before.incident)
        return member.finding

    def end(self, finding: Finding, now: float) -> None:
        self._open[finding.incident].members[finding.target, finding.rule].ended = now


def incidents_of(findings: Iterable[Finding]) -> list[Incident]:
    """The incidents that these findings belong to, the worst first."""
    groups = defaultdict(list)
    for found in _with_incidents(list(findings)):
        groups[found.incident].append(found)
    incidents = (Incident(sorted(group, key=urgency)) for group in groups.values())
    return sorted(incidents, key=lambda incident: urgency(incident.worst))


def _with_incidents(findings: list[Finding]) -> list[Finding]:
    """Findings that are read from Prometheus name no incident, since no shard sees those of the others."""
    tracker, assigned = IncidentTracker(), []
    for found in sorted((each for each in findings if not each.incident), key=lambda each: each.since):
        assigned.append(found := tracker.assign(found, found.since))
        tracker.end(found, found.until or inf)
    return [each for each in findings if each.incident] + assigned
