"""Tries users' rules on a past that was already judged without them."""

from collections.abc import Sequence
from math import inf, nextafter
from typing import cast

import numpy as np
from msgspec.structs import replace

from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.diagnosis.evaluator import Evaluator
from sglscope.diagnosis.rule import Rule
from sglscope.model.catalog import Group
from sglscope.model.records import CannotTell, Finding, RowT, Service, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Sample, Series
from sglscope.storage.families import FamilyStore
from sglscope.storage.history import History
from sglscope.storage.memory import Store
from sglscope.storage.recording.history import Recording
from sglscope.watching.replay import interval_for


class RuleBacktest(Store):
    """Shows the rules another History as it was at `now`, and keeps what they find to itself."""

    def __init__(self, past: History, rules: Sequence[Rule], span: Span) -> None:
        super().__init__(
            replace(past.origin, problems=()), inf, inf, clock=lambda: self._now, catalog=past.catalog
        )
        self._past, self._now = past, span.start
        self.problems: set[str] = set()
        self.needs: dict[str, set[str]] = {}  # For each rule that could never tell, what it lacked.
        self.families = cast(FamilyStore, past.families)  # The rules only read them.
        evaluator, judged = Evaluator(self, (), custom_rules=rules), set[str]()
        step_s = max(past.origin.interval_s, interval_for(span.end - span.start, len(past.targets())))
        for now in [*np.arange(*span, step_s).tolist(), span.end]:
            self._now = now
            evaluator.evaluate(now)
            self.problems.update(self.origin.problems)
            undecided = self.table(CannotTell)
            for row in undecided:
                self.needs.setdefault(row.rule, set()).add(row.needs)
            servers = len(self.table(Service))
            judged.update(
                rule.id for rule in rules if sum(row.rule == rule.id for row in undecided) < servers
            )
        self.needs = {rule: needs for rule, needs in self.needs.items() if rule not in judged}

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        return self._past.latest(target, group, self._now if at is None else at)

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        return self._past.series(target, metrics, start, min(end, nextafter(self._now, inf)))

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        return self._past.minutes(target, group, columns, start, min(end, self._now - 60))

    def raw_start(self, target: str, group: Group) -> float:
        return self._past.raw_start(target, group)

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        return self._past.requests(start, min(end, self._now))

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        if row_type in (Finding, CannotTell, Service):
            return super().table(row_type, target, at)
        return self._past.table(row_type, target, self._now)

    def subjects(self, at: float | None = None) -> list[TargetInfo]:
        return self._past.subjects(self._now if at is None else at)


def add_custom(history: Store | Recording, settings: Settings) -> None:
    """Give a file the user's charts and objectives, and what the user's rules find in it, if new."""
    store, titles = history.store, {chart.title for chart in settings.custom.charts}
    store.update_origin(
        charts=(*(each for each in store.origin.charts if each.title not in titles), *settings.custom.charts)
    )
    store.update_origin(objectives=settings.objectives or store.origin.objectives)
    recorded = {event.finding.rule for event in store.events() if event.finding}
    if not (rules := [rule for rule in settings.custom.rules if rule.id not in recorded]):
        return
    backtest = RuleBacktest(history, rules, Span(history.start(), history.now()))
    for event in backtest.events():
        store.add_event(event)
    for info in store.targets():
        for row_type in (Finding, CannotTell):
            store.put_rows(
                row_type, info.name, [*store.table(row_type, info.name), *backtest.table(row_type, info.name)]
            )
    for problem in backtest.problems:
        store.set_problem(problem, problem)
