"""Runs the Panel server, which gives each viewer a login, a page and the files to download from it."""

import asyncio
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import pandas  # noqa: F401 - Bokeh fails if it finds pandas half imported by a snapshot's thread
import panel as pn
from markupsafe import Markup
from panel.auth import AUTH_PROVIDERS
from panel.io.server import Server, get_server
from tornado.ioloop import IOLoop
from tornado.web import HTTPError, RequestHandler

from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.dashboard import compat, markup
from sglscope.dashboard.app.incidents import IncidentSnapshots
from sglscope.dashboard.app.page import Page
from sglscope.dashboard.compat import OAuthFlow
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection, opening_selection
from sglscope.dashboard.snapshot import file_name, snapshot_html
from sglscope.deprecations.verdict import callers_csv
from sglscope.model.records import Caller
from sglscope.notify.formatting import SNAPSHOTS_ROUTE
from sglscope.server.access import LOGOUT_ROUTE, Access, LoginRoute, admit, dismiss, guard, is_known, matches
from sglscope.server.routes import REQUEST_BYTES, Handler, Route, plain_routes
from sglscope.storage.history import History
from sglscope.storage.tables import just_after

_SESSION_CHECK_MS = 5000
_BUILDER = ThreadPoolExecutor(1, "sglscope snapshot")  # one at a time, so that polling keeps up
_GUESS_DELAY_S = 0.5
# The providers left out either ask for a password on Panel's form, or have no client secret.
_PROVIDERS = sorted(AUTH_PROVIDERS.keys() - {"password", "pam", "auth_code"})


def start_page_server(
    history: History,
    port: int,
    access: Access,
    opening: Selection | None = None,
    snapshots: IncidentSnapshots | None = None,
) -> Server:
    """Start serving on the running event loop. Raises OSError if the port cannot be bound."""
    # Bokeh would warn that any origin is allowed, though `guard` checks that. Tornado would log every 404.
    for name in ("bokeh.server", "tornado.access"):
        logging.getLogger(name).setLevel(logging.ERROR)
    opening = opening or opening_selection(history)
    reading = {"history": history, "opening": opening}
    routes: list[Route] = [
        ("/api/snapshot", _Snapshot, reading),
        (r"/api/callers\.csv", _Callers, reading),
    ]
    if access.has_login:
        routes.append((LOGOUT_ROUTE, _Logout, {"access": access}))
    if snapshots:
        routes.append((f"/{SNAPSHOTS_ROUTE}(.*)", _AutomaticSnapshot, {"snapshots": snapshots}))
    on_interrupt = signal.getsignal(signal.SIGINT)
    server = get_server(
        lambda: _open_page(history, opening, access.has_login),
        port=port,
        address=access.host,
        prefix=access.prefix,
        loop=IOLoop.current(),
        websocket_origin="*",
        location=False,
        extra_patterns=[*plain_routes(history), *routes],
        # Bokeh would copy these, login included, into a token in the page.
        include_headers=[],
        include_cookies=[],
        check_unused_sessions_milliseconds=_SESSION_CHECK_MS,
        http_server_kwargs={"max_body_size": REQUEST_BYTES},
        cookie_secret=access.cookie_secret.hex() if access.oauth else None,  # signs the state of a login
    )
    if signal.getsignal(signal.SIGINT) is not on_interrupt:  # Panel's handler would skip our final flush
        signal.signal(signal.SIGINT, on_interrupt)
    guard(compat.tornado_app(server), access, login_route(access))
    server.start()
    return server


def _open_page(history: History, opening: Selection, has_login: bool) -> pn.Template:
    arguments: dict[str, Any] = pn.state.session_args
    query = urlencode({name: values[-1] for name, values in arguments.items()})
    page = Page(history, "server", query, opening, has_login=has_login)
    if document := pn.state.curdoc:
        # page.js reports a lost connection and reconnects, so Bokeh must not.
        document.config.update(reconnect_session=False, notify_connection_status=False)
        if history.origin.live:  # Panel's own callback costs a tenth more, for its busy indicator
            document.add_periodic_callback(page.tick, round(page.tick_s * 1000))
    template = pn.Template(
        (files("sglscope.dashboard") / "templates" / "page.html").read_text(encoding="utf-8")
    )
    template.add_variable("icon", markup.ICON)
    template.add_panel("shell", page.component)
    return template


