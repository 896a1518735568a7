"""The Overview of one rank: all of its series."""

from dataclasses import replace
from math import isnan
from typing import NamedTuple

import numpy as np

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.latency import throughput_chart
from sglscope.dashboard.views.overview import Overview
from sglscope.insights.cache import kv_metrics
from sglscope.model.catalog import POOL, Metric
from sglscope.model.samples import Floats
from sglscope.storage.history import Steps

_SPARK_STEP_S, _SPARK_STEPS, _SPARK_HEIGHT = 5, 60, 20


class SeriesRow(NamedTuple):
    metric: Metric
    value: float
    spark: str  # an SVG path; empty if it would only be a line at 0


class RankDetail(Overview):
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
                        SeriesRow(scope.history.catalog.metrics[name], value, _spark(np.append(past, value)))
                    )
        return rows

    @property
    def kv_metrics(self) -> dict[str, float]:
        assert self.scope.selection.rank
        loads = self.scope.latest()
        one = replace(loads, keys=(self.scope.selection.rank.dp_rank,))
        return {name: float(values[0]) for name, values in kv_metrics(one).items()}


def _spark(values: Floats) -> str:
    top = np.fmax.reduce(values)
    if top <= 0:
        return ""
    heights = _SPARK_HEIGHT * (1 - values.clip(0) / top)
    path, drawing = [], False
    for x, y in enumerate(heights.tolist()):
        if not isnan(y):
            path.append(f"{'L' if drawing else 'M'}{x} {y:.0f}")
        drawing = not isnan(y)
    return "".join(path)
