"""The page and single plots, inside a notebook."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

import holoviews as hv
import panel as pn

from sglscope.collectors.errors import InputError, did_you_mean
from sglscope.collectors.series.catalog import HISTOGRAMS, METRICS
from sglscope.collectors.series.history import History
from sglscope.dashboard.charts.chart import chart_of
from sglscope.dashboard.charts.elements import overlay
from sglscope.dashboard.choice import Choice
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.views.kv_cache import POOL_CHART
from sglscope.dashboard.views.overview import TOTAL_VS_USED, Overview
from sglscope.dashboard.views.view import Stage
from sglscope.dashboard.web.page import Page
from sglscope.dashboard.web.shell import Shell

CHARTS = {
    "total_vs_used": TOTAL_VS_USED,
    "kv_pool": POOL_CHART,
    **{name: chart_of(name) for name, metric in METRICS.items() if metric.group is not HISTOGRAMS},
}


def plot(history: History, name: str, choice: Choice) -> Any:
    if name not in CHARTS:
        raise InputError(
            f"There is no metric {name!r}.{did_you_mean(name, CHARTS)} docs/metrics.md lists them."
        )
    _load_scripts()
    view = Overview(Scope(history, choice), Stage("notebook"))
    view.assign_colours()
    return overlay(CHARTS[name], view.scope, view.stage.palette)


def inline_page(history: History, query: str) -> tuple[Shell, Callable[[], None]]:
    """Returns the page, and what stops its updates."""
    _load_scripts()
    page = Page(history, "notebook", query)
    if not history.origin.live or not _has_event_loop():
        return page.shell, lambda: None
    ticking = pn.state.add_periodic_callback(page.tick, round(page.tick_s * 1000))

    def stop() -> None:
        ticking.stop()  # type: ignore[no-untyped-call]
        page.stop()

    return page.shell, stop


def _has_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


@cache
def _load_scripts() -> None:
    """Inline, since the machines near a GPU fleet often have no way out to a CDN."""
    hv.extension("bokeh", inline=True, logo=False)
