"""Runs the rules over a past that nobody watched, such as a log's."""

from math import inf

from sglscope.config.settings import Settings
from sglscope.diagnosis.evaluator import Evaluator
from sglscope.diagnosis.rules import RULES
from sglscope.storage.history import Origin
from sglscope.storage.memory import Store

MOST_MOMENTS = 6000  # For all servers together. Each takes about half a millisecond to judge.
INTERVALS_S = (1, 5, 15, 30, 60, 300, 900, 3600)  # Each divides the next, so that steps can be merged.
_FEWEST_MOMENTS = 500


def most_moments(servers: int) -> int:
    return max(_FEWEST_MOMENTS, MOST_MOMENTS // servers)


def interval_for(span_s: float, servers: int) -> float:
    """The shortest round interval at which so long a past can be judged within a few seconds."""
    wanted_s = span_s / most_moments(servers)
    return next((interval_s for interval_s in INTERVALS_S if interval_s >= wanted_s), round(wanted_s))


def evaluator_for(store: Store, settings: Settings) -> Evaluator:
    rules = [rule.with_thresholds(settings.thresholds) for rule in RULES.values()]
    return Evaluator(store, rules, settings.thresholds, settings.objectives)


class Replay:
    """A store whose clock its writer sets. Set `now`, write what was so at that time, and then `judge`."""

    def __init__(self, title: str, interval_s: float, settings: Settings) -> None:
        silent_s, starting_s = settings.thresholds.silent_s, settings.thresholds.starting_s
        origin = Origin(interval_s, live=False, title=title, silent_s=silent_s, starting_s=starting_s)
        self.now = 0.0
        self.store = Store(origin, inf, inf, clock=lambda: self.now)
        self._evaluator = evaluator_for(self.store, settings)

    def judge(self) -> None:
        self._evaluator.evaluate(self.now)
