"""Runs the rules, and records each finding's onset and end."""

from sglscope.collectors.series.store import Store
from sglscope.collectors.thresholds import Thresholds


class Evaluator:
    def __init__(self, store: Store, thresholds: Thresholds) -> None:
        self._store, self._thresholds = store, thresholds

    def evaluate(self, now: float) -> None:
        pass
