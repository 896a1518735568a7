"""Draws a chart's declaration as HoloViews elements, which compose with `+` and `*`."""

from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
import pandas as pd
from bokeh.models import CustomJSTickFormatter, DatetimeTickFormatter, HoverTool
from numpy.typing import ArrayLike, NDArray

from sglscope.dashboard.charts.chart import Chart, columns_of, marks_of, middles_ms, read_values
from sglscope.dashboard.charts.group import ChartLayout, window_steps
from sglscope.dashboard.charts.markers import Markers
from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL, Palette
from sglscope.dashboard.charts.plots import scale_of
from sglscope.dashboard.scope import Scope
from sglscope.model.samples import Floats
from sglscope.storage.history import Steps

_WIDTH = 780
_CLOCK = {
    **dict.fromkeys(("milliseconds", "seconds", "minsec", "minutes"), "%H:%M:%S"),
    **dict.fromkeys(("hourmin", "hours"), "%H:%M"),
    "days": "%Y-%m-%d",
}
_PERCENT = "return `${+(tick * 100).toFixed(1)}%`"
_COMPACT = (
    "return tick.toLocaleString('en', {notation: 'compact', maximumSignificantDigits: 4}).replace('K', 'k')"
)


def overlay(chart: Chart, scope: Scope, palette: Palette, is_live: bool = False) -> Any:
    layout = ChartLayout.of([chart], scope, palette)
    steps = Steps.covering(scope.start, scope.end, scope.history.origin.interval_s)
    steps = window_steps(scope, scope.history.start()) if is_live else steps
    (values,) = read_values(scope.history, [chart], scope.ranks_by_target, scope.names, layout.routes, steps)
    if chart.shape == "buckets":
        return _styled(_heat_map(chart, values, steps, scope), chart, values, scope, steps)
    columns = columns_of(chart, values, palette.places(scope.ranks), palette.crowded)
    marks = marks_of(chart, layout.slots, palette.crowded, layout.routes)
    times = _times(middles_ms(steps), scope)
    # Plots with one dimension share its axis when they are laid out together, so each metric has its own.
    flat = not (values > 0).any()
    value = hv.Dimension(
        chart.metrics[0].replace(":", "_"), label=chart.title, soft_range=(0, 1 if flat else None)
    )
    areas = [
        hv.Area(
            (times, columns[area.low], columns[area.high]),
            _time(scope),
            [value, "upper"],
            label=area.label or "",
        ).opts(color=area.colour, alpha=area.alpha, line_alpha=0, backend="bokeh")
        for area in marks.areas
    ]
    curves = []
    for line in marks.lines:
        label = line.label or scope.label(palette.slots[line.slot or 0])
        shown = f"@{{{value.name}}}{{{'0.[0]%' if chart.unit == 'ratio' else '0,0.[000]'}}}"
        curves.append(
            hv.Curve((times, columns[line.column]), _time(scope), value, label=label).opts(
                # A lone line takes the next colour, so that one plot can be told from another laid over it.
                color=hv.Cycle(list(COLOURS))
                if chart.shape == "combined" or len(chart.lines) == 1
                else line.colour,
                line_dash=list(line.dash),
                line_width=line.width,
                tools=[_hover((label, shown), scope)],
                backend="bokeh",
            )
        )
    shades, pins = _markers(scope, steps, value)
    # An overlay's own options are lost when it is multiplied, so they go on the pins, which every plot has.
    _styled(pins, chart, values, scope, steps).opts(
        ylim=(0, None),
        padding=(0, 0.08),
        ylabel="" if chart.unit in ("ratio", "number", "count") else chart.unit,
        yformatter=CustomJSTickFormatter(code=_PERCENT if chart.unit == "ratio" else _COMPACT),
        height=max(320, 130 + 17 * len(curves)),
        show_grid=True,
        legend_position="right",
        backend="bokeh",
    )
    return hv.Overlay([*areas, *curves, *shades, pins])


def _styled(element: Any, chart: Chart, values: Floats, scope: Scope, steps: Steps) -> Any:
    title = f"{chart.title}, {chart.note}" if chart.query and chart.note else chart.title
    return element.opts(
        title=f"{chart.title}: {chart.why_empty}" if np.isnan(values[:2]).all() else title,
        width=_WIDTH,
        height=320,
        xlim=tuple(_times(middles_ms(steps)[[0, -1]], scope)),
        xformatter=DatetimeTickFormatter(**_CLOCK, strip_leading_zeros=False),
        active_tools=["pan"],  # wheel zoom would stop a reader from scrolling past the plot
        hooks=[_suit_any_theme, _shrink_to_fit],
        backend="bokeh",
    )


