"""Draws charts in Bokeh: axes, lines, areas and heat maps."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from math import ceil
from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.core.property.vectorization import Field
from numpy.typing import NDArray

from sglscope.dashboard.charts.chart import Area, Chart, Marks
from sglscope.dashboard.charts.markers import Markers
from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL
from sglscope.dashboard.charts.zones import Offset
from sglscope.dashboard.selection import Rank
from sglscope.dashboard.short_names import short_names
from sglscope.model.samples import Floats
from sglscope.storage.history import Steps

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
# These cannot be in charts.js, since transforms run before the page has loaded it.
_KNOWN = "const values = source.get(column), known = (i) => Number.isFinite(values[i]);"
_FLAT_AT_GAPS = _KNOWN + "return Float32Array.from(xs, (y, i) => (known(i) && y) || 0)"
_UPRIGHT_AT_GAPS = _KNOWN + "return Float64Array.from(xs, (_, i) => xs[[i, i - 1, i + 1].find(known) ?? i])"
_MOST_ROWS = 64  # past this a row shows the worst of several ranks, so that an overloaded one stays visible
_SPARE_STEPS = 64  # empty columns for new steps; the whole image is sent again once they are full
_UNKNOWN = 255
# Place on the scale, then red, green, blue and alpha. Low values are see-through, to suit both themes.
_RAMP = np.array(
    [
        (0, 61, 133, 224, 18),
        (0.5, 61, 133, 224, 105),
        (0.75, 61, 133, 224, 225),
        (0.88, 240, 180, 41, 255),
        (1, 229, 60, 60, 255),
    ]
)
_LONG_QUEUE = 100
_SLIP_PX = 5


class PlotFactory:
    """Makes empty plots that share a time axis, a crosshair and other models, since each model costs 1 ms.

    Their colours suit both themes, so that a change of theme is a matter of CSS alone.
    """

    def __init__(self, on_change: Callable[[str], None] | None, offsets: Sequence[Offset]) -> None:
        zone = {"zone": [list(offset) for offset in offsets]}
        self.times = models.Range1d(0, 1, tags=[zone])
        self._on_change = on_change
        line = models.Span(dimension="height", line_color=NEUTRAL, line_alpha=0.7)
        self._crosshair = models.CrosshairTool(overlay=line)
        # Bokeh's own ticker and formatter of times know no zone but UTC, and are a dozen models.
        self._time_axis = models.LinearAxis(
            ticker=models.CustomJSTicker(args=zone, major_code="return sglscope.timeTicks(cb_data, zone)"),
            formatter=models.CustomJSTickFormatter(
                args=zone, code="return sglscope.timeLabel(tick, ticks, zone)"
            ),
            **_AXIS,
        )
        self._scale = models.LinearScale()
        self.value_axis, self._grid = cache(_value_axis), cache(_grid)
        self.every_row = models.CDSView()  # For the renderers of the group's one data source.
        self._hide_tooltip = models.CustomJS(code="sglscope.hideTooltip()")
        self._reset = models.CustomJS(code="cb_obj.origin.reset.emit()")

    def plot(
        self,
        y_range: models.Range,
        y_axis: models.LinearAxis,
        tooltip: models.CustomJS,
        drags_boxes: bool = False,
    ) -> models.Plot:
        """A drag zooms in on a range of time. With `drags_boxes`, the caller handles what a drag selects."""
        zoom = self._drag_tool("both") if drags_boxes else self._time_drag
        toolbar = models.Toolbar(tools=[zoom, self._crosshair], active_drag=zoom, logo=None)
        plot = models.Plot(
            x_range=self.times,
            y_range=y_range,
            x_scale=self._scale,
            y_scale=self._scale,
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
            below=[self._time_axis],
            center=[self._grid(y_axis)],
        )
        plot.js_on_event(events.MouseMove, tooltip)
        plot.js_on_event(events.MouseLeave, self._hide_tooltip)
        if not self._on_change:
            plot.js_on_event(events.DoubleTap, self._reset)
        elif not drags_boxes:
            plot.on_event(events.SelectionGeometry, self._dragged)
        return plot

    @cached_property
    def _time_drag(self) -> models.Tool:
        """One for all plots, so each shows the range that is being dragged."""
        tool = self._drag_tool("width")
        tool.overlay.update(top_units="canvas", bottom_units="canvas")
        return tool

    def _drag_tool(self, dimensions: Any) -> models.BoxSelectTool | models.BoxZoomTool:
        # On a live page Python does the zooming. After a zoom of Bokeh's, the y-axis would follow no data.
        tool = (
            models.BoxSelectTool(renderers=[], dimensions=dimensions)
            if self._on_change
            else models.BoxZoomTool(dimensions=dimensions)
        )
        tool.overlay.update(fill_color=COLOURS[0], fill_alpha=0.15, line_color=None, editable=False)
        return tool

    def show(self, start: float, end: float) -> None:
        self.times.update(start=start * 1000, end=end * 1000)

    def _dragged(self, event: Any) -> None:
        if self._on_change and (query := zoom_query(event)):
            self._on_change(query)


def zoom_query(drag: Any) -> str | None:
    """The query of the range of time that a drag has selected. A click that slipped selects none."""
    box = drag.geometry
    if not drag.final or abs(box["sx1"] - box["sx0"]) <= _SLIP_PX:
        return None
    start_ms, end_ms = sorted((box["x0"], box["x1"]))
    return f"end={end_ms / 1000}&start={start_ms / 1000}&moved=1"


def _grid(axis: models.LinearAxis) -> models.Grid:
    return models.Grid(dimension=1, axis=axis, grid_line_color=NEUTRAL, grid_line_alpha=0.18)


def _value_axis(unit: str) -> models.LinearAxis:
    ticker = models.BasicTicker(
        desired_num_ticks=4, num_minor_ticks=0, min_interval=int(unit in _WHOLE_UNITS)
    )
    labels = models.CustomJSTickFormatter(args={"unit": unit}, code="return sglscope.quantity(tick, unit)")
    return models.LinearAxis(ticker=ticker, formatter=labels, **_AXIS)


def latency_axis() -> models.LogAxis:
    labels = models.CustomJSTickFormatter(code="return sglscope.quantity(tick, 's')")
    ticker = models.CustomJSTicker(major_code="return sglscope.latencyTicks(cb_data)")
    return models.LogAxis(ticker=ticker, formatter=labels, **_AXIS)


def named_axis(ticker: Any, names: list[str]) -> models.LinearAxis:
    # Bokeh can read an overridden label as TeX, but never a formatter's text.
    labels = models.CustomJSTickFormatter(args={"names": names}, code="return names[Math.floor(tick)]")
    return models.LinearAxis(ticker=ticker, formatter=labels, **_AXIS)


class LinePlot:
    """One chart's lines and areas, drawn from the columns of `source` that begin with `prefix`."""

    def __init__(
        self,
        chart: Chart,
        marks: Marks,
        prefix: str,
        source: models.ColumnDataSource,
        factory: PlotFactory,
        markers: Markers,
    ) -> None:
        areas = [_area(area, prefix, source) for area in marks.areas]
        self._lines = {
            line: models.Line(
                x="x",
                y=prefix + line.column,
                line_color=line.colour,
                line_width=line.width,
                line_dash=list(line.dash),
                line_join="round",
            )
            for line in (*marks.lines, *marks.yesterday)
        }
        drawn = [
            models.GlyphRenderer(data_source=source, view=factory.every_row, glyph=glyph)
            for glyph in (*areas, *self._lines.values())
        ]
        y_range = models.DataRange1d(start=0, range_padding=0.12, renderers=drawn)
        if chart.unit == "ratio":
            y_range.end = 1.0 if chart.shape == "shares" else 1.03
        rows = [
            {"column": line.column, "beside": line.beside, "label": line.label, "slot": line.slot}
            | {"colour": line.colour, "dotted": bool(line.dash)}
            for line in (*marks.lines, *marks.yesterday)
        ] + [
            {"column": area.low, "beside": area.high, "label": area.label, "colour": area.colour}
            | {"share": chart.shape == "shares", "range": chart.shape != "shares"}
            for area in marks.areas
            if area.label
        ]
        tooltip = models.CustomJS(
            args={
                "source": source,
                "markers": markers.source,
                "rows": rows,
                "prefix": prefix,
                "unit": chart.unit,
            },
            code="sglscope.lineTooltip(cb_obj, {source, markers, rows, prefix, unit})",
        )
        self.plot = factory.plot(y_range, factory.value_axis(chart.unit), tooltip)
        marked = [] if chart.shape == "routes" else markers.renderers(chart.marks_retractions)
        self.plot.renderers = [*marked, *drawn]

    def highlight(self, slots: Collection[int]) -> None:
        """Draw these slots' lines thicker, and fade the others."""
        for line, glyph in self._lines.items():
            if line.slot is not None:
                chosen = line.slot in slots
                glyph.update(line_width=2.4 if chosen else 1.5, line_alpha=1 if chosen or not slots else 0.5)


