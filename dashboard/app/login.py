"""The password and OAuth logins. Both are served at the page's URL, so that a link to a view survives."""

import asyncio
from typing import Any

from markupsafe import Markup
from panel.auth import AUTH_PROVIDERS
from tornado.web import HTTPError, RequestHandler

from sglscope.common.errors import InputError, did_you_mean
from sglscope.dashboard import markup
from sglscope.dashboard.compat import OAuthFlow
from sglscope.server.access import Access, LoginRoute, admit, matches
from sglscope.server.routes import Handler

_GUESS_DELAY_S = 0.5
# The others take a password on a form of Panel's, or have no client secret.
_PROVIDERS = sorted(AUTH_PROVIDERS.keys() - {"password", "pam", "auth_code"})


def check_provider(name: str) -> None:
    if name not in _PROVIDERS:
        hint = did_you_mean(name, _PROVIDERS) or f" Choose from {', '.join(_PROVIDERS)}."
        raise InputError(f"{name!r} is not an OAuth provider.{hint}")


def login_route(access: Access) -> LoginRoute | None:
    if access.oauth:
        return type("Login", (_OAuthLogin, AUTH_PROVIDERS[access.oauth.provider]), {}), {"access": access}
    return (_PasswordLogin, {"access": access, "guessing": asyncio.Lock()}) if access.password else None


def _refuse(handler: RequestHandler, access: Access, failure: str | None) -> None:
    style = Markup(markup.static("page.css"))
    handler.set_status(401)
    handler.finish(markup.render("login.html", access=access, failure=failure, style=style))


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
