"""Draws a chart's lines and areas in Bokeh."""

from collections.abc import Collection

from bokeh import models
from bokeh.core.property.vectorization import Field
from bokeh.models import ColumnDataSource, CustomJS, CustomJSTransform, DataRange1d, GlyphRenderer

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.frame import Frames, value_axis
from sglscope.dashboard.charts.moments import Moments
from sglscope.dashboard.charts.shapes import Area, Marks

# Not in charts.js, since transforms run before the page has loaded that.
_KNOWN = "const values = source.get(column), known = (i) => Number.isFinite(values[i]);"
_FLAT_AT_GAPS = _KNOWN + "return Float32Array.from(xs, (y, i) => (known(i) && y) || 0)"
_UPRIGHT_AT_GAPS = _KNOWN + "return Float64Array.from(xs, (_, i) => xs[[i, i - 1, i + 1].find(known) ?? i])"


class LinePlot:
    """Its columns in `source` begin with `prefix`. The source's tags hold the label of each slot."""

    def __init__(
        self,
        chart: Chart,
        marks: Marks,
        prefix: str,
        source: ColumnDataSource,
        frames: Frames,
        moments: Moments,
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
            for line in marks.lines
        }
        drawn = [GlyphRenderer(data_source=source, glyph=glyph) for glyph in (*areas, *self._lines.values())]
        y_range = DataRange1d(start=0, range_padding=0.12, renderers=drawn)
        if chart.unit == "ratio":
            y_range.end = 1.0 if chart.shape == "shares" else 1.03
        rows = [
            {"column": line.column, "beside": line.beside, "label": line.label, "slot": line.slot}
            | {"colour": line.colour, "dotted": bool(line.dash)}
            for line in marks.lines
        ] + [
            {"column": area.low, "beside": area.high, "label": area.label, "colour": area.colour}
            | {"share": chart.shape == "shares", "range": chart.shape != "shares"}
            for area in marks.areas
            if area.label
        ]
        tooltip = CustomJS(
            args={
                "source": source,
                "moments": moments.source,
                "rows": rows,
                "prefix": prefix,
                "unit": chart.unit,
            },
            code="sglscope.lineTooltip(cb_obj, {source, moments, rows, prefix, unit})",
        )
        self.plot = frames.plot(y_range, value_axis(chart.unit), tooltip)
        marked = [] if chart.shape == "routes" else moments.renderers(chart.marks_retractions)
        self.plot.renderers = [*marked, *drawn]

    def stress(self, slots: Collection[int]) -> None:
        """Bring these ranks forward, and let the others recede."""
        for line, glyph in self._lines.items():
            if line.slot is not None:
                stressed = line.slot in slots
                glyph.update(
                    line_width=2.4 if stressed else 1.5, line_alpha=1 if stressed or not slots else 0.5
                )


def _area(area: Area, prefix: str, source: ColumnDataSource) -> models.VArea:
    """Bokeh would draw it straight across a gap, so there it drops to nothing, with upright sides."""
    known = {"source": source, "column": prefix + area.high}
    flat = CustomJSTransform(args=known, v_func=_FLAT_AT_GAPS)
    upright = CustomJSTransform(args=known, v_func=_UPRIGHT_AT_GAPS)
    return models.VArea(
        x=Field("x", upright),
        y1=Field(prefix + area.low, flat),
        y2=Field(prefix + area.high, flat),
        fill_color=area.colour,
        fill_alpha=area.alpha,
    )