def _area(area: Area, prefix: str, source: models.ColumnDataSource) -> models.VArea:
    """An area that drops to zero at gaps in the data, which Bokeh would otherwise draw across."""
    known = {"source": source, "column": prefix + area.high}
    flat = models.CustomJSTransform(args=known, v_func=_FLAT_AT_GAPS)
    upright = models.CustomJSTransform(args=known, v_func=_UPRIGHT_AT_GAPS)
    return models.VArea(
        x=Field("x", upright),
        y1=Field(prefix + area.low, flat),
        y2=Field(prefix + area.high, flat),
        fill_color=area.colour,
        fill_alpha=area.alpha,
    )


def scale_of(chart: Chart) -> list[str]:
    """The colour of each cell value: a percentage, or a count on a logarithmic scale."""
    levels = np.arange(_UNKNOWN)
    places = levels / 100 if chart.unit == "ratio" else np.log1p(levels) / np.log1p(_LONG_QUEUE)
    places = (
        places.clip(max=1) * 0.75 if chart.shape == "buckets" else places
    )  # Stop before the warning colours, since a full bucket is not a problem.
    channels = np.array([np.interp(places, _RAMP[:, 0], _RAMP[:, i]) for i in range(1, 5)]).astype(np.uint8)
    return [f"#{colour.tobytes().hex()}" for colour in channels.T] + ["#00000000"]


