"""Declares a chart, and works out the lines, areas and columns that draw it from a History."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Literal

import numpy as np

from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL, Look
from sglscope.model.catalog import BUILT_IN, LOADS, SERVER, Catalog, Group, Unit
from sglscope.model.families import Query
from sglscope.model.samples import NO_KEY, Floats, Series
from sglscope.storage.history import History, Steps, fill, validity_s
from sglscope.storage.queries import answer, bucket_shares

Shape = Literal[
    "ranks", "gap", "combined", "weighted", "shares", "routes", "heat", "points", "series", "buckets"
]
DOTS = (2, 3)
_DASHES, _YESTERDAY = (6, 4), (3, 3)
_LEAST_WEIGHT = 1e-6  # Without it, the line would break whenever all weights are 0.
_SHARE_COLOURS = (COLOURS[0], COLOURS[2], NEUTRAL)
_HEARTBEAT = "heartbeat_age_s"
TRUE_WHILE_SILENT = (_HEARTBEAT, "max_total_num_tokens")


@dataclass(frozen=True)
class Chart:
    """Declares a chart: its title, its metrics, and one of these shapes.

    ranks: a line per rank, of the metrics' sum.
    gap: per rank the first metric, with the gap up to the second shaded; the third is a dashed limit.
    combined: a line per metric, over all ranks or servers as the catalog combines it.
    weighted: one line, the mean of the first metric weighted by the second.
    shares: each metric's share of their sum, stacked.
    routes: a line per legacy route.
    heat: a row per rank.
    series: the `lines` of a query, each a target, labels and a metric.
    buckets: a heat map of a query's histogram, whose `lines` are bounds.
    points: a point per request. Its metric is a field of Request.
    """

    title: str
    metrics: tuple[str, ...]
    shape: Shape = "ranks"
    labels: tuple[str, ...] = ()  # One for each metric.
    note: str = ""
    empty: str = ""  # The text to show if it has no data.
    colours: tuple[str, ...] = COLOURS  # One for each label.
    marks_retractions: bool = False
    wide: bool = False
    catalog: Catalog = BUILT_IN  # The one that declares its metrics.
    query: Query | None = None
    lines: tuple[Any, ...] = ()
    series_unit: Unit | None = None  # For a chart that is not of the catalog's metrics.

    @property
    def identity(self) -> Hashable:
        """What tells it from the other charts of its tab. A user's chart is known by the title they gave."""
        return self.title if self.series_unit else (self.shape, self.metrics)

    @property
    def group(self) -> Group:
        return self.catalog.group_of[self.metrics[0]]

    @property
    def unit(self) -> Unit:
        by_shape: dict[Shape, Unit] = {"shares": "ratio", "routes": "count"}
        return self.series_unit or by_shape.get(self.shape, self.catalog.metrics[self.metrics[0]].unit)

    @property
    def is_image(self) -> bool:
        return self.shape in ("heat", "buckets")

    @property
    def per_rank(self) -> bool:
        return self.shape in ("ranks", "gap")

    @property
    def is_of_whole_server(self) -> bool:
        """Whether it stays the same when one rank is chosen."""
        return self.shape in ("combined", "weighted", "routes") and self.group.key != "dp_rank"

    @property
    def shows_yesterday(self) -> bool:
        return self.shape in ("ranks", "gap", "combined", "weighted")

    @property
    def why_empty(self) -> str:
        if self.empty:
            return self.empty
        needs = f"This needs a server with {self.group.needs}." if self.group.needs else ""
        return f"Nothing in this window. {needs}".strip()


def chart_of(metric: str, catalog: Catalog) -> Chart:
    """The plain chart of any metric in a catalog."""
    shapes: dict[str | None, Shape] = {"dp_rank": "ranks", "route": "routes"}
    shape, note = shapes.get(catalog.group_of[metric].key, "combined"), catalog.metrics[metric].help
    return Chart(metric, (metric,), shape, (metric,), note, catalog=catalog)


