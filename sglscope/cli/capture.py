"""Gets a snapshot's HTML from each kind of source."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import httpx
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from sglscope.cli.flags import TOKEN_VARIABLE
from sglscope.cli.printing import console
from sglscope.collectors.errors import InputError
from sglscope.collectors.series.history import History
from sglscope.collectors.settings import Settings
from sglscope.collectors.sources.http import tls_context
from sglscope.collectors.targets import Target, parse_target
from sglscope.watching import collecting

_BUILD_TIMEOUT_S = 300


class Request(NamedTuple):
    last_s: float | None
    note: str | None
    redact: bool


def check_writable(path: Path) -> None:
    """Now, and not after minutes of watching."""
    path = path.expanduser()
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        reason = (
            "it is a folder" if path.is_dir() else "its folder does not exist, or is not ours to write in"
        )
        raise InputError(f"Cannot write {path}: {reason}.")


def from_file(path: Path, request: Request) -> str:
    from sglscope.collectors.files.reading import open_history

    history = open_history(path)
    return _report(history, request._replace(note=request.note or history.origin.note))


def from_servers(settings: Settings, seconds: float, request: Request) -> str:
    errors = console(stderr=True)
    columns = ("Watching; Ctrl-C writes what there is", BarColumn(), TimeRemainingColumn())
    with collecting(replace(settings, retention_s=max(settings.retention_s, seconds + 60))) as collector:
        bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
        with suppress(KeyboardInterrupt), bar:
            task, began = bar.add_task("", total=seconds), time.monotonic()
            while (left := began + seconds - time.monotonic()) > 0:
                time.sleep(min(left, 0.2))
                bar.update(task, completed=seconds - left)
        collector.evaluate(collector.store.now(), final=True)
    return _report(collector.store, request)


def running_sglscope(source: str, ca_file: Path | None) -> Target | None:
    target = parse_target(source.partition("?")[0])
    with suppress(httpx.HTTPError, ValueError):
        reply = httpx.get(
            f"{target.url}/healthz", auth=target.basic_auth, verify=tls_context(ca_file), timeout=3
        )
        if reply.json() == {"sglscope": "ok"}:
            return target
    return None


def from_sglscope(server: Target, request: Request, token: str | None, ca_file: Path | None) -> str:
    query = {"last": request.last_s, "note": request.note, "redact": request.redact}
    try:
        reply = httpx.get(
            f"{server.url}/api/snapshot",
            params={name: value for name, value in query.items() if value},
            headers={"Authorization": f"Bearer {token}"} if token else {},
            auth=server.basic_auth,
            verify=tls_context(ca_file),
            timeout=_BUILD_TIMEOUT_S,
        )
    except httpx.HTTPError as error:
        raise InputError(f"{server.url} gave no snapshot: {type(error).__name__}.") from None
    if reply.status_code == 401:
        raise InputError(f"{server.url} needs its token. Set {TOKEN_VARIABLE}, or pass --token-file.")
    if reply.status_code == 404:
        raise InputError(f"{server.url} is `sglscope collect`, which makes no snapshots. Use its recording.")
    if reply.status_code != 200:
        raise InputError(f"{server.url} gave no snapshot: HTTP {reply.status_code}, {reply.text[:300]!r}")
    return reply.text


def _report(history: History, request: Request) -> str:
    from sglscope.dashboard.snapshot import snapshot_html

    end = history.now()
    start = end - request.last_s if request.last_s else history.start()
    return snapshot_html(history, start, end, None, request.note, request.redact)
