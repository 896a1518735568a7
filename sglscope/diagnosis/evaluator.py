"""Runs the rules, and records the onset and the end of each finding."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Firing, Rule
from sglscope.model.catalog import LOADS
from sglscope.model.records import CannotTell, Event, Finding
from sglscope.storage.findings import SEVERITIES
from sglscope.storage.history import validity_s
from sglscope.storage.memory import Store

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenFinding:
    finding: Finding
    eased_at: float | None = None  # Since when the rule has said less than the finding does.
    cleared_at: float | None = None  # Since when the rule has not fired at all.


class Evaluator:
    """Judges every target of a store by some rules. A rule that raises is reported, and the others go on."""

    def __init__(self, store: Store, rules: Iterable[Rule]) -> None:
        self._store, self._rules = store, tuple(rules)
        self._open: dict[str, dict[str, _OpenFinding]] = {}  # By target, and then by rule.
        self._ended_at: dict[str, dict[str, float]] = defaultdict(dict)
        self._errors: dict[str, Exception] = {}  # By rule, in this evaluation.

    def evaluate(self, now: float) -> None:
        infos = [info for info in self._store.targets() if info.state != "departed"]
        servers = {info.name: Observation(self._store, info, now) for info in infos}
        for name in self._open.keys() - servers.keys():
            for rule in list(self._open[name]):
                self._end(now, name, rule)
            self._publish(name, [])
            del self._open[name]
            self._ended_at.pop(name, None)
        pools: defaultdict[tuple[str, str | None], list[Observation]] = defaultdict(list)
        for server in servers.values():
            if server.info.model:
                server.peers = pool = pools[server.info.model, server.info.role]
                pool.append(server)
        for server in servers.values():
            self._review(server)
        # Peers refer to each other, which would keep their windows in memory until a garbage collection.
        for pool in pools.values():
            pool.clear()
        self._report_errors()

    def _review(self, server: Observation) -> None:
        findings = self._open.setdefault(server.name, {})
        cannot_tell, is_down = [], False
        for rule in self._rules:
            verdict = self._judge(rule, server)
            if isinstance(verdict, Needs):
                cannot_tell.append(CannotTell(server.name, rule.id, *verdict))
            if rule.id in findings:
                self._follow(server, rule, verdict, is_down)
            elif isinstance(verdict, Finding):
                # The onset is part of a finding's identity, so it must not reach back into the one before.
                is_new = self._ended_at[server.name].get(rule.id, -inf) <= verdict.since <= server.now
                findings[rule.id] = _OpenFinding(verdict if is_new else replace(verdict, since=server.now))
                self._store.add_event(Event.about(findings[rule.id].finding, server.now))
            if rule.hides and (current := findings.get(rule.id)):
                server.hide(current.finding.dp_ranks)
                is_down |= not current.finding.dp_ranks and not server.answers
        self._publish(server.name, cannot_tell)

    def _judge(self, rule: Rule, server: Observation) -> Finding | Needs | None:
        found = None
        try:
            if not isinstance(verdict := rule.judge(server), Firing):
                return verdict
            words = f"The rule {rule.id} fires on {server.name}."
            found = Finding(server.name, rule.id, message=words, **vars(verdict))
            current = self._open[server.name].get(rule.id)
            if current and _facts(current.finding) == _facts(found):
                return current.finding
            message, remedy = rule.describe(found, found.evidence)
            return replace(found, message=message, remedy=remedy)
        except Exception as error:
            self._errors[rule.id] = error
            return found or Needs("a fix, since it failed")  # A finding counts even without its words.

    def _follow(
        self, server: Observation, rule: Rule, verdict: Finding | Needs | None, is_down: bool
    ) -> None:
        """A finding gets worse at once, but eases or ends only after a hold, so that it does not flap."""
        current = self._open[server.name][rule.id]
        now, before = server.now, current.finding
        hold_s = rule.recovered_s if rule.recovers and verdict is None else rule.clear_s
        if rule.needs != "nothing" and (is_down or (rule.hides and server.hides_any(before.dp_ranks))):
            hold_s = 0  # An earlier rule has taken over.
        elif isinstance(verdict, Needs):  # The finding must outlast one failed poll, at any interval.
            hold_s = max(hold_s, validity_s(server.history, LOADS))
        if not isinstance(verdict, Finding):
            current.cleared_at = current.cleared_at or now
            if now - current.cleared_at >= hold_s:
                self._end(now, server.name, rule.id)
            return
        current.cleared_at = None
        finding = replace(verdict, since=before.since)
        if _says_less(finding, before):
            current.eased_at = current.eased_at or now
            if now - current.eased_at < hold_s:
                return
        current.finding, current.eased_at = finding, None
        if (finding.severity, finding.dp_ranks) != (before.severity, before.dp_ranks):
            self._store.add_event(Event.about(finding, now))

    def _end(self, now: float, target: str, rule: str) -> None:
        current = self._open[target].pop(rule)
        until = self._ended_at[target][rule] = max(current.cleared_at or now, current.finding.since)
        self._store.add_event(Event.about(replace(current.finding, until=until), now))

    def _publish(self, target: str, cannot_tell: list[CannotTell]) -> None:
        self._store.put_rows(Finding, target, [current.finding for current in self._open[target].values()])
        self._store.put_rows(CannotTell, target, cannot_tell)

    def _report_errors(self) -> None:
        for rule in self._rules:
            error = self._errors.pop(rule.id, None)
            # The page gets only the error's type, since its text could quote a reply.
            problem = f"The rule {rule.id} fails with {type(error).__name__}; the others go on. See the log."
            if self._store.set_problem(f"rule {rule.id}", problem if error else None) and error:
                log.error("The rule %s failed", rule.id, exc_info=error)


def _facts(finding: Finding) -> tuple[object, ...]:
    return finding.severity, finding.dp_ranks, finding.evidence


def _says_less(finding: Finding, before: Finding) -> bool:
    milder = SEVERITIES.index(finding.severity) - SEVERITIES.index(before.severity)
    if milder < 0 or not set(finding.dp_ranks) <= set(before.dp_ranks):
        return False
    return milder > 0 or finding.dp_ranks != before.dp_ranks