@dataclass(frozen=True)
class Line:
    """A line of a chart, and the column that holds its values."""

    column: str
    colour: str
    label: str | None = None  # None where the label is that of a rank, and can change
    slot: int | None = None
    dash: tuple[int, ...] = ()
    width: float = 1.5
    beside: str | None = None  # a second column for the tooltip


@dataclass(frozen=True)
class Area:
    """A shaded area of a chart, between two columns."""

    low: str
    high: str
    colour: str
    alpha: float
    label: str | None = None


@dataclass(frozen=True)
class Marks:
    """The lines and areas that make up a chart."""

    lines: list[Line] = field(default_factory=list)
    areas: list[Area] = field(default_factory=list)
    yesterday: list[Line] = field(default_factory=list)


def marks_of(chart: Chart, slots: Sequence[int], crowded: bool, routes: Sequence[str]) -> Marks:
    marks = Marks()
    if chart.shape == "buckets":
        return marks
    if chart.shape in ("combined", "weighted", "routes"):
        labels = routes if chart.shape == "routes" else chart.labels
        for i, (label, colour) in enumerate(zip(labels, cycle(chart.colours))):
            marks.lines.append(Line(f"line{i}", colour, label, width=1.8))
    elif chart.shape == "series":
        for i, label in enumerate(chart.labels):
            colour, dotted = Look.of_slot(i)
            marks.lines.append(Line(f"line{i}", colour, label, dash=DOTS if dotted else (), width=1.8))
    elif chart.shape == "shares":
        for i, (label, colour) in enumerate(zip(chart.labels, _SHARE_COLOURS, strict=False)):
            marks.areas.append(
                Area(f"top{i}", f"top{i + 1}", colour, 0.14 if colour == NEUTRAL else 0.55, label)
            )
    else:
        if crowded:
            marks.areas.append(Area("min", "max", NEUTRAL, 0.18, "min to max"))
            marks.lines.append(Line("median", NEUTRAL, "median", width=2))
        gap = chart.shape == "gap"
        for slot in slots:
            colour, dotted = Look.of_slot(slot)
            dash, total = DOTS if dotted else (), f"total{slot}" if gap else None
            marks.lines.append(Line(f"rank{slot}", colour, slot=slot, dash=dash, beside=total))
            if total:
                marks.areas.append(Area(f"rank{slot}", total, colour, 0.3))
        if gap:
            marks.lines.append(Line("limit", NEUTRAL, chart.labels[2], dash=_DASHES))
    return marks


def yesterdays_lines(chart: Chart, marks: Marks) -> list[Line]:
    """Yesterday's lines: the mean of the ranks, or for other charts one line per line of today."""
    if chart.per_rank:
        return [Line("yesterday", NEUTRAL, "yesterday, mean", dash=_YESTERDAY, width=3)]
    return [
        Line(f"yesterday-{line.column}", line.colour, f"{line.label}, yesterday", dash=_YESTERDAY)
        for line in marks.lines
    ]


def yesterdays_columns(chart: Chart, values: Floats) -> dict[str, Floats]:
    if chart.per_rank:
        return {"yesterday": combine(_main(chart, values), "mean")}
    return {f"yesterday-{name}": column for name, column in columns_of(chart, values, {}, False).items()}


def columns_of(chart: Chart, values: Floats, places: Mapping[int, int], crowded: bool) -> dict[str, Floats]:
    """Build the columns to draw from `values[metric, step, key]`. `places` gives each slot's key."""
    if chart.shape in ("routes", "series"):
        return {f"line{i}": line for i, line in enumerate(values[0].T)}
    if chart.shape == "combined":
        return {
            f"line{i}": combine(values[i], chart.catalog.metrics[name].combine)
            for i, name in enumerate(chart.metrics)
        }
    if chart.shape == "weighted":
        weights = np.where(np.isnan(values[0]), np.nan, np.nan_to_num(values[1]) + _LEAST_WEIGHT)
        return {"line0": combine(values[0] * weights, "sum") / combine(weights, "sum")}
    if chart.shape == "shares":
        tops = np.cumsum([combine(part, "sum") for part in values], axis=0)
        shares = tops / np.where(tops[-1] > 0, tops[-1], np.nan)
        return {"top0": shares[0] * 0, **{f"top{i + 1}": share for i, share in enumerate(shares)}}
    columns = slot_columns(chart, values, places)
    if crowded:
        columns |= _band(_main(chart, values))
    if chart.shape == "gap":
        columns["limit"] = combine(np.where(values[2] > 0, values[2], np.nan), "max")
    return columns


