"""Reads Prometheus as a History. A thread keeps the present in memory, and the past is fetched on demand."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from math import floor, inf
from operator import attrgetter
from statistics import median
from typing import Self, TypeVar, cast

import numpy as np

from sglscope.common.workers import Workers
from sglscope.model.catalog import BUILT_IN, Catalog, Group
from sglscope.model.records import Describe, Event, RowT, TargetInfo
from sglscope.model.samples import Sample, Series, join
from sglscope.storage.history import History, Origin, Steps
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.api import Api, PrometheusError, Rows
from sglscope.storage.prometheus.present import (
    CLOCK_SERIES,
    EventLog,
    Present,
    departed,
    read_past_targets,
    read_present,
)
from sglscope.storage.prometheus.schema import COLLECTOR, EVENTS, FINDINGS, exported
from sglscope.storage.prometheus.values import Column, Past, samples_at

LOOK_BACK_S = 31 * 86_400
_RECENT_S = 600.0  # between once and twice this much is kept in memory
_USUAL_SCRAPE_S = 15.0
T = TypeVar("T")
_REST_AFTER_FAILURE_S = 10.0  # a page must not wait on a failing Prometheus at every tick


class NoCollectorError(PrometheusError):
    """Prometheus has not scraped a collector of sglscope's."""


class PresentReader:
    """Keeps the latest state from Prometheus. Its fields are replaced whole, so any thread can read them."""

    present: Present

    def __init__(self, api: Api, describe: Describe) -> None:
        self._api, self._describe, self.catalog = api, describe, BUILT_IN
        self.delay_s = api.held_back_s(time.time())
        self.start, self.step_s = _start_and_step(api, self.now())
        self.event_log = EventLog(describe)
        self.targets: dict[str, TargetInfo] = {}
        self.simulated = False
        self._notices = Store()  # only for its list of problems
        self._caught_up = False
        self._refresh(self.now())  # not on a step, as the last may lie before the first scrape
        self._workers = Workers(self._notices.set_problem)
        self._workers.repeat("Prometheus reader", min(1.0, self.step_s / 4), self._keep_up)

    @property
    def problems(self) -> list[str]:
        return [*self._notices.origin.problems, *self.present.problems]

    def now(self) -> float:
        """The newest time that can be read."""
        return time.time() - self.delay_s

    def recent(self) -> tuple[Store, float]:
        """The latest samples, and since when they are complete. That time seldom moves, so caches hold."""
        store, since = self._recent
        return store, max(since, floor(self.present.time / _RECENT_S - 1) * _RECENT_S)

    def close(self) -> None:
        self._workers.stop()

    def _keep_up(self) -> None:
        step = floor(self.now() / self.step_s) * self.step_s
        if step <= self._tried:
            return
        try:
            self._refresh(step)
        except PrometheusError as error:
            self._notices.set_problem("Prometheus", str(error))

    def _refresh(self, now: float) -> None:
        api, self._tried, self._api.warning = self._api, now, None
        was_caught_up, self._caught_up = self._caught_up, False
        present = read_present(api, self._describe, now)
        self.catalog = self.catalog.including(*present.catalog.added)
        known = self.targets
        if not was_caught_up:  # at first, and after a failure
            self._recent = (Store(raw_s=2 * _RECENT_S, minutes_s=0, catalog=self.catalog), now)
            known = read_past_targets(api, now - LOOK_BACK_S, now) | known
            self.event_log.note(self._past_events(now))
        self._keep(present)
        self.event_log.publish(present.rows)
        gone = {name: departed(known[name]) for name in known.keys() - present.targets.keys()}
        self.targets = dict(sorted((gone | present.targets).items()))
        self.simulated |= any(row["simulated"] == "true" for row in present.rows.of(COLLECTOR))
        self.present, self._caught_up = present, True
        self._notices.set_problem("Prometheus", api.warning)

    def _keep(self, present: Present) -> None:
        store, _ = self._recent
        for group_name, samples in present.samples.items():
            group = self.catalog.groups[group_name]
            for name in self.targets.keys() - samples.keys():
                last = store.latest(name, group)
                if last and not np.isnan(last.values).all():
                    store.append(name, Sample.unknown(group, present.time, last.keys))
            for name, sample in samples.items():
                store.append(name, sample)

    def _past_events(self, now: float) -> Rows:
        # Unlike max_over_time, this keeps the series' names.
        selector = self._api.select(*FINDINGS.names, *EVENTS.names)
        return Rows(self._api.instant(f"last_over_time({selector}[{LOOK_BACK_S}s])", now))


def _start_and_step(api: Api, now: float) -> tuple[float, float]:
    """When the oldest data is from, and how often the collectors are scraped."""
    clock = api.select(CLOCK_SERIES)
    oldest, newest = (
        api.instant(f"{edge}({edge}_over_time({clock}[{LOOK_BACK_S}s]))", now) for edge in ("min", "max")
    )
    if not oldest or not newest:
        raise NoCollectorError(f"Prometheus at {api.url} has no series of sglscope's.")
    scrapes = api.instant(f"{clock}[15m]", min(now, newest[0].value[1] + 60))
    pauses = [median(b[0] - a[0] for a, b in pairwise(one.values)) for one in scrapes if len(one.values) > 1]
    return oldest[0].value[1], max(1.0, round(max(pauses, default=_USUAL_SCRAPE_S)))


