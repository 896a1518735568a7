"""One viewer's page. It only reads the History, and only the view on show is kept up to date."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from typing import Any, ClassVar, Literal
from urllib.parse import parse_qsl
from weakref import WeakSet

import panel as pn
import param
from panel.viewable import Children

from sglscope.common.errors import InputError
from sglscope.common.times import time_within
from sglscope.dashboard import markup
from sglscope.dashboard.charts.group import Actions, ChartGroup, Plots
from sglscope.dashboard.compat import ScriptedComponent
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Rank, Selection, opening_selection
from sglscope.dashboard.views.part import PagePart, PartView
from sglscope.dashboard.views.tabs import Bar, view_of
from sglscope.dashboard.views.view import Done, Session, View, worst_first
from sglscope.model.notes import NOTE, note_id
from sglscope.model.records import WHOLE_FLEET
from sglscope.notify.silences import add_silence, end_silence
from sglscope.storage.history import History
from sglscope.storage.notes import add_note, remove_note

_SHARE_OF_A_CORE = 0.12
_LONGEST_WAIT_S = 5.0
_MOST_UNSEEN_BEATS = 12
_MOST_RANKS_AT_ONCE = 256
_SLOW_PARTS_S = 2.0
_SWAP_EVERY_S = 5.0
_AROUND_NOTE_S = 60


def is_served() -> bool:
    """Whether this runs for a viewer of a Panel server, and not in a notebook or a script."""
    return bool(pn.state.curdoc and pn.state.curdoc.session_context)


class Content(param.Parameterized):
    """The HTML of each region. Panel would walk every plot if these were the component's own parameters."""

    bar = param.String()
    pulse = param.String()
    lead = param.String()
    cards = param.String()
    tables = param.String()
    details = param.String()
    address = param.String()  # As JSON: the query, and what page.js needs to keep the browser's history.
    beat = param.Integer()
    answer = param.String()


class PageComponent(ScriptedComponent):
    """The page as a Panel object."""

    content = param.ClassSelector(class_=Content)
    plots = Children()
    live = param.Boolean()
    is_part = param.Boolean()

    owner: object = None  # keeps the source of the data alive for as long as the page

    def __init__(self, on_message: Callable[[object], None], **params: Any) -> None:
        super().__init__(content=Content(), sizing_mode="stretch_width", margin=0, **params)  # type: ignore[no-untyped-call]
        self.on_msg(lambda event: on_message(event.data))


class Throttle:
    """Spaces one viewer's updates, so that all viewers together use a fixed share of a core."""

    _everyone: ClassVar[WeakSet["Throttle"]] = WeakSet()

    def __init__(self) -> None:
        self._cost_s = 0.0
        self._last = float("-inf")
        self._everyone.add(self)

    def allows_update(self) -> bool:
        now = time.monotonic()
        round_s = sum(each._cost_s for each in self._everyone if now - each._last < 2 * _LONGEST_WAIT_S)
        return now - self._last >= min(round_s / _SHARE_OF_A_CORE, _LONGEST_WAIT_S)

    @contextmanager
    def updating(self) -> Iterator[None]:
        self._last, began = time.monotonic(), time.thread_time()
        yield
        self._cost_s += (time.thread_time() - began - self._cost_s) / 8