class _Download(Handler):
    def initialize(self, history: History, opening: Selection) -> None:
        self.history, self._opening = history, opening

    def scope(self) -> Scope:
        selection = self._opening.chosen(self.request.query, self.history)
        if last := self.get_query_argument("last", ""):
            selection = selection.changed(f"window={words.parse_duration(last)}", self.history.now())
        return Scope(self.history, selection)


class _Snapshot(_Download):
    async def get(self) -> None:
        scope = self.scope()
        note = self.get_argument("note", self.history.origin.note) or None
        redact = self.get_argument("redact", "").lower() not in ("", "0", "false", "no")
        end = just_after(scope.end)  # The page shows a sample of that very time.
        build = partial(
            snapshot_html, self.history, scope.start, end, scope.names, note, redact, scope.selection
        )
        html = await asyncio.get_running_loop().run_in_executor(_BUILDER, build)
        self.send_file(file_name(scope.end), "text/html", html)

    post = get  # A long note does not fit in a URL.


class _AutomaticSnapshot(Handler):
    def initialize(self, snapshots: IncidentSnapshots) -> None:
        self._snapshots = snapshots

    async def get(self, name: str) -> None:
        self.send_file(name, "text/html", await asyncio.to_thread(self._snapshots.read, name))


class _Callers(_Download):
    def get(self) -> None:
        self.send_file("sglscope-callers.csv", "text/csv", callers_csv(self.scope().table(Caller)))


def check_provider(name: str) -> None:
    if name not in _PROVIDERS:
        hint = did_you_mean(name, _PROVIDERS) or f" Choose from {', '.join(_PROVIDERS)}."
        raise InputError(f"{name!r} is not an OAuth provider.{hint}")


def login_route(access: Access) -> LoginRoute | None:
    """The login is served at the page's own URL, so that a link to a view still works after it."""
    if access.oauth:
        return type("Login", (_OAuthLogin, AUTH_PROVIDERS[access.oauth.provider]), {}), {"access": access}
    return (_PasswordLogin, {"access": access, "guessing": asyncio.Lock()}) if access.password else None


def _login_form(access: Access, failure: str | None = None, has_left: bool = False) -> str:
    style = Markup(markup.static("page.css"))
    return markup.render("login.html", access=access, failure=failure, has_left=has_left, style=style)


def _refuse(handler: RequestHandler, access: Access, failure: str | None) -> None:
    handler.set_status(401)
    handler.finish(_login_form(access, failure))


class _Logout(Handler):
    """Logs a user out. It does not redirect to the page, where OAuth would log them in again at once."""

    def initialize(self, access: Access) -> None:
        self._access = access

    def post(self) -> None:
        dismiss(self, self._access)
        # The browser's other tabs were admitted when they connected, and would go on being served.
        for socket in compat.open_sockets(self.application):
            if not is_known(socket.request, self._access):
                socket.close()
        self.redirect(self._access.prefix + LOGOUT_ROUTE, status=303)

    def get(self) -> None:
        if is_known(self.request, self._access):
            self.redirect(_page_url(self, self._access))
        else:
            self.set_status(401)
            self.finish(_login_form(self._access, has_left=True))


def _page_url(handler: RequestHandler, access: Access) -> str:
    return f"{access.prefix}/" + (f"?{query}" if (query := handler.request.query) else "")


class _PasswordLogin(Handler):
    def initialize(self, access: Access, guessing: asyncio.Lock) -> None:
        self._access, self._guessing = access, guessing

    def get(self) -> None:
        _refuse(self, self._access, None)

    async def post(self) -> None:
        async with self._guessing:  # one guess at a time, however many connections make them
            if not matches(self.get_body_argument("password", "", strip=False), self._access.password):
                await asyncio.sleep(_GUESS_DELAY_S)
                _refuse(self, self._access, "That is not the password.")
                return
        admit(self, self._access)
        self.redirect(_page_url(self, self._access), status=303)


class _OAuthLogin(OAuthFlow):
    def initialize(self, access: Access) -> None:
        self._access, self.next_url = access, _page_url(self, access)

    def on_user(self, user: str) -> None:
        if not (self._access.oauth and self._access.oauth.allows(user)):
            raise _NotAllowedError(403, "%s is not among the users of this sglscope.", user)
        admit(self, self._access)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        refused = error.get_message() if isinstance(error, _NotAllowedError) else None
        _refuse(self, self._access, refused or "The login failed. sglscope's log says why.")


class _NotAllowedError(HTTPError):
    """The provider knows the user, but no --oauth-user pattern matches."""
