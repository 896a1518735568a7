"""Many ranks' latest figures as one."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sglscope.collectors.series.samples import Floats, Sample
from sglscope.dashboard.charts.shapes import combine


@dataclass(frozen=True)
class Totals:
    """NaN is unknown."""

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
        # Capacity counts only where demand is known, or their ratio would flatter.
        capacity = np.where(np.isnan(loads["num_total_tokens"]), np.nan, loads["max_total_num_tokens"])
        return cls(
            ranks=len(silent),
            reporting=int((~np.isnan(loads["num_running_reqs"]) & ~silent).sum()),
            running=over_ranks(loads["num_running_reqs"]),
            frozen=over_ranks(loads["num_running_reqs"][silent]),
            slots=over_ranks(loads["max_running_requests"]),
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
