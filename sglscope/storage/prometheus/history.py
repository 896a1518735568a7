"""Reads Prometheus as a History. A thread keeps the present in memory, and the past is fetched on demand."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from math import floor, inf
from operator import attrgetter
from statistics import median
from typing import Self, TypeVar, cast

import numpy as np

from sglscope.model.catalog import BUILT_IN, SERVER, Catalog, Group
from sglscope.model.records import Describe, Event, RowT, TargetInfo
from sglscope.model.samples import Sample, Series, join
from sglscope.storage.history import History, Origin, Steps
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.api import Api, PrometheusError, RowDecoder
from sglscope.storage.prometheus.follower import USUAL_SCRAPE_S, Follower
from sglscope.storage.prometheus.present import (
    CLOCK_SERIES,
    EventLog,
    FleetState,
    departed,
    read_fleet_state,
    read_past_targets,
)
from sglscope.storage.prometheus.schema import COLLECTOR, EVENTS, FINDINGS, exported
from sglscope.storage.prometheus.values import Column, PastValues, samples_at

LOOK_BACK_S = 31 * 86_400
_RECENT_S = 600.0  # Between once and twice this much is kept in memory.
T = TypeVar("T")
_SPAN = "scrape_span_s"
_OF_ONE_SCRAPE = ("new_", _SPAN)  # How the names of the amounts of one scrape begin.
_REST_AFTER_FAILURE_S = 10.0  # A page must not wait on a failing Prometheus at every tick.


class NoCollectorError(PrometheusError):
    """Prometheus has not scraped a collector of sglscope's."""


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
    return oldest[0].value[1], max(1.0, round(max(pauses, default=USUAL_SCRAPE_S)))


