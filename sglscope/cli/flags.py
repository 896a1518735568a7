"""The flags and arguments that several commands share. A command takes a whole group as one parameter."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, tzinfo
from functools import cached_property, reduce
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sglscope.common.errors import InputError
from sglscope.common.times import Range, parse_zone

if TYPE_CHECKING:
    from sglscope.config.custom import Customizations
    from sglscope.config.settings import Settings
    from sglscope.server.access import Access, OAuth

TOKEN_VARIABLE = "SGLSCOPE_TOKEN"
PASSWORD_VARIABLE = "SGLSCOPE_PASSWORD"
_OAUTH_VARIABLES = ("PANEL_OAUTH_KEY", "PANEL_OAUTH_SECRET", "PANEL_OAUTH_REDIRECT_URI")


def text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


Targets = Annotated[
    list[str] | None,
    Argument(
        metavar="TARGET...", help="host:port or a URL, with an optional name= in front.", show_default=False
    ),
]
Sources = Annotated[
    list[str] | None,
    Argument(
        metavar="SOURCE...",
        help="Servers (host:port or a URL, with an optional name= in front) or their logs; or one snapshot, "
        "recording, Prometheus or running sglscope.",
        show_default=False,
    ),
]
ConfigFile = Annotated[Path | None, text("FILE", "A TOML file of targets and settings.")]
LogZone = Annotated[
    str | None, text("ZONE", "The time zone of log lines that name none. Default: --tz, or this machine's.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass
class TimeFlags:
    """Which time. A bad zone is refused at once, before anything slow is read."""

    start: Annotated[
        str | None, text("WHEN", "The start, as in 02:10, 'yesterday 23:00', -2h or an ISO time.", "--from")
    ] = None
    end: Annotated[str | None, text("WHEN", "The end. Default: now, or the end of a file.", "--to")] = None
    tz: Annotated[
        str | None, text("ZONE", "The zone of times typed and shown, as in Europe/Paris. Default: UTC.")
    ] = None

    def __post_init__(self) -> None:
        if self.tz is not None:
            parse_zone(self.tz)

    @property
    def zone(self) -> tzinfo | None:
        return None if self.tz is None else parse_zone(self.tz)

    @property
    def range(self) -> Range:
        return Range(self.start, self.end, self.zone or UTC)


@dataclass
class WatchFlags:
    """How to watch."""

    config: ConfigFile = None
    interval: Annotated[str | None, text("TIME", "How often to poll. Default: 1s.")] = None
    timeout: Annotated[str | None, text("TIME", "How long to wait for a reply. Default: 3s.")] = None
    log: Annotated[
        list[str] | None,
        text("[TARGET=]PATH", "A server's log, for its requests, crashes and callers: a path, a glob or -."),
    ] = None
    log_timezone: LogZone = None
    client_header: Annotated[
        str | None,
        text("NAME", "The logged header that names a client. Default: x-client-id, or the routing key."),
    ] = None
    slo: Annotated[
        list[str] | None,
        text(
            "NAME=VALUE", "What users should get, as in ttft_p90=2s, itl_p99=200ms, e2e_p50=30s, errors=1%."
        ),
    ] = None
    load: Annotated[
        list[Path] | None, text("FILE", "Run this .py or .ipynb file, and use its rules and charts.")
    ] = None
    api_key: Annotated[str | None, text("KEY", "The servers' key. Default: SGLANG_API_KEY.")] = None
    api_key_file: Annotated[str | None, text("FILE", "A file that holds the key.")] = None
    router_key: Annotated[
        str | None, text("KEY", "The key of a router's control plane. Default: SGLSCOPE_ROUTER_KEY.")
    ] = None
    router_key_file: Annotated[str | None, text("FILE", "A file that holds the router's key.")] = None
    metrics_url: Annotated[
        list[str] | None,
        text(
            "[TARGET=]URL",
            "Where a router's or a server's /metrics is. A router's is looked for on its host.",
        ),
    ] = None
    ca_file: Annotated[str | None, text("FILE", "The authority of the servers' TLS certificates.")] = None
    file_sd: Annotated[list[str] | None, text("FILE", "A Prometheus file_sd file of more targets.")] = None
    legacy_on_error: Annotated[
        bool, Option("--legacy-on-error", help="Read /get_load where /v1/loads answers 500.")
    ] = False
    no_kv_events: Annotated[bool, Option("--no-kv-events", help="Do not subscribe to KV events.")] = False
    no_kv_replay: Annotated[
        bool, Option("--no-kv-replay", help="Do not ask for past KV events on joining.")
    ] = False
    kv_bind: Annotated[bool, Option("--kv-bind", help="Listen for KV events, where the server connects.")] = (
        False
    )
    kv_endpoint: Annotated[
        list[str] | None,
        text("RANK=URL", "Where one rank publishes KV events: [TARGET/]RANK=URL[,REPLAY_URL]."),
    ] = None

    @property
    def ca_path(self) -> Path | None:
        return Path(self.ca_file) if self.ca_file else None

    def settings(self, targets: Sequence[str] | None, **more: Any) -> "Settings":
        """With `targets` None, only what it takes to judge a past."""
        from sglscope.config.settings import settings_from

        flags: dict[str, Any] = {name: value or None for name, value in {**asdict(self), **more}.items()}
        del flags["load"]
        return settings_from(
            targets,
            flags.pop("config"),
            flags.pop("log") or (),
            flags.pop("kv_endpoint") or (),
            metrics_urls=flags.pop("metrics_url") or (),
            custom=chain(*self._loaded),
            kv_events=False if flags.pop("no_kv_events") else None,
            kv_replay=False if flags.pop("no_kv_replay") else None,
            **flags,
        )

    @cached_property
    def _loaded(self) -> "Customizations":
        """The files are run once, however often settings are asked for."""
        from sglscope.config.custom import Customizations

        return reduce(Customizations.loading, self.load or (), Customizations())


@dataclass
class RetentionFlags:
    """What to keep."""

    retention: Annotated[
        str | None, text("TIME", "How long to keep every sample in memory. Default: 1h.")
    ] = None
    minute_retention: Annotated[
        str | None, text("TIME", "How long to keep each minute's summary. Default: 24h.")
    ] = None
    kv_memory: Annotated[
        str | None, text("SIZE", "Memory for KV block hashes; past it they are sampled. Default: 256MB.")
    ] = None
    record: Annotated[str | None, text("DIR", "Append everything to this folder, as Parquet.")] = None
    record_max_size: Annotated[str | None, text("SIZE", "The recording's largest size. Default: 2GB.")] = None
    record_max_age: Annotated[
        str | None, text("TIME", "How long the recording keeps data. Default: 30d.")
    ] = None
    record_detail: Annotated[
        str | None, text("TIME", "Thin what is older to minutes. Default: only when the recording is full.")
    ] = None


def secret(path: Path | None, variable: str, what: str) -> str | None:
    from sglscope.config.settings import read_secret

    return read_secret(path, what) if path else os.environ.get(variable, "").strip() or None


@dataclass
class ListenFlags:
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

    def access(self, login: "LoginFlags | None" = None) -> "Access":
        """Check the flags and return the access that they give. A server with no page has no `login`."""
        from sglscope.server.access import Access, is_loopback

        prefix = f"/{self.prefix.strip().strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w-]+)*", prefix, re.ASCII):
            raise InputError(f"--prefix: {self.prefix!r} must be a path of letters, digits, - and _.")
        access = Access(self.host.strip(" []"), prefix, tuple(self.allow_host or ()))
        if self.no_auth:
            if self.token_file or login not in (None, LoginFlags()):
                raise InputError("--no-auth lets anyone in, so it cannot go with a token or a login.")
            return access
        access = replace(access, token=secret(self.token_file, TOKEN_VARIABLE, "token"))
        remedy = f"Set {TOKEN_VARIABLE} or --token-file"
        if login:
            access = login.added_to(access)
            remedy = f"Set {PASSWORD_VARIABLE}, --password-file or --oauth-provider"
            if access.token and not access.has_login:
                raise InputError(
                    f"A token alone would lock browsers out of the page. {remedy}; "
                    f"or unset {TOKEN_VARIABLE} and leave out --token-file."
                )
        if not access.needs_credentials and not is_loopback(access.host):
            raise InputError(f"--host {self.host} is open to the network. {remedy}, or say --no-auth.")
        return access


@dataclass
class LoginFlags:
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
        from sglscope.dashboard.app.server import check_provider
        from sglscope.server.access import OAuth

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


@dataclass
class ExtraFlags:
    """Beside the page."""

    open: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False
    snapshot_dir: Annotated[
        Path | None, text("DIR", "Write a snapshot here around each critical finding.")
    ] = None
    bridge_port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Answer legacy load requests on this port.")
    ] = None
    bridge_host: Annotated[str, text("ADDRESS", "Where the bridge listens.")] = "127.0.0.1"
    trusted_proxy: Annotated[
        list[str] | None, text("CIDR", "A proxy whose X-Forwarded-For the bridge believes.")
    ] = None
