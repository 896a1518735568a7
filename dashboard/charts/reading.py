"""Reads what some charts need from a History, one group at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sglscope.collectors.series.catalog import LOADS, METRICS, Group
from sglscope.collectors.series.grid import Steps, peaks
from sglscope.collectors.series.history import History
from sglscope.collectors.series.samples import NO_KEY, Floats
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.shapes import combine

_HEARTBEAT = "heartbeat_age_s"
_TRUE_WHILE_SILENT = (_HEARTBEAT, "max_total_num_tokens")


def read_values(
    history: History,
    charts: Sequence[Chart],
    ranks: Mapping[str, tuple[int, ...]],
    targets: Sequence[str],
    routes: tuple[str, ...],
    steps: Steps,
) -> list[Floats]:
    """For each chart, `values[metric, step, key]`. A silent rank's frozen figures are a gap."""
    wanted: defaultdict[tuple[Group, bool], dict[str, None]] = defaultdict(dict)
    for metric in (METRICS[name] for chart in charts for name in chart.metrics):
        wanted[metric.group, metric.charted][metric.name] = None
    by_metric: dict[str, Floats] = {}
    for (group, _), names in wanted.items():
        metrics = tuple({**names, _HEARTBEAT: None} if group is LOADS else names)
        if group.key == "route":
            values = peaks(history, dict.fromkeys(targets, routes), metrics, steps)
            by_route = values.reshape(len(metrics), len(steps), len(targets), len(routes)).swapaxes(2, 3)
            values = combine(by_route, "sum")
        else:
            values = peaks(history, ranks if group.key else dict.fromkeys(targets, NO_KEY), metrics, steps)
        read = dict(zip(metrics, values, strict=True))
        if group is LOADS and (silent := read[_HEARTBEAT] >= history.origin.silent_s).any():
            for name in read.keys() - _TRUE_WHILE_SILENT:
                read[name][silent] = np.nan
        by_metric |= read
    return [np.stack([by_metric[name] for name in chart.metrics]) for chart in charts]


def middles_ms(steps: Steps) -> Floats:
    """Where on a time axis each step is drawn."""
    return (steps.edges[:-1] + steps.seconds / 2) * 1000
