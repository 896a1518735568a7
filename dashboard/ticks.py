"""Keeps live objects up to date: on a kernel's event loop, or in each session of `panel serve`."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import panel as pn

from sglscope.dashboard.app.page import is_served
from sglscope.storage.history import History

log = logging.getLogger(__name__)

_REST_FACTOR = 3  # The pause after an update is at least this many times as long as the update.

_Call = tuple[WeakMethod[Any], WeakMethod[Any] | None]
_calls: WeakKeyDictionary[History, dict[float, list[_Call]]] = WeakKeyDictionary()
_last_errors: WeakKeyDictionary[object, str] = WeakKeyDictionary()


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
        if method := tick() if is_live else on_end and on_end():
            _call(method)
    if is_live and calls:
        pause_s = max(seconds, _REST_FACTOR * (time.monotonic() - began))
        asyncio.get_running_loop().call_later(pause_s, _keep_ticking, history, seconds)


def _call(method: Any) -> None:
    """One output's error must not stop the others, nor be logged again at every tick."""
    try:
        method()
    except Exception as error:
        if _last_errors.get(method.__self__) != repr(error):
            log.exception("A live output could not be updated")
        _last_errors[method.__self__] = repr(error)
