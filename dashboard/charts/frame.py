"""The empty plot that every chart is drawn in: axes, crosshair, zoom and tooltip.

Its colours suit both themes, so that a change of theme is a matter of CSS alone.
"""

from collections.abc import Callable
from typing import Any

from bokeh import events
from bokeh.models import (
    BasicTicker,
    BoxZoomTool,
    CrosshairTool,
    CustomJS,
    CustomJSTickFormatter,
    DatetimeTicker,
    DatetimeTickFormatter,
    Grid,
    LinearAxis,
    Plot,
    Range,
    Range1d,
    Span,
    Toolbar,
)

from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL

_WHOLE_UNITS = ("requests", "tokens", "blocks", "count")
_AXIS: dict[str, Any] = {
    "axis_line_color": None,
    "major_tick_line_color": None,
    "minor_tick_line_color": None,
    "major_tick_out": 0,
    "major_label_standoff": 8,
    "major_label_text_color": "#7c8698",
    "major_label_text_font": "Inter, system-ui, sans-serif",
    "major_label_text_font_size": "11px",
}


class Frames:
    """Plots that share a time axis and a crosshair, and any other model that they can: each costs 1 ms."""

    def __init__(self, on_zoom: Callable[[float, float], None] | None) -> None:
        self.times = Range1d(0, 1)
        self._on_zoom = on_zoom
        self._crosshair = Span(dimension="height", line_color=NEUTRAL, line_alpha=0.7)
        self._time_ticks = DatetimeTicker(desired_num_ticks=6, num_minor_ticks=0)
        self._time_labels = DatetimeTickFormatter(
            milliseconds="%T.%3N", seconds="%T", minsec="%T", minutes="%H:%M", hourmin="%H:%M",
            hours="%H:%M", days="%d %b", months="%b %Y", boundary_scaling=False,
        )  # fmt: skip
        self._hide_tooltip = CustomJS(code="sglscope.hideTooltip()")
        self._reset = CustomJS(code="cb_obj.origin.reset.emit()")

    def plot(self, y_range: Range, y_axis: LinearAxis, tooltip: CustomJS) -> Plot:
        zoom = BoxZoomTool(dimensions="width")
        zoom.overlay.update(fill_color=COLOURS[0], fill_alpha=0.15, line_color=None)
        toolbar = Toolbar(tools=[zoom, CrosshairTool(overlay=self._crosshair)], active_drag=zoom, logo=None)
        plot = Plot(
            x_range=self.times,
            y_range=y_range,
            toolbar=toolbar,
            toolbar_location=None,
            title=None,
            sizing_mode="stretch_both",
            background_fill_color=None,
            border_fill_color=None,
            outline_line_color=None,
            min_border_left=52,
            min_border_right=26,
            min_border_top=8,
            min_border_bottom=24,
            lod_threshold=None,
            context_menu=None,
            left=[y_axis],
            # A DatetimeAxis would first build a ticker of its own, which is a dozen models.
            below=[LinearAxis(ticker=self._time_ticks, formatter=self._time_labels, **_AXIS)],
            center=[Grid(dimension=1, axis=y_axis, grid_line_color=NEUTRAL, grid_line_alpha=0.18)],
        )
        plot.js_on_event(events.MouseMove, tooltip)
        plot.js_on_event(events.MouseLeave, self._hide_tooltip)
        if self._on_zoom:
            plot.on_event(events.RangesUpdate, self._zoomed)
        else:
            plot.js_on_event(events.DoubleTap, self._reset)
        return plot

    def show(self, start: float, end: float) -> None:
        self.times.update(start=start * 1000, end=end * 1000)

    def _zoomed(self, event: Any) -> None:
        if self._on_zoom:
            self._on_zoom(event.x0 / 1000, event.x1 / 1000)


def value_axis(unit: str) -> LinearAxis:
    ticker = BasicTicker(desired_num_ticks=4, num_minor_ticks=0, min_interval=int(unit in _WHOLE_UNITS))
    labels = CustomJSTickFormatter(args={"unit": unit}, code="return sglscope.quantity(tick, unit)")
    return LinearAxis(ticker=ticker, formatter=labels, **_AXIS)


def named_axis(ticker: Any, names: list[str]) -> LinearAxis:
    # A formatter's text is never taken for TeX, as an overridden label can be.
    labels = CustomJSTickFormatter(args={"names": names}, code="return names[Math.floor(tick)]")
    return LinearAxis(ticker=ticker, formatter=labels, **_AXIS)