class PrometheusHistory(History):
    """What a Prometheus holds of sglscope's collectors. Close it to end its thread.

    That thread replaces each field whole, so any other thread can read them.
    """

    _present: FleetState
    _recent: tuple[Store, float]  # The latest samples, and the time from which they are complete.

    def __init__(
        self, api: Api, describe: Describe, objectives: tuple[tuple[str, float, float], ...] = ()
    ) -> None:
        self._objectives = objectives
        self._api, self._describe, self._past = api, describe, PastValues(api)
        self._samples_at = lru_cache(maxsize=2 * len(BUILT_IN.groups))(partial(samples_at, api))
        self._state_at = lru_cache(maxsize=2)(partial(read_fleet_state, api, describe))
        self._failure = (-inf, "")  # When a query of the past last failed, and why.
        self._problems: dict[str, str | None] = {}
        self._targets: dict[str, TargetInfo] = {}
        self._catalog, self._event_log = BUILT_IN, EventLog(describe)
        self._is_simulated = self._is_caught_up = False
        self._follower = Follower(api)
        self._start, self._step_s = _start_and_step(api, now := self.now())
        self._read_present(now)  # Not at the latest step, which may lie before the first scrape.
        self._set_problem("Prometheus", api.warning)
        self._follower.start(now, self._step_s, self._read_present, self._set_problem)

    @property
    def repeats_scrapes(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._follower.close()

    @property
    def origin(self) -> Origin:
        failed_at, failure = self._failure
        recent_failure = failure if self.now() < failed_at + 2 * _REST_AFTER_FAILURE_S else None
        problems = (*self._problems.values(), *self._present.problems, recent_failure)
        return Origin(
            self._step_s,
            simulated=self._is_simulated,
            title=self._api.url,
            note=f"From Prometheus, with a sample every {self._step_s:g} s; longer windows show peaks. "
            f"It holds latency quantiles, but no histograms.{self._follower.note}",
            problems=tuple(dict.fromkeys(filter(None, problems))),
            objectives=self._objectives,
        )

    def now(self) -> float:
        return self._follower.now()

    def start(self) -> float:
        return self._start

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        present, now = self._present, self.now()
        at = now if at is None else at
        if at >= present.time:
            is_fresh = at - present.time < max(15.0, 2.5 * self._step_s)
            return present.samples.get(group.name, {}).get(target) if is_fresh else None
        if not exported(group) or at < self.start():
            return None
        step = floor(at / self._step_s) * self._step_s
        return self._fetch(lambda: self._samples_at(group, step).get(target))

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        """A range of more than about 500 scrapes comes in longer steps, each with its peak or its counts."""
        names, (recent, recent_from) = tuple(metrics), self._recent
        # This edge seldom moves, so that the blocks of the past stay cached.
        recent_from = max(recent_from, floor(self._present.time / _RECENT_S - 1) * _RECENT_S)
        start, group = max(start, self.start() - self._step_s), self.catalog.group_of[names[0]]
        step_s = self._step_for(start, end)
        if step_s == self._step_s:
            past = self._read(
                target, {name: Column(group, name) for name in names}, step_s, start, min(end, recent_from)
            )
            return join(names, [past, recent.series(target, names, max(start, recent_from), end)])
        finished = self._finished(step_s)
        if group is SERVER and names[0].startswith(_OF_ONE_SCRAPE):
            past = self._counts(target, names, step_s, start, min(end, finished))
            finished += 1e-3  # The last step's counts bear the time of its end.
        else:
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
        return self.start() if exported(group) and target in self._targets else inf

    def events(self, start: float = -inf, end: float = inf) -> list[Event]:
        events = self._event_log.events
        first, last = (bisect_left(events, edge, key=attrgetter("time")) for edge in (start, end))
        return events[first:last]

    def table(self, row_type: type[RowT], target: str | None = None, at: float | None = None) -> list[RowT]:
        table = then.tables.get(row_type, {}) if (then := self._fleet_at(at)) else {}
        parts = table.values() if target is None else [table.get(target, [])]
        return cast("list[RowT]", [row for rows in parts for row in rows])

    def _stored_targets(self, at: float | None) -> list[TargetInfo]:
        known = self._targets
        if (then := self._fleet_at(at)) is None or then is self._present:
            return list(known.values())
        gone = {name: info for name, info in known.items() if info.state == "departed"}
        return [info for _, info in sorted((gone | then.targets).items())]

    def _set_problem(self, subject: str, problem: str | None) -> bool:
        before, self._problems = self._problems.get(subject), self._problems | {subject: problem}
        return problem != before

    def _read_present(self, now: float) -> None:
        was_caught_up, self._is_caught_up = self._is_caught_up, False
        present, known = read_fleet_state(self._api, self._describe, now), self._targets
        self._catalog = self._catalog.including(*present.catalog.added)
        if not was_caught_up:  # This is the first read, or the one after a failure.
            self._recent = (Store(raw_s=2 * _RECENT_S, minutes_s=0, catalog=self._catalog), now)
            known = read_past_targets(self._api, now - LOOK_BACK_S, now) | known
            # Unlike max_over_time, this keeps the series' names.
            query = f"last_over_time({self._api.select(*FINDINGS.names, *EVENTS.names)}[{LOOK_BACK_S}s])"
            self._event_log.add(RowDecoder(self._api.instant(query, now)))
        self._keep_samples(present)
        self._event_log.publish(present.rows)
        gone = {name: departed(known[name]) for name in known.keys() - present.targets.keys()}
        self._targets = dict(sorted((gone | present.targets).items()))
        self._is_simulated |= any(row["simulated"] == "true" for row in present.rows.of(COLLECTOR))
        self._present, self._is_caught_up = present, True

    def _keep_samples(self, present: FleetState) -> None:
        store, _ = self._recent
        for group_name, samples in present.samples.items():
            group = self._catalog.groups[group_name]
            for name in self._targets.keys() - samples.keys():
                last = store.latest(name, group)
                if last and not np.isnan(last.values).all():
                    store.append(name, Sample.unknown(group, present.time, last.keys))
            for name, sample in samples.items():
                store.append(name, sample)

    def _fleet_at(self, at: float | None) -> FleetState | None:
        if at is None or at >= self._present.time:
            return self._present
        return self._fetch(partial(self._state_at, floor(at / self._step_s) * self._step_s))

    def _step_for(self, start: float, end: float) -> float:
        """The step of a chart of this range. A chart reads a little past its edges, hence the margin."""
        span_s = min(end, self._present.time) - max(start, self.start())
        return max(self._step_s, Steps.covering(0, 0.95 * span_s, 0).seconds)

    def _finished(self, step_s: float) -> float:
        """The start of the step that is not over yet."""
        return floor(self._present.time / step_s) * step_s

    def _from_whole_step(self, start: float, step_s: float) -> float:
        """`start`, or if that is before the oldest data, the start of the step that holds it."""
        oldest = floor(self.start() / step_s) * step_s
        return oldest if start <= self.start() else start

    def _counts(self, target: str, names: tuple[str, ...], step_s: float, start: float, end: float) -> Series:
        """Each step as if it were one scrape: its counts at its end, and the means of any other metrics."""
        columns = {name: Column(SERVER, name, "mean") for name in (*names, _SPAN)}
        columns["scrapes"] = Column(SERVER, _SPAN, "count")
        means = self._read(target, columns, step_s, floor(start / step_s) * step_s, end)
        if not len(means):
            return join(names, [])
        covered_s = np.minimum(means["scrapes"] * self._step_s, step_s)
        scale = covered_s / means[_SPAN]
        values = [means[name] * (scale if name.startswith(_OF_ONE_SCRAPE) else 1) for name in names]
        return Series(names, means.times + step_s, means.keys, np.array(values))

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
