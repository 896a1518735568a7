"""Notices each restart and each new replica, and records a verdict on it once it has served for a while."""

from collections import deque
from dataclasses import dataclass
from math import inf

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.insights.deploys import BLOCK_S, Difference, Profile, Verdict, judge, profile
from sglscope.model.deploys import DEPLOY, Outcome
from sglscope.model.messages import Message, message
from sglscope.model.records import Event, TargetInfo
from sglscope.sglang.setups import changes_in_words, differences
from sglscope.storage.memory import Store

# A deploy is judged after so many blocks of time. Warming up can last minutes, so a verdict can be revised.
_LOOKS = (12, 30, 90, 180, 360)
_FIRM_LOOK = 2  # From this look on, only "cannot tell" is tried again.
_BEFORE_BLOCKS = 180
_ENDINGS = ("gap", "crash", "stop")
_MOST_PEERS, _MOST_CANDIDATES = 3, 256
_PER_TURN = 2  # Live, so many profiles are made at one evaluation, so that a rollout delays no finding.
_LATE_EVENT_S = 60
_DISCOVERY_S = 60  # A server that is found this soon after watching began was there before.


@dataclass(eq=False)
class _Launch:
    """One process of a server. Its `traffic` is measured soon after its end, before the samples expire."""

    info: TargetInfo
    began: float
    is_new: bool = False  # Whether its start was seen.
    ended: float = inf
    has_left: bool = False
    traffic: Profile | None = None
    # The rest is used only while it waits for its verdict.
    earlier: "_Launch | None" = None
    ready: float = inf
    looks: int = len(_LOOKS)
    said: Outcome | None = None


