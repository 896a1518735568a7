"""Gives a rule all that is known of one server at one time."""

from collections.abc import Collection, Iterable, Sequence
from math import inf, isnan, nextafter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sglscope.common.words import parse_duration
from sglscope.diagnosis.baseline import Baseline, Pace
from sglscope.diagnosis.harm import Harm, Kind
from sglscope.diagnosis.ranks import states_in
from sglscope.measurement.loads import Bools, Condition, RankLoads, Window, latest_loads, onset, read_window
from sglscope.model.catalog import LOADS, POOL, SERVER
from sglscope.model.families import VALUE, Query
from sglscope.model.messages import code_of
from sglscope.model.rates import increase
from sglscope.model.records import (
    INDIRECT_SOURCES,
    LOG_SOURCE,
    METRICS_SOURCE,
    Finding,
    KvStream,
    Run,
    Setting,
    TargetInfo,
)
from sglscope.model.samples import Floats, Sample, Series, with_keys
from sglscope.sglang.releases import as_launched, has_flag, pipeline_stages, pool_limit
from sglscope.storage.history import History, validity_s
from sglscope.storage.names import UnknownSeriesError
from sglscope.storage.queries import answer

if TYPE_CHECKING:
    from sglscope.diagnosis.deployment import DeploymentObservation
    from sglscope.diagnosis.scrapes import Scrapes

_LONGEST_WINDOW_S = 35
_NOTHING_USUAL = Baseline()


class Needs(NamedTuple):
    """A rule's verdict that it cannot tell. `what` names the missing input, in words that follow "needs"."""

    what: str
    wait_s: float | None = None

    @classmethod
    def samples(cls, seconds: float) -> "Needs":
        return cls(f"{seconds:g} s of samples", seconds)


class Sustained(NamedTuple):
    """The ranks on which a condition has lasted."""

    columns: list[int]
    ranks: tuple[int, ...]
    since: float
    window: Window

    def growth(self, counter: Floats) -> float:
        """How much a counter of the window has grown over it, on these ranks."""
        return self.total(counter[-1] - counter[self.window.first])

    def only(self, keep: Bools) -> "Sustained | None":
        """Those of the ranks at whose columns `keep` is true."""
        kept = [pair for pair in zip(self.columns, self.ranks, strict=True) if keep[pair[0]]]
        return self._replace(columns=[c for c, _ in kept], ranks=tuple(r for _, r in kept)) if kept else None

    def total(self, figure: Floats) -> float:
        return float(figure[self.columns].sum())


