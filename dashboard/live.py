"""Shows what a function draws, again and again. If it fails or its data ends, only its own output says so."""

import traceback
from collections.abc import Callable
from textwrap import fill
from typing import Any
from weakref import WeakKeyDictionary

import holoviews as hv
import panel as pn
from bokeh.events import Pan, RangesUpdate, Reset
from bokeh.models import CustomJS, Title

from sglscope.dashboard import compat
from sglscope.dashboard.app.page import is_served
from sglscope.dashboard.charts.palette import SEVERITY_COLOURS
from sglscope.dashboard.markup import static
from sglscope.dashboard.ticks import repeat
from sglscope.storage.history import History

CLOSED = "Stopped: this output's fleet was closed."

_SHORTEST_TICK_S = 1.0
_ZOOM = "sglscope-zoom"
_MOST_ERROR_CHARS = 200
_USUAL_PLOT_PX, _PX_PER_CHAR = 500, 8


class Ticks(hv.streams.Counter):  # type: ignore[misc]
    """The stream that all live plots of a History share, so that a composed plot is drawn once per tick."""


_streams: WeakKeyDictionary[object, dict[int, Ticks]] = WeakKeyDictionary()
_notices: WeakKeyDictionary[object, tuple[Title, dict[int, str]]] = WeakKeyDictionary()  # By figure.


def ticks_of(history: History) -> Any:
    """One stream for all live plots of a History, or of one viewer of it."""
    owner = pn.state.curdoc if is_served() else history
    streams = _streams.setdefault(owner, {})
    if id(history) not in streams:
        streams[id(history)] = stream = Ticks()
        repeat(history, stream.event, _tick_s(history), stream.event)
    return streams[id(history)]


def _tick_s(history: History) -> float:
    return max(_SHORTEST_TICK_S, history.origin.interval_s)


class Drawing:
    """A function's latest result, and a notice if that is not up to date."""

    def __init__(self, history: History, draw: Callable[[], Any]) -> None:
        """The first call is not guarded, so that a mistake raises in the cell that made it."""
        self.history, self._draw, self._was_live = history, draw, history.origin.live
        self.result, self.notice = draw(), ""

    def refresh(self, kind: type = object) -> None:
        try:
            if not isinstance(result := self._draw(), kind):
                raise TypeError(f"it returned {type(result).__name__}, where it first gave {kind.__name__}")
            self.result, self.notice = result, ""
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[2:]  # Two of our own come first.
            line = f" in line {frames[0].lineno}" if frames else ""
            self.notice = f"Not updated: {type(error).__name__}{line}: {error}"[:_MOST_ERROR_CHARS]
        if self._was_live and not self.history.origin.live:
            self.notice = CLOSED


def live_plot(drawing: Drawing) -> Any:
    """A DynamicMap whose axes follow what is drawn, until the user pans or zooms and again after Reset."""

    def show_notice(plot: Any, _: object) -> None:
        if plot.state not in _notices:
            title = Title(
                text_color=SEVERITY_COLOURS["critical"], text_font_style="normal", text_font_size="12px"
            )
            plot.state.add_layout(title, "above")
            _notices[plot.state] = title, {}
        title, notices = _notices[plot.state]  # Plots that are laid over each other share a figure.
        notices[id(drawing)] = drawing.notice
        columns = (plot.state.width or _USUAL_PLOT_PX) // _PX_PER_CHAR
        text = "\n".join(fill(each, columns) for each in dict.fromkeys(notices.values()) if each)
        title.update(text=text, visible=bool(text))

    def redraw(**_: object) -> Any:
        drawing.refresh(type(drawing.result))
        for element in drawing.result.traverse(specs=[hv.Element]):
            hooks = element.opts.get("plot", backend="bokeh", defaults=False).kwargs.get("hooks", [])
            hooks = list(dict.fromkeys([*hooks, _keep_zoom, show_notice]))
            element.opts(framewise=True, hooks=hooks, backend="bokeh")
        return drawing.result

    return hv.DynamicMap(redraw, streams=[ticks_of(drawing.history)])


def _keep_zoom(plot: Any, _: object) -> None:
    if not any(_ZOOM in each.tags for each in plot.state.js_event_callbacks.get(RangesUpdate.event_name, ())):
        keeping = CustomJS(code=static("zoom.js"), tags=[_ZOOM])
        # RangesUpdate comes only when a drag ends, and an update before that would undo the drag.
        for event in (Pan, RangesUpdate, Reset):
            plot.state.js_on_event(event, keeping)


class LiveOutput(pn.Column):
    """Whatever Panel can show, such as a table. Its function is called only while it is on show."""

    def __init__(self, drawing: Drawing) -> None:
        look = {"color": SEVERITY_COLOURS["critical"], "white-space": "pre-wrap"}
        super().__init__(pn.pane.Str(visible=False, styles=look), drawing.result)  # type: ignore[no-untyped-call]
        self._drawing = drawing
        repeat(drawing.history, self.tick, _tick_s(drawing.history), self.tick)

    def tick(self) -> None:
        if not compat.is_shown(self):
            return
        drawing, before = self._drawing, self._drawing.result
        drawing.refresh()
        notice: Any = self[0]
        notice.param.update(object=drawing.notice, visible=bool(drawing.notice))
        if drawing.result is before:
            return
        if type(drawing.result) is type(before) and not isinstance(before, pn.viewable.Viewable):
            self[1].object = drawing.result  # type: ignore[union-attr]
        else:
            self[1] = drawing.result
