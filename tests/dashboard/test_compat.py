"""What compat.py and compat.js rely on still works, and no other file relies on such things."""

import ast
import asyncio
import gc
import re
import socket
from base64 import b64encode
from importlib import import_module
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

import holoviews as hv
import httpx
import panel as pn
import pytest
from bokeh.document import Document
from bokeh.document.events import TitleChangedEvent
from bokeh.models import ImportedStyleSheet, UIElement
from bokeh.protocol import Protocol
from panel.io.document import schedule_write_events
from panel.io.server import get_server
from panel.models.esm import DataEvent
from panel.reactive import Reactive
from tornado.ioloop import IOLoop
from tornado.web import Application, RequestHandler

from sglscope.dashboard import compat
from sglscope.dashboard.app.page import PageComponent
from sglscope.dashboard.markup import static
from tests.server.loops import listening, on_a_loop
from tests.support.source import ROOT, imported_names, syntax_trees
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

LIBRARIES = ("bokeh", "holoviews", "panel", "param")
# These are documented names of the standard library.
STANDARD = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}


def test_a_component_carries_our_scripts_and_styles():
    model = compat.ScriptedComponent().get_root(Document())
    assert "function dropNotebookEchoes" in model.esm
    assert "export function render" in model.esm
    assert static("page.css") in [getattr(sheet, "css", sheet) for sheet in model.stylesheets]


def test_a_message_from_the_browser_reaches_the_page():
    messages = []
    component = PageComponent(messages.append)
    component._process_event(DataEvent(component.get_root(Document()), data={"seen": 3}))
    assert messages == [{"seen": 3}]


def test_the_tornado_app_is_the_one_that_answers_requests():
    class Teapot(RequestHandler):
        def get(self):
            self.set_status(418)

    async def status():
        server = get_server(pn.Row, port=0, address="127.0.0.1", loop=IOLoop.current())
        app = compat.tornado_app(server)
        app.find_handler = lambda request, **_: app.get_handler_delegate(request, Teapot)
        server.start()
        try:
            async with httpx.AsyncClient(trust_env=False, verify=False) as client:
                return (await client.get(f"http://127.0.0.1:{server.port}/")).status_code
        finally:
            server.stop()
            await server._http.close_all_connections()

    assert asyncio.run(status()) == 418


def websocket_to(port):
    page = httpx.get(f"http://127.0.0.1:{port}/", trust_env=False, verify=False, timeout=60).text
    token = re.search(r'"token":\s*"(.*?)"', page)[1]
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(
        f"GET /ws HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {b64encode(bytes(16)).decode()}\r\n"
        f"Sec-WebSocket-Protocol: bokeh, {token}\r\n\r\n".encode()
    )
    received = b""
    while received.count(b"{}") < 2:  # The greeting ends with its empty metadata and content.
        received += connection.recv(4096) or pytest.fail(received)
    return connection


def request_frames():
    """One Bokeh message is three text frames. A mask of zeros leaves their bytes as they are."""
    message = Protocol().create("PULL-DOC-REQ")
    parts = (message.header_json, message.metadata_json, message.content_json)
    return [bytes([0x81, 0x80 + len(part), 0, 0, 0, 0]) + part.encode() for part in parts]


def test_a_viewer_who_leaves_while_messages_cross_is_no_error(caplog):
    """An update fails to reach the viewer at each turn of the event loop while their request is read.

    Bokeh's periodic ping then finds the socket closed, before Tornado has handed over all that it read.
    """

    async def leave(server, turns):
        with await asyncio.to_thread(websocket_to, server.port) as client:
            (connection,) = compat.tornado_app(server)._clients
            client.sendall(b"".join(request_frames()))
        document = connection.session.document
        for _ in range(turns):
            await asyncio.sleep(0)
        schedule_write_events(document, [connection], [TitleChangedEvent(document, "An update")])
        await asyncio.sleep(0)
        compat.tornado_app(server)._keep_alive()
        await asyncio.to_thread(wait_for, lambda: not compat.tornado_app(server)._clients)

    async def serve():
        server = get_server(pn.Row, port=0, address="127.0.0.1", loop=IOLoop.current(), websocket_origin="*")
        server.start()
        try:
            for turns in range(12):
                await leave(server, turns)
        finally:
            server.stop()
            await server._http.close_all_connections()

    asyncio.run(serve())
    gc.collect()  # A failure that nobody waited for is logged when its task is collected.
    assert [each.getMessage() for each in caplog.records if each.exc_info] == []


