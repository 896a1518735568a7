"""Adds up what each deployment did in each hour. It reads a day at a time, so any range fits in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.blocks import Count, Traffic, known_sum
from sglscope.measurement.loads import Bools
from sglscope.measurement.outages import Outage, Outages
from sglscope.measurement.periods import Attainment, Periods
from sglscope.measurement.presence import minute_edges, presence
from sglscope.model.deployments import Deployment
from sglscope.model.records import TargetInfo
from sglscope.model.samples import Floats
from sglscope.sglang.setups import accelerators
from sglscope.storage.history import History

Columns = dict[str, Floats]  # Amounts that can be added up. Each has a value for each hour, or NaN.

_HOURS_AT_ONCE, _SERVER_HOURS = 24, 900
_HISTOGRAM_COST = 3  # A histogram takes so many times the room of a server's counts.
_HOURS_IN_MINUTES = 8  # Prometheus gives a longer range in longer steps.
_MOMENTS = 240  # At so many times in an outage, the other replicas are looked at.
_RATE_OF: dict[Count, str | None] = {
    "answered": "requests_per_s",
    "failed": "failures_per_s",
    "prompt_tokens": "prompt_tokens_per_s",
    "cached_tokens": None,
    "output_tokens": "output_tokens_per_s",
}


class Goal(NamedTuple):
    """An objective: at most `share` of the requests may fail, or have a latency over `limit_s`."""

    subject: str
    share: float
    limit_s: float = 0

    @property
    def name(self) -> str:
        return self.subject if self.subject == "errors" else f"{self.subject}_p{100 - 100 * self.share:g}"


class Loss(NamedTuple):
    """The requests that an outage is estimated to have cost."""

    span: Span
    target: str
    requests: float


@dataclass
class Hours:
    """One deployment's columns, and what else was learnt in adding them up."""

    deployment: Deployment  # As it was last.
    columns: Columns = field(default_factory=dict)
    sums: Columns = field(default_factory=dict)  # Those of `Periods.sums`.
    servers: dict[str, TargetInfo] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    bases: set[str] = field(default_factory=set)
    unsized: set[str] = field(default_factory=set)  # The servers whose accelerators are not known.


def in_pieces(history: History, edges: Floats, goals: Sequence[Goal]) -> Iterator[slice]:
    """The hours that are read together. A recording's cache has to hold them, for all of its servers."""
    most = _HOURS_IN_MINUTES if history.repeats_scrapes else _HOURS_AT_ONCE
    servers, first = sum(info.state != "departed" for info in history.targets()) or 1, 0
    histograms = len({goal.subject for goal in goals} - {"errors"})
    while first < len(edges) - 1:
        is_thinned = edges[min(first + most, len(edges) - 1)] <= history.thinned_before
        hours = _SERVER_HOURS // (servers * (1 if is_thinned else 1 + _HISTOGRAM_COST * histograms))
        last = min(first + min(max(hours, 1), most), len(edges) - 1)
        yield slice(first, last)
        first = last


def periods_of(
    history: History, deployment: Deployment, edges: Floats, piece: slice, names: Sequence[str] = ()
) -> Periods:
    """Of the whole deployment, or of the servers with these names."""
    own, infos = edges[piece.start : piece.stop + 1], [*deployment.routers, *deployment.servers]
    span = Span(float(own[0]), float(own[-1]))
    return Periods(Traffic(history, span, names or deployment.measured, infos=infos), own)


def traffic_columns(periods: Periods, goals: Sequence[Goal]) -> Columns:
    traffic, columns = periods.traffic, Columns()
    for name, rate in _RATE_OF.items():
        targets = list(traffic.prefilling if name == "prompt_tokens" else traffic.answering)
        expired = periods.expired_count(rate, targets) if rate else periods.seconds * nan
        columns[name] = known_sum([periods.count(name), expired])
        if name == "answered":
            columns["expired"] = expired
    for goal in goals:
        if goal.subject != "errors":
            found = periods.attainment(goal.subject, goal.limit_s)
            columns |= {
                f"{goal.name} {name}": values for name, values in zip(Attainment._fields, found, strict=True)
            }
    return columns


def hours_of(
    history: History,
    edges: Floats,
    goals: Sequence[Goal],
    per_server: int | None = None,
    only: frozenset[str] | None = None,
) -> dict[str, Hours]:
    """`per_server` is the number of accelerators of a server whose settings are unknown.

    With `only`, a deployment is left out unless one of those servers is in it.
    """
    found: dict[str, Hours] = {}
    outages = Outages(history)
    for piece in in_pieces(history, edges, goals):
        for deployment in history.deployments(float(edges[piece.stop])):
            if only is not None and only.isdisjoint(deployment.server_names):
                continue
            hours = found.get(deployment.name) or Hours(deployment)
            periods = periods_of(history, deployment, edges, piece)
            columns = _Piece(hours, deployment, periods, outages, per_server).columns()
            if not columns["watched_s"].any():
                continue
            found[deployment.name], hours.deployment = hours, deployment
            columns |= traffic_columns(periods, goals)
            if not np.isnan(columns["answered"]).all():
                hours.bases.add(periods.traffic.counted_by)
            for whole, part in ((hours.columns, columns), (hours.sums, periods.sums())):
                for name, values in part.items():
                    whole.setdefault(name, np.full(len(edges) - 1, nan))[piece] = values
            periods.traffic.samples.cache_clear()  # It would wait for the garbage collector.
    return found