class PrometheusHistory(History):
    """What a Prometheus holds of sglscope's collectors. Close it to end its thread."""

    def __init__(self, api: Api, describe: Describe) -> None:
        self._api, self._past = api, Past(api)
        self._samples_at = lru_cache(maxsize=2 * len(BUILT_IN.groups))(partial(samples_at, api))
        self._present_at = lru_cache(maxsize=2)(partial(read_present, api, describe))
        self._failure = (-inf, "")  # when a query of the past last failed, and why
        self._reader = PresentReader(api, describe)
        self._step_s = self._reader.step_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._api.close()

    @property
    def origin(self) -> Origin:
        failed_at, failure = self._failure
        recent_failure = [failure] if self.now() < failed_at + 2 * _REST_AFTER_FAILURE_S else []
        delay_s = self._reader.delay_s
        behind = f" It holds back its newest data, so this runs {delay_s:g} s behind." if delay_s else ""
        return Origin(
            self._step_s,
            simulated=self._reader.simulated,
            title=self._api.url,
            note=f"From Prometheus, with a sample every {self._step_s:g} s; longer windows show peaks. "
            f"It holds latency quantiles, but no histograms.{behind}",
            problems=tuple(dict.fromkeys([*self._reader.problems, *recent_failure])),
        )

    def now(self) -> float:
        return self._reader.now()

    def start(self) -> float:
        return self._reader.start

    @property
    def catalog(self) -> Catalog:
        return self._reader.catalog

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        present, now = self._reader.present, self.now()
        at = now if at is None else at
        if at >= present.time:
            is_fresh = at - present.time < max(15.0, 2.5 * self._step_s)
            return present.samples.get(group.name, {}).get(target) if is_fresh else None
        if not exported(group) or at < self.start():
            return None
        step = floor(at / self._step_s) * self._step_s
        return self._fetch(lambda: self._samples_at(group, step).get(target))

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        """A range of more than about 500 scrapes comes in longer steps, each with its peak."""
        names, (recent, recent_from) = tuple(metrics), self._reader.recent()
        start, group = max(start, self.start() - self._step_s), self.catalog.group_of[names[0]]
        step_s = self._step_for(start, end)
        if step_s == self._step_s:
            past = self._read(
                target, {name: Column(group, name) for name in names}, step_s, start, min(end, recent_from)
            )
            return join(names, [past, recent.series(target, names, max(start, recent_from), end)])
        finished = self._finished(step_s)
        peaks = {name: Column(group, name, "max") for name in names}
        past = self._read(target, peaks, step_s, self._from_whole_step(start, step_s), min(end, finished))
        return join(names, [past, *([self.series(target, names, finished, end)] if finished < end else [])])

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        """A range of more than about 500 minutes comes in longer steps."""
        step_s = max(60.0, self._step_for(start, end))
        wanted = {name: Column(group, *name.rsplit("_", 1)) for name in columns}
        start = self._from_whole_step(start, step_s)
        return self._read(target, wanted, step_s, start, min(end, self._finished(step_s)))

    def raw_start(self, target: str, group: Group) -> float:
        return self.start() if exported(group) and target in self._reader.targets else inf

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        events = self._reader.event_log.events
        first, last = (bisect_left(events, edge, key=attrgetter("time")) for edge in (start, end))
        return events[first:last]

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        table = then.tables.get(row_type, {}) if (then := self._fleet_at(at)) else {}
        parts = table.values() if target is None else [table.get(target, [])]
        return cast("list[RowT]", [row for rows in parts for row in rows])

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        known = self._reader.targets
        if (then := self._fleet_at(at)) is None or then is self._reader.present:
            return list(known.values())
        gone = {name: info for name, info in known.items() if info.state == "departed"}
        return [info for _, info in sorted((gone | then.targets).items())]

    def _fleet_at(self, at: float | None) -> Present | None:
        if at is None or at >= self._reader.present.time:
            return self._reader.present
        return self._fetch(partial(self._present_at, floor(at / self._step_s) * self._step_s))

    def _step_for(self, start: float, end: float) -> float:
        """The step that a chart of this range has. Its reads reach past its edges, hence the margin."""
        span_s = min(end, self._reader.present.time) - max(start, self.start())
        return max(self._step_s, Steps.covering(0, 0.95 * span_s, 0).seconds)

    def _finished(self, step_s: float) -> float:
        """When the first step begins that is not over yet."""
        return floor(self._reader.present.time / step_s) * step_s

    def _from_whole_step(self, start: float, step_s: float) -> float:
        """`start`, or if that is before the oldest data, the start of the step that holds it."""
        oldest = floor(self.start() / step_s) * step_s
        return oldest if start <= self.start() else start

    def _read(
        self, target: str, columns: dict[str, Column], step_s: float, start: float, end: float
    ) -> Series:
        wanted = start < end and columns and all(exported(column.group) for column in columns.values())
        found = self._fetch(lambda: self._past.read(target, columns, step_s, start, end)) if wanted else None
        return found or join(tuple(columns), [])

    def _fetch(self, query: Callable[[], T]) -> T | None:
        if self.now() < self._failure[0] + _REST_AFTER_FAILURE_S:
            return None
        try:
            return query()
        except PrometheusError as error:
            self._failure = (self.now(), str(error))
            return None
