"""Decides who may use the server. The check runs before routing, so that no route can miss it."""

import hashlib
import hmac
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from tornado.httputil import HTTPServerRequest
from tornado.web import Application, RequestHandler, create_signed_value, decode_signed_value

from sglscope.server.routes import HEALTH_ROUTE, Refusal

_COOKIE = "sglscope-login"
_LOGIN_DAYS = 14

LoginRoute = tuple[type[RequestHandler], dict[str, Any]]


@dataclass(frozen=True)
class OAuth:
    """An OAuth provider, and which of its users may log in."""

    provider: str
    users: tuple[str, ...]  # patterns, as in a shell
    secret: str = field(repr=False)

    def allows(self, user: str) -> bool:
        return any(fnmatchcase(user.lower(), pattern.strip().lower()) for pattern in self.users)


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
        if not access.needs_credentials or _is_known(request, access):
            return find_route(request, **kwargs)
        if login and request.path.rstrip("/") == access.prefix:
            return app.get_handler_delegate(request, *login)
        reason = f"{'Log in first, or send' if login else 'Send'} the header Authorization: Bearer <token>."
        return app.get_handler_delegate(request, Refusal, {"status": 401, "reason": reason})

    app.find_handler = find_handler  # type: ignore[method-assign]


def admit(handler: RequestHandler, access: Access) -> None:
    handler.set_cookie(
        _COOKIE,
        create_signed_value(access.cookie_secret, _COOKIE, "viewer"),
        expires_days=_LOGIN_DAYS,
        path=access.prefix or "/",
        httponly=True,
        samesite="Lax",
        secure=handler.request.headers.get("X-Forwarded-Proto") == "https",
    )


def dismiss(handler: RequestHandler, access: Access) -> None:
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


def _is_known(request: HTTPServerRequest, access: Access) -> bool:
    if has_bearer(request, access.token):
        return True
    cookie = request.cookies.get(_COOKIE)
    if cookie is None or not access.has_login:
        return False
    return bool(decode_signed_value(access.cookie_secret, _COOKIE, cookie.value, _LOGIN_DAYS, min_version=2))


def has_bearer(request: HTTPServerRequest, secret: str | None) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and matches(given.strip(), secret)


def matches(given: str, secret: str | None) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(), (secret or "").encode())
