"""The charts of one view. Their figures are built once, and after that only data is sent."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np
from bokeh.models import ColumnDataSource, Plot

from sglscope.dashboard.charts.chart import (
    Chart,
    Marks,
    columns_of,
    marks_of,
    middles_ms,
    read_values,
    slot_columns,
    yesterdays_columns,
    yesterdays_lines,
)
from sglscope.dashboard.charts.markers import Markers
from sglscope.dashboard.charts.palette import Palette
from sglscope.dashboard.charts.plots import HeatPlot, LinePlot, PlotFactory, scale_of
from sglscope.dashboard.charts.zones import Offset, offsets_around
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Rank
from sglscope.model.records import Caller
from sglscope.model.samples import Floats
from sglscope.storage.history import Steps

_MOST_SAMPLES = 1_500_000  # Polls times ranks. A window with more is drawn from minutes, to be quick.
_MOST_FRESH_STEPS = 30  # further behind than this, reloading is cheaper than catching up


class Card(NamedTuple):
    """What the HTML around a plot needs to know."""

    chart: Chart
    place: int  # in ChartGroup.plots
    marks: Marks
    empty: bool

    @property
    def scale(self) -> list[str]:
        """A heat map's colours from 0 to 100."""
        return scale_of(self.chart)[:101:5]


class ChartLayout(NamedTuple):
    """Everything that the figures depend on. They are rebuilt only when it changes."""

    charts: tuple[Chart, ...]
    slots: tuple[int, ...]
    crowded: bool
    routes: tuple[str, ...]
    heat_rows: tuple[Rank, ...]
    offsets: tuple[Offset, ...]
    yesterday: bool

    @classmethod
    def of(cls, charts: Sequence[Chart], scope: Scope, palette: Palette) -> "ChartLayout":
        shapes = {chart.shape for chart in charts}
        callers = scope.table(Caller) if "routes" in shapes else []
        routes = tuple(sorted({row.route for row in callers if not row.own}))
        heat_rows = tuple(scope.ranks) if "heat" in shapes else ()
        return cls(
            tuple(charts),
            tuple(palette.slots),
            palette.crowded,
            routes,
            heat_rows,
            offsets_around(scope.end, scope.zone),
            scope.selection.yesterday and scope.yesterday is not None,
        )


class Actions(NamedTuple):
    """What the plots of a live page do for their viewer."""

    change: Callable[[str], None]  # It is called with a change to the URL's query.
    pick: Callable[[list[Rank]], None]


class Plots(Protocol):
    """The plots of one view."""

    @property
    def plots(self) -> list[Plot]: ...

    @property
    def cards(self) -> list[Card]: ...

    def load(self, scope: Scope) -> None: ...

    def advance(self, scope: Scope) -> None: ...


