"""Keeps live objects up to date: on a kernel's event loop, or in each session of `panel serve`."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import holoviews as hv
import panel as pn
from bokeh.events import Pan, RangesUpdate, Reset
from bokeh.models import CustomJS

from sglscope.dashboard.app.page import is_served
from sglscope.dashboard.markup import static
from sglscope.storage.history import History

log = logging.getLogger(__name__)

_SHORTEST_TICK_S = 1.0
_ZOOM = "sglscope-zoom"
_REST_FACTOR = 3  # The pause after an update is at least this many times as long as the update.

_Call = tuple[WeakMethod[Any], WeakMethod[Any] | None]
_calls: WeakKeyDictionary[History, dict[float, list[_Call]]] = WeakKeyDictionary()
_streams: WeakKeyDictionary[object, dict[int, Any]] = WeakKeyDictionary()


def repeat(
    history: History, tick: Callable[[], None], seconds: float, on_end: Callable[[], None] | None = None
) -> None:
    """Call a method until the History ends, its object is no longer referred to, or its viewer has left."""
    if not history.origin.live:
        return
    if is_served():
        assert pn.state.curdoc
        pn.state.curdoc.add_periodic_callback(tick, round(seconds * 1000))
        return
    with suppress(RuntimeError):  # A script has no event loop, and nobody to show updates to.
        loop, calls = asyncio.get_running_loop(), _calls.setdefault(history, {}).setdefault(seconds, [])
        if not calls:  # All share one timer, so that a cell that is run over and over adds none.
            loop.call_soon(_keep_ticking, history, seconds)
        calls.append((WeakMethod(tick), on_end and WeakMethod(on_end)))


def _keep_ticking(history: History, seconds: float) -> None:
    began, is_live, calls = time.monotonic(), history.origin.live, _calls[history][seconds]
    calls[:] = [each for each in calls if each[0]()]
    for tick, on_end in calls:
        try:
            if method := tick() if is_live else on_end and on_end():
                method()
        except Exception:  # One plot's error must not stop the others.
            log.exception("A live plot could not be updated")
    if is_live and calls:
        pause_s = max(seconds, _REST_FACTOR * (time.monotonic() - began))
        asyncio.get_running_loop().call_later(pause_s, _keep_ticking, history, seconds)


def ticks_of(history: History) -> Any:
    """One stream for all live plots of a History, or of one viewer of it."""
    owner = pn.state.curdoc if is_served() else history
    streams = _streams.setdefault(owner, {})
    if id(history) not in streams:
        streams[id(history)] = stream = hv.streams.Counter()
        repeat(history, stream.event, max(_SHORTEST_TICK_S, history.origin.interval_s))
    return streams[id(history)]


def following(history: History, draw: Callable[[], Any]) -> Any:
    """A DynamicMap whose axes follow what is drawn, until the user pans or zooms and again after Reset."""

    def redraw(**_: object) -> Any:
        drawn = draw()
        for element in drawn.traverse(specs=[hv.Element]):
            hooks = element.opts.get("plot", backend="bokeh", defaults=False).kwargs.get("hooks", [])
            element.opts(framewise=True, hooks=list(dict.fromkeys([*hooks, _keep_zoom])), backend="bokeh")
        return drawn

    return hv.DynamicMap(redraw, streams=[ticks_of(history)])


def _keep_zoom(plot: Any, _: object) -> None:
    if not any(_ZOOM in each.tags for each in plot.state.js_event_callbacks.get(RangesUpdate.event_name, ())):
        keeping = CustomJS(code=static("zoom.js"), tags=[_ZOOM])
        # RangesUpdate comes only when a drag ends, and an update before that would undo the drag.
        for event in (Pan, RangesUpdate, Reset):
            plot.state.js_on_event(event, keeping)
