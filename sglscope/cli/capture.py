"""Gets a snapshot's HTML from each kind of source."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import httpx
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from sglscope.attached import client_of
from sglscope.cli.flags import TOKEN_VARIABLE, TimeFlags
from sglscope.cli.printing import console, say
from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.model.messages import code_of
from sglscope.model.targets import Target, parse_target
from sglscope.server.routes import HEALTH_ROUTE, HEALTHY
from sglscope.storage.history import History
from sglscope.storage.notes import add_note
from sglscope.watching.running import collecting

_PROBE_TIMEOUT_S, _BUILD_TIMEOUT_S = 3, 300
_SHORT_WATCH_S = 300
_RUN_SCRAPE_S = 2.0  # In a short watch or a load test, latencies are read more often.
_COUNTED_WITHIN_S = 2.2  # SGLang counts a stream's response two seconds after its end.
_PATIENCE_S = 3


class Request(NamedTuple):
    """What the user asked a snapshot to hold."""

    last_s: float | None
    note: str | None
    redact: bool
    times: TimeFlags = TimeFlags()


def check_writable(path: Path) -> None:
    """Fail on a bad output path now, and not after minutes of watching."""
    path = path.expanduser()
    folder = path.absolute().parent
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file in it.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder does not exist, or is not ours to write in.")


def from_history(history: History, span: Span, request: Request) -> str:
    return _report(history, span, request._replace(note=request.note or history.origin.note))


def from_servers(settings: Settings, seconds: float, request: Request) -> str:
    history = watched(settings, seconds)
    return _report(history, Span(history.start(), history.now()), request)


def watched(settings: Settings, seconds: float) -> History:
    if seconds <= _SHORT_WATCH_S:
        settings = replace(settings, metrics_interval_s=min(settings.metrics_interval_s, _RUN_SCRAPE_S))
    errors = console(stderr=True)
    columns = ("Watching; Ctrl-C writes what there is", BarColumn(), TimeRemainingColumn())
    with collecting(
        replace(settings, retention_s=max(settings.retention_s, seconds + 60), record=None)
    ) as collector:
        bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
        with suppress(KeyboardInterrupt), bar:
            task, began = bar.add_task("", total=seconds), time.monotonic()
            while (left := began + seconds - time.monotonic()) > 0:
                time.sleep(min(left, 0.2))
                bar.update(task, completed=seconds - left)
                _refuse_unknown_names(collector.store)
        collector.evaluate(collector.store.now(), final=True)
    return collector.store


def _refuse_unknown_names(history: History) -> None:
    """A mistyped folder reads as a host's name, and would be watched to the end for an empty result."""
    infos = history.targets()
    if infos and all(
        code_of(info.detail) in ("dns-unknown", "dns-silent") and not info.last_reply for info in infos
    ):
        host = urlsplit(infos[0].url).hostname
        raise InputError(
            f"There is no file or folder named {host}, and DNS gives no address for such a host."
        )


def watched_during(settings: Settings, command: list[str]) -> tuple[History, int]:
    """Also returns the command's exit status. Its arguments may hold keys, and are not kept."""
    settings = replace(
        settings,
        retention_s=max(settings.retention_s, settings.minute_retention_s),
        metrics_interval_s=min(settings.metrics_interval_s, _RUN_SCRAPE_S),
        record=None,
    )
    name = Path(command[0]).name
    with collecting(settings) as collector:
        store, deadline = collector.store, time.monotonic() + settings.timeout_s + _RUN_SCRAPE_S
        # Counters tell only of what comes after their first reading.
        while time.monotonic() < deadline and not (collector.settled() and _is_scraped(store)):
            time.sleep(0.05)
        add_note(store, f"{name} began", store.now())
        status = _run(command)
        add_note(store, f"{name} ended with status {status}", store.now())
        with suppress(KeyboardInterrupt):
            time.sleep(_COUNTED_WITHIN_S + _RUN_SCRAPE_S)
        collector.evaluate(store.now(), final=True)
    return store, status


def _is_scraped(history: History) -> bool:
    return all(code_of(info.metrics_detail) != "not-scraped" for info in history.targets())


def _run(command: list[str]) -> int:
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from None
    with suppress(KeyboardInterrupt):
        process.wait()
    # Ctrl-C reaches the command by itself, but a signal to this process alone does not.
    for insist in (process.terminate, process.kill):
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            process.wait(_PATIENCE_S)
        insist()
    status = process.wait()
    return 128 - status if status < 0 else status


def is_sglscope(url: str, ca_file: Path | None) -> bool:
    with (
        suppress(httpx.HTTPError, ValueError),
        client_of(url, ca_file, _PROBE_TIMEOUT_S) as client,
        client.stream("GET", HEALTH_ROUTE) as reply,
    ):
        return bool(json.loads(next(reply.iter_raw(), b"")) == HEALTHY)  # another body may be endless
    return False


def is_prometheus(url: str, ca_file: Path | None) -> bool:
    """Only a URL with its scheme is asked, so that a server's `host:port` gets no stray request."""
    if not url.lower().startswith(("http://", "https://")):
        return False
    with (
        suppress(httpx.HTTPError),
        client_of(url, ca_file, _PROBE_TIMEOUT_S) as client,
        client.stream("GET", "/api/v1/query", params={"query": "vector(1)"}) as reply,
    ):
        return b'"resultType"' in next(reply.iter_bytes(), b"")
    return False


def from_sglscope(url: str, request: Request, token: str | None, ca_file: Path | None) -> str:
    """Download a snapshot. A URL that was copied from the page keeps its window and filter."""
    server, asked = _server(url), {"last": request.last_s, "note": request.note, "redact": request.redact}
    asked |= {"from": request.times.start, "to": request.times.end, "tz": request.times.tz}
    query = dict(parse_qsl(url.partition("?")[2])) | {name: value for name, value in asked.items() if value}
    try:
        with client_of(url, ca_file, _BUILD_TIMEOUT_S) as client:
            headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
            reply = client.get("/api/snapshot", params=query, headers=headers)
    except httpx.HTTPError as error:
        raise InputError(f"{server.url} gave no snapshot: {type(error).__name__}.") from None
    if reply.status_code == 401:
        raise InputError(f"{server.url} needs its token. Set {TOKEN_VARIABLE}, or pass --token-file.")
    if reply.status_code == 404:
        raise InputError(f"{server.url} is `sglscope collect`, which makes no snapshots. Use its recording.")
    if reply.status_code != 200:
        raise InputError(f"{server.url} gave no snapshot: HTTP {reply.status_code}, {reply.text[:300]!r}")
    return reply.text


def _server(url: str) -> Target:
    return parse_target(url.partition("?")[0])


def _report(history: History, span: Span, request: Request) -> str:
    from sglscope.dashboard.selection import Selection
    from sglscope.dashboard.snapshot import snapshot_html

    start = span.end - request.last_s if request.last_s else span.start
    look = Selection().in_zone(request.times.range.zone)
    html = snapshot_html(history, start, span.end, None, request.note, request.redact, look)
    for problem in history.origin.problems:  # Damage shows only once the data has been read.
        say(f"sglscope: {problem}", stderr=True)
    return html
