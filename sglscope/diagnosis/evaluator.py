"""Runs the rules, and records each finding's onset and end."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Needs, Verdict
from sglscope.diagnosis.rules.order import RULES, Rule
from sglscope.diagnosis.thresholds import Thresholds
from sglscope.model.catalog import LOADS
from sglscope.model.records import CannotTell, Event, Finding
from sglscope.storage.findings import SEVERITIES
from sglscope.storage.history import validity_s
from sglscope.storage.memory import Store


@dataclass(slots=True)
class _OpenFinding:
    """A finding that has not ended."""

    finding: Finding
    eased_at: float | None = None  # since when the rule has said less than the finding does
    cleared_at: float | None = None  # since when it has not fired at all


class Evaluator:
    def __init__(self, store: Store, thresholds: Thresholds) -> None:
        self._store, self._thresholds = store, thresholds
        self._by_target: dict[str, _TargetFindings] = {}

    def evaluate(self, now: float) -> None:
        servers = {
            info.name: Observation(self._store, info, now, self._thresholds)
            for info in self._store.targets()
            if info.state != "departed"
        }
        for name in self._by_target.keys() - servers.keys():
            self._by_target.pop(name).close(now)

        pools: defaultdict[tuple[str, str | None], list[Observation]] = defaultdict(list)
        for server in servers.values():
            if server.info.model:
                pools[server.info.model, server.info.role].append(server)
                server.peers = pools[server.info.model, server.info.role]
        for name, server in servers.items():
            if name not in self._by_target:
                self._by_target[name] = _TargetFindings(self._store, name)
            self._by_target[name].review(server)
        for pool in pools.values():
            pool.clear()  # a cycle, which would keep each scene's windows until the garbage collector runs


class _TargetFindings:
    """One target's findings, from one evaluation to the next."""

    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self._open_findings: dict[str, _OpenFinding] = {}
        self._ended_at: dict[str, float] = {}

    def review(self, server: Observation) -> None:
        cannot_tell = []
        is_down = False
        for rule in RULES:
            verdict = rule.judge(server)
            if isinstance(verdict, Needs):
                cannot_tell.append(CannotTell(self._target, rule.id, verdict.what))
            if current := self._open_findings.get(rule.id):
                self._follow(server, rule, current, verdict, is_down)
            elif isinstance(verdict, Firing):
                self._open(server.now, rule, verdict)
            if rule.hides and (current := self._open_findings.get(rule.id)):
                server.hide(current.finding.dp_ranks)
                is_down |= not current.finding.dp_ranks and not server.answers
        self._publish(cannot_tell)

    def close(self, now: float) -> None:
        for rule in list(self._open_findings):
            self._end(now, rule)
        self._publish([])

    def _open(self, now: float, rule: Rule, firing: Firing) -> None:
        # The onset is part of a finding's identity, so it must not reach back into the one before.
        is_new = self._ended_at.get(rule.id, -inf) <= firing.since <= now
        finding = self._finding(rule, firing, firing.since if is_new else now)
        self._open_findings[rule.id] = _OpenFinding(finding)
        self._record(now, "finding", finding.message, finding)

    def _follow(
        self, server: Observation, rule: Rule, current: _OpenFinding, verdict: Verdict, is_down: bool
    ) -> None:
        """A finding gets worse at once, but eases or ends only after a hold, so that it does not flap."""
        now, before, thresholds = server.now, current.finding, server.thresholds
        hold_s = thresholds.recovered_s if rule.recovers and verdict is None else thresholds.clear_s
        if rule.reads != "anything" and (is_down or (rule.hides and server.hides_any(before.dp_ranks))):
            hold_s = 0  # an earlier rule has taken over
        elif isinstance(verdict, Needs):
            hold_s = max(hold_s, validity_s(server.history, LOADS))  # outlast one failed poll at any interval

        if not isinstance(verdict, Firing):
            current.cleared_at = current.cleared_at or now
            if now - current.cleared_at >= hold_s:
                self._end(now, rule.id)
            return
        current.cleared_at = None
        finding = self._finding(rule, verdict, before.since)
        if _says_less(finding, before):
            current.eased_at = current.eased_at or now
            if now - current.eased_at < hold_s:
                return
        current.finding, current.eased_at = finding, None
        if (finding.severity, finding.dp_ranks) != (before.severity, before.dp_ranks):
            self._record(now, "finding", finding.message, finding)

    def _end(self, now: float, rule: str) -> None:
        current = self._open_findings.pop(rule)
        until = self._ended_at[rule] = max(current.cleared_at or now, current.finding.since)
        self._record(
            now, "finding-end", f"Ended: {current.finding.message}", replace(current.finding, until=until)
        )

    def _finding(self, rule: Rule, firing: Firing, since: float) -> Finding:
        return Finding(self._target, rule.id, **firing._replace(since=since)._asdict())

    def _record(self, now: float, kind: str, message: str, finding: Finding) -> None:
        self._store.add_event(Event(now, self._target, kind, message, finding.dp_ranks, finding))

    def _publish(self, cannot_tell: list[CannotTell]) -> None:
        self._store.put_rows(
            Finding, self._target, [current.finding for current in self._open_findings.values()]
        )
        self._store.put_rows(CannotTell, self._target, cannot_tell)


def _says_less(finding: Finding, before: Finding) -> bool:
    milder = SEVERITIES.index(finding.severity) - SEVERITIES.index(before.severity)
    if milder < 0 or not set(finding.dp_ranks) <= set(before.dp_ranks):
        return False
    return milder > 0 or finding.dp_ranks != before.dp_ranks
