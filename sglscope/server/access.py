"""Decides who may use the server. The check runs before routing, so that no route can miss it."""

import hashlib
import hmac
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import urlsplit

from tornado.httputil import HTTPServerRequest
from tornado.web import Application, RequestHandler, create_signed_value, decode_signed_value

from sglscope.server.routes import HEALTH_ROUTE, Refusal

_COOKIE = "sglscope-login"
_LOGIN_DAYS = 14
LOGOUT_ROUTE = "/logout"

LoginRoute = tuple[type[RequestHandler], dict[str, Any]]


@dataclass(frozen=True)
class OAuth:
    """An OAuth provider, and which of its users may log in."""

    provider: str
    users: tuple[str, ...]  # patterns, as in a shell
    secret: str = field(repr=False)

    def allows(self, user: str) -> bool:
        return any(fnmatchcase(user.lower(), pattern.strip().lower()) for pattern in self.users)


class Logins:
    """The logins that have not ended. Each is an empty file, so that it survives a restart.

    Only a listed login is valid, so losing the files ends logins and never brings one back.
    """

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 - Path.home raises for a user with no home
        self._folder = Path(state, "sglscope", "logins")
        self._unsaved: set[bytes] = set()  # Where nothing can be written, a login lasts until a restart.

    def __contains__(self, login: bytes) -> bool:
        return login in self._unsaved or os.path.exists(self._path(login))  # noqa: PTH110 - Path.exists raises where permission is denied

    def begin(self) -> bytes:
        login = token_hex(16).encode()
        with suppress(OSError):
            for path in self._folder.iterdir():
                if path.stat().st_mtime < time.time() - _LOGIN_DAYS * 86_400:
                    path.unlink()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(login).touch()
        except OSError:
            self._unsaved.add(login)
        return login

    def end(self, login: bytes) -> None:
        if login in self._unsaved:
            self._unsaved.remove(login)
        else:
            self._path(login).unlink(missing_ok=True)

    def _path(self, login: bytes) -> Path:
        return self._folder / hashlib.sha256(login).hexdigest()


@dataclass(frozen=True)
class Access:
    """Where the server listens, and the credentials that it accepts."""

    host: str = "127.0.0.1"  # the address that we listen on
    prefix: str = ""
    public_names: tuple[str, ...] = ()  # the names by which a proxy's users reach us
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    oauth: OAuth | None = None

    @property
    def has_login(self) -> bool:
        return bool(self.password or self.oauth)

    @property
    def needs_credentials(self) -> bool:
        return self.has_login or bool(self.token)

    @cached_property
    def logins(self) -> Logins:
        return Logins()

    @cached_property
    def cookie_secret(self) -> bytes:
        """A slow hash of the credentials, so that a login survives a restart but not a change of them."""
        source = repr((self.oauth.secret, self.oauth) if self.oauth else self.password)
        return hashlib.scrypt(source.encode(), salt=_COOKIE.encode(), n=2**14, r=8, p=1)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def guard(app: Application, access: Access, login: LoginRoute | None = None) -> None:
    """Check every request to `app`. `login` serves the page's URL to new visitors, and calls `admit`."""
    find_route = app.find_handler

    def find_handler(request: HTTPServerRequest, **kwargs: Any) -> Any:
        if request.path == access.prefix + HEALTH_ROUTE:
            return find_route(request, **kwargs)
        if reason := _why_forbidden(request, access):
            return app.get_handler_delegate(request, Refusal, {"status": 403, "reason": reason})
        is_logout = login is not None and request.path == access.prefix + LOGOUT_ROUTE
        if not access.needs_credentials or is_logout or is_known(request, access):
            return find_route(request, **kwargs)
        if login and request.path.rstrip("/") == access.prefix:
            return app.get_handler_delegate(request, *login)
        reason = f"{'Log in first, or send' if login else 'Send'} the header Authorization: Bearer <token>."
        return app.get_handler_delegate(request, Refusal, {"status": 401, "reason": reason})

    app.find_handler = find_handler  # type: ignore[method-assign]


def admit(handler: RequestHandler, access: Access) -> None:
    handler.set_cookie(
        _COOKIE,
        create_signed_value(access.cookie_secret, _COOKIE, access.logins.begin()),
        expires_days=_LOGIN_DAYS,
        path=access.prefix or "/",
        httponly=True,
        samesite="Lax",
        secure=handler.request.headers.get("X-Forwarded-Proto") == "https",
    )


def dismiss(handler: RequestHandler, access: Access) -> None:
    """End the request's login, for every copy of its cookie."""
    if login := _login_of(handler.request, access):
        access.logins.end(login)
    handler.clear_cookie(_COOKIE, path=access.prefix or "/")


def _why_forbidden(request: HTTPServerRequest, access: Access) -> str | None:
    """Refuse other sites' pages, which can reach a loopback port directly or by DNS rebinding."""
    names = {_host_name(name) for name in access.public_names}
    host = _host_name(request.host)
    if is_loopback(access.host) and not is_loopback(host) and host not in names:
        return "This host name is not allowed. Behind a proxy, give it with --allow-host."
    origin = request.headers.get("Origin")
    if origin is None or _host_name(origin) in names:
        return None
    if origin.partition("://")[2].lower() == request.host.lower():
        return None
    return "This origin is not allowed. Behind a proxy, pass on the Host header or use --allow-host."


def _host_name(address: str) -> str:
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


def is_known(request: HTTPServerRequest, access: Access) -> bool:
    return has_bearer(request, access.token) or _login_of(request, access) is not None


def _login_of(request: HTTPServerRequest, access: Access) -> bytes | None:
    cookie = request.cookies.get(_COOKIE)
    if cookie is None or not access.has_login:
        return None
    login = decode_signed_value(access.cookie_secret, _COOKIE, cookie.value, _LOGIN_DAYS, min_version=2)
    return login if login and login in access.logins else None


def has_bearer(request: HTTPServerRequest, secret: str | None) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and matches(given.strip(), secret)


def matches(given: str, secret: str | None) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(), (secret or "").encode())
