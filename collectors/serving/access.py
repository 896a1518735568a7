"""Who may use the server. One gate stands before its router, so no route can be left out."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from tornado.httputil import HTTPServerRequest
from tornado.web import Application, create_signed_value, decode_signed_value

from sglscope.collectors.serving.routes import HEALTH_ROUTE, Handler

_COOKIE = "sglscope-login"
_LOGIN_DAYS = 14
_GUESS_DELAY_S = 0.5


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # that we listen on
    prefix: str = ""
    public_names: tuple[str, ...] = ()  # by which a proxy's users reach us
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @property
    def needs_credentials(self) -> bool:
        return bool(self.password or self.token)

    @cached_property
    def cookie_secret(self) -> bytes:
        """From the password, so that a login outlasts a restart; slow, so that a cookie hides it."""
        return hashlib.scrypt((self.password or "").encode(), salt=_COOKIE.encode(), n=2**14, r=8, p=1)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def guard(app: Application, access: Access, login_page: Callable[[str | None], str] | None = None) -> None:
    """`login_page` is given the reason why the last try failed."""
    find_route = app.find_handler
    login = {"access": access, "page": login_page, "guessing": asyncio.Lock()}

    def find_handler(request: HTTPServerRequest, **kwargs: Any) -> Any:
        if request.path == access.prefix + HEALTH_ROUTE:
            return find_route(request, **kwargs)
        if reason := _foreign(request, access):
            return app.get_handler_delegate(request, _Refusal, {"status": 403, "reason": reason})
        if not access.needs_credentials or _is_known(request, access):
            return find_route(request, **kwargs)
        if access.password and login_page and request.path.rstrip("/") == access.prefix:
            return app.get_handler_delegate(request, _Login, login)
        reason = "Log in first, or send the header Authorization: Bearer <token>."
        return app.get_handler_delegate(request, _Refusal, {"status": 401, "reason": reason})

    app.find_handler = find_handler  # type: ignore[method-assign]


def _foreign(request: HTTPServerRequest, access: Access) -> str | None:
    """Another site's page can reach a loopback port, by its own origin or by a name that it rebinds."""
    names = {_host_name(name) for name in access.public_names}
    host = _host_name(request.host)
    if is_loopback(access.host) and not is_loopback(host) and host not in names:
        return "This host name is not allowed. Behind a proxy, give it with --allow-host."
    origin = request.headers.get("Origin")
    if (
        origin is None
        or origin.partition("://")[2].lower() == request.host.lower()
        or _host_name(origin) in names
    ):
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
    if cookie is None or not access.password:
        return False
    return (
        decode_signed_value(access.cookie_secret, _COOKIE, cookie.value, _LOGIN_DAYS, min_version=2)
        is not None
    )


def has_bearer(request: HTTPServerRequest, secret: str | None) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _matches(given.strip(), secret)


def _matches(given: str, secret: str | None) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(), (secret or "").encode())


class _Refusal(Handler):
    def initialize(self, status: int, reason: str) -> None:
        self._refusal = ({"error": reason}, status)

    def prepare(self) -> None:
        if self._refusal[1] == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        self.send_json(*self._refusal)


class _Login(Handler):
    """It stands in for the page at the page's own URL, so a link to a view survives the login."""

    def initialize(self, access: Access, page: Callable[[str | None], str], guessing: asyncio.Lock) -> None:
        self._access, self._page, self._guessing = access, page, guessing

    def get(self, failure: str | None = None) -> None:
        self.set_status(401)
        self.finish(self._page(failure))

    async def post(self) -> None:
        access = self._access
        async with self._guessing:  # one guess at a time, however many connections make them
            if not _matches(self.get_body_argument("password", "", strip=False), access.password):
                await asyncio.sleep(_GUESS_DELAY_S)
                self.get("That is not the password.")
                return
        self.set_cookie(
            _COOKIE,
            create_signed_value(access.cookie_secret, _COOKIE, "viewer"),
            expires_days=_LOGIN_DAYS,
            path=access.prefix or "/",
            httponly=True,
            samesite="Lax",
            secure=self.request.headers.get("X-Forwarded-Proto") == "https",
        )
        self.redirect(
            f"{access.prefix}/" + (f"?{self.request.query}" if self.request.query else ""), status=303
        )