class Page:
    """One viewer's selection, and the component that shows it."""

    def __init__(
        self,
        history: History,
        medium: Literal["server", "notebook"],
        query: str = "",
        opening: Selection | None = None,
        part: PagePart | None = None,
        has_login: bool = False,
    ) -> None:
        self.component = PageComponent(self._on_message, live=history.origin.live, is_part=part is not None)
        self._part = part
        self._content: Any = self.component.content
        self._history, self._session = (
            history,
            Session(medium, opening or opening_selection(history), has_login),
        )
        self._selection = self._with(query, self._session.opening)
        self._group: Plots | None = None
        self._ranks: list[Rank] = []
        self._navigation, self._is_chosen = 0, False
        self._tickets: set[int] = set()  # The forms that have been answered.
        # Nothing is sent until the browser's first message, since earlier updates break a notebook's page.
        self._seen_beat = -_MOST_UNSEEN_BEATS
        self._throttle = Throttle()
        self._slow_parts_at = self._swapped_at = self._ticked_at = 0.0
        self._charts_turn = self._is_stopped = False
        self._draw(anew=True)

    @property
    def tick_s(self) -> float:
        """The page updates twice per poll, so a new sample waits at most half a poll."""
        return min(max(self._history.origin.interval_s / 2, 0.125), 1)

    def tick(self) -> None:
        """Update the page. The beat goes up even when nothing is new, to show that we are alive."""
        if self._content.beat - self._seen_beat >= _MOST_UNSEEN_BEATS:
            return
        with pn.io.hold():
            if (awaited := self._session.awaited) and awaited.done():
                self._session.awaited = None
                self._draw(anew=True)
            elif self._selection.end is None and self._throttle.allows_update():
                with self._throttle.updating():
                    self._draw(anew=False)
            self._content.beat += 1
        self._push()

    def stop(self) -> None:
        """Tell the browser that the History has ended, so that it does not warn of lost contact."""
        self.component.live, self._is_stopped = False, True
        self._choose(self._selection)

    def change(self, query: str) -> None:
        self._choose(self._with(query, self._selection))

    def _choose(self, selection: Selection, navigation: int | None = None) -> None:
        """`navigation` counts the browser's moves through its history, if this selection comes from one."""
        if navigation is not None:
            self._navigation, self._is_chosen = navigation, False
        elif selection != self._selection:
            self._is_chosen = True
        # A part has no other tab to go to.
        selection = replace(selection, tab=self._session.opening.tab) if self._part else selection
        # Another tab shows the same data, in plots of its own.
        is_other_tab = replace(self._selection, tab=selection.tab) == selection != self._selection
        self._selection = selection
        if not is_other_tab:
            self._session.cache.clear()
        with pn.io.hold(freeze=not is_other_tab):
            self._draw(anew=True)
        self._push()

    def _with(self, query: str, selection: Selection) -> Selection:
        """Apply a query to a selection. If it is refused, the reason is shown until the next action."""
        self._session.refusal, self._session.typed, self._session.done = "", {}, None
        try:
            return selection.chosen(query, self._history)
        except InputError as error:
            self._session.refusal = str(error)
            self._session.typed = dict(parse_qsl(query, keep_blank_values=True))
        return selection.changed(query, self._history.now())

    def _note(self, fields: dict[str, str]) -> Done:
        if "id" in fields:
            return Done(f"Removed the note: {remove_note(self._history, fields['id']).message}")
        at = time_within(fields.get("time", "now"), self._history, self._selection.zone)
        note = add_note(self._history, fields.get("text", ""), at, fields.get("target"))
        scope = Scope(self._history, self._selection)
        said = f"Added the note at {scope.clock_and_zone(at)}."
        if note_id(note) in (note_id(event) for event in scope.events if event.kind == NOTE):
            return Done(said)
        # The window grows to take in the note, and follows the present again if the note is that new.
        start, end = min(scope.start, at - _AROUND_NOTE_S), max(scope.end, at + _AROUND_NOTE_S)
        window = f"end=&window={ceil(scope.now - start)}" if end >= scope.now else f"start={start}&end={end}"
        everyone = "&only=&rank=" * (note.target not in (WHOLE_FLEET, *scope.names))
        return Done(f"{said} It is outside this view.", f"tab=&{window}{everyone}")

    def _silence(self, fields: dict[str, str]) -> Done:
        if "id" in fields:
            silence, said = end_silence(self._history, fields["id"]), "Ended the silence of {}."
        else:
            given = (fields.get(name, "") for name in ("for", "reason", "target", "rule"))
            silence = add_silence(self._history, *given)
            said = (
                f"Silenced {{}} until {Scope(self._history, self._selection).clock_and_zone(silence.until)}."
            )
        return Done(said.format(f"{silence.rule or 'any finding'} on {silence.target or 'any server'}"))

    def _answer(self, ticket: int, save: Callable[[dict[str, str]], Done], fields: str) -> None:
        """The browser keeps a form until it hears the outcome. A form that is sent again counts once."""
        if ticket in self._tickets:
            return
        self._tickets.add(ticket)
        refusal = ""
        try:
            self._session.done = save(dict(parse_qsl(fields)))
        except InputError as error:
            refusal = str(error)
        self._content.answer = json.dumps({"ticket": ticket, "refusal": refusal})
        self._choose(self._selection)

    def _on_message(self, message: object) -> None:
        match message:
            case {"seen": int(beat)}:
                self._seen_beat = beat
            case {"change": str(query)}:
                self.change(query)
            case {"query": str(query), "navigation": int(navigation)}:
                self._choose(self._with(query, self._session.opening), navigation)
            case {"query": str(query)}:
                self._choose(self._with(query, self._session.opening))
            case {"note": str(fields), "ticket": int(ticket)}:
                self._answer(ticket, self._note, fields)
            case {"silence": str(fields), "ticket": int(ticket)}:
                self._answer(ticket, self._silence, fields)

    def _draw(self, anew: bool) -> None:
        scope = Scope(self._history, self._selection)
        if scope.moving:
            self._session.live_window = scope.selection.window
        if scope.ranks != self._ranks:
            anew, self._ranks = True, scope.ranks
            self._session.cache.clear()
        view, bar = view_of(scope.selection.tab, scope, self._session), Bar(scope, self._session)
        if (part := self._part) and (part.macro or part.chart):
            view = PartView(view_of(part.tab, scope, self._session), part)
        elif part:
            view = view_of(part.tab, scope, self._session)
        charts_turn, text_turn = (True, True) if anew else self._turns(scope)
        group, plots = self._group, None
        if group is None or charts_turn:
            group, plots = self._draw_charts(view, anew)
        parts: dict[str, Any] = {"pulse": bar.html("pulse")}
        slow = (
            anew or plots is not None or (text_turn and abs(scope.now - self._slow_parts_at) >= _SLOW_PARTS_S)
        )
        if slow or (text_turn and not scope.selection.all_rows):
            parts |= {"lead": view.html("lead"), "tables": view.html("tables")}
        if slow:
            self._slow_parts_at, query = scope.now, scope.selection.query_beside(self._session.opening)
            address = {"query": query, "navigation": self._navigation, "isChosen": self._is_chosen}
            parts |= {"details": view.html("details"), "address": json.dumps(address)}
            parts["bar"] = (
                markup.render_macro("bar.html", "way_back", query, self._is_stopped)
                if self._part
                else bar.html("bar")
            )
            parts["cards"] = markup.render_macro("cards.html", "cards", view, group.cards)
        changed = {name: str(html) for name, html in parts.items() if html != getattr(self._content, name)}
        self._content.param.update(**changed)
        if plots is not None:
            self.component.plots = plots

    def _turns(self, scope: Scope) -> tuple[bool, bool]:
        """Whether to draw the charts, and the text. In a large fleet each gets one of a poll's two ticks."""
        since_last_s, self._ticked_at = scope.now - self._ticked_at, scope.now
        if len(scope.ranks) <= _MOST_RANKS_AT_ONCE or since_last_s > 2 * self.tick_s:
            return True, True
        self._charts_turn = not self._charts_turn
        return self._charts_turn, not self._charts_turn

    def _draw_charts(self, view: View, anew: bool) -> tuple[Plots, list[pn.pane.Bokeh] | None]:
        """Return the group of charts, and its plots if they are new."""
        scope, palette = view.scope, self._session.palette
        if anew:
            view.assign_colours()
        group = view.group(self._group, Actions(self.change, self._picked))
        if group is not self._group:
            self._group = group
            group.load(scope)
            return group, [pn.pane.Bokeh(plot, margin=0) for plot in group.plots]  # type: ignore[no-untyped-call]
        if anew:
            group.load(scope)
            return group, None
        group.advance(scope)
        if (
            isinstance(group, ChartGroup)
            and palette.crowded
            and abs(scope.now - self._swapped_at) >= _SWAP_EVERY_S
        ):
            self._swapped_at = scope.now
            worst = [scope.ranks[place] for place in view.worst]
            if (slot := palette.swap_one(worst, scope.severities)) is not None:
                group.redraw_slot(scope, slot)
                self._slow_parts_at = 0  # the legend has to follow
        return group, None

    def _picked(self, ranks: list[Rank]) -> None:
        """A row of the heat map shows the worst of its ranks, so a click on it means that one."""
        scope = Scope(self._history, self._selection)
        scope = scope.worse or scope
        in_order = (scope.ranks[place] for place in worst_first(scope))
        self._choose(
            replace(self._selection, rank=next((rank for rank in in_order if rank in ranks), ranks[0]))
        )

    def _push(self) -> None:
        if self._session.medium == "notebook" and not is_served():
            pn.io.push_notebook(self.component)
