"""Runs the rules over a past that nobody watched, such as a log's."""

from math import inf

from sglscope.config.settings import Settings
from sglscope.diagnosis.evaluator import Evaluator
from sglscope.diagnosis.rules import RULES
from sglscope.diagnosis.scrapes import FEWEST
from sglscope.model.catalog import LOADS, SERVER
from sglscope.model.deploys import DEPLOY
from sglscope.model.records import Finding
from sglscope.storage.history import Origin
from sglscope.storage.memory import Store
from sglscope.watching.deploys import DeployJudge

MOST_MOMENTS = 6000  # For all servers together.
INTERVALS_S = (1, 5, 15, 30, 60, 300, 900, 3600)  # Each divides the next, so that steps can be merged.
_FEWEST_MOMENTS = 500
_STEADY_STEPS = 8


def most_moments(servers: int) -> int:
    return max(_FEWEST_MOMENTS, MOST_MOMENTS // servers)


def interval_for(span_s: float, servers: int) -> int:
    """The shortest round interval at which so long a past can be judged within a few seconds."""
    wanted_s = span_s / most_moments(servers)
    return next((interval_s for interval_s in INTERVALS_S if interval_s >= wanted_s), round(wanted_s))


def evaluator_for(store: Store, settings: Settings) -> Evaluator:
    ids = (*RULES, *(rule.id for rule in settings.custom.rules))
    store.update_origin(objectives=settings.objectives, charts=settings.custom.charts, rules=ids)
    rules = [rule.with_thresholds(settings.thresholds) for rule in RULES.values()]
    is_shard = settings.shard is not None and settings.shard[1] > 1
    return Evaluator(store, rules, settings.thresholds, settings.objectives, settings.custom.rules, is_shard)


class Replay:
    """A store whose clock its writer sets. Set `now`, write what was so at that time, and then `judge`."""

    def __init__(self, title: str, interval_s: float, settings: Settings, skips_calm: bool = True) -> None:
        """Turn `skips_calm` off if the rules learn what is usual from calm steps, or could miss a hang."""
        self._skips_calm = skips_calm and not settings.custom.rules
        silent_s, starting_s = settings.thresholds.silent_s, settings.thresholds.starting_s
        origin = Origin(interval_s, live=False, title=title, silent_s=silent_s, starting_s=starting_s)
        self.now, self._skipped = 0.0, _STEADY_STEPS
        self.store = Store(origin, inf, inf, clock=lambda: self.now)
        self._evaluator = evaluator_for(self.store, settings)
        self._deploys = DeployJudge(self.store)

    def judge(self, is_last: bool = False) -> None:
        """A long past is judged at every step only where a finding may begin or end, to save time."""
        self._skipped += 1
        is_long = self._skips_calm and self.store.origin.interval_s > 1
        if is_last or not is_long or self._skipped >= _STEADY_STEPS or self._may_change():
            self._skipped = 0
            self._evaluator.evaluate(self.now)
        self._deploys.evaluate(self.now, final=is_last)

    def _may_change(self) -> bool:
        store = self.store
        if any(
            each.kind not in ("retraction", DEPLOY) and not each.finding
            for each in store.events(self.now - 3 * store.origin.interval_s)
        ):
            return True
        found = {each.target for each in store.table(Finding) if RULES[each.rule].explains}
        return any(self._looks_troubled(info.name) != (info.name in found) for info in store.subjects())

    def _looks_troubled(self, target: str) -> bool:
        loads, counts = self.store.latest(target, LOADS), self.store.latest(target, SERVER)
        return bool(
            (loads and (loads["num_waiting_reqs"] >= FEWEST).any())
            or (counts and counts["new_failures"][0] >= FEWEST)
        )