class ChartGroup:
    """The plots of one view, which share a time axis and a data source."""

    def __init__(self, layout: ChartLayout, palette: Palette, actions: Actions | None = None) -> None:
        self.layout, self._palette = layout, palette
        on_change, on_pick = actions or (None, None)
        self._factory, self._markers = PlotFactory(on_change, layout.offsets), Markers()
        self._source = ColumnDataSource(syncable=False)
        self._marks = [
            marks_of(chart, layout.slots, layout.crowded, layout.routes) for chart in layout.charts
        ]
        for chart, marks in zip(layout.charts, self._marks, strict=True):
            if layout.yesterday and chart.shows_yesterday:
                marks.yesterday.extend(yesterdays_lines(chart, marks))
        self._drawn = [
            HeatPlot(chart, layout.heat_rows, self._factory, on_pick)
            if chart.is_image
            else LinePlot(chart, marks, f"{index}.", self._source, self._factory, self._markers)
            for index, (chart, marks) in enumerate(zip(layout.charts, self._marks, strict=True))
        ]
        self._steps = Steps(1, 0, 0)
        self._oldest = 0.0
        self._places: dict[int, int] = {}
        self._filled: set[int] = set()
        self._highlighted: set[int] = set()

    @property
    def plots(self) -> list[Plot]:
        return [drawn.plot for drawn in self._drawn]

    @property
    def cards(self) -> list[Card]:
        charts = enumerate(self.layout.charts)
        return [Card(chart, index, self._marks[index], index not in self._filled) for index, chart in charts]

    def load(self, scope: Scope) -> None:
        """Show the scope's whole window."""
        self._oldest = scope.history.start()
        self._steps = steps = window_steps(scope.busy_period or scope, self._oldest)
        self._filled = set()
        self._note_slots(scope)
        values = self._read(scope, steps)
        columns = {
            name: column.astype(np.float32) for name, column in self._columns(scope, steps, values).items()
        }
        self._source.data = {"x": middles_ms(steps), **columns}
        for drawn, part in zip(self._drawn, values, strict=True):
            if isinstance(drawn, HeatPlot):
                drawn.load(steps, part)
        self._update_view(scope)
        self._markers.show(scope)

    def advance(self, scope: Scope) -> None:
        """Send only what has changed since the last call: the newest step, and those after it."""
        before, steps = self._steps, window_steps(scope, self._oldest)
        fresh = Steps(steps.seconds, before.last, steps.last)
        if steps.seconds != before.seconds or not 1 <= len(fresh) <= min(_MOST_FRESH_STEPS, len(steps)):
            self.load(scope)
            return
        values = self._read(scope, fresh)
        columns = {
            name: column.astype(np.float32).tolist()
            for name, column in self._columns(scope, fresh, values).items()
        }
        data: Any = self._source.data
        last = len(data["x"]) - 1
        patches = {
            name: [(last, new[0])] for name, new in columns.items() if _differ(data[name][last], new[0])
        }
        if patches:
            self._source.patch(patches)
        if len(fresh) > 1:
            added = {name: column[1:] for name, column in columns.items()}
            self._source.stream({"x": middles_ms(fresh)[1:].tolist(), **added}, rollover=len(steps))
        for drawn, part in zip(self._drawn, values, strict=True):
            if isinstance(drawn, HeatPlot):
                drawn.advance(steps, fresh, part)
        self._steps = steps
        self._update_view(scope)
        if len(fresh) > 1 or steps.seconds > 2:
            self._markers.show(scope)

    def redraw_slot(self, scope: Scope, slot: int) -> None:
        """Replace a slot's lines after another rank has taken the slot."""
        self._note_slots(scope)
        rank, length = self._palette.slots[slot], len(self._source.data["x"])
        steps = Steps(self._steps.seconds, self._steps.last - length + 1, self._steps.last)
        per_rank = {i: chart for i, chart in enumerate(self.layout.charts) if chart.per_rank}
        values = read_values(
            scope.history, list(per_rank.values()), {rank.target: (rank.dp_rank,)}, (), (), steps
        )
        self._source.data.update(
            {
                f"{index}.{name}": column.astype(np.float32)
                for (index, chart), part in zip(per_rank.items(), values, strict=True)
                for name, column in slot_columns(chart, part, {slot: 0}).items()
            }
        )

    def _update_view(self, scope: Scope) -> None:
        steps = self._steps
        self._factory.show((steps.first + 0.5) * steps.seconds, (steps.last + 0.5) * steps.seconds)
        severities = (scope.worse or scope).severities
        highlighted = {slot for slot, rank in self._palette.slots.items() if rank in severities}
        if highlighted != self._highlighted:
            self._highlighted = highlighted
            for drawn in self._drawn:
                if isinstance(drawn, LinePlot):
                    drawn.highlight(highlighted)

    def _note_slots(self, scope: Scope) -> None:
        self._places = self._palette.places(scope.ranks)
        self._source.tags = [{str(slot): scope.label(rank) for slot, rank in self._palette.slots.items()}]

    def _read(self, scope: Scope, steps: Steps) -> list[Floats]:
        charts, routes = self.layout.charts, self.layout.routes
        return read_values(scope.history, charts, scope.ranks_by_target, scope.names, routes, steps)

    def _yesterday(self, scope: Scope, steps: Steps) -> dict[str, Floats]:
        then = scope.yesterday or scope
        shift = round((scope.end - then.end) / steps.seconds)
        charts = {index: chart for index, chart in enumerate(self.layout.charts) if chart.shows_yesterday}
        earlier = Steps(steps.seconds, steps.first - shift, steps.last - shift)
        values = read_values(
            then.history, list(charts.values()), then.ranks_by_target, then.names, (), earlier
        )
        return {
            f"{index}.{name}": column
            for (index, chart), part in zip(charts.items(), values, strict=True)
            for name, column in yesterdays_columns(chart, part).items()
        }

    def _columns(self, scope: Scope, steps: Steps, values: list[Floats]) -> dict[str, Floats]:
        columns = self._yesterday(scope, steps) if self.layout.yesterday else {}
        for index, (chart, part) in enumerate(zip(self.layout.charts, values, strict=True)):
            if index not in self._filled and not np.isnan(part[:2]).all():
                self._filled.add(index)
            if not chart.is_image:
                for name, column in columns_of(chart, part, self._places, self.layout.crowded).items():
                    columns[f"{index}.{name}"] = column
        return columns


def window_steps(scope: Scope, oldest: float) -> Steps:
    start = scope.start
    if scope.history.origin.live and scope.selection.window <= 3600:
        # Just after a start, a window of 15 minutes would be all but empty.
        start = max(start, min(oldest, scope.end - 60))
    finest_s = scope.history.origin.interval_s
    if len(scope.ranks) * (scope.end - start) / finest_s > _MOST_SAMPLES:
        finest_s = max(finest_s, 60)
    seconds = Steps.covering(scope.start, scope.end, finest_s).seconds
    return Steps(
        seconds, int(start // seconds), int(scope.end // seconds), inf if scope.at is None else scope.at
    )


def _differ(old: float, new: float) -> bool:
    return bool(old != new) and (old == old or new == new)
