"""Adds up the load of a set of ranks: of all that are in view, or of each group of servers."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sglscope.dashboard.charts.chart import combine
from sglscope.dashboard.scope import Scope
from sglscope.model.records import SEVERITIES, Finding
from sglscope.model.samples import Floats, Sample


@dataclass(frozen=True)
class LoadTotals:
    """The load of a set of ranks, added up. NaN is unknown."""

    ranks: int
    reporting: int
    running: float
    frozen: float  # those of `running` that silent ranks hold
    slots: float
    waiting: float
    longest_queue: float
    usage: float
    worst_usage: float
    demand: float
    capacity: float
    throughput: float
    estimated: bool

    @classmethod
    def of(cls, loads: Sample, silent_s: float) -> Self:
        def over_ranks(values: Floats, how: str = "sum") -> float:
            return float(combine(values, how))

        silent = loads["heartbeat_age_s"] >= silent_s
        measured = loads["gen_throughput"]
        throughput = np.where(np.isnan(measured), loads["est_throughput"], measured)
        # Capacity counts only where demand is known, or their ratio would be too low.
        capacity = np.where(np.isnan(loads["num_total_tokens"]), np.nan, loads["max_total_num_tokens"])
        lacks_slots = np.isnan(loads["max_running_requests"]) & ~np.isnan(loads["num_running_reqs"])
        return cls(
            ranks=len(silent),
            reporting=int((~np.isnan(loads["num_running_reqs"]) & ~silent).sum()),
            running=over_ranks(loads["num_running_reqs"]),
            frozen=over_ranks(loads["num_running_reqs"][silent]),
            slots=np.nan if lacks_slots.any() else over_ranks(loads["max_running_requests"]),
            waiting=over_ranks(loads["num_waiting_reqs"]),
            longest_queue=over_ranks(loads["num_waiting_reqs"], "max"),
            usage=over_ranks(loads["token_usage"], "mean"),
            worst_usage=over_ranks(loads["token_usage"], "max"),
            demand=over_ranks(loads["num_total_tokens"]),
            capacity=over_ranks(capacity),
            throughput=over_ranks(throughput[~silent]),
            estimated=bool((np.isnan(measured) & ~np.isnan(throughput)).any()),
        )

    @property
    def demand_ratio(self) -> float:
        return self.demand / self.capacity if self.capacity > 0 else np.nan


class ServerGroup(NamedTuple):
    """The servers that share a value of a facet, with their worst finding."""

    value: str
    servers: int
    totals: LoadTotals
    finding: Finding | None


def groups_of(scope: Scope, facet: str) -> list[ServerGroup]:
    """Worst first. The keys are coarse, so that rows seldom swap under the pointer."""
    loads, columns = scope.latest(), {name: list[int]() for name in scope.names}
    for place, rank in enumerate(scope.ranks):
        columns[rank.target].append(place)
    serious = [found for found in scope.findings if found.is_trouble]
    groups = []
    for value, targets in scope.grouped(facet).items():
        names = {target.name for target in targets}
        group_loads = replace(
            loads, values=loads.values[:, [place for name in names for place in columns[name]]]
        )
        finding = next((found for found in serious if found.target in names), None)
        groups.append(
            ServerGroup(value, len(names), LoadTotals.of(group_loads, scope.history.origin.silent_s), finding)
        )
    return sorted(groups, key=_trouble)


def _trouble(group: ServerGroup) -> tuple[int, int, int]:
    totals = group.totals
    severity = SEVERITIES.index(group.finding.severity) if group.finding else len(SEVERITIES)
    return severity, totals.reporting - totals.ranks, -int(np.log2(1 + np.nan_to_num(totals.waiting)))
