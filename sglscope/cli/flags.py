"""The flags that several commands share. A command takes a whole group as one parameter."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sglscope.collectors.errors import InputError

if TYPE_CHECKING:
    from sglscope.collectors.serving.access import Access
    from sglscope.collectors.settings import Settings

PASSWORD_VARIABLE = "SGLSCOPE_PASSWORD"
TOKEN_VARIABLE = "SGLSCOPE_TOKEN"


def text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


Targets = Annotated[
    list[str] | None,
    Argument(
        metavar="TARGET...", help="host:port or a URL, with an optional name= in front.", show_default=False
    ),
]
ConfigFile = Annotated[Path | None, text("FILE", "A TOML file of targets and settings.")]
LogZone = Annotated[
    str | None, text("ZONE", "The time zone of log lines that name none. Default: this machine's.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass
class Watching:
    config: ConfigFile = None
    interval: Annotated[str | None, text("TIME", "How often to poll. Default: 1s.")] = None
    timeout: Annotated[str | None, text("TIME", "How long to wait for a reply. Default: 3s.")] = None
    log: Annotated[
        list[str] | None,
        text("[TARGET=]PATH", "A server's log, to name legacy callers: a file, a glob, a pipe or -."),
    ] = None
    log_timezone: LogZone = None
    api_key: Annotated[str | None, text("KEY", "The servers' key. Default: SGLANG_API_KEY.")] = None
    api_key_file: Annotated[str | None, text("FILE", "A file that holds the key.")] = None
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
        list[str] | None, text("[TARGET/]RANK=URL[,REPLAY]", "Where one rank publishes KV events.")
    ] = None

    def settings(self, targets: Sequence[str] | None, **more: Any) -> "Settings":
        from sglscope.options import settings_from

        flags = {name: value or None for name, value in {**asdict(self), **more}.items()}
        return settings_from(
            targets or (),
            flags.pop("config"),
            flags.pop("log") or (),
            flags.pop("kv_endpoint") or (),
            kv_events=False if flags.pop("no_kv_events") else None,
            kv_replay=False if flags.pop("no_kv_replay") else None,
            **flags,
        )


@dataclass
class Keeping:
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
    record_max_age: Annotated[str | None, text("TIME", "How long the recording keeps data. Default: 7d.")] = (
        None
    )


@dataclass
class Listening:
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 5006
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a login or --no-auth.")] = (
        "127.0.0.1"
    )
    prefix: Annotated[str, text("PATH", "Serve under this path, behind a proxy.")] = ""
    allow_host: Annotated[
        list[str] | None, text("NAME", "A name by which a proxy's users reach this server.")
    ] = None
    password_file: Annotated[
        Path | None, text("FILE", f"The page's password. Default: {PASSWORD_VARIABLE}.")
    ] = None
    token_file: Annotated[
        Path | None, text("FILE", f"A bearer token for scripts and Prometheus. Default: {TOKEN_VARIABLE}.")
    ] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone who can reach the port in.")] = False

    def access(self, has_page: bool = True) -> "Access":
        from sglscope.collectors.serving.access import Access, is_loopback

        prefix = f"/{self.prefix.strip().strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w-]+)*", prefix, re.ASCII):
            raise InputError(f"--prefix: {self.prefix!r} must be a path of letters, digits, - and _.")
        password = secret(self.password_file, PASSWORD_VARIABLE, "password") if has_page else None
        token = secret(self.token_file, TOKEN_VARIABLE, "token")
        if self.no_auth:
            password = token = None
        elif not is_loopback(self.host) and not (password if has_page else token):
            cure = (
                f"{PASSWORD_VARIABLE} or --password-file" if has_page else f"{TOKEN_VARIABLE} or --token-file"
            )
            raise InputError(f"--host {self.host} is open to the network. Set {cure}, or say --no-auth.")
        elif has_page and not password:
            token = None  # a token alone would lock every browser out of a page that is on loopback anyway
        return Access(self.host.strip("[]"), prefix, tuple(self.allow_host or ()), password, token)


def secret(path: Path | None, variable: str, what: str) -> str | None:
    from sglscope.options import read_secret

    return read_secret(path, what) if path else os.environ.get(variable) or None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as flags, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in parameters if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]
    flat = [each for each in parameters if each.name not in groups]
    flat += [member for group in members.values() for member in group.values()]

    @wraps(command)
    def run(**values: Any) -> None:
        made = {name: groups[name](**{key: values.pop(key) for key in members[name]}) for name in groups}  # type: ignore[operator]
        command(**made, **values)

    run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run
