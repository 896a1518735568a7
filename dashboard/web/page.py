"""One viewer's page. It only reads the History, and only the view on show is kept up to date."""

from dataclasses import replace
from typing import Any, Literal

import panel as pn

from sglscope.collectors.series.history import History
from sglscope.dashboard import markup
from sglscope.dashboard.charts.board import Board, Layout
from sglscope.dashboard.choice import Choice, Rank
from sglscope.dashboard.ranking import worst_first
from sglscope.dashboard.scope import Scope, opening_choice
from sglscope.dashboard.views.tabs import Bar, view_of
from sglscope.dashboard.views.view import Stage, View
from sglscope.dashboard.web.pace import Pace
from sglscope.dashboard.web.shell import Shell

_MOST_UNSEEN_BEATS = 12
_MOST_RANKS_AT_ONCE = 256
_SLOW_PARTS_S = 2.0
_SWAP_EVERY_S = 5.0


class Page:
    def __init__(self, history: History, medium: Literal["server", "notebook"], query: str = "") -> None:
        self.shell = Shell(self._on_message, live=history.origin.live)
        self._content: Any = self.shell.content
        self._history, self._stage = history, Stage(medium)
        self._choice = self._choice_in(query)
        self._board: Board | None = None
        self._ranks: list[Rank] = []
        # Nothing is sent before the browser has spoken: a notebook is thrown by what comes too early.
        self._seen_beat = -_MOST_UNSEEN_BEATS
        self._pace = Pace()
        self._slow_parts_at = self._swapped_at = self._ticked_at = 0.0
        self._charts_turn = False
        self._draw(anew=True)

    @property
    def tick_s(self) -> float:
        """Twice for each poll, so that a change waits for half an interval at most."""
        return min(max(self._history.origin.interval_s / 2, 0.125), 1)

    def tick(self) -> None:
        """The beat tells the browser that we are alive, even when there is nothing new."""
        if self._content.beat - self._seen_beat >= _MOST_UNSEEN_BEATS:
            return
        with pn.io.hold():
            if self._choice.end is None and self._pace.allows_update():
                with self._pace.updating():
                    self._draw(anew=False)
            self._content.beat += 1
        self._push()

    def stop(self) -> None:
        """The History has ended, so silence is no longer a cause for alarm."""
        self.shell.live = False
        self._choose(self._choice)

    def change(self, query: str) -> None:
        self._choose(self._choice.changed(query, self._history.now()))

    def _choose(self, choice: Choice) -> None:
        self._choice = choice
        with pn.io.hold(freeze=True):
            self._draw(anew=True)
        self._push()

    def _choice_in(self, query: str) -> Choice:
        return opening_choice(self._history).changed(query, self._history.now())

    def _on_message(self, message: dict[str, Any]) -> None:
        match message:
            case {"seen": int(beat)}:
                self._seen_beat = beat
            case {"change": str(query)}:
                self.change(query)
            case {"query": str(query)}:
                self._choose(self._choice_in(query))

    def _draw(self, anew: bool) -> None:
        scope = Scope(self._history, self._choice)
        if anew or scope.ranks != self._ranks:
            anew, self._ranks = True, scope.ranks
            self._stage.recalled.clear()
        view, bar = view_of(scope.choice.tab, scope, self._stage), Bar(scope, self._stage)
        charts_turn, text_turn = (True, True) if anew else self._turns(scope)
        board, plots = self._board, None
        if board is None or charts_turn:
            board, plots = self._draw_charts(view, anew)
        parts: dict[str, Any] = {"pulse": bar.html("pulse")}
        slow = (
            anew or plots is not None or (text_turn and abs(scope.now - self._slow_parts_at) >= _SLOW_PARTS_S)
        )
        if slow or (text_turn and not scope.choice.all_rows):
            parts |= {"lead": view.html("lead"), "tables": view.html("tables")}
        if slow:
            self._slow_parts_at = scope.now
            parts |= {"bar": bar.html("bar"), "details": view.html("details"), "query": scope.choice.query}
            parts["cards"] = markup.render_macro("cards.html", "cards", view, board.cards)
        changed = {name: str(html) for name, html in parts.items() if html != getattr(self._content, name)}
        self._content.param.update(**changed)
        if plots is not None:
            self.shell.plots = plots

    def _turns(self, scope: Scope) -> tuple[bool, bool]:
        """Whether to draw the charts, and the text. In a large fleet each gets one of a poll's two ticks."""
        since_last_s, self._ticked_at = scope.now - self._ticked_at, scope.now
        if len(scope.ranks) <= _MOST_RANKS_AT_ONCE or since_last_s > 2 * self.tick_s:
            return True, True
        self._charts_turn = not self._charts_turn
        return self._charts_turn, not self._charts_turn

    def _draw_charts(self, view: View, anew: bool) -> tuple[Board, list[pn.pane.Bokeh] | None]:
        """Returns the board, and its plots if they are new."""
        scope, palette, board = view.scope, self._stage.palette, self._board
        if anew:
            view.assign_colours()
        layout = Layout.of(view.charts(), scope, palette)
        if board is None or board.layout != layout:
            self._board = board = Board(layout, palette, self._zoomed, self._picked)
            board.load(scope)
            return board, [pn.pane.Bokeh(plot, margin=0) for plot in board.plots]  # type: ignore[no-untyped-call]
        if anew:
            board.load(scope)
            return board, None
        board.advance(scope)
        if palette.crowded and abs(scope.now - self._swapped_at) >= _SWAP_EVERY_S:
            self._swapped_at = scope.now
            worst = [scope.ranks[place] for place in view.worst]
            if (slot := palette.swap_one(worst, scope.severities)) is not None:
                board.redraw_slot(scope, slot)
                self._slow_parts_at = 0  # the legend has to follow
        return board, None

    def _zoomed(self, start: float, end: float) -> None:
        self.change(f"end={end}&start={start}")

    def _picked(self, ranks: list[Rank]) -> None:
        """A row of the heat map shows the worst of its ranks, so a click on it means that one."""
        scope = Scope(self._history, self._choice)
        in_order = (scope.ranks[place] for place in worst_first(scope))
        self._choose(replace(self._choice, rank=next((rank for rank in in_order if rank in ranks), ranks[0])))

    def _push(self) -> None:
        if self._stage.medium == "notebook":
            pn.io.push_notebook(self.shell)
