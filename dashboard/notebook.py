"""The page and single plots, inside a notebook."""

import asyncio
import sys
import weakref
from contextlib import suppress
from typing import Any

import holoviews as hv

from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Range
from sglscope.dashboard import compat
from sglscope.dashboard.app.page import Page, PageComponent
from sglscope.dashboard.charts.chart import chart_of
from sglscope.dashboard.charts.holoviews import overlay
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection, opening_selection
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.overview import TOTAL_VS_USED, Overview
from sglscope.dashboard.views.view import Session
from sglscope.model.catalog import LATENCIES
from sglscope.storage.history import History

CHARTS = {"total_vs_used": TOTAL_VS_USED, "kv_pool": POOL_CHART}

_scripts_in: dict[str | None, int] = {}  # the cell whose output holds the scripts, and which run of it


def plot(history: History, name: str, selection: Selection) -> Any:
    if name in LATENCIES:
        raise InputError(f"{name} is a histogram. Plot a percentile of it, such as {LATENCIES[name][0]}_p90.")
    if name not in (known := [*CHARTS, *history.catalog.metrics]):
        raise InputError(f"There is no metric {name!r}.{did_you_mean(str(name), known)}")
    _load_scripts()
    view = Overview(Scope(history, selection), Session("notebook"))
    view.assign_colours()
    return overlay(CHARTS.get(name) or chart_of(name, history.catalog), view.scope, view.session.palette)


def inline_page(history: History, query: str, asked: Range) -> PageComponent:
    _load_scripts()
    page = Page(history, "notebook", query, opening_selection(history, asked))
    if history.origin.live:
        with suppress(RuntimeError):  # a script has no event loop, and nobody to show updates to
            asyncio.get_running_loop().call_soon(_keep_ticking, weakref.ref(page), history)
    return page.component


def _keep_ticking(reference: "weakref.ref[Page]", history: History) -> None:
    """Update the page until the History ends or the page is garbage-collected."""
    if (page := reference()) is None:
        return
    if history.origin.live:
        page.tick()
        asyncio.get_running_loop().call_later(page.tick_s, _keep_ticking, reference, history)
    else:
        page.stop()


def _load_scripts() -> None:
    """Put Bokeh's and Panel's scripts into the notebook, since many GPU hosts cannot reach a CDN.

    They take megabytes, so only one cell's output holds them, until that cell is run again or deleted.
    """
    shell: Any = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not hasattr(shell, "kernel"):
        if hv.Store.current_backend not in hv.Store.renderers:
            hv.Store.set_current_backend("bokeh")
        return
    request = shell.get_parent().get("metadata", {})
    cell, run = request.get("cellId"), shell.execution_count
    for deleted in request.get("deletedCells", ()):
        _scripts_in.pop(deleted, None)
    if not _scripts_in or (cell and _scripts_in.get(cell, run) != run):
        _scripts_in[cell] = run
        hv.extension("bokeh", inline=True, logo=False)
    compat.inline_all_stylesheets()
