"""Draws requests as points, latency against time."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlencode

import numpy as np
from bokeh import events, models
from bokeh.core.property.vectorization import Field

from sglscope.dashboard.charts.chart import Chart, Marks
from sglscope.dashboard.charts.group import Actions, Card, window_steps
from sglscope.dashboard.charts.markers import Markers
from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL, SEVERITY_COLOURS
from sglscope.dashboard.charts.plots import PlotFactory, latency_axis, zoom_query
from sglscope.dashboard.charts.zones import offsets_around
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Band
from sglscope.model.requests import Requests
from sglscope.storage.requests import thinned

MOST_POINTS = 10_000
CLIENT_COLOURS = COLOURS[:5]

_PALETTE = [*CLIENT_COLOURS, NEUTRAL, SEVERITY_COLOURS["critical"]]
_OTHER, _FAILED = len(CLIENT_COLOURS), len(CLIENT_COLOURS) + 1
_CHARTS = (
    Chart("Time to first token", ("ttft_s",), "points", empty="No request in this window has this time."),
    Chart("Time to the whole answer", ("e2e_s",), "points", empty="No request has ended in this window."),
)
_SHORTEST_S, _MARGIN = 0.001, 1.4
_NEAR = 0.03  # Of a plot's height, for a click.
_FLAT = 0.08  # A drag that is lower than this share of a plot chooses only a time.
_WIDTH_BY_HEIGHT = 2.5


class PointGroup:
    """The two plots of the Requests tab. Give it the requests with `offer` before each update."""

    def __init__(self, scope: Scope, actions: Actions | None) -> None:
        self._on_change = actions.change if actions else None
        self._factory = PlotFactory(self._on_change, offsets_around(scope.end, scope.zone))
        self._markers = Markers()
        self._source, self._chosen = (models.ColumnDataSource(syncable=False) for _ in range(2))
        self._offered = self._drawn_from = self._drawn = Requests.of()
        self._colours: Mapping[str, str] = {}
        self._oldest = 0.0
        self.zone = scope.zone
        self.plots = [self._plot(chart.metrics[0]) for chart in _CHARTS]

    @property
    def cards(self) -> list[Card]:
        return [
            Card(chart, place, Marks(), bool(np.isnan(self._drawn[chart.metrics[0]]).all()))
            for place, chart in enumerate(_CHARTS)
        ]

    def offer(self, requests: Requests, colours: Mapping[str, str]) -> None:
        self._offered, self._colours = requests, colours

    def load(self, scope: Scope) -> None:
        self._oldest = scope.history.start()
        self._draw(scope)
        self.advance(scope)

    def advance(self, scope: Scope) -> None:
        if self._offered is not self._drawn_from:
            self._draw(scope)
        self._factory.show(max(scope.start, window_steps(scope, self._oldest).edges[0]), scope.end)

    def _plot(self, field: str) -> models.Plot:
        tooltip = models.CustomJS(
            args={"source": self._source, "field": field},
            code="sglscope.pointTooltip(cb_obj, {source, field})",
        )
        plot = self._factory.plot(models.Range1d(1, 10), latency_axis(), tooltip, drags_boxes=True)
        colour = Field(
            "colour", models.LinearColorMapper(palette=_PALETTE, low=-0.5, high=len(_PALETTE) - 0.5)
        )
        points = models.Scatter(
            x="x", y=field, size="size", fill_color=colour, fill_alpha=0.65, line_color=None
        )
        ring = models.Scatter(x="x", y=field, size=15, fill_color=None, line_color=NEUTRAL, line_width=2)
        drawn = [(self._source, points), (self._chosen, ring)]
        plot.y_scale = models.LogScale()
        plot.renderers = self._markers.renderers(with_retractions=False) + [
            models.GlyphRenderer(data_source=source, glyph=glyph) for source, glyph in drawn
        ]
        if self._on_change:
            plot.on_event(events.Tap, partial(self._tapped, plot, field))
            plot.on_event(events.SelectionGeometry, partial(self._brushed, plot, field))
        return plot

    def _draw(self, scope: Scope) -> None:
        self._drawn_from, band = self._offered, scope.selection.band
        ended = self._offered.where(~np.isnan(self._offered["e2e_s"]))
        self._drawn = drawn = thinned(ended, MOST_POINTS).single()
        places = {name: _PALETTE.index(colour) for name, colour in self._colours.items()}
        has_failed = drawn["outcome"] == "failed"
        self._source.data = _positions(drawn) | {
            "colour": np.where(
                has_failed, _FAILED, [places.get(each, _OTHER) for each in drawn["client"]]
            ).astype(np.uint8),
            "size": np.where(has_failed, 7, 5 if len(drawn) < MOST_POINTS / 5 else 3).astype(np.uint8),
        }
        self._chosen.data = _positions(ended.where(ended["id"] == scope.selection.request))
        for chart, plot in zip(_CHARTS, self.plots, strict=True):
            values = self._source.data[field := chart.metrics[0]]
            if band and band.field == field:
                plot.y_range.update(start=band.low, end=band.high)
            elif not np.isnan(values).all():
                plot.y_range.update(
                    start=float(np.nanmin(values)) / _MARGIN, end=float(np.nanmax(values)) * _MARGIN
                )
        self._markers.show(scope)

    def _brushed(self, plot: models.Plot, field: str, event: Any) -> None:
        box = event.geometry
        if self._on_change and (query := zoom_query(event)):
            low, high = sorted((box["y0"], box["y1"]))
            is_flat = np.log(high / low) < _FLAT * np.log(plot.y_range.end / plot.y_range.start)
            band = "" if is_flat else f"&band={Band(field, low, high)}"
            self._on_change(query + band)

    def _tapped(self, plot: models.Plot, field: str, event: Any) -> None:
        times, latencies, points = plot.x_range, plot.y_range, self._source.data
        across = (points["x"] - event.x) / (times.end - times.start) * _WIDTH_BY_HEIGHT
        up = np.log(points[field] / event.y) / np.log(latencies.end / latencies.start)
        distances = np.nan_to_num(np.hypot(across, up), nan=np.inf)
        if self._on_change and distances.min(initial=np.inf) < _NEAR:
            self._on_change(urlencode({"request": self._drawn["id"][distances.argmin()]}))


def _positions(requests: Requests) -> dict[str, Any]:
    latencies = {field: requests[field].clip(_SHORTEST_S).astype(np.float32) for field in ("ttft_s", "e2e_s")}
    return {"x": requests["time"] * 1000, **latencies}
