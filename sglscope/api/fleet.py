"""Defines Fleet, the Python API to a History. pandas, HoloViews and Panel are imported on demand."""

from __future__ import annotations

import html
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, timedelta, tzinfo
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sglscope.api.review import objectives_of, report_of, summary_frame
from sglscope.api.series_names import SeriesNames
from sglscope.api.summary import summary_html, summary_text
from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Range, Span, When, time_within
from sglscope.deprecations.verdict import verdict, worst_first
from sglscope.diagnosis.rule import Rule
from sglscope.insights.requests import NO_RECORDS
from sglscope.insights.review import Review, Terms
from sglscope.model.catalog import LOADS, ROUTER
from sglscope.model.families import CustomChart, Query
from sglscope.model.messages import code_of
from sglscope.model.records import TABLES, Caller, Event, Finding
from sglscope.model.requests import Requests
from sglscope.server.report import Report
from sglscope.server.status import status_of
from sglscope.sglang.releases import named_release
from sglscope.storage.findings import findings_between
from sglscope.storage.history import History
from sglscope.storage.names import kind_of, limits_of
from sglscope.storage.notes import add_note
from sglscope.storage.queries import answer, unmatched

if TYPE_CHECKING:
    import pandas as pd
    from msgspec import Struct

Duration = str | float | timedelta

_FIRST_SCRAPE_S = 8
_LIVE_WINDOW = "15m"


class Prose(str):
    """Text that a notebook shows as a paragraph, and not as one long line in quotes."""

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self)}</p>"


