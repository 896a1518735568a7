"""Every use of a private or undocumented name of Panel and Bokeh, so that an upgrade is checked here.

static/compat.js does the same for their JavaScript.
"""

import json
from asyncio import Future
from base64 import urlsafe_b64encode
from secrets import token_hex
from typing import Any, ClassVar

from bokeh.models import UIElement
from bokeh.server.connection import ServerConnection
from bokeh.server.views.ws import WSHandler
from panel.auth import STATE_COOKIE_NAME, OAuthLoginHandler
from panel.config import _cleanup_panel
from panel.custom import JSComponent
from panel.io import document
from panel.io.notebook import patch_inline_stylesheets
from panel.io.server import Server
from panel.io.state import state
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


def inline_all_stylesheets() -> None:
    """Even when told to inline them, Panel leaves a HoloViews plot's style sheets on its CDN."""
    if _inline_stylesheets not in Viewable._preprocessing_hooks:
        Viewable._preprocessing_hooks.append(_inline_stylesheets)


def _inline_stylesheets(_: object, root: Any) -> None:
    for model in root.select({"type": UIElement}):
        patch_inline_stylesheets(model)