def test_a_plots_style_sheets_are_remote_until_we_inline_them(monkeypatch):
    def remote_sheets():
        with pn.config.set(inline=True):
            root = pn.pane.HoloViews(hv.Curve([1, 2]), backend="bokeh").get_root(Document())
        sheets = [sheet for model in root.select({"type": UIElement}) for sheet in model.stylesheets]
        return [sheet.url for sheet in sheets if isinstance(sheet, ImportedStyleSheet)]

    import_module("holoviews.plotting.bokeh")
    hooks = [hook for hook in pn.viewable.Viewable._preprocessing_hooks if hook.__module__ != compat.__name__]
    monkeypatch.setattr(pn.viewable.Viewable, "_preprocessing_hooks", hooks)
    monkeypatch.setattr(Reactive, "_process_param_change", Reactive._process_param_change)
    assert remote_sheets()
    compat.inline_all_stylesheets.__wrapped__()
    assert remote_sheets() == []


def test_oauth_names_the_user_returns_to_our_url_and_keeps_no_token(monkeypatch):
    users = []

    class Provider(RequestHandler):
        def post(self):
            self.finish({"access_token": "token"})

        def get(self):
            self.finish({"email": "ada@example.com"})

    class Login(compat.OAuthFlow, pn.auth.GenericLoginHandler):
        next_url = "/?tab=kv"
        on_user = users.append

    app = Application([("/provider", Provider), ("/", Login)], cookie_secret="secret")
    with on_a_loop(listening(app)) as port, httpx.Client(trust_env=False, verify=False) as client:
        url = f"http://127.0.0.1:{port}/"
        variables = dict.fromkeys(("AUTHORIZE_URL", "TOKEN_URL", "USER_URL"), url + "provider")
        for name, value in (variables | {"KEY": "key", "SECRET": "secret", "REDIRECT_URI": url}).items():
            monkeypatch.setenv(f"PANEL_OAUTH_{name}", value)
        (state,) = parse_qs(urlsplit(client.get(url).headers["Location"]).query)["state"]
        answer = client.get(url, params={"code": "code", "state": state})
    assert (users, answer.headers["Location"], list(client.cookies)) == (["ada@example.com"], "/?tab=kv", [])


def test_panels_notebook_link_looks_up_the_method_that_we_replace_at_each_change():
    script = (files("panel") / "dist" / "panel.min.js").read_text(encoding="utf-8")
    listener = r"this\._document_listener=(\w+)=>this\._document_changed\(\1\)"
    assert re.search(
        rf'{listener}.*?on_change\(this\._document_listener\).*?"CommManager"', script, re.DOTALL
    )


def private_uses(tree):
    """Private names that a module reads without defining them, or imports from a drawing library."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls")}
    names -= own | {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names.add(str(getattr(node.args[1], "value", "")))
    for dotted in imported_names(tree):
        if dotted.startswith(LIBRARIES):
            names.update(dotted.split("."))
    return set(filter(is_private, names)) - STANDARD


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def inherited_private_uses(path, tree):
    """Private names of a library's base class that one of the module's classes overrides or reads."""
    module = import_module("sglscope." + path.removesuffix(".py").replace("/", "."))
    for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        bases = [base for base in getattr(module, node.name).__mro__ if base.__module__.startswith(LIBRARIES)]
        written = {getattr(each, field, None) for each in ast.walk(node) for field in ("name", "id", "attr")}
        yield from (name for base in bases for name in dir(base) if name in written and is_private(name))


@pytest.fixture(scope="module")
def private_names():
    """Only the dashboard may import the libraries, which import-linter holds."""
    trees = {path: tree for path, tree in syntax_trees().items() if path.startswith("dashboard/")}
    return {path: {*private_uses(tree), *inherited_private_uses(path, tree)} for path, tree in trees.items()}


def test_only_compat_uses_private_names(private_names):
    assert {path: names for path, names in private_names.items() if names} == {
        "dashboard/compat.py": {
            "_cleanup_panel",
            "_clients",
            "_esm",
            "_models",
            "_on_close_called",
            "_socket",
            "_preprocessing_hooks",
            "_process_param_change",
            "_stylesheets",
            "_tornado",
            "_views",
        }
    }


def test_only_compat_js_uses_private_names():
    paths = [*ROOT.glob("dashboard/static/*.js"), *ROOT.glob("dashboard/templates/*")]
    used = {(path.name, name) for path in paths for name in re.findall(r"\.(_\w+)", path.read_text())}
    assert used == {("compat.js", name) for name in ("_document_changed", "_cancel_timeout", "_paint")}
