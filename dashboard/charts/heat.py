"""A rank × time heat map, for fleets with too many ranks for lines."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import numpy as np
from bokeh import events, models
from numpy.typing import NDArray

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.plots import PlotFactory, named_axis
from sglscope.dashboard.scope import Rank
from sglscope.model.samples import Floats
from sglscope.storage.history import Steps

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


def scale_of(chart: Chart) -> list[str]:
    """The colour of each cell value: a percentage, or a count on a logarithmic scale."""
    levels = np.arange(_UNKNOWN)
    places = levels / 100 if chart.unit == "ratio" else np.log1p(levels) / np.log1p(_LONG_QUEUE)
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
        self._per_row = ceil(len(ranks) / _MOST_ROWS)
        self._rows = [list(ranks[i : i + self._per_row]) for i in range(0, len(ranks), self._per_row)]
        self._source = models.ColumnDataSource({"image": [], "x": [], "dw": []}, syncable=False)
        self._first = self._width = 0
        names = [_name(row) for row in reversed(self._rows)]
        ticks = [len(names) - 0.5 - row for row in range(0, len(names), ceil(len(names) / 10))]
        tooltip = models.CustomJS(
            args={"source": self._source, "names": names, "unit": chart.unit},
            code="sglscope.heatTooltip(cb_obj, {source, names, unit})",
        )
        labels = [
            row[0].target if len(row) > 1 and not row[0].dp_rank else _name(row[:1]) for row in self._rows
        ]
        axis = named_axis(models.FixedTicker(ticks=ticks), labels[::-1])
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