class Fleet:
    """Servers over time, live or from a file. `sglscope.watch`, `read` and `demo` make one.

    Wherever a method takes `last`, it is a duration such as "5m" or a number of seconds, counted back from
    now or from the end of a file. `start` and `end` are text such as "02:10", "yesterday 23:00", "-2h" or an
    ISO time, or a datetime, or Unix seconds. Without any of them, everything that is kept is used. Times are
    in the zone that was given as `tz`, and otherwise UTC.
    """

    def __init__(
        self, history: History, resources: ExitStack, zone: tzinfo | None = None, span: Span | None = None
    ) -> None:
        self._history, self._resources = history, resources
        self._zone, self._default_span = zone or UTC, span
        weakref.finalize(self, _close_resources, resources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return summary_text(self._history, self._span(), self._at, self._zone)

    def _repr_html_(self) -> str:
        """The verdict and the findings as they are now. Unlike `view`, it needs no script."""
        return summary_html(self._history, self._span(), self._at, self._zone)

    def close(self) -> None:
        """Stop collecting. What was collected can still be read."""
        self._resources.close()

    def wait(self, duration: Duration) -> Self:
        """Return once there is this much data, at once if there is already or if no more will come."""
        seconds, history = words.parse_duration(duration), self._history
        while history.origin.live and history.now() - history.start() < seconds:
            time.sleep(0.05)
        return self

    @property
    def metrics(self) -> SeriesNames:
        """`fleet.metrics("queue")` finds series by name or help text, and `fleet.metrics.` completes them."""
        self._wait_for_scrape("")
        return SeriesNames(self._history)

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
        from sglscope.api import frames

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
        labels may have, and `per` is a series to divide by. A router can be the `target`.
        """
        from sglscope.api import frames

        query = Query.of(name, by, where, per)
        routers = [info.name for info in self._history.subjects() if info.kind == "router"]
        if target is None:
            names = routers if name in ROUTER.names else self._names()
        else:
            names = [target if target in routers else self._named(target)]
        self._wait_for_scrape(per, name)
        found = answer(self._history, query, names, *self._bounds(last, start, end))
        remarks = limits_of(self._history, name, self._zone), self._unmatched(query, last, start, end)
        for remark in filter(None, remarks):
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
                CustomChart("", Query.of(name, by, where, per), heat),
                selection.in_zone(self._zone),
                live,
            )
            for name in names
        ]
        for name in names if where else ():
            if remark := self._unmatched(Query.of(name, by, where), last, start, end):
                warnings.warn(remark, stacklevel=2)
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

    def findings(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """What the rules found, by onset. `until` is NaT while a finding lasts."""
        return self._records(Finding, findings_between(self._history, *self._bounds(last, start, end)))

    def try_rule(
        self,
        rule: Rule | type[Rule],
        last: Duration | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> pd.DataFrame:
        """When a rule of your own would have fired, as `findings` would list it. Nothing is changed.

        A rule that raises, or that could never tell, raises InputError.
        """
        from sglscope.config.custom import Customizations
        from sglscope.watching.backtest import RuleBacktest

        backtest = RuleBacktest(
            self._history, Customizations().adding([rule]).rules, self._span(last, start, end)
        )
        for name, needs in backtest.needs.items():
            backtest.problems = backtest.problems or {
                f"The rule {name} could never tell. It needs {min(needs)}."
            }
        if backtest.problems:
            raise InputError(" ".join(sorted(backtest.problems)))
        return self._records(Finding, findings_between(backtest))

    def events(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """Restarts, gaps and recoveries, cache clears, retractions, notes, and findings' onsets and ends."""
        return self._records(Event, self._history.events(*self._bounds(last, start, end)))

    def note(self, text: str, time: When | None = None, target: str | None = None) -> None:
        """Put a line of up to 500 characters on the timeline, now or at `time`, for one server or for all.

        It is recorded along with other events. On an opened file it lasts in memory, and goes into a
        snapshot.
        """
        at = self._span().end if time is None else time_within(time, self._history, self._zone)
        add_note(self._history, text, at, target)

    def changes(self, start: When, end: When | None = None, target: str | None = None) -> pd.DataFrame:
        """The few series that moved most in a range, compared with the time before it, largest first.

        `before` and `during` are the `measure` of each time. `others` counts the further ranks or servers
        on which the series moved the same way. With no time before the range, it raises InputError.
        """
        from sglscope.insights.changes import Change, changes

        names = None if target is None else [self._named(target)]
        span = self._span(None, start, end)
        found = changes(self._history, *span, names)
        if found.before is None:
            covered = Span(self._history.start(), self._history.now()).in_words(self._zone)
            raise InputError(
                f"There is too little data before {words.clock(span.start, None, self._zone)} to compare "
                f"with. The data covers {covered}."
            )
        return self._records(Change, found.rows).drop(columns="values")

    def callers(self) -> pd.DataFrame:
        """Who calls legacy routes. `caller` is NA for calls that only a counter shows; ours are left out."""
        rows = worst_first(row for row in self._history.table(Caller) if not row.own)
        return self._records(Caller, rows).drop(columns="own")

    def upgrade_verdict(self, release: str) -> str:
        """What upgrading to that release would break, in words, or why that cannot be seen."""
        names = [target.name for target in self._history.targets() if target.state != "departed"]
        return Prose(verdict(self._history, names, named_release(release)))

    def cache_sizing(
        self,
        last: Duration | None = None,
        target: str | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> pd.DataFrame:
        """The prefill that 1.5, 2 and 4 times the KV capacity would have saved; empty without stores."""
        from sglscope.api import frames

        names = self._names() if target is None else [self._named(target)]
        first, final = (None if abs(each) == inf else each for each in self._bounds(last, start, end))
        return frames.sizing_frame(self._history, names, first, final)

    def requests(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """A row per request that a log tells of. `queue_s`, `ttft_s` and `e2e_s` count from `received`.

        Past 100,000 it has the slow, the failed, and a fair sample. `weight` is how many requests a row of
        the sample stands for, and `clients` still has exact totals.
        """
        from sglscope.api import frames

        return frames.in_zone(frames.request_frame(self._requests(last, start, end).single()), self._zone)

    def clients(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """Who sent those requests, and what each got. The largest comes first."""
        from sglscope.api import frames

        return frames.client_frame(self._requests(last, start, end))

    def capacity(
        self,
        last: Duration | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
        rate: float | None = None,
        slo: Mapping[str, str | float] | None = None,
    ) -> pd.DataFrame:
        """A row per server: its present rate, the rate that it could sustain, and what would limit it first.

        `rate` adds how many `replicas` so many requests a second need. Where the prediction is withheld,
        `needs` says why, and `seen_requests_per_s` is the most that was seen to be sustained.
        """
        from sglscope.insights.capacity import Capacity, capacity, check_rate

        check_rate(rate)
        objectives = objectives_of(slo)
        found = [
            capacity(self._history, name, self._span(last, start, end), objectives) for name in self._names()
        ]
        frame = self._records(Capacity, found)
        if rate is not None:
            frame["replicas"] = [each.replica_fields(rate)["replicas"] for each in found]
            frame["replicas"] = frame["replicas"].astype("Int64")
        return frame

    def table(self, name: str) -> pd.DataFrame:
        """The present state of a table, such as "service", "kv_streams", "kv_sharing" or "cannot_tell"."""
        if name not in TABLES:
            raise InputError(f"There is no table {name!r}. The tables are {', '.join(TABLES)}.")
        return self._records(TABLES[name], self._history.table(TABLES[name], at=self._at))

    def status(self) -> dict[str, Any]:
        """The present state, as `sglscope status --json` prints it."""
        return status_of(self._history, self._at)

    def report(
        self,
        last: Duration | None = None,
        redact: bool = False,
        *,
        start: When | None = None,
        end: When | None = None,
        by: str | timedelta | None = None,
        gpu_price: float | None = None,
        gpus: int | None = None,
        slo: Mapping[str, str | float] | None = None,
    ) -> Report:
        """A post-mortem. It shows as Markdown, `str` gives its text, and `.as_dict()` its data.

        A range of six hours or more has a review too. With `by`, `gpu_price` or `gpus`, which are as for
        `summary`, the review comes first.
        """
        terms = Terms.of(by, gpu_price, gpus, objectives_of(slo))
        return report_of(self._history, self._span(last, start, end), self._zone, terms, redact)

    def summary(
        self,
        last: Duration | None = None,
        by: str | timedelta | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
        gpu_price: float | None = None,
        gpus: int | None = None,
        slo: Mapping[str, str | float] | None = None,
        clients: bool = False,
    ) -> pd.DataFrame:
        """The review: a row per deployment, with its availability, objectives, tokens, idle time and cost.

        `by` is "1h", "1d" or "1w", and gives a row per period. `gpu_price` is the cost of an accelerator for
        an hour, and `gpus` how many a server has if its settings are unknown. `slo` replaces the objectives.
        With `clients`, there is a row per client instead, from request records.
        """
        terms = Terms.of(by, gpu_price, gpus, objectives_of(slo))
        return summary_frame(Review(self._history, self._span(last, start, end), terms, self._zone), clients)

    def snapshot(
        self,
        path: Path | str,
        last: Duration | None = None,
        note: str | None = None,
        redact: bool = False,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> Path:
        """Write one HTML file that opens offline and that `sglscope.read` reads back.

        `redact` replaces hosts and callers' addresses by aliases.
        """
        from sglscope.common.files import write_atomically
        from sglscope.dashboard.selection import Selection
        from sglscope.dashboard.snapshot import snapshot_html

        path, span, look = (
            Path(path).expanduser(),
            self._span(last, start, end),
            Selection().in_zone(self._zone),
        )
        write_atomically(path, snapshot_html(self._history, *span, None, note, redact, look))
        return path

    @property
    def _at(self) -> float | None:
        return self._default_span.end if self._default_span else None

    def _bounds(self, last: Duration | None, start: When | None, end: When | None) -> Span:
        """The range to read. A side that nothing limits is infinite, so that a live read misses no sample."""
        if last is not None and start is not None:
            raise InputError("Give either last or start, not both.")
        now, (first, final) = self._history.now(), self._default_span or (-inf, inf)
        if asked := Range(start, end, self._zone):
            found = asked.around(Span(self._history.start(), now))
            first, final = first if start is None else found.start, final if end is None else found.end
        if last is not None:
            first = min(final, now) - words.parse_duration(last)
        if first > final:
            raise InputError(
                f"That lies outside the range that was read, {self._span().in_words(self._zone)}."
            )
        return Span(first, inf if final >= now else final)

    def _span(self, last: Duration | None = None, start: When | None = None, end: When | None = None) -> Span:
        """As `_bounds`, but within the data."""
        first, final = self._bounds(last, start, end)
        return Span(max(first, self._history.start()), min(final, self._history.now()))

    def _records(self, shape: type[Struct], rows: Sequence[Struct]) -> pd.DataFrame:
        from sglscope.api import frames

        return frames.with_whole_text(frames.in_zone(frames.record_frame(shape, rows), self._zone))

    def _requests(self, last: Duration | None, start: When | None, end: When | None) -> Requests:
        if (
            not (found := self._history.requests(*self._bounds(last, start, end)))
            and not self._history.requests()
        ):
            warnings.warn(NO_RECORDS, stacklevel=3)
        return found

    def _unmatched(self, query: Query, last: Duration | None, start: When | None, end: When | None) -> str:
        return unmatched(self._history, query, self._names(), *self._bounds(last, start, end))

    def _names(self) -> list[str]:
        return [target.name for target in self._history.targets()]

    def _named(self, target: str) -> str:
        if target not in (names := self._names()):
            raise InputError(f"No target is named {target!r}.{did_you_mean(str(target), names)}")
        return target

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
        """Make a live plot or page refer to this Fleet, so that collecting goes on while it is shown."""
        if is_live:
            vars(shown)["owner"] = self
        return shown


def _close_resources(resources: ExitStack) -> None:
    """The garbage collector can run in a collector's own thread, which cannot wait for itself to end."""
    if threading.current_thread() is threading.main_thread():
        resources.close()
    else:
        threading.Thread(target=resources.close, name="sglscope closing").start()
