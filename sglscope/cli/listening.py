"""The flags that say where a server listens, and who may use it."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sglscope.cli.flags import TOKEN_VARIABLE, secret, text
from sglscope.collectors.errors import InputError

if TYPE_CHECKING:
    from sglscope.collectors.serving.access import Access, OAuth

PASSWORD_VARIABLE = "SGLSCOPE_PASSWORD"

_OAUTH_VARIABLES = ("PANEL_OAUTH_KEY", "PANEL_OAUTH_SECRET", "PANEL_OAUTH_REDIRECT_URI")


@dataclass
class Listening:
    """Where to listen."""

    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 5006
    host: Annotated[str, text("ADDRESS", "Any but loopback needs credentials or --no-auth.")] = "127.0.0.1"
    prefix: Annotated[str, text("PATH", "Serve under this path, behind a proxy.")] = ""
    allow_host: Annotated[
        list[str] | None, text("NAME", "A name by which a proxy's users reach this server.")
    ] = None
    token_file: Annotated[
        Path | None, text("FILE", f"A bearer token for scripts and Prometheus. Default: {TOKEN_VARIABLE}.")
    ] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Let in anyone who can reach the port.")] = False

    def access(self, login: "Login | None" = None) -> "Access":
        """A server with no page has no `login`."""
        from sglscope.collectors.serving.access import Access, is_loopback

        prefix = f"/{self.prefix.strip().strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w-]+)*", prefix, re.ASCII):
            raise InputError(f"--prefix: {self.prefix!r} must be a path of letters, digits, - and _.")
        access = Access(self.host.strip(" []"), prefix, tuple(self.allow_host or ()))
        if self.no_auth:
            if self.token_file or login not in (None, Login()):
                raise InputError("--no-auth lets anyone in, so it cannot go with a token or a login.")
            return access
        access = replace(access, token=secret(self.token_file, TOKEN_VARIABLE, "token"))
        cure = f"Set {TOKEN_VARIABLE} or --token-file"
        if login:
            access = login.added_to(access)
            cure = f"Set {PASSWORD_VARIABLE}, --password-file or --oauth-provider"
            if access.token and not access.has_login:
                raise InputError(
                    f"A token alone would lock browsers out of the page. {cure}; "
                    f"or unset {TOKEN_VARIABLE} and leave out --token-file."
                )
        if not access.needs_credentials and not is_loopback(access.host):
            raise InputError(f"--host {self.host} is open to the network. {cure}, or say --no-auth.")
        return access


@dataclass
class Login:
    """How people log in."""

    password_file: Annotated[
        Path | None, text("FILE", f"The page's password. Default: {PASSWORD_VARIABLE}.")
    ] = None
    oauth_provider: Annotated[
        str | None, text("NAME", "One of Panel's OAuth providers, set up by the PANEL_OAUTH_* variables.")
    ] = None
    oauth_user: Annotated[
        list[str] | None, text("PATTERN", "Which of its users may come in, as in '*@example.com'.")
    ] = None

    def added_to(self, access: "Access") -> "Access":
        password = secret(self.password_file, PASSWORD_VARIABLE, "password")
        if not self.oauth_provider and not self.oauth_user:
            return replace(access, password=password)
        if password:
            raise InputError("Give either a password or --oauth-provider, not both.")
        return replace(access, oauth=self._oauth())

    def _oauth(self) -> "OAuth":
        from sglscope.collectors.serving.access import OAuth
        from sglscope.dashboard.web.login import check_provider

        if not self.oauth_provider or not self.oauth_user:
            raise InputError(
                "--oauth-provider and --oauth-user go together, since a provider such as GitHub vouches "
                "for anyone at all. --oauth-user '*' lets in all of its users."
            )
        provider = self.oauth_provider.strip().lower()
        check_provider(provider)
        if missing := [name for name in _OAUTH_VARIABLES if not os.environ.get(name)]:
            raise InputError(f"--oauth-provider needs these to be set: {', '.join(missing)}.")
        return OAuth(provider, tuple(self.oauth_user), os.environ["PANEL_OAUTH_SECRET"])
