"""Finds the rollouts among the events of a range: replicas that leave, restart or join, one after another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from sglscope.common.words import counted, listed, some_of
from sglscope.model.deploys import OUTCOMES, Deploy
from sglscope.model.messages import Message, code_of
from sglscope.model.records import Event, Finding, Setting, TargetInfo
from sglscope.sglang.setups import changes_in_words, differences
from sglscope.storage.history import History

_STEPS = ("gap", "recovery", "restart", "settings", "join", "start", "stop", "ready")
_OURS = ("not-running", "running-again")  # These are gaps of sglscope itself.
_LEFT = ("departed", "no-longer-scraped")
_PAUSE_S = 300  # A rollout is over once all replicas have been back for this long.
_SETTINGS_KNOWN_S = 30


class Rollout(NamedTuple):
    """One rollout of one deployment."""

    deployment: str
    events: list[Event]
    restarted: list[str]
    joined: list[str]
    left: list[str]
    changes: str  # It is empty if no change of release or flags was seen.
    is_over: bool

    @property
    def since(self) -> float:
        return self.events[0].time

    @property
    def last(self) -> float:
        return self.events[-1].time

    @property
    def summary(self) -> str:
        parts = (
            f"{some_of(names) if len(names) < 3 else counted(len(names), 'replica')} {what}"
            for names, what in ((self.restarted, "restarted"), (self.joined, "joined"), (self.left, "left"))
            if names
        )
        changed = f"It changed {self.changes}." if self.changes else "No change of release or flags was seen."
        return f"{self.deployment}: {listed(parts, 'and')}. {changed}"

    def has(self, target: str, time: float) -> bool:
        """Whether something that happened to a server at about this time is a step of it."""
        is_during = self.since - _SETTINGS_KNOWN_S <= time <= self.last + _SETTINGS_KNOWN_S
        return is_during and target in (*self.restarted, *self.joined, *self.left)

    def has_deploy(self, deploy: Deploy) -> bool:
        return all(self.has(target, deploy.time) for target in deploy.targets)

    def verdict_among(self, deploys: Iterable[Deploy]) -> Deploy | None:
        """The most telling of the verdicts on its replicas."""
        return min(
            filter(self.has_deploy, deploys), key=lambda each: OUTCOMES.index(each.outcome), default=None
        )

    def explains(self, found: Finding) -> bool:
        """Whether a finding only says that one of its replicas was away."""
        is_absence = found.rule in ("rollout", "starting") or (found.held_until or -inf) > (
            found.until or inf
        )
        return is_absence and self.has(found.target, found.since)


def rollouts_in(history: History, events: Sequence[Event], end: float) -> list[Rollout]:
    """`events` are those of a range that ends at `end`."""
    if not (steps := [each for each in events if each.kind in _STEPS and code_of(each.message) not in _OURS]):
        return []
    infos, by_deployment = {info.name: info for info in history.targets(end)}, defaultdict(list)
    for event in steps:
        if (info := infos.get(event.target)) and info.deployment:
            by_deployment[info.deployment].append(event)
    found = (
        _rollout(history, name, run, infos, end)
        for name, own in by_deployment.items()
        for run in _runs(own, history.origin.starting_s)
    )
    return sorted(filter(None, found), key=lambda each: each.since)


def without_steps(events: Iterable[Event], rollouts: Iterable[Rollout]) -> list[Event]:
    steps = {id(event) for rollout in rollouts for event in rollout.events}
    return [event for event in events if id(event) not in steps]


def verdict_in_words(deploy: Deploy | None) -> str:
    """A rollout has named the changes already, so they are left out."""
    if deploy is None:
        return ""
    changes = deploy.message.then
    figures = changes.then if isinstance(changes, Message) else None
    return f"{some_of(deploy.targets)}: {deploy.message.followed_by(figures)}"


def _runs(events: list[Event], starting_s: float) -> Iterator[list[Event]]:
    run, away = [events[0]], set[str]()
    for event in events[1:]:
        away = away | {run[-1].target} if run[-1].kind in ("gap", "stop") else away - {run[-1].target}
        if event.time - run[-1].time > (starting_s if away else _PAUSE_S):
            yield run
            run, away = [], set()
        run.append(event)
    yield run


def _rollout(
    history: History, name: str, events: list[Event], infos: dict[str, TargetInfo], end: float
) -> Rollout | None:
    """None if it is only a flapping connection, a lone restart that changed nothing, or crashes."""

    def targets(kind: str, codes: Sequence[str] = ()) -> list[str]:
        chosen = (e for e in events if e.kind == kind and (not codes or code_of(e.message) in codes))
        return list(dict.fromkeys(each.target for each in chosen))

    removed, restarted = targets("gap", _LEFT), targets("restart")
    joined = [each for each in targets("join") if each not in restarted]
    left = [each for each in removed if infos[each].state == "departed"]
    if not (returned := restarted + joined):
        return None
    changes = _changes(history, returned, restarted + removed, events, end)
    if not (changes or removed) and (len(returned) < 2 or _has_broken(history, events)):
        return None
    is_over = end - events[-1].time >= _PAUSE_S or all(
        infos[each.target].state in ("up", "departed") for each in events
    )
    return Rollout(name, events, restarted, joined, left, changes, is_over)


def _has_broken(history: History, steps: list[Event]) -> bool:
    """Whether a replica crashed, or its absence was an outage for users."""
    targets = {step.target for step in steps}
    events = history.events(steps[0].time - _SETTINGS_KNOWN_S, steps[-1].time)
    return any(
        event.kind == "crash" or (found and (found.category, found.severity) == ("outage", "critical"))
        for event, found in ((each, each.finding) for each in events if each.target in targets)
    )


def _changes(history: History, new: list[str], old: list[str], events: list[Event], end: float) -> str:
    """Compares the first new replica of each role with an old one of that role, itself if possible."""
    before = {info.name: info for info in history.targets(events[0].time - 1e-3)}
    after = {info.name: info for info in history.targets(min(end, events[-1].time + _SETTINGS_KNOWN_S))}
    changes: dict[str, tuple[Setting, Setting]] = {}
    first_of_role = {
        after[name].role: after[name] for name in reversed(new) if name in after and after[name].model
    }
    for info in first_of_role.values():
        earlier = (before[name] for name in (info.name, *old, *before) if name in before)
        if like := next((each for each in earlier if each.role == info.role and each.model), None):
            changes |= differences(like, info)
    return changes_in_words(changes)
