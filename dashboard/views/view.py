"""Defines the base of every view. A view is made for each update, and computes only what is shown."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np
from markupsafe import Markup

from sglscope.common.words import some_of
from sglscope.dashboard import markup
from sglscope.dashboard.absence import Absence, absence_of
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.group import Actions, ChartGroup, ChartLayout, Plots
from sglscope.dashboard.charts.palette import Palette
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Rank, Selection
from sglscope.model.catalog import LOADS, Group
from sglscope.model.messages import Text

T = TypeVar("T")

_USUAL_ROWS = 16
_MOST_ROWS = 1024
_MOST_ROWS_IN_SNAPSHOT = 16
_CACHE_S = 10


class Done(NamedTuple):
    """What a form did, and the query that shows it if the view does not."""

    text: str
    query: str = ""


@dataclass
class Session:
    """One viewer's state that is kept between updates."""

    medium: Literal["server", "notebook", "snapshot"]
    opening: Selection = field(default_factory=Selection)
    has_login: bool = False
    live_window: float | None = None  # The window that last followed the present, to which Resume returns.
    refusal: str = ""  # Why the viewer's last form was not accepted.
    typed: Mapping[str, str] = field(default_factory=dict)  # That form's fields, so that they can be mended.
    done: Done | None = None
    awaited: "Future[Any] | None" = None  # The page is drawn again when this is done, even if it is paused.
    palette: Palette = field(default_factory=Palette)
    client_colours: dict[str, str] = field(default_factory=dict)
    cache: dict[Hashable, tuple[float, Any]] = field(default_factory=dict)


class View:
    """A part of the page. Its template draws `lead` above the charts, and `tables` and `details` below."""

    key: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, scope: Scope, session: Session) -> None:
        self.scope, self.session = scope, session

    def charts(self) -> list[Chart]:
        return []

    def group(self, last: Plots | None, actions: Actions | None = None) -> Plots:
        """The plots of this view: `last` if it still suits, and otherwise new ones that have no data yet."""
        layout = ChartLayout.of(self.charts(), self.scope, self.session.palette)
        if isinstance(last, ChartGroup) and last.layout == layout:
            return last
        return ChartGroup(layout, self.session.palette, actions)

    @cached_property
    def absence(self) -> Absence | None:
        return absence_of(self.scope)

    def why_empty(self, chart: Chart) -> str:
        return self.absence.text if self.absence else chart.why_empty

    def html(self, part: str) -> Markup:
        return Markup(markup.render_macro(f"{self.key}.html", part, self))

    @cached_property
    def worst(self) -> list[int]:
        return worst_first(self.scope)

    @cached_property
    def worse(self) -> Self | None:
        """This view at the worst moment, if the viewer looks at that."""
        return type(self)(self.scope.worse, self.session) if self.scope.worse else None

    def assign_colours(self) -> None:
        scope = self.scope
        fleet = [
            Rank(target.name, dp_rank) for target in scope.fleet for dp_rank in scope.ranks_of(target.name)
        ]
        worst = [scope.ranks[place] for place in self.worst]
        if then := self.worse:
            shown = set(worst)
            first = [rank for place in then.worst if (rank := then.scope.ranks[place]) in shown]
            worst = list(dict.fromkeys(first + worst))
        self.session.palette.assign(scope.ranks, worst, fleet)

    def some(self, rows: Sequence[T], usual: int = _USUAL_ROWS) -> Sequence[T]:
        # A snapshot has no button for more, but a reader must still reach its end.
        most = max(2 * usual, _MOST_ROWS_IN_SNAPSHOT) if self.session.medium == "snapshot" else _MOST_ROWS
        return rows[: most if self.scope.selection.all_rows else usual]

    def figures(self, place: int, group: Group = LOADS) -> dict[str, float]:
        """The latest values of one rank, or of one target if the group has no key."""
        return dict(zip(group.rows, self.scope.latest(group).values[:, place].tolist(), strict=True))

    def cached(self, key: Hashable, work_out: Callable[[], T], seconds: float = _CACHE_S) -> T:
        """Keep a costly result for some seconds. Keys expire at different times, to spread the cost."""
        period = (self.scope.end + hash(key) % 100 / 100 * seconds) // seconds
        cache, key = self.session.cache, (key, self.scope.at)
        if key not in cache or cache[key][0] != period:
            cache[key] = (period, work_out())
        value: T = cache[key][1]
        return value


class Blank(View):
    """Stands in for any view when there is nothing at all to show, and says why."""

    key, title = "blank", ""


def by_reason(reasons: Mapping[str, Text | None], most: int = 3) -> list[tuple[str, str]]:
    """Each reason once, with the names that it holds for."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        if reason:
            names.setdefault(str(reason), []).append(name)
    return [(some_of(holders), reason) for reason, holders in list(names.items())[:most]]


def worst_first(scope: Scope) -> list[int]:
    """Places in `scope.ranks`. The keys are coarse, so that rows seldom swap under the pointer."""
    loads = scope.latest()
    weights = {rank: 2 if severity == "critical" else 1 for rank, severity in scope.severities.items()}
    severity = np.fromiter(map(weights.get, scope.ranks, repeat(0)), np.int8, len(scope.ranks))
    departed = {target.name for target in scope.targets if target.state == "departed"}
    gone = (
        np.array([rank.target in departed for rank in scope.ranks]) if departed else np.zeros_like(severity)
    )
    stale = np.isnan(loads["num_running_reqs"]) | (loads["heartbeat_age_s"] >= scope.history.origin.silent_s)
    queue = np.floor(np.log2(1 + np.nan_to_num(loads["num_waiting_reqs"]).clip(0)))
    usage = np.floor(np.nan_to_num(loads["token_usage"]) * 10)
    order: list[int] = np.lexsort((-usage, -queue, -severity, ~stale, gone)).tolist()
    return order