class _Piece:
    """The time, the accelerators and the outages of one deployment in some hours."""

    def __init__(
        self, hours: Hours, deployment: Deployment, periods: Periods, outages: Outages, per_server: int | None
    ) -> None:
        self._hours, self._deployment, self._periods = hours, deployment, periods
        self._history, self._span = periods.traffic.history, periods.traffic.span
        self._outages, self._per_server = outages, per_server
        self._minutes = minute_edges(self._history, self._span)
        self._answered: dict[str, Bools] = {}
        self._sums: Columns = defaultdict(lambda: np.zeros(len(periods.seconds)))

    def columns(self) -> Columns:
        watched = np.zeros(len(self._minutes) - 1, bool)
        for info in self._deployment.servers:
            watched |= self._add_server(info)
        pools = defaultdict(list)
        for info in self._deployment.servers:
            pools[info.role].append(info)
        routers = [] if self._deployment.shares_routers else list(self._deployment.routers)
        for pool in (*pools.values(), routers):
            self._add_outages(pool, is_counted=pool is not routers and bool(self._periods.traffic.routers))
        sums = self._sums
        sums["watched_s"] = self._seconds(watched)
        # Both sides of a PD pair can be down at once.
        sums["down_s"] = np.minimum(sums["down_s"], sums["watched_s"])
        names = (
            "watched_s",
            "down_s",
            "lost",
            "replica_s",
            "idle_replica_s",
            "accelerator_s",
            "idle_s",
            "unsized_s",
        )
        return {name: sums[name] for name in names}

    def _add_server(self, info: TargetInfo) -> Bools:
        """A server holds its accelerators while it is down, too."""
        answered, idle = presence(self._history, info, self._minutes)
        self._answered[info.name], held = answered, answered.copy()
        for outage in self._within(info):
            held |= (self._minutes[1:] > outage.start) & (self._minutes[:-1] < outage.end)
        if held.any():
            self._hours.servers[info.name] = info
            sizes = self._sizes(info)
            if np.isnan(sizes[held]).any():
                self._hours.unsized.add(info.name)
            amounts: dict[str, Floats | Bools | int] = {
                "replica_s": 1,
                "idle_replica_s": idle,
                "unsized_s": np.isnan(sizes),
            }
            amounts |= {"accelerator_s": np.nan_to_num(sizes), "idle_s": np.nan_to_num(sizes) * idle}
            for name, amount in amounts.items():
                self._sums[name] += self._seconds(np.where(held, amount, 0.0))
        return held

    def _sizes(self, info: TargetInfo) -> Floats:
        """The server's accelerators in each minute. A restart can change them."""

        def size(known: TargetInfo | None) -> float:
            return (
                (known and accelerators(known.settings))
                or accelerators(info.settings)
                or self._per_server
                or nan
            )

        sizes = np.full(len(self._minutes) - 1, size(info), float)
        for event in reversed(self._history.events(*self._span)):
            if event.target == info.name and event.kind == "restart":
                sizes[self._minutes[:-1] < event.time] = size(
                    self._history.target_at(info.name, event.time - 0.001)
                )
        return sizes

    def _add_outages(self, pool: Sequence[TargetInfo], is_counted: bool) -> None:
        """While no replica of a pool is up, requests are taken to come as they did before, and to fail."""
        outages = {info.name: self._within(info) for info in pool}
        for outage in (each for of_target in outages.values() for each in of_target):
            span = Span(max(outage.start, self._span.start), min(outage.end, self._span.end))
            step_s = (span.end - span.start) / _MOMENTS
            times = span.start + step_s * (np.arange(_MOMENTS) + 0.5)
            seconds = step_s * self._share_of_downtime(outages, times)
            places, count = self._periods.place_of(times), len(self._periods.seconds)
            self._sums["down_s"] += np.bincount(places, seconds, count)
            if is_counted:
                continue
            rate = self._outages.rate_before(outage, self._deployment.measured) if seconds.any() else 0
            lost = seconds * np.nan_to_num(rate)
            if outage.start >= self._span.start and outage.target in self._periods.traffic.answering:
                lost[0] += self._outages.cut_off(outage)
            self._sums["lost"] += np.bincount(places, lost, count)
            self._hours.losses.append(Loss(span, outage.target, float(lost.sum())))

    def _share_of_downtime(self, outages: Mapping[str, list[Outage]], times: Floats) -> Floats:
        """0 while any replica is up, and otherwise an equal share for each one that is down."""
        minutes = self._minutes[1:-1].searchsorted(times, side="right")
        down, is_served = np.zeros(len(times)), np.zeros(len(times), bool)
        for name, of_target in outages.items():
            is_down = np.zeros(len(times), bool)
            for each in of_target:
                is_down |= (times >= each.start) & (times < each.end)
            down += is_down
            is_served |= ~is_down & (self._answered[name][minutes] if name in self._answered else True)
        return np.where(is_served, 0, 1 / down.clip(min=1))

    def _within(self, info: TargetInfo) -> list[Outage]:
        return [
            each
            for each in self._outages.of(info)
            if each.start < self._span.end and each.end > self._span.start
        ]

    def _seconds(self, of_minutes: Floats | Bools) -> Floats:
        """Turns an amount that holds in each minute into its product with the time, for each hour."""
        sums = np.concatenate([[0], np.cumsum(of_minutes * np.diff(self._minutes))])
        return np.asarray(np.diff(np.interp(self._periods.edges, self._minutes, sums)))
