"""Shows the Overview of a single rank."""

from dataclasses import replace
from math import isnan
from typing import NamedTuple

import numpy as np

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.spark import spark
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.latency import throughput_chart
from sglscope.dashboard.views.overview import Overview
from sglscope.insights.cache import kv_metrics
from sglscope.model.catalog import POOL, Metric
from sglscope.storage.history import Steps

_SPARK_STEP_S, _SPARK_STEPS = 5, 60


class SeriesRow(NamedTuple):
    """One metric of a rank, with a small chart of its last five minutes."""

    metric: Metric
    value: float
    spark: str  # an SVG path; empty if it would only be a line at 0


class RankDetail(Overview):
    """The Overview of a single rank, with all of its series."""

    key = "rank"

    def charts(self) -> list[Chart]:
        pool = [POOL_CHART] if self.scope.knows("kv_used_tokens", POOL) else []
        return [*super().charts(), throughput_chart(self.scope), *pool]

    @property
    def series(self) -> list[SeriesRow]:
        scope = self.scope
        last = int(scope.end // _SPARK_STEP_S)
        steps = Steps(_SPARK_STEP_S, last - _SPARK_STEPS, last - 1)
        rows = []
        for group in (group for group in scope.history.catalog.groups.values() if group.key == "dp_rank"):
            recent = scope.history.fleet_series(group.names, steps, scope.ranks_by_target).values[:, :, 0]
            for (name, value), past in zip(self.figures(0, group).items(), recent, strict=True):
                if not (isnan(value) and np.isnan(past).all()):
                    rows.append(
                        SeriesRow(scope.history.catalog.metrics[name], value, spark(np.append(past, value)))
                    )
        return rows

    @property
    def kv_metrics(self) -> dict[str, float]:
        assert self.scope.selection.rank
        loads = self.scope.latest()
        one = replace(loads, keys=(self.scope.selection.rank.dp_rank,))
        return {name: float(values[0]) for name, values in kv_metrics(one).items()}
