"""Holds the part of a Fleet that gives series: as frames, as plots, and as parts of the page."""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import Range, When
from sglscope.model.catalog import LOADS
from sglscope.model.families import OwnChart, Query
from sglscope.model.messages import code_of
from sglscope.source import Duration, Source
from sglscope.storage.history import History
from sglscope.storage.names import kind_of, known_series, limits_of, search
from sglscope.storage.queries import answer

if TYPE_CHECKING:
    import pandas as pd

_FIRST_SCRAPE_S = 8
_LIVE_WINDOW = "15m"


class Metrics:
    """The names of all series. They complete with Tab after a dot or a bracket, and a call searches them."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __call__(self, text: str = "") -> pd.DataFrame:
        from sglscope import frames

        return frames.family_frame([kind.family for kind in search(self._history, text).values()])

    def __getitem__(self, name: str) -> str:
        return kind_of(self._history, name).family.name

    def __getattr__(self, name: str) -> str:
        try:
            return self[name] if not name.startswith("_") else object.__getattribute__(self, name)
        except InputError as error:
            raise AttributeError(str(error)) from None

    def __dir__(self) -> list[str]:
        return [re.sub(r"\W", "_", name) for name in known_series(self._history)]

    def __repr__(self) -> str:
        return f"<{len(dir(self)):,} series. Search them as in fleet.metrics('queue').>"

    def _ipython_key_completions_(self) -> list[str]:
        return list(known_series(self._history))


class Plotting(Source):
    """The series of a source."""

    @property
    def metrics(self) -> Metrics:
        """`fleet.metrics("queue")` finds series by name or help text, and `fleet.metrics.` completes them."""
        self._wait_for_scrape("")
        return Metrics(self._history)

    def frame(
        self,
        last: Duration | None = None,
        group: str | None = None,
        minutes: bool = False,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> pd.DataFrame:
        """A row per poll and rank: `time`, `target`, `dp_rank` and a column per metric. Unknown is NA.

        The KV and pool figures, which are sampled apart, are those in force at each poll. `group` gives one
        group as it was sampled instead: loads, kv, pool, server, histograms, routes or health. `minutes`
        gives each minute's minimum, mean and maximum, which are kept for longer.
        """
        from sglscope import frames

        groups = self._history.catalog.groups
        if group is not None and group not in groups:
            raise InputError(f"There is no group {group!r}. The groups are {', '.join(groups)}.")
        bounds = self._bounds(last, start, end)
        if group is None and not minutes:
            return frames.in_zone(frames.rank_frame(self._history, *bounds), self._zone)
        samples = frames.group_frame(self._history, groups[group or LOADS.name], *bounds, minutes)
        return frames.in_zone(samples, self._zone)

    def series(
        self,
        name: str,
        last: Duration | None = None,
        target: str | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
        by: str | Sequence[str] | None = None,
        where: Mapping[str, object] | None = None,
        per: str | None = None,
    ) -> pd.DataFrame:
        """Any metric, or any family of /metrics: a row per time, target and line.

        A gauge is in `value` as it is, and a counter per second. A histogram has `p50`, `p90` and `p99` over
        a minute. Each rank is a line, unless `by` names the labels to split by. `where` gives the values that
        labels may have, and `per` is a series to divide by.
        """
        from sglscope import frames

        query, names = (
            Query.of(name, by, where, per),
            self._names() if target is None else [self._named(target)],
        )
        self._wait_for_scrape(per, name)
        found = answer(self._history, query, names, *self._bounds(last, start, end))
        if remark := limits_of(self._history, name, self._zone):
            warnings.warn(remark, stacklevel=2)
        is_histogram = kind_of(self._history, name).family.kind == "histogram"
        return frames.in_zone(frames.series_frame(found, is_histogram), self._zone)

    def plot(
        self,
        metric: str | Sequence[str],
        last: Duration | None = None,
        target: str | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
        live: bool = False,
        by: str | Sequence[str] | None = None,
        where: Mapping[str, object] | None = None,
        per: str | None = None,
        heat: bool = False,
    ) -> Any:
        """A HoloViews plot of whatever `series` takes, of "total_vs_used" or of "kv_pool".

        A list gives a layout. Each step shows its peak, and findings are shaded. `heat` draws a histogram as
        a heat map. With `live` it is a DynamicMap that follows `last`, or 15 minutes, until you zoom.
        """
        from sglscope.dashboard import notebook
        from sglscope.dashboard.selection import SHORTEST_WINDOW_S, Selection

        if live and end is not None:
            raise InputError("A live plot has no end. Give last or start.")
        names: list[Any] = list(metric) if isinstance(metric, list | tuple) else [metric]
        self._wait_for_scrape(per, *names)
        follows = live and self._history.origin.live
        first, final = self._span(last, start, end)
        window = words.parse_duration(last or _LIVE_WINDOW) if follows and start is None else final - first
        only = "" if target is None else f"server:{self._named(target)}"
        selection = Selection(
            window=max(SHORTEST_WINDOW_S, window), end=None if follows else final, only=only
        )
        plots = [
            notebook.plot(
                self._history,
                OwnChart("", Query.of(name, by, where, per), heat),
                selection.in_zone(self._zone),
                live,
            )
            for name in names
        ]
        return self._owning(notebook.stacked(plots) if isinstance(metric, list | tuple) else plots[0], live)

    def live(
        self,
        function: Callable[[pd.DataFrame], Any],
        last: Duration = "5m",
        series: str | None = None,
        **options: Any,
    ) -> Any:
        """Call `function` with `frame(last)`, or with `series(series, last)`, each time that there is more.

        If it returns a HoloViews object, this is a DynamicMap. Anything else, such as a table, is shown by
        Panel. `options` go to `frame` or `series`.
        """
        from sglscope.dashboard import notebook

        if not callable(function):
            raise InputError("live takes a function of a frame. For a metric, use plot(metric, live=True).")

        def draw() -> Any:
            return function(
                self.frame(last, **options) if series is None else self.series(series, last, **options)
            )

        return notebook.live(self._history, draw)

    def view(self, name: str, query: str = "") -> Any:
        """One part of the page, as a Panel object that keeps up to date.

        It is "verdict", "findings", "tiles", "ranks", "timeline", "callers", a tab, or a chart's title.
        `query` is as for `dashboard`, such as "only=server:gpu-a".
        """
        return self._page(query, name)

    def dashboard(self, query: str = "") -> Any:
        """The page, as a Panel object to show in a notebook. `query` is that of its URL, such as "tab=kv".

        It is kept up to date until the Fleet is closed, except while a cell is running.
        """
        return self._page(query, None)

    def _wait_for_scrape(self, *names: object) -> None:
        """Just after a start, the families of /metrics are not known yet."""
        history, deadline = self._history, self._history.start() + _FIRST_SCRAPE_S
        if all(name is None or str(name) in history.catalog.metrics for name in names):
            return
        while history.origin.live and not history.families.declared() and history.now() < deadline:
            if all(code_of(info.metrics_detail) not in (None, "not-scraped") for info in history.targets()):
                return
            time.sleep(0.05)

    def _page(self, query: str, part: str | None) -> Any:
        from sglscope.dashboard import notebook

        first, final = self._default_span or (None, None)
        return self._owning(notebook.inline_page(self._history, query, Range(first, final, self._zone), part))

    def _owning(self, shown: Any, is_live: bool = True) -> Any:
        """Collecting has to go on for as long as what shows it is in use."""
        if is_live:
            vars(shown)["owner"] = self
        return shown
