"""The thread that reads the present once per scrape, so that a live page never waits for Prometheus."""

import time
from itertools import pairwise
from math import floor
from statistics import median

import numpy as np

from sglscope.collectors.prometheus import layouts
from sglscope.collectors.prometheus.api import Api, PrometheusError
from sglscope.collectors.prometheus.chronicle import Chronicle
from sglscope.collectors.prometheus.present import (
    CLOCK_SERIES,
    Present,
    departed,
    read_past_targets,
    read_present,
)
from sglscope.collectors.prometheus.rows import Rows
from sglscope.collectors.series.records import Finding, TargetInfo
from sglscope.collectors.series.samples import Sample
from sglscope.collectors.series.store import Store
from sglscope.collectors.workers import Workers

LOOK_BACK_S = 31 * 86_400
_RECENT_S = 600.0  # between once and twice this much is kept in memory
_USUAL_SCRAPE_S = 15.0


class Follower:
    """What it offers is replaced, never changed, so that any thread can read it."""

    present: Present

    def __init__(self, api: Api) -> None:
        self._api = api
        self.start, self.step_s = _survey(api)
        self.chronicle = Chronicle()
        self.targets: dict[str, TargetInfo] = {}
        self.simulated = False
        self._notices = Store()  # only for its list of problems
        self._caught_up = False
        self._refresh(time.time())  # not on a step, as the last may lie before the first scrape
        self._workers = Workers(self._notices)
        self._workers.repeat("Prometheus reader", min(1.0, self.step_s / 4), self._keep_up)

    @property
    def problems(self) -> list[str]:
        return [*self._notices.origin.problems, *self.present.problems]

    def recent(self) -> tuple[Store, float]:
        """The latest samples, and since when they are complete. That moves seldom, to spare the cache."""
        store, since = self._recent
        return store, max(since, floor(self.present.time / _RECENT_S - 1) * _RECENT_S)

    def close(self) -> None:
        self._workers.stop()

    def _keep_up(self) -> None:
        step = floor(time.time() / self.step_s) * self.step_s
        if step <= self._tried:
            return
        try:
            self._refresh(step)
        except PrometheusError as error:
            self._notices.set_problem("Prometheus", str(error))

    def _refresh(self, now: float) -> None:
        api, self._tried, self._api.warning = self._api, now, None
        was_caught_up, self._caught_up = self._caught_up, False
        present = read_present(api, now)
        known = self.targets
        if not was_caught_up:  # at first, and after a failure
            self._recent = (Store(raw_s=2 * _RECENT_S, minutes_s=0), now)
            known = read_past_targets(api, now - LOOK_BACK_S, now) | known
            self.chronicle.note(self._past_events(now))
        self._keep(present)
        findings = present.tables[Finding] = {}
        for finding in self.chronicle.publish(present.rows):
            findings.setdefault(finding.target, []).append(finding)
        gone = {name: departed(known[name]) for name in known.keys() - present.targets.keys()}
        self.targets = dict(sorted((gone | present.targets).items()))
        self.simulated |= any(row["simulated"] == "true" for row in present.rows.of(layouts.COLLECTOR))
        self.present, self._caught_up = present, True
        self._notices.set_problem("Prometheus", api.warning)

    def _keep(self, present: Present) -> None:
        store, _ = self._recent
        for group, samples in present.samples.items():
            for name in self.targets.keys() - samples.keys():
                last = store.latest(name, group)
                if last and not np.isnan(last.values).all():
                    store.append(name, Sample.unknown(group, present.time, last.keys))
            for name, sample in samples.items():
                store.append(name, sample)

    def _past_events(self, now: float) -> Rows:
        # Unlike max_over_time, this keeps the series' names.
        selector = self._api.select(*layouts.FINDINGS.names, *layouts.EVENTS.names)
        return Rows(self._api.instant(f"last_over_time({selector}[{LOOK_BACK_S}s])", now))


def _survey(api: Api) -> tuple[float, float]:
    """When the oldest data is from, and how often the collectors are scraped."""
    now, clock = time.time(), api.select(CLOCK_SERIES)
    oldest, newest = (
        api.instant(f"{edge}({edge}_over_time({clock}[{LOOK_BACK_S}s]))", now) for edge in ("min", "max")
    )
    if not oldest or not newest:
        raise PrometheusError(
            f"Prometheus at {api.url} has no series of sglscope's. Have it scrape `sglscope collect`."
        )
    scrapes = api.instant(f"{clock}[15m]", min(now, newest[0].value[1] + 60))
    pauses = [median(b[0] - a[0] for a, b in pairwise(one.values)) for one in scrapes if len(one.values) > 1]
    return oldest[0].value[1], max(1.0, round(max(pauses, default=_USUAL_SCRAPE_S)))