class HeatPlot:
    """One chart as an image, with a row for each rank or group of ranks."""

    def __init__(
        self,
        chart: Chart,
        ranks: Sequence[Rank],
        factory: PlotFactory,
        on_pick: Callable[[list[Rank]], None] | None,
    ) -> None:
        self._chart = chart
        ranks, on_pick = ((), None) if chart.shape == "buckets" else (ranks, on_pick)
        self._per_row = max(1, ceil(len(ranks) / _MOST_ROWS))
        self._rows = [list(ranks[i : i + self._per_row]) for i in range(0, len(ranks), self._per_row)]
        self._source = models.ColumnDataSource({"image": [], "x": [], "dw": []}, syncable=False)
        self._first = self._width = 0
        names = [_name(row) for row in reversed(self._rows)] or list(chart.labels[::-1])
        ticks = [len(names) - 0.5 - row for row in range(0, len(names), ceil(len(names) / 10))]
        tooltip = models.CustomJS(
            args={"source": self._source, "names": names, "unit": chart.unit},
            code="sglscope.heatTooltip(cb_obj, {source, names, unit})",
        )
        short = short_names(rank.target for rank in ranks)
        labels = [
            short[first.target] + f" · {first.dp_rank}" * bool(first.dp_rank or not others)
            for first, *others in self._rows
        ]
        axis = named_axis(models.FixedTicker(ticks=ticks), labels[::-1] or names)
        self.plot = factory.plot(models.Range1d(0, len(names)), axis, tooltip)
        colours = models.LinearColorMapper(palette=scale_of(chart), low=-0.5, high=_UNKNOWN + 0.5)
        image = models.Image(image="image", x="x", y=0, dw="dw", dh=len(names), color_mapper=colours)
        self.plot.update(renderers=[models.GlyphRenderer(data_source=self._source, glyph=image)], center=[])
        self._on_pick = on_pick
        if on_pick:
            self.plot.on_event(events.Tap, self._tapped)

    def load(self, steps: Steps, values: Floats) -> None:
        self._replace(steps, steps.first, self._cells(values))

    def advance(self, window: Steps, fresh: Steps, values: Floats) -> None:
        cells = self._cells(values)
        image: Any = self._source.data["image"][0]
        first = fresh.first - self._first
        if fresh.last - self._first >= self._width:
            kept = image[:, window.first - self._first : first]
            self._replace(window, window.first, np.concatenate([kept, cells], axis=1))
        elif (image[:, first : first + len(fresh)] != cells).any():
            place = (0, slice(0, len(cells)), slice(first, first + len(fresh)))
            self._source.patch({"image": [(place, cells.ravel().tolist())]})

    def _replace(self, steps: Steps, first: int, cells: NDArray[np.uint8]) -> None:
        image = np.pad(cells, ((0, 0), (0, _SPARE_STEPS)), constant_values=_UNKNOWN)
        self._first, self._width = first, image.shape[1]
        step_ms = steps.seconds * 1000
        self._source.data = {"image": [image], "x": [first * step_ms], "dw": [self._width * step_ms]}

    def _cells(self, values: Floats) -> NDArray[np.uint8]:
        worst = np.fmax.reduceat(values[0], np.arange(0, values.shape[2], self._per_row), axis=1).T[::-1]
        levels = np.round(worst * (100 if self._chart.unit == "ratio" else 1)).clip(0, _UNKNOWN - 1)
        return np.ascontiguousarray(np.where(np.isnan(levels), _UNKNOWN, levels), dtype=np.uint8)

    def _tapped(self, event: Any) -> None:
        if self._on_pick and 0 <= event.y < len(self._rows):
            self._on_pick(self._rows[-1 - int(event.y)])


def _name(row: list[Rank]) -> str:
    first, last = row[0], row[-1]
    if first == last:
        return f"{first.target} · {first.dp_rank}"
    end = last.dp_rank if last.target == first.target else f"{last.target} · {last.dp_rank}"
    return f"worst of {first.target} · {first.dp_rank} to {end}"