def slot_columns(chart: Chart, values: Floats, places: Mapping[int, int]) -> dict[str, Floats]:
    main = _main(chart, values)
    columns = {f"rank{slot}": main[:, place] for slot, place in places.items()}
    if chart.shape == "gap":
        columns |= {f"total{slot}": values[1][:, place] for slot, place in places.items()}
    return columns


def combine(values: Floats, how: str) -> Floats:
    """Combine values along the last axis. A result is unknown only if all of its values are."""
    if how == "max":
        highest: Floats = np.fmax.reduce(values, axis=-1, initial=np.nan)
        return highest
    known = ~np.isnan(values)
    counts = known.sum(axis=-1)
    totals: Floats = np.where(counts, np.where(known, values, 0).sum(axis=-1), np.nan)
    return totals / np.maximum(counts, 1) if how == "mean" else totals


def _main(chart: Chart, values: Floats) -> Floats:
    main: Floats = values.sum(axis=0) if chart.shape == "ranks" and len(values) > 1 else values[0]
    return main


def _band(values: Floats) -> dict[str, Floats]:
    ordered = np.sort(values, axis=1)  # unknowns go last
    last = np.maximum((~np.isnan(values)).sum(axis=1) - 1, 0)
    steps = np.arange(len(values))
    median = (ordered[steps, last // 2] + ordered[steps, (last + 1) // 2]) / 2
    return {"min": ordered[:, 0], "median": median, "max": ordered[steps, last]}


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
    for name in (name for chart in charts if not chart.series_unit for name in chart.metrics):
        group = history.catalog.group_of[name]
        wanted[group, name in group.charted][name] = None
    by_metric: dict[str, Floats] = {}
    for (group, _), names in wanted.items():
        metrics = tuple({**names, _HEARTBEAT: None} if group is LOADS else names)
        if group.key == "route":
            values = history.fleet_series(metrics, steps, dict.fromkeys(targets, routes)).values
            by_route = values.reshape(len(metrics), len(steps), len(targets), len(routes)).swapaxes(2, 3)
            values = combine(by_route, "sum")
        else:
            keys = ranks if group.key else dict.fromkeys(targets, NO_KEY)
            values = history.fleet_series(metrics, steps, keys).values
        read = dict(zip(metrics, values, strict=True))
        if group is LOADS and (silent := read[_HEARTBEAT] >= history.origin.silent_s).any():
            for name in read.keys() - TRUE_WHILE_SILENT:
                read[name][silent] = np.nan
        by_metric |= read
    return [
        _read_query(history, chart, targets, steps)
        if chart.series_unit
        else np.stack([by_metric[name] for name in chart.metrics])
        for chart in charts
    ]


def _read_query(history: History, chart: Chart, targets: Sequence[str], steps: Steps) -> Floats:
    grid = np.full((1, len(steps), len(chart.lines)), np.nan)
    if not chart.query or not chart.lines:
        return grid
    valid_s = validity_s(history, history.catalog.group_of.get(chart.metrics[0], SERVER))
    start, end = steps.edges[0] - valid_s, min(steps.edges[-1], steps.until + 1e-6)
    if chart.shape == "buckets":
        fill(
            grid, bucket_shares(history, chart.query, targets, start, end), chart.lines, steps.edges, valid_s
        )
        return grid
    found = answer(history, chart.query, {target for target, *_ in chart.lines}, start, end)
    for place, (target, key, metric) in enumerate(chart.lines):
        if series := found.get(target):
            one = Series((metric,), series.times, series.keys, series[metric][None])
            fill(grid[:, :, place : place + 1], one, (key,), steps.edges, valid_s)
    return grid


def middles_ms(steps: Steps) -> Floats:
    """Where on a time axis each step is drawn."""
    return (steps.edges[:-1] + steps.seconds / 2) * 1000
