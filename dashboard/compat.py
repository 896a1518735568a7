"""Every use of a private or undocumented name of Panel and Bokeh, so that an upgrade is checked here.

static/compat.js does the same for their JavaScript.
"""

import json
from asyncio import Future
from base64 import urlsafe_b64encode
from collections.abc import Callable
from functools import cache
from secrets import token_hex
from typing import Any, ClassVar

from bokeh.models import ImportedStyleSheet, UIElement
from bokeh.server.connection import ServerConnection
from bokeh.server.views.ws import WSHandler
from panel.auth import STATE_COOKIE_NAME, OAuthLoginHandler
from panel.config import _cleanup_panel
from panel.custom import JSComponent
from panel.io import document
from panel.io.notebook import replace_inline_css
from panel.io.resources import CDN_DIST, patch_stylesheet
from panel.io.server import Server
from panel.io.state import state
from panel.reactive import Reactive
from panel.viewable import Viewable
from tornado.web import Application
from tornado.websocket import WebSocketClosedError, WebSocketProtocol13

from sglscope.dashboard.markup import static


class ScriptedComponent(JSComponent):
    """A Panel component that runs the page's scripts and styles in the browser."""

    _esm = ";\n".join(map(static, ("compat.js", "charts.js", "morph.js", "drafts.js", "page.js")))
    _stylesheets: ClassVar[list[Any]] = [static("page.css"), static("phone.css")]


class OAuthFlow(OAuthLoginHandler):
    """Panel's OAuth login, changed to return to `next_url` and to keep no tokens in cookies."""

    next_url: str

    def on_user(self, user: str) -> None:
        """Called once the provider has identified the user. Raise to refuse them."""
        raise NotImplementedError

    def get_state(self) -> str:
        state = {"state_id": token_hex(16), "next_url": self.next_url}
        return urlsafe_b64encode(json.dumps(state).encode()).decode()

    async def get_authenticated_user(self, *arguments: Any, **options: Any) -> Any:
        user = await super().get_authenticated_user(*arguments, **options)  # type: ignore[no-untyped-call]
        if user is not None:
            self.on_user(str(user))
        return user

    def set_secure_cookie(self, name: str, *arguments: Any, **options: Any) -> None:
        if name == STATE_COOKIE_NAME:
            self.set_signed_cookie(name, *arguments, **options)


def tornado_app(server: Server) -> Application:
    app: Application = server._tornado
    return app


def open_sockets(app: Any) -> list[WSHandler]:
    return [connection._socket for connection in app._clients]


def _close_viewers_cleanly() -> None:
    """Mend the races in Bokeh and Panel that end in a traceback when a viewer's socket closes.

    It applies to the whole process, so that it also covers an app of the user's under `panel serve`.
    """
    send_ping, on_message = ServerConnection.send_ping, WSHandler.on_message
    dispatch, write_message = document.dispatch_tornado, WebSocketProtocol13.write_message

    def ping(connection: Any) -> None:
        # After a failed ping Bokeh takes the session away at once. Tornado may still deliver the messages
        # that it has read, and then calls `on_close`, and both need the session. `on_close` releases it.
        try:
            send_ping(connection)
        except WebSocketClosedError:
            if connection._socket._on_close_called:
                raise

    async def receive(socket: WSHandler, fragment: str | bytes) -> None:
        # Tornado goes on reading for five seconds after we close a socket, as we do at a logout.
        if socket.ws_connection is not None:
            await on_message(socket, fragment)

    def write_update(*arguments: Any, **options: Any) -> Any:
        # An update is several writes, and Panel does not expect the socket to close between two of them.
        try:
            return dispatch(*arguments, **options)
        except WebSocketClosedError:
            return []

    def write(*arguments: Any, **options: Any) -> Future[None]:
        # Nobody then waits for the earlier writes, and asyncio would report their failure as unhandled.
        written = write_message(*arguments, **options)
        written.add_done_callback(lambda done: done.cancelled() or done.exception())
        return written

    ServerConnection.send_ping = ping
    WSHandler.on_message = receive
    document.dispatch_tornado = write_update
    WebSocketProtocol13.write_message = write  # type: ignore[method-assign]


_close_viewers_cleanly()


class CellOutputs:
    """Lets go of what a cell showed, once that cell is run again or deleted.

    JupyterLab's extension is meant to report that, but in pyviz_comms 3.0 it never opens its channel.
    """

    def __init__(self, shell: Any) -> None:
        self._shell, self._cell_of = shell, dict[str, str | None].fromkeys(state._views)
        shell.events.register("pre_run_cell", self._forget)
        shell.events.register("post_run_cell", self._note)

    def _forget(self, info: Any) -> None:
        gone = {info.cell_id, *self._shell.get_parent().get("metadata", {}).get("deletedCells", ())} - {None}
        for view in [view for view, cell in self._cell_of.items() if cell in gone]:
            del self._cell_of[view]
            _cleanup_panel(view)  # type: ignore[no-untyped-call]

    def _note(self, result: Any) -> None:
        for view, (*_, comm) in list(state._views.items()):
            if comm and result:
                self._cell_of.setdefault(view, result.info.cell_id)


@cache
def inline_all_stylesheets() -> None:
    """Even when told to inline them, Panel asks its CDN for the sheets of plots and of changed panes."""
    to_properties = Reactive._process_param_change

    def to_inlined_properties(viewable: Reactive, changes: dict[str, Any]) -> dict[str, Any]:
        properties = to_properties(viewable, changes)
        if "stylesheets" in properties:
            properties["stylesheets"] = _inlined(properties["stylesheets"])
        return properties

    Reactive._process_param_change = to_inlined_properties  # type: ignore[method-assign, assignment]
    Viewable._preprocessing_hooks.append(_inline_stylesheets)


def _inline_stylesheets(_: object, root: Any) -> None:
    for model in root.select({"type": UIElement}):
        model.stylesheets = _inlined(model.stylesheets)


def _inlined(sheets: list[Any]) -> list[Any]:
    """As text, so that an update finds them unchanged and does not send them again."""
    return [(isinstance(each, ImportedStyleSheet) and _css_at(each.url)) or each for each in sheets]


@cache
def _css_at(url: str) -> str | None:
    patch_stylesheet(sheet := ImportedStyleSheet(url=url), CDN_DIST)  # type: ignore[no-untyped-call]
    return getattr(replace_inline_css(sheet), "css", None)


def is_shown(viewable: Viewable) -> bool:
    return bool(viewable._models)


@cache
def wrap_sums(is_ours: Callable[[Any], bool], columns: int) -> None:
    """HoloViews's `+` puts four plots in a row. `.cols` still overrides this narrower default."""
    from holoviews.core.layout import Layoutable  # The page itself does without HoloViews.

    add = Layoutable.__add__

    def add_and_wrap(left: Any, right: Any) -> Any:
        layout = add(left, right)
        return layout.cols(columns) if layout is not NotImplemented and any(map(is_ours, layout)) else layout

    Layoutable.__add__ = add_and_wrap