def _heat_map(chart: Chart, values: Floats, steps: Steps, scope: Scope) -> Any:
    rows = np.arange(len(chart.lines) + 1) - 0.5
    shares = values[0].T[::-1]
    mesh = hv.QuadMesh(
        (_times(steps.edges * 1000, scope), rows, np.nan_to_num(shares)),
        [_time(scope), "bucket"],
        "share",
    )
    ticks = list(enumerate(chart.labels[::-1]))[:: 1 + len(chart.labels) // 14]
    return mesh.opts(
        cmap=scale_of(chart)[10:101],
        clim=(0.001, 1),
        clipping_colors={"min": "transparent"},
        yticks=ticks,
        ylabel="",
        colorbar=True,
        line_alpha=0,
        backend="bokeh",
    )


def _shrink_to_fit(plot: Any, _: object) -> None:
    """So that two fit side by side, unless the user has chosen a width."""
    figure = plot.state
    if figure.width in (_WIDTH, None) and figure.sizing_mode in (None, "fixed") and not figure.frame_width:
        # A live plot's first update makes its size fixed again, after this hook. It leaves the styles alone.
        fluid = {"width": "100%", "min-width": "300px", "max-width": f"{_WIDTH}px"}
        figure.update(sizing_mode="stretch_width", width=None, styles=fluid)


def is_wide(plot: Any) -> bool:
    """Whether a HoloViews object has one of these charts in it, which need more than a quarter of a row."""
    return any(
        _shrink_to_fit in each.opts.get("plot", backend="bokeh", defaults=False).kwargs.get("hooks", ())
        for each in plot.traverse(specs=[hv.Element])
    )


def _markers(scope: Scope, steps: Steps, value: Any) -> tuple[list[Any], Any]:
    """The page's marks: a shade while a finding lasts, and a pin at each onset, restart and cache clear."""
    markers = Markers()
    markers.show(scope)
    spans, marks = markers.spans.data, markers.source.data
    first, last = middles_ms(steps)[[0, -1]]
    shades = [
        hv.VSpan(*_times(np.clip([start, end], first, last), scope)).opts(
            color=colour, alpha=0.1, line_alpha=0, level="underlay", backend="bokeh"
        )
        for start, end, colour in zip(spans["x0"], spans["x1"], spans["colour"], strict=True)
    ]
    seen = np.array(marks["line_x"]) >= steps.edges[0] * 1000
    texts, colours = (np.array(marks[name], dtype=str)[seen] for name in ("text", "colour"))
    pins = hv.Scatter(
        (_times(marks["line_x"], scope)[seen], np.zeros(seen.sum()), texts, colours),
        _time(scope),
        [value, "event", "colour"],
    )
    return shades, pins.opts(
        color="colour",
        marker="triangle",
        size=14,
        tools=[_hover(("event", "@event"), scope)],
        backend="bokeh",
    )


def _hover(row: tuple[str, str], scope: Scope) -> HoverTool:
    return HoverTool(
        tooltips=[(str(scope.zone), "@time{%F %T}"), row], formatters={"@time": "datetime"}, visible=False
    )


def _time(scope: Scope) -> Any:
    return hv.Dimension("time", label=f"time ({scope.zone})")


def _times(milliseconds: ArrayLike, scope: Scope) -> NDArray[np.datetime64]:
    """As the zone's clocks show them, since HoloViews draws times without a zone."""
    times = pd.DatetimeIndex(np.asarray(milliseconds).astype("datetime64[ms]"), tz="UTC")
    return times.tz_convert(scope.zone).tz_localize(None).to_numpy()


def _suit_any_theme(plot: Any, _: object) -> None:
    """Use grey on a transparent background, which is legible in light and dark notebooks."""
    figure = plot.state
    figure.update(background_fill_alpha=0, border_fill_alpha=0, outline_line_alpha=0)
    figure.toolbar.logo = None
    for legend in figure.legend:
        legend.update(background_fill_alpha=0, border_line_alpha=0, label_text_color=NEUTRAL)
        legend.update(glyph_height=14, label_height=14, spacing=2, label_text_font_size="12px")
    for axis in figure.axis:
        axis.update(major_label_text_color=NEUTRAL, axis_label_text_color=NEUTRAL, axis_line_color=NEUTRAL)
        axis.update(
            major_tick_line_color=NEUTRAL, minor_tick_line_alpha=0, axis_label_text_font_style="normal"
        )
    for grid in figure.grid:
        grid.update(grid_line_color=NEUTRAL, grid_line_alpha=0.2)
    figure.title.text_color = NEUTRAL
