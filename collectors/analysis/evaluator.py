"""Runs the rules, and records each finding's onset and end."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from sglscope.collectors.analysis.findings import SEVERITIES
from sglscope.collectors.analysis.rules import RULES, Rule
from sglscope.collectors.analysis.scene import Scene
from sglscope.collectors.analysis.verdicts import Firing, Needs, Verdict
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.series.history import validity_s
from sglscope.collectors.series.records import CannotTell, Event, Finding
from sglscope.collectors.series.store import Store
from sglscope.collectors.thresholds import Thresholds


@dataclass(slots=True)
class _Case:
    """A finding that has not ended."""

    finding: Finding
    eased_at: float | None = None  # since when the rule has said less than the finding does
    cleared_at: float | None = None  # since when it has not fired at all


class Evaluator:
    def __init__(self, store: Store, thresholds: Thresholds) -> None:
        self._store, self._thresholds = store, thresholds
        self._dockets: dict[str, _Docket] = {}

    def evaluate(self, now: float) -> None:
        scenes = {
            info.name: Scene(self._store, info, now, self._thresholds)
            for info in self._store.targets()
            if info.state != "departed"
        }
        for name in self._dockets.keys() - scenes.keys():
            self._dockets.pop(name).close(now)

        pools: defaultdict[tuple[str, str | None], list[Scene]] = defaultdict(list)
        for scene in scenes.values():
            if scene.info.model:
                pools[scene.info.model, scene.info.role].append(scene)
                scene.peers = pools[scene.info.model, scene.info.role]
        for name, scene in scenes.items():
            if name not in self._dockets:
                self._dockets[name] = _Docket(self._store, name)
            self._dockets[name].review(scene)
        for pool in pools.values():
            pool.clear()  # a cycle, which would keep each scene's windows until the garbage collector runs


class _Docket:
    """One target's findings, from one evaluation to the next."""

    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self._cases: dict[str, _Case] = {}
        self._ended_at: dict[str, float] = {}

    def review(self, scene: Scene) -> None:
        cannot_tell = []
        is_down = False
        for rule in RULES:
            verdict = rule.judge(scene)
            if isinstance(verdict, Needs):
                cannot_tell.append(CannotTell(self._target, rule.id, verdict.what))
            if case := self._cases.get(rule.id):
                self._follow(scene, rule, case, verdict, is_down)
            elif isinstance(verdict, Firing):
                self._open(scene.now, rule, verdict)
            if rule.hides and (case := self._cases.get(rule.id)):
                scene.hide(case.finding.dp_ranks)
                is_down |= not case.finding.dp_ranks and not scene.answers
        self._publish(cannot_tell)

    def close(self, now: float) -> None:
        for rule in list(self._cases):
            self._end(now, rule)
        self._publish([])

    def _open(self, now: float, rule: Rule, firing: Firing) -> None:
        # The onset is part of a finding's identity, so it must not reach back into the one before.
        is_new = self._ended_at.get(rule.id, -inf) <= firing.since <= now
        finding = self._finding(rule, firing, firing.since if is_new else now)
        self._cases[rule.id] = _Case(finding)
        self._record(now, "finding", finding.message, finding)

    def _follow(self, scene: Scene, rule: Rule, case: _Case, verdict: Verdict, is_down: bool) -> None:
        """A finding gets worse at once, but eases or ends only after a hold, so that it does not flap."""
        now, before, thresholds = scene.now, case.finding, scene.thresholds
        hold_s = thresholds.recovered_s if rule.recovers and verdict is None else thresholds.clear_s
        if rule.reads != "anything" and (is_down or (rule.hides and scene.hides_any(before.dp_ranks))):
            hold_s = 0  # an earlier rule has taken over
        elif isinstance(verdict, Needs):
            hold_s = max(hold_s, validity_s(scene.history, LOADS))  # outlast one failed poll at any interval

        if not isinstance(verdict, Firing):
            case.cleared_at = case.cleared_at or now
            if now - case.cleared_at >= hold_s:
                self._end(now, rule.id)
            return
        case.cleared_at = None
        finding = self._finding(rule, verdict, before.since)
        if _says_less(finding, before):
            case.eased_at = case.eased_at or now
            if now - case.eased_at < hold_s:
                return
        case.finding, case.eased_at = finding, None
        if (finding.severity, finding.dp_ranks) != (before.severity, before.dp_ranks):
            self._record(now, "finding", finding.message, finding)

    def _end(self, now: float, rule: str) -> None:
        case = self._cases.pop(rule)
        until = self._ended_at[rule] = max(case.cleared_at or now, case.finding.since)
        self._record(now, "finding-end", f"Ended: {case.finding.message}", replace(case.finding, until=until))

    def _finding(self, rule: Rule, firing: Firing, since: float) -> Finding:
        return Finding(self._target, rule.id, **firing._replace(since=since)._asdict())

    def _record(self, now: float, kind: str, message: str, finding: Finding) -> None:
        self._store.add_event(Event(now, self._target, kind, message, finding.dp_ranks, finding))

    def _publish(self, cannot_tell: list[CannotTell]) -> None:
        self._store.put_rows(Finding, self._target, [case.finding for case in self._cases.values()])
        self._store.put_rows(CannotTell, self._target, cannot_tell)


def _says_less(finding: Finding, before: Finding) -> bool:
    milder = SEVERITIES.index(finding.severity) - SEVERITIES.index(before.severity)
    if milder < 0 or not set(finding.dp_ranks) <= set(before.dp_ranks):
        return False
    return milder > 0 or finding.dp_ranks != before.dp_ranks
