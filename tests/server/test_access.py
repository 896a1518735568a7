import re
import socket
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from tornado.web import Application, RequestHandler, create_signed_value

from sglscope.cli.flags import ListenFlags, LoginFlags
from sglscope.dashboard.app.server import start_page_server
from sglscope.dashboard.compat import tornado_app
from sglscope.server.access import Access, OAuth
from sglscope.server.routes import REQUEST_BYTES
from tests.server.loops import listening, on_a_loop
from tests.support.playing import simulated

LOCKED = Access(prefix="/scope", public_names=("ops.example",), password="hunter2", token="sesame")
WEBSOCKET = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@asynccontextmanager
async def page_server(history, access):
    server = start_page_server(history, 0, access)
    yield server
    server.stop()
    await server._http.close_all_connections()


@pytest.fixture(scope="module")
def serve():
    """Gives a new client of the one server that has this access."""
    history, servers = simulated(5, servers=1, ranks=1).store, {}
    with ExitStack() as stack:

        def client(access):
            if access not in servers:
                servers[access] = stack.enter_context(on_a_loop(page_server(history, access)))
            url = f"http://127.0.0.1:{servers[access].port}{access.prefix}"
            made = stack.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60))
            made.app = tornado_app(servers[access])
            return made

        yield client


def every_path(app):
    """One for each registered route."""
    for rule in app.wildcard_router.rules:
        pattern = rule.matcher.regex
        path = re.sub(r"\(.*\)", "js/bokeh.min.js", pattern.pattern).replace("/?", "/")
        path = re.sub(r"[$^\\]", "", path)
        assert pattern.match(path), pattern
        yield path


def test_every_route_but_the_health_check_refuses_a_stranger(serve):
    client = serve(LOCKED)
    paths = set(every_path(client.app))
    assert paths >= {
        f"/scope/{end}"
        for end in ("", "ws", "metrics", "api/snapshot", "api/callers.csv", "static/js/bokeh.min.js")
    }
    assert client.get("healthz").status_code == 200
    for path in paths - {"/scope/healthz"} | {"/", "/scope/healthz/../metrics", "/scope/healthz/"}:
        url = client.base_url.copy_with(raw_path=path.replace("..", "%2e%2e").encode())
        for method, headers in (("GET", {}), ("GET", WEBSOCKET), ("OPTIONS", {}), ("PUT", {})):
            answer = client.request(method, url, headers=headers)
            assert answer.status_code in ((401,) if method == "GET" else (401, 405)), (method, path)
            assert "gpu-a" not in answer.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer sesame"}, 200),
        ({"Authorization": "Bearer hunter2"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Basic sesame"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({"Cookie": "sglscope-login=viewer"}, 401),
        ({"Cookie": b'sglscope-login="2|\xff; ;=;'}, 401),
    ],
)
def test_only_the_token_serves_a_script(serve, headers, status):
    assert serve(LOCKED).get("metrics", headers=headers).status_code == status


def test_an_empty_token_does_not_match_a_missing_one(serve):
    client = serve(Access(password="changed"))
    assert client.get("metrics", headers={"Authorization": "Bearer"}).status_code == 401


def test_a_server_with_no_login_accepts_no_cookie(serve):
    """Without a password, anyone can work out the secret that would sign one."""
    access = Access(token="sesame")
    cookie = create_signed_value(access.cookie_secret, "sglscope-login", "viewer").decode()
    assert serve(access).get("metrics", headers={"Cookie": f"sglscope-login={cookie}"}).status_code == 401


def test_the_password_opens_every_route_and_keeps_the_view(serve):
    client = serve(LOCKED)
    assert "That is not the password" in client.post("", data={"password": "sesame"}).text
    assert client.get("api/status").status_code == 401
    answer = client.post("?tab=servers", data={"password": "hunter2"}, headers={"X-Forwarded-Proto": "https"})
    assert answer.headers["Location"] == "/scope/?tab=servers"
    cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
    assert set(attributes) >= {"HttpOnly", "Secure", "SameSite=Lax", "Path=/scope"}
    for route in ("api/status", "api/callers.csv", "static/js/bokeh.min.js"):
        assert client.get(route, headers={"Cookie": cookie}).status_code == 200
    assert serve(Access(password="changed")).get("api/status", headers={"Cookie": cookie}).status_code == 401


def log_in(client):
    return {"Cookie": client.post("", data={"password": "hunter2"}).headers["Set-Cookie"].partition(";")[0]}


def test_a_copied_cookie_ends_with_its_login_even_after_a_restart(serve):
    leaving, staying = log_in(client := serve(LOCKED)), log_in(serve(LOCKED))
    assert "You have logged out" in client.post("logout", follow_redirects=True).text
    restarted = replace(LOCKED, token="another server")
    for access in (LOCKED, restarted):
        assert serve(access).get("api/status", headers=leaving).status_code == 401
        assert serve(access).get("api/status", headers=staying).status_code == 200