class Observation:
    """One server at one time, which is all that a rule is given."""

    def __init__(self, history: History, info: TargetInfo, now: float, reports_every_s: float = 0) -> None:
        """`reports_every_s` is how long its slowest rank takes between two reports when all is well."""
        origin = history.origin
        if reports_every_s > origin.silent_s / 3:
            origin = replace(origin, silent_s=3 * reports_every_s)
        self.history, self.info, self.now = history, info, now
        self.name = info.name
        self.peers: Sequence[Observation] = (self,)  # the servers of its model and role, itself included
        self.watched_s = now - history.raw_start(info.name, LOADS)

        reply = None if info.failed_polls else history.latest(info.name, LOADS, now)
        self.answers = reply is not None
        self.sample = reply or Sample.unknown(LOADS, now, ())
        self.states = states_in(self.sample, origin)
        # Half-way to silent, so that no rule can fire on frozen figures before `rank-silent` does.
        self._frozen_s = origin.silent_s / 2
        self.latest = latest_loads(self.sample, self._frozen_s, info)
        self.is_live = self.reports(self.latest.running)
        self.longest_queue = max((queue for queue in self.latest.queue.tolist() if queue > 0), default=0)

        self.pool_facts: dict[object, float] = {}  # What a rule has worked out about all of the peers.
        self.partners: Sequence[Observation] = ()  # The servers on the other side of its PD pair.
        self.deployment: DeploymentObservation | None = None  # A lone server has none.
        self.scraped = history.latest(info.name, SERVER, now)
        self.run = next(iter(history.table(Run, info.name)), None)  # Only a server with a log has one.
        # The judge of the service fills these in.
        self.harms: list[Harm] = []  # Those that no finding explains yet, worst first.
        self.is_badly_harmed = False
        self.usual = _NOTHING_USUAL
        self.scrapes: Scrapes | None = None
        self.paces: dict[int, Pace] = {}
        self.slow_ranks: dict[int, Pace] = {}
        self.waits: dict[int, float] = {}  # By rank, for those with a queue.
        self.queued_s = 0.0  # For how long the oldest queue has stood.
        self.may_be_imbalance = False  # Whether it is too early to rule out an imbalance.
        self._explained: set[Kind] = set()
        self._hidden: set[int] = set()
        self._mostly: dict[tuple[Condition, float, float], list[int]] = {}
        self._windows: dict[float, Window | None] = {}

    @property
    def is_polled(self) -> bool:
        """Whether its figures come from a load route, which lists every rank whether or not it has work."""
        return self.info.source not in INDIRECT_SOURCES

    @property
    def held(self) -> float:
        """How many requests the live schedulers have."""
        pairs = zip(self.latest.running.tolist(), self.latest.waiting.tolist(), strict=True)
        stages = pipeline_stages(self.info.settings)
        held: float = sum([count for running, waiting in pairs if (count := running * stages + waiting) > 0])
        # A request that is sending its KV is neither running nor waiting.
        return held + float(np.nansum(self.latest.stages[1])) if self.info.role == "prefill" else held

    @property
    def waiting(self) -> float:
        """How many requests wait on the live ranks, for whatever reason."""
        return sum([count for count in self.latest.waiting.tolist() if count > 0])

    def open_finding(self, rule: str) -> Finding | None:
        return next((each for each in self.history.table(Finding, self.name) if each.rule == rule), None)

    @property
    def has_outage(self) -> bool:
        return any(found.category == "outage" for found in self.history.table(Finding, self.name))

    @property
    def is_working(self) -> bool:
        """Whether it answers, and some rank of it is alive or merely has nothing to do."""
        return self.answers and (self.is_live or self.is_idle_by_design or "quiet" in self.states.values())

    def awaited_since(self, patience_s: float) -> float | None:
        """Since when it has been away on purpose while others serve, unless that is over so long ago."""
        since = self.deployment.away_since(self) if self.deployment else None
        return since if since is not None and self.now - since < patience_s else None

    @property
    def has_frozen_rank(self) -> bool:
        pairs = zip(self.latest.running.tolist(), self.states.values(), strict=True)
        return (
            any(isnan(running) and state != "quiet" for running, state in pairs)
            and not self.is_idle_by_design
        )

    @property
    def waits_are_known(self) -> bool:
        return not any(map(isnan, self.waits.values()))

    @property
    def is_idle_by_design(self) -> bool:
        """Whether old figures only mean that no request has come.

        Where loads travel by ZeroMQ, a balancer that goes by load takes them in only when it has a request.
        """
        if (
            self.is_live
            or not self.is_polled
            or self.info.settings.get("load_balance_method")
            not in (
                "total_tokens",
                "total_requests",
            )
        ):
            return False
        if self.scraped and not isnan(in_flight := self.scraped["in_flight_reqs"].item()):
            return in_flight == 0 or bool((self.pool_growth("scheduler_iterations_total", 15) > 0).all())
        return not np.nansum(self.sample["num_running_reqs"] + self.sample["num_waiting_reqs"])

    def pool(self, metric: str) -> Floats:
        """Each rank's latest value of a figure from /metrics."""
        sample = self.history.latest(self.name, POOL, self.now) or Sample.unknown(POOL, self.now, ())
        values: Floats = with_keys(sample, self.sample.keys)[POOL.rows[metric]]
        return values

    def pool_growth(self, counter: str, seconds: float) -> Floats:
        """How much each rank's counter in /metrics has grown in about so many seconds."""
        series = self.recent((counter,), seconds + validity_s(self.history, POOL))
        (counts,) = with_keys(series, self.sample.keys)
        grown: Floats = np.nansum(
            increase(counts[:-1], counts[1:])[series.times[1:] > self.now - seconds], axis=0
        )
        return grown

    def explain(self, kinds: Collection[str]) -> None:
        self._explained.update(harm.kind for harm in self.harms if harm.kind in kinds)
        self.harms = [harm for harm in self.harms if harm.kind not in kinds]

    def is_explained(self, kind: str | None) -> bool:
        return kind in self._explained

    def worst_harm(self, kinds: Collection[str]) -> Harm | None:
        return next((harm for harm in self.harms if harm.kind in kinds), None)

    def may_soon_be_explained(self, harm: Harm) -> bool:
        """Whether a rule that watches a queue, a slow rank or a frozen one is likely to fire shortly."""
        if (self.no_step_since(self.latest) & (self.latest.queue > 0)).any():
            return True
        if self.now - harm.since >= _LONGEST_WINDOW_S:
            return False
        if any(not each.is_working and not each.has_outage for each in self.partners):
            return True
        # A queue at its limit is short, and a poll can miss it.
        overflows = harm.kind == "refused" and (self.recent(("num_waiting_reqs",), 3).values > 0).any()
        slowing = any(pace.slow_since < inf for pace in self.paces.values())
        is_queued = self.queued_s >= 3 or (harm.kind == "waiting" and self.queued_s > 0)
        return is_queued or bool(overflows) or slowing or self.has_frozen_rank

    def unhidden(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(rank for rank in ranks if rank not in self._hidden)

    def hide(self, ranks: Iterable[int]) -> None:
        """An earlier rule has explained these ranks."""
        self._hidden.update(ranks)

    def hides_any(self, ranks: Iterable[int]) -> bool:
        return not self._hidden.isdisjoint(ranks)

    @staticmethod
    def reports(figure: Floats) -> bool:
        return any(value == value for value in figure.tolist())

    @property
    def pool_limit(self) -> str:
        return pool_limit(self.info.settings)

    def flags(self, *names: str) -> dict[str, Setting]:
        """Those of these launch flags that the server has, with their values. An unknown value is empty."""
        # The few settings that /metrics gives away say nothing about which flags exist.
        settings = {} if self.info.source == METRICS_SOURCE else self.info.settings
        return {
            name: as_launched(name, settings) for name in names if has_flag(name, settings, self.info.version)
        }

    def has_recent(self, metric: str) -> bool:
        """Whether the latest scrape, or what a log gives in its place, has this figure."""
        return self.scraped is not None and not isnan(self.scraped[metric].item())

    @property
    def needs_metrics(self) -> Needs:
        if self.info.source == LOG_SOURCE:
            return Needs("the server's /metrics, live or in a Prometheus")
        return Needs("--enable-metrics" if self.info.lacks_metrics else "a reply from /metrics")

    @property
    def needs_kv_events(self) -> Needs:
        if self.history.table(KvStream, self.name):
            return Needs("a connection to the KV event publishers")
        if code_of(self.info.kv_detail) == "kv-off":
            return Needs("--kv-events-config")
        return Needs("KV events" if self.info.settings or not self.is_polled else "a reply from /server_info")

    def no_step_since(self, then: RankLoads) -> Bools:
        """For each rank. Prefill's share of busy time is unknown exactly when no step was taken lately."""
        now = self.latest
        same: Bools = (then.steps == now.steps) & (then.prefilled == now.prefilled)
        return same & np.isnan(now.prefill_share) & ~np.isnan(now.prefill_us)

    def recent(self, metrics: Sequence[str], seconds: float) -> Series:
        return self.history.series(self.name, metrics, self.now - seconds, nextafter(self.now, inf))

    def total_since(self, count: str, since: float) -> float:
        """The sum of a count of the scrapes that were made after one at this time."""
        return float(np.nansum(self.recent((count,), self.now - since - 0.5).values))

    def values(self, series: str, last: str | float, **options: Any) -> Floats:
        """Any series over the last so long, as a time × line array. `options` are those of `Fleet.series`.

        A histogram gives its 90th percentile. If nothing is known, the rule that asks cannot tell.
        """
        query, start = Query.of(series, **options), self.now - parse_duration(last)
        found = answer(self.history, query, [self.name], start, nextafter(self.now, inf)).get(self.name)
        if found is None or np.isnan(values := found["p90" if len(found.metrics) > 1 else VALUE]).all():
            raise UnknownSeriesError(f"{series} has no recent value.")
        return np.asarray(values[~np.isnan(values).all(axis=1)])

    def lasting(
        self, condition: Condition, seconds: float, share: float = 1.0, from_start: bool = True
    ) -> Sustained | Needs | None:
        """The unexplained ranks on which a condition holds now, and held for `share` of the time."""
        suspects = [
            column
            for column in condition(self.latest).nonzero()[0].tolist()
            if self.sample.keys[column] not in self._hidden
        ]
        if not suspects:
            return None
        if (window := self._window(seconds)) is None:
            return Needs.samples(seconds)
        holds = condition(window)
        lasted = _in_share(holds[window.first :], share) & (holds[window.first] | (not from_start))
        if not (columns := [column for column in suspects if lasted[column]]):
            return None
        ranks = tuple([self.sample.keys[column] for column in columns])
        if holds[:, columns].all(axis=0).any():
            return Sustained(columns, ranks, float(window.times[0]), window)
        since = min(onset(window.times, holds[:, column], (1 - share) * seconds) for column in columns)
        return Sustained(columns, ranks, since, window)

    def mostly(self, condition: Condition, seconds: float, share: float) -> list[int]:
        """As `lasting`, but for hidden ranks too, and as columns. It is cached, since every peer may ask."""
        if (key := (condition, seconds, share)) not in self._mostly:
            holds, self._mostly[key] = condition(self.latest), []
            if holds.any() and (window := self._window(seconds)):
                holds &= _in_share(condition(window)[window.first :], share)
                self._mostly[key] = holds.nonzero()[0].tolist()
        return self._mostly[key]

    def _window(self, seconds: float) -> Window | None:
        if seconds not in self._windows:
            self._windows[seconds] = read_window(
                self.history, self.name, self.sample, seconds, self._frozen_s, self.info
            )
        return self._windows[seconds]


def _in_share(holds: Bools, share: float) -> Bools:
    return np.asarray(holds.sum(axis=0) >= share * len(holds) - 1e-9)
