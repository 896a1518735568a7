"""The flags that several commands share. A command takes a whole group as one parameter."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from sglscope.collectors.settings import Settings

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
    """How to watch."""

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
        list[str] | None,
        text("RANK=URL", "Where one rank publishes KV events: [TARGET/]RANK=URL[,REPLAY_URL]."),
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
    record_max_age: Annotated[str | None, text("TIME", "How long the recording keeps data. Default: 7d.")] = (
        None
    )


def secret(path: Path | None, variable: str, what: str) -> str | None:
    from sglscope.options import read_secret

    return read_secret(path, what) if path else os.environ.get(variable, "").strip() or None