class DeployJudge:
    """Follows the launches of a store's servers. Call `evaluate` as time passes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._launches: dict[str, _Launch] = {}
        self._pending: list[_Launch] = []
        self._unmeasured: deque[_Launch] = deque()
        self._first = self._last = inf  # The times of evaluations.
        self._seen: set[Event] = set()

    def evaluate(self, now: float, final: bool = False) -> None:
        """With `final`, no more data may come, so each deploy is judged by what there is."""
        infos = {info.name: info for info in self._store.targets()}
        self._follow_events(now, infos)
        self._follow_targets(now, infos)
        self._first, self._last = min(self._first, now), now
        turns = _PER_TURN if self._store.origin.live and not final else inf
        while self._unmeasured and turns > 0:
            self._traffic(self._unmeasured.popleft(), now)
            turns -= 1
        for launch in list(self._pending):
            is_over = launch is not self._launches.get(launch.info.name) or launch.info.name not in infos
            is_due = now >= launch.ready + _LOOKS[launch.looks] * self._block_s
            if turns > 0 and (is_due or is_over or final):
                self._look(launch, now)
                turns, launch.looks = turns - 1, launch.looks + is_due
                is_firm = launch.looks > _FIRM_LOOK and launch.said not in (None, "unknown")
                if is_over or is_firm or launch.looks == len(_LOOKS):
                    self._pending.remove(launch)
                    if launch.said:  # Otherwise the next launch is compared with the last one that served.
                        launch.earlier = None

    @property
    def _block_s(self) -> float:
        return max(BLOCK_S, self._store.origin.interval_s)

    def _follow_events(self, now: float, infos: dict[str, TargetInfo]) -> None:
        since = min(now, self._last) - _LATE_EVENT_S
        kinds = (*_ENDINGS, "recovery", "restart", "settings")
        events = [event for event in self._store.events(since) if event.kind in kinds]
        for event in events:
            if event in self._seen or not (launch := self._launches.get(event.target)):
                continue
            if event.kind == "settings" and launch in self._pending:  # Its restart has been seen already.
                continue
            if event.kind == "recovery":  # Unless it was replaced, the same process goes on.
                launch.ended, launch.traffic, launch.has_left = inf, None, False
            elif launch.ended == inf and (event.time > launch.began or event.kind not in _ENDINGS):
                launch.ended = event.time
                self._unmeasured.append(launch)
            if event.kind in ("restart", "settings") and event.target in infos:
                self._begin(_Launch(infos[event.target], event.time, is_new=True, earlier=launch))
        self._seen = set(events)

    def _follow_targets(self, now: float, infos: dict[str, TargetInfo]) -> None:
        for name, info in infos.items():
            launch = self._launches.get(name)
            if launch is None or (launch.has_left and info.state == "up"):
                is_new = launch is not None or now - self._first > _DISCOVERY_S
                self._launches[name] = launch = _Launch(info, now, is_new, earlier=launch)
                if is_new:
                    self._begin(launch)
            launch.has_left |= info.state == "departed"
            if info.state == "up":
                launch.info, launch.ready = info, min(launch.ready, now)
        for name in self._launches.keys() - infos.keys():
            del self._launches[name]

    def _begin(self, launch: _Launch) -> None:
        self._launches[launch.info.name], launch.looks = launch, 0
        self._pending.append(launch)

    def _traffic(self, launch: _Launch, now: float) -> Profile:
        if launch.traffic is not None:
            return launch.traffic
        end = min(now, launch.ended)
        start = max(launch.began, end - _BEFORE_BLOCKS * self._block_s)
        traffic = profile(self._store, launch.info.name, Span(start, max(end, start + 1e-3)))
        traffic = traffic.warmed_up if launch.is_new and start == launch.began else traffic
        launch.traffic = traffic if launch.ended <= now else None
        return traffic

    def _look(self, launch: _Launch, now: float) -> None:
        earlier = launch.earlier
        while earlier and earlier.earlier and not self._traffic(earlier, now).is_enough:
            earlier = launch.earlier = earlier.earlier
        peers = self._unchanged_peers(launch, earlier)
        if not (reference := earlier or next(iter(peers), None)):
            launch.looks = len(_LOOKS) - 1 if launch.ready < now else launch.looks
            return  # It is a new replica like the others, or the first of its kind.
        changes, traffic = (
            changes_in_words(differences(reference.info, launch.info)),
            self._traffic(launch, now),
        )
        verdict, is_by_peers = None, False
        if earlier:
            verdict = judge(self._traffic(earlier, now), traffic, bool(changes))
        if peers and (verdict is None or verdict.outcome == "unknown"):
            by_peers = judge(Profile.joined([self._traffic(peer, now) for peer in peers]), traffic, True)
            if verdict is None or by_peers.outcome != "unknown":
                verdict, is_by_peers = by_peers, True
        assert verdict
        is_over = launch is not self._launches.get(launch.info.name)
        # A verdict is not taken back for want of traffic, and a launch that never served gets none.
        if verdict.outcome == launch.said or (verdict.doubt == "little-after" and (launch.said or is_over)):
            return
        launch.said = verdict.outcome
        said = _in_words(verdict, launch.began, changes, is_by_peers)
        self._store.add_event(Event(now, launch.info.name, DEPLOY, said))

    def _unchanged_peers(self, launch: _Launch, earlier: _Launch | None) -> list[_Launch]:
        """The replicas that are set up as it used to be. A new one is compared with those that came first."""
        older = [
            other
            for other in self._replicas_of(launch)
            if other.began < launch.began - _DISCOVERY_S
            and other.ended > launch.began - _BEFORE_BLOCKS * self._block_s
        ]
        peers: list[_Launch] = []
        for other in sorted(older, key=lambda other: -other.ended)[:_MOST_CANDIDATES]:
            like = earlier or next(iter(peers), other)
            if differences(other.info, launch.info) and not differences(other.info, like.info):
                peers.append(other)
            if len(peers) == _MOST_PEERS:
                break
        return peers

    def _replicas_of(self, launch: _Launch) -> list[_Launch]:
        info = launch.info
        return [
            other
            for other in self._launches.values()
            if other.info.name != info.name and _pool(other.info) == _pool(info)
        ]


def _pool(info: TargetInfo) -> tuple[str | None, ...]:
    """Replicas share this. Servers that are in no deployment are told apart by their model alone."""
    return info.deployment, info.model, info.role


def _in_words(verdict: Verdict, deployed: float, changes: str, by_peers: bool) -> Message:
    parts = [message("deploy-changes", changes=changes) if changes else message("deploy-no-changes")]
    parts += [_figure_in_words(each) for each in verdict.differences]
    if verdict.differences:
        parts.append(message("deploy-against-peers" if by_peers else "deploy-against-before"))
    if verdict.doubt:
        parts.append(message(_code(verdict.doubt)))
    rest = None
    for part in reversed(parts):
        rest = part.followed_by(rest)
    what = "deploy" if changes else "restart"
    return message(_code(verdict.outcome), what=what, deployed=deployed, changes=changes).followed_by(rest)


def _figure_in_words(difference: Difference) -> Message:
    unit = {"failed_share": "ratio", "output_tokens_per_s": "tokens/s"}.get(difference.figure, "s")
    old, new = round(difference.before, 6), round(difference.after, 6)
    change = f"{words.quantity(old, unit)} → {words.quantity(new, unit)}"
    return message(_code(difference.figure), before=old, after=new, change=change)


def _code(name: str) -> str:
    return f"{DEPLOY}-{name.replace('_', '-')}"
