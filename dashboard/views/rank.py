"""Shows the Overview of a single rank."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sglscope.dashboard.charts.chart import TRUE_WHILE_SILENT, Chart
from sglscope.dashboard.charts.spark import spark
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.latency import throughput_chart
from sglscope.dashboard.views.overview import Overview
from sglscope.insights.cache import kv_metrics
from sglscope.model.catalog import LOADS, POOL, Metric
from sglscope.storage.history import Steps

_SPARK_STEP_S, _SPARK_S = 5, 300


class SeriesRow(NamedTuple):
    """One metric of a rank, with a small chart of its last five minutes."""

    metric: Metric
    value: float
    spark: str  # an SVG path; empty if it would only be a line at 0
    points: int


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
        steps = Steps(
            _SPARK_STEP_S, min(last, int(scope.lately(_SPARK_S) // _SPARK_STEP_S) + 2) - 1, last - 1
        )
        rows = []
        for group in (group for group in scope.history.catalog.groups.values() if group.key == "dp_rank"):
            recent = scope.history.fleet_series(group.names, steps, scope.ranks_by_target).values[:, :, 0]
            values = np.column_stack([recent, scope.latest(group).values[:, 0]])
            if group is LOADS:  # A silent rank's figures are frozen, and say nothing of the present.
                is_silent = values[LOADS.rows["heartbeat_age_s"]] >= scope.history.origin.silent_s
                values[np.ix_(~np.isin(group.names, TRUE_WHILE_SILENT), is_silent)] = np.nan
            rows += [
                SeriesRow(metric, float(line[-1]), spark(line), len(line))
                for metric, line in zip(group.metrics, values, strict=True)
                if not np.isnan(line).all()
            ]
        return rows

    @property
    def silent_s(self) -> float | None:
        age_s = self.figures(0)["heartbeat_age_s"]
        return age_s if age_s >= self.scope.history.origin.silent_s else None

    @property
    def kv_metrics(self) -> dict[str, float]:
        assert self.scope.selection.rank
        loads = self.scope.latest()
        one = replace(loads, keys=(self.scope.selection.rank.dp_rank,))
        return {name: float(values[0]) for name, values in kv_metrics(one).items()}
