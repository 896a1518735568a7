"""One target at one time: all that a rule is given."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import inf, nextafter
from typing import NamedTuple

from sglscope.collectors.analysis.figures import (
    Bools,
    Condition,
    Figures,
    Window,
    latest_figures,
    onset,
    read_window,
)
from sglscope.collectors.analysis.ranks import states_in
from sglscope.collectors.analysis.verdicts import Needs, needs_samples
from sglscope.collectors.protocol import flags
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.series.history import History
from sglscope.collectors.series.records import TargetInfo
from sglscope.collectors.series.samples import Floats, Sample, Series
from sglscope.collectors.thresholds import Thresholds


class Spell(NamedTuple):
    """The ranks on which a condition has lasted."""

    columns: list[int]
    ranks: tuple[int, ...]
    since: float
    window: Window

    def total(self, figure: Floats) -> float:
        return float(figure[self.columns].sum())

    def worst(self, figure: Floats) -> int:
        """The column at which a figure is highest."""
        return self.columns[int(figure[self.columns].argmax())]


class Scene:
    def __init__(self, history: History, info: TargetInfo, now: float, thresholds: Thresholds) -> None:
        self.history, self.info, self.now, self.thresholds = history, info, now, thresholds
        self.name = info.name
        self.peers: Sequence[Scene] = (self,)  # the servers of its model and role, itself included
        self.watched_s = now - history.raw_start(info.name, LOADS)

        reply = None if info.failed_polls else history.latest(info.name, LOADS, now)
        self.answers = reply is not None
        self.sample = reply or Sample.unknown(LOADS, now, ())
        self.states = states_in(self.sample, thresholds)
        # Half-way to silent, so that no rule can fire on frozen figures before `rank-silent` does.
        self._frozen_s = thresholds.silent_s / 2
        self.latest = latest_figures(self.sample, self._frozen_s, info.role is not None)
        self.is_live = self.reports(self.latest.running)
        self.longest_queue = max((queue for queue in self.latest.queue.tolist() if queue > 0), default=0)

        self._hidden: set[int] = set()
        self._windows: dict[float, Window | None] = {}

    def hide(self, ranks: Iterable[int]) -> None:
        """An earlier rule has explained these ranks."""
        self._hidden.update(ranks)

    def hides_any(self, ranks: Iterable[int]) -> bool:
        return not self._hidden.isdisjoint(ranks)

    @staticmethod
    def reports(figure: Floats) -> bool:
        return any(value == value for value in figure.tolist())

    def flag(self, name: str, to: str = "") -> str | None:
        return flags.flag(name, self.info.settings, self.info.version, to)

    def advise(self, verb: str, name: str, to: str = "") -> str | None:
        """Such as "raise --mem-fraction-static (now 0.8)", if the server has the flag."""
        flag = self.flag(name, to)
        return flag and f"{verb} {flag}"

    @property
    def pool_limit(self) -> str:
        return flags.pool_limit(self.info.settings)

    @property
    def metrics_need(self) -> str:
        return "--enable-metrics" if self.info.lacks("--enable-metrics") else "a reply from /metrics"

    def recent(self, metrics: Sequence[str], seconds: float) -> Series:
        return self.history.series(self.name, metrics, self.now - seconds, nextafter(self.now, inf))

    def lasting(
        self, condition: Condition, seconds: float, share: float = 1.0, from_start: bool = True
    ) -> Spell | Needs | None:
        """The ranks, hidden ones aside, on which it holds now and held in `share` of the last `seconds`."""
        suspects = [
            column
            for column in condition(self.latest).nonzero()[0].tolist()
            if self.sample.keys[column] not in self._hidden
        ]
        if not suspects:
            return None
        if (window := self._window(seconds)) is None:
            return needs_samples(seconds)
        holds = condition(window)
        lasted = _lasted(holds[window.first :], share, from_start)
        if not (columns := [column for column in suspects if lasted[column]]):
            return None
        since = min(onset(window.times, holds[:, column], (1 - share) * seconds) for column in columns)
        return Spell(columns, tuple(self.sample.keys[column] for column in columns), since, window)

    @cached_property
    def roomy(self) -> list[int]:
        """The columns of ranks that could have taken more requests. Kept, as each of the peers asks."""
        thresholds = self.thresholds

        def has_room(then: Figures) -> Bools:
            room: Bools = (then.queue == 0) & ~(then.usage >= thresholds.room_share)
            return room & ~(then.running >= thresholds.room_share * then.slots)

        now = has_room(self.latest)
        if not now.any() or (window := self._window(thresholds.imbalance_s)) is None:
            return []
        mostly = _lasted(has_room(window)[window.first :], thresholds.steady_share)
        return [column for column, room in enumerate(now & mostly) if room]

    def _window(self, seconds: float) -> Window | None:
        if seconds not in self._windows:
            self._windows[seconds] = read_window(
                self.history, self.name, self.sample, seconds, self._frozen_s, self.info.role is not None
            )
        return self._windows[seconds]


def _lasted(holds: Bools, share: float, from_start: bool = False) -> Bools:
    lasted: Bools = holds.sum(axis=0) >= share * len(holds) - 1e-9
    return lasted & holds[0] if from_start else lasted
