"""Draws a chart's declaration as HoloViews elements, which compose with `+` and `*`."""

from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
from bokeh.models import NumeralTickFormatter

from sglscope.collectors.series.grid import Steps
from sglscope.dashboard.charts.board import Layout
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.palette import Palette
from sglscope.dashboard.charts.reading import middles_ms, read_values
from sglscope.dashboard.charts.shapes import columns_of, marks_of
from sglscope.dashboard.scope import Scope

_TIME = hv.Dimension("time", label="time (UTC)")


def overlay(chart: Chart, scope: Scope, palette: Palette) -> Any:
    layout = Layout.of([chart], scope, palette)
    steps = Steps.covering(scope.start, scope.end, scope.history.origin.interval_s)
    (values,) = read_values(scope.history, [chart], scope.ranks_by_target, scope.names, layout.routes, steps)
    columns = columns_of(chart, values, palette.places(scope.ranks), palette.crowded)
    marks = marks_of(chart, layout.slots, palette.crowded, layout.routes)
    times = middles_ms(steps).astype("datetime64[ms]")
    # Plots with one dimension share its axis when they are laid out together, so each metric has its own.
    value = hv.Dimension(chart.metrics[0], label=chart.title)
    areas = [
        hv.Area(
            (times, np.nan_to_num(columns[area.low]), np.nan_to_num(columns[area.high])),
            _TIME,
            [value, "upper"],
            label=area.label or "",
        ).opts(color=area.colour, alpha=area.alpha, line_alpha=0, backend="bokeh")
        for area in marks.areas
    ]
    curves = [
        hv.Curve(
            (times, columns[line.column]),
            _TIME,
            value,
            label=line.label or scope.label(palette.slots[line.slot or 0]),
        ).opts(
            color=line.colour,
            line_dash=list(line.dash),
            line_width=line.width,
            tools=["hover"],
            backend="bokeh",
        )
        for line in marks.lines
    ]
    return hv.Overlay(areas + curves or [hv.Curve([], _TIME, value)]).opts(
        title=chart.title,
        width=760,
        height=max(280, 90 + 19 * len(curves)),
        ylim=(0, None),
        ylabel=chart.unit,
        yformatter=NumeralTickFormatter(format="0%" if chart.unit == "ratio" else "0.[000]a"),
        show_grid=True,
        legend_position="right",
        legend_opts={"label_text_font_size": "11px", "spacing": -2, "border_line_alpha": 0},
        backend="bokeh",
    )
