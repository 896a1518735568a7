"""What a chart is: a declaration that the page, the snapshot and the notebook all draw."""

from dataclasses import dataclass
from typing import Literal

from sglscope.collectors.series.catalog import METRICS, Group, Unit
from sglscope.dashboard.charts.palette import COLOURS

Shape = Literal["ranks", "gap", "combined", "weighted", "shares", "routes", "heat"]


@dataclass(frozen=True)
class Chart:
    """The shapes:

    ranks: a line per rank, of the metrics' sum.
    gap: per rank the first metric, with the gap up to the second shaded; the third is a dashed limit.
    combined: a line per metric, over all ranks or servers as the catalog combines it.
    weighted: one line, the mean of the first metric weighted by the second.
    shares: each metric's share of their sum, stacked.
    routes: a line per legacy route.
    heat: a row per rank.
    """

    title: str
    metrics: tuple[str, ...]
    shape: Shape = "ranks"
    labels: tuple[str, ...] = ()  # of the metrics
    note: str = ""
    empty: str = ""  # why it might have nothing to show
    colours: tuple[str, ...] = COLOURS  # of the labels
    marks_retractions: bool = False
    wide: bool = False

    @property
    def group(self) -> Group:
        return METRICS[self.metrics[0]].group

    @property
    def unit(self) -> Unit:
        by_shape: dict[Shape, Unit] = {"shares": "ratio", "routes": "count"}
        return by_shape.get(self.shape, METRICS[self.metrics[0]].unit)

    @property
    def per_rank(self) -> bool:
        return self.shape in ("ranks", "gap")

    @property
    def why_empty(self) -> str:
        needs = f"This needs a server with {self.group.needs}." if self.group.needs else ""
        return self.empty or f"Nothing in this window. {needs}".strip()


def chart_of(metric: str) -> Chart:
    """The plain chart of any metric in the catalog."""
    declared = METRICS[metric]
    shapes: dict[str | None, Shape] = {"dp_rank": "ranks", "route": "routes"}
    return Chart(metric, (metric,), shapes.get(declared.group.key, "combined"), (metric,), declared.help)