def test_logging_out_twice_or_reloading_afterwards_shows_the_form(serve):
    for method in ("GET", "POST"):
        assert 'type="password"' in serve(LOCKED).request(method, "logout", follow_redirects=True).text


def test_a_login_needs_no_writable_folder(serve, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    cookie = log_in(client := serve(replace(LOCKED, token="read-only")))
    assert client.get("api/status", headers=cookie).status_code == 200
    client.post("logout")
    assert client.get("api/status", headers=cookie).status_code == 401


def test_a_stranger_cannot_make_us_hold_a_large_body(serve):
    client = serve(LOCKED)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /scope/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (REQUEST_BYTES + 1)
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("route", ["", "ws", "api/status"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example", "Origin": "http://localhost.rebound.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(serve, route, headers):
    assert serve(Access()).get(route, headers=WEBSOCKET | headers).status_code == 403


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:5006", "OPS.example"])
def test_a_tunnel_and_a_named_proxy_are_not_foreign(serve, host):
    headers = {"Host": host, "Origin": f"https://{host}", "Authorization": "Bearer sesame"}
    assert serve(LOCKED).get("api/status", headers=headers).status_code == 200


def test_a_request_can_neither_add_a_target_nor_read_a_path(serve, tmp_path):
    client, secret = serve(Access()), tmp_path / "secret"
    secret.write_text("swordfish")
    query = dict.fromkeys(("target", "targets", "only", "log", "config", "path", "tab"), str(secret))
    for route in ("api/status", "api/callers.csv", "api/snapshot", f"static/{'%2e%2e/' * 20}{secret}"):
        answer = client.get(route, params=query | {"only": f"server:{secret}"})
        assert "swordfish" not in answer.text
    assert client.post("api/status", json=query).status_code == 405
    assert [target["name"] for target in client.get("api/status").json()["targets"]] == ["gpu-a"]


def test_the_network_is_open_only_when_asked(monkeypatch):
    monkeypatch.setenv("SGLSCOPE_PASSWORD", "hunter2")
    assert ListenFlags(host="0.0.0.0").access(LoginFlags()).needs_credentials
    assert not ListenFlags(host="0.0.0.0", no_auth=True).access(LoginFlags()).needs_credentials


class Provider(RequestHandler):
    """It takes a code for the address of the user whom it stands for."""

    def post(self):
        if self.get_argument("client_secret") != "client-secret" or "@" not in self.get_argument("code"):
            self.set_status(400)
            self.finish({"error": "invalid_grant"})
        else:
            self.finish({"access_token": f"token-of-{self.get_argument('code')}"})

    def get(self):
        self.finish({"email": self.request.headers["Authorization"].removeprefix("Bearer token-of-")})


@pytest.fixture
def oauth(serve, monkeypatch):
    """A client that has been sent to the provider, and the state that it took there."""
    client = serve(Access(prefix="/scope", oauth=OAuth("generic", ("*@example.com",), "client-secret")))
    with on_a_loop(listening(Application([("/.*", Provider)]))) as port:
        url = f"http://127.0.0.1:{port}"
        variables = {"KEY": "client", "SECRET": "client-secret", "REDIRECT_URI": str(client.base_url)}
        for name, value in (
            variables | dict.fromkeys(("AUTHORIZE_URL", "TOKEN_URL", "USER_URL"), url)
        ).items():
            monkeypatch.setenv(f"PANEL_OAUTH_{name}", value)
        location = client.get("?tab=servers").headers["Location"]
        assert location.startswith(url)
        assert "client-secret" not in location
        yield client, parse_qs(urlsplit(location).query)["state"][0]


def test_oauth_admits_a_listed_user_to_the_view_and_keeps_no_token(oauth):
    client, state = oauth
    assert client.get("api/status").status_code == 401
    answer = client.get("", params={"code": "Ada@Example.com", "state": state})
    assert answer.headers["Location"] == "/scope/?tab=servers"
    assert list(client.cookies) == ["sglscope-login"]
    assert client.get("api/status").status_code == 200


@pytest.mark.parametrize(
    ("code", "other_state", "message"),
    [
        ("eve@example.com.evil.example", None, "is not among the users"),
        ("<b>@other.example", None, "&lt;b&gt;@other.example is not"),
        ("expired", None, "The login failed"),
        ("ada@example.com", "forged", "The login failed"),
    ],
)
def test_oauth_admits_nobody_else(oauth, code, other_state, message):
    client, state = oauth
    answer = client.get("", params={"code": code, "state": other_state or state})
    assert (answer.status_code, message in answer.text) == (401, True)
    assert client.get("api/status").status_code == 401
