"""The page, its parts and single plots, inside a notebook or an app that is made of one."""

import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from difflib import get_close_matches
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

import holoviews as hv
from holoviews.core.spaces import get_nested_streams
from msgspec.structs import replace

from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Range
from sglscope.common.words import some_of
from sglscope.dashboard import compat
from sglscope.dashboard.app.page import Page, PageComponent
from sglscope.dashboard.charts.chart import chart_of
from sglscope.dashboard.charts.holoviews import is_wide, overlay
from sglscope.dashboard.charts.series import series_chart
from sglscope.dashboard.live import Drawing, LiveOutput, Ticks, live_plot
from sglscope.dashboard.scope import Scope, facets_of
from sglscope.dashboard.selection import Selection, opening_selection
from sglscope.dashboard.ticks import repeat
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.overview import HEAT_MAPS, TOTAL_VS_USED, Overview
from sglscope.dashboard.views.part import part_named
from sglscope.dashboard.views.tabs import TABS
from sglscope.dashboard.views.view import Session
from sglscope.model.catalog import LATENCIES
from sglscope.model.families import CustomChart, Query
from sglscope.storage.history import History
from sglscope.storage.names import kind_of

CHARTS = {"total_vs_used": TOTAL_VS_USED, "kv_pool": POOL_CHART}

_scripts_in: dict[str | None, int] = {}  # the cell whose output holds the scripts, and which run of it

_watch_outputs = cache(compat.CellOutputs)


def plot(history: History, asked: CustomChart, selection: Selection, is_live: bool) -> Any:
    """A built-in metric that is neither split nor filtered gets the page's own chart."""
    query, session, name = asked.query, Session("notebook"), asked.query.series
    is_ours = query == Query(name) and not asked.heat
    if name in LATENCIES and not history.families.declared():
        raise InputError(f"{name} is a histogram. Plot a percentile of it, such as {LATENCIES[name][0]}_p90.")
    if not (is_ours and name in CHARTS):
        if near := get_close_matches(name, CHARTS.keys() - {name}, cutoff=0.85):
            raise InputError(f"There is no metric {name!r}. Did you mean {near[0]}?")
        kind = kind_of(history, name)
        is_ours, asked = is_ours and kind.is_built_in, replace(asked, title=kind.family.name)
    _load_scripts()

    def draw() -> Any:
        view = Overview(Scope(history, selection), session)
        view.assign_colours()
        chart = (
            (CHARTS.get(name) or chart_of(name, history.catalog))
            if is_ours
            else series_chart(asked, view.scope)
        )
        return overlay(chart, view.scope, session.palette, is_live)

    return live_plot(Drawing(history, draw)) if is_live else draw()


def live(history: History, draw: Callable[[], Any]) -> Any:
    """A DynamicMap if `draw` gives a HoloViews object, and otherwise a Panel object."""
    _load_scripts()
    drawing = Drawing(history, draw)
    return live_plot(drawing) if isinstance(drawing.result, hv.core.Dimensioned) else LiveOutput(drawing)


def _needs_room(plot: Any) -> bool:
    if isinstance(plot, hv.DynamicMap):
        return any(isinstance(stream, Ticks) for stream in get_nested_streams(plot))
    return is_wide(plot)


def stacked(plots: list[Any]) -> Any:
    return hv.Layout(plots).cols(1)


def inline_page(history: History, query: str, asked: Range, part_name: str | None = None) -> PageComponent:
    opening, query = opening_selection(history, asked), query.lstrip("?")
    _check_query(query, opening, history)
    _load_scripts()
    if part_name is None:
        page = Page(history, "notebook", query, opening)
    else:
        opening = opening.chosen(query, history)
        page = Page(history, "notebook", "", opening, part_named(part_name, Scope(history, opening)))
    repeat(history, page.tick, page.tick_s, page.stop)
    return page.component


def _check_query(query: str, opening: Selection, history: History) -> None:
    """Refuse a bad query. The page ignores a link's mistakes, but a caller in Python needs an error."""
    known, fleet = [*asdict(Selection()), "start", "from", "to"], history.targets()
    facets = [pair for target in fleet for pair in facets_of(target).items()]
    choices: dict[str, Collection[str]] = {"tab": TABS, "heat": HEAT_MAPS}
    # A server's model, role and release are known only once it has answered.
    if fleet and all(target.last_reply for target in fleet):
        choices |= {"group": dict(facets), "only": sorted({f"{facet}:{value}" for facet, value in facets})}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in known:
            hint = f" Did you mean tab={name}?" if name in TABS else did_you_mean(name, known)
            raise InputError(f"The page's URL has no {name!r}.{hint}")
        if value and value not in choices.get(name, [value]):
            hint = did_you_mean(value, choices[name])
            raise InputError(
                f"There is no {name} {value!r}.{hint} Choose from {some_of(list(choices[name]), 10)}."
            )
    opening.chosen(query, history, is_strict=True)


def _load_scripts() -> None:
    """Put Bokeh's and Panel's scripts into the notebook, since many GPU hosts cannot reach a CDN.

    They take megabytes, so only one cell's output holds them, until that cell is run again or deleted.
    """
    compat.wrap_sums(_needs_room, columns=2)
    shell: Any = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not hasattr(shell, "kernel"):
        if hv.Store.current_backend not in hv.Store.renderers:
            hv.Store.set_current_backend("bokeh")
        return
    _watch_outputs(shell)
    request = shell.get_parent().get("metadata", {})
    cell, run = request.get("cellId"), shell.execution_count
    for deleted in request.get("deletedCells", ()):
        _scripts_in.pop(deleted, None)
    if not _scripts_in or (cell and _scripts_in.get(cell, run) != run):
        _scripts_in[cell] = run
        hv.extension("bokeh", inline=True, logo=False)
    compat.inline_all_stylesheets()
