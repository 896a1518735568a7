"""Runs a server process until a signal ends it. Process-wide tuning is done here, and never on import."""

import asyncio
import ctypes
import errno
import gc
import importlib
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import suppress

from tornado.httpserver import HTTPServer
from tornado.web import Application

from sglscope.cli.command import exit_regardless
from sglscope.cli.flags import ExtraFlags, ListenFlags
from sglscope.collectors.kv.sockets import allow_many_files
from sglscope.common.errors import InputError
from sglscope.common.times import Range
from sglscope.notify.formatting import NotificationFormatter
from sglscope.notify.notifier import start_notifying
from sglscope.notify.receivers import Receiver
from sglscope.server.access import Access, guard
from sglscope.server.bridge import bridge
from sglscope.server.routes import REQUEST_BYTES, plain_routes
from sglscope.storage.history import History
from sglscope.watching.collector import Collector

_FLUSH_WITHIN_S = 15.0  # after this long we assume that the disk has failed, and exit
# In objects, young collections and middle ones. A round of polls fits in the first, and so leaves the
# collector nothing to walk. With full collections any rarer, garbage piles up.
_COLLECT_GARBAGE_EVERY = (7000, 5, 6)
_SWITCH_INTERVAL_S = 0.001  # how long polling waits for the GIL when another thread is busy


def check_ports(listening: ListenFlags, extras: ExtraFlags) -> None:
    """Fail on a port that is in use before anything slow is started."""
    for host, port in ((listening.host, listening.port), (extras.bridge_host, extras.bridge_port)):
        if port:
            _bind(host, port).close()


def prepare_process(with_page: bool = True) -> None:
    """Import and tune before the first poll, since this takes seconds and would delay polling."""
    if with_page:
        gc.disable()  # An import makes many objects and little garbage.
        importlib.import_module("sglscope.dashboard.app.server")
        gc.enable()
    # A full collection would take some 300 ms with Panel loaded, and polling stands still meanwhile.
    gc.collect()
    gc.freeze()
    gc.collect()  # so that the frozen objects no longer count towards putting off the next one
    gc.set_threshold(*_COLLECT_GARBAGE_EVERY)
    _return_freed_memory()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    allow_many_files()


def _return_freed_memory() -> None:
    """Trim the heap after each full collection, since glibc keeps the memory that a burst has freed."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        gc.callbacks.append(
            lambda phase, info: phase == "stop" and info["generation"] == 2 and malloc_trim(0)
        )


def serve_page(
    history: History,
    port: int,
    access: Access,
    extras: ExtraFlags,
    asked: Range,
    collector: Collector | None = None,
    receivers: Sequence[Receiver] = (),
) -> None:
    from sglscope.dashboard.app import incidents
    from sglscope.dashboard.app.server import start_page_server
    from sglscope.dashboard.selection import opening_selection

    opening = opening_selection(history, asked)
    snapshots = None
    if collector and extras.snapshot_dir:
        snapshots = incidents.IncidentSnapshots(collector.store, extras.snapshot_dir, asked.zone)
        collector.workers.repeat("automatic snapshots", incidents.CHECK_EVERY_S, snapshots.check)

    def start() -> None:
        if collector and extras.bridge_port is not None:
            bridge_port = _listen(bridge(collector), extras.bridge_host, extras.bridge_port)
            print(f"The bridge is at {_url(extras.bridge_host, bridge_port)}<target>/get_load", flush=True)
        try:
            server = start_page_server(history, port, access, opening, snapshots)
        except OSError as error:
            raise _cannot_listen(access.host, port, error) from None
        url = _url(access.host, server.port or port, access.prefix)
        if collector and receivers:
            page_url = collector.settings.page_url or _public_url(access, server.port or port)
            formatter = NotificationFormatter(
                collector.store, page_url, asked.zone, snapshots.covering if snapshots else None
            )
            start_notifying(collector, receivers, formatter)
        print(f"sglscope is at {url} (Ctrl-C stops it)", flush=True)
        if extras.open:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    asyncio.run(_until_signalled(start))


def serve_metrics(collector: Collector, port: int, access: Access, receivers: Sequence[Receiver]) -> None:
    def start() -> None:
        routes = [
            (access.prefix + path, handler, given) for path, handler, given in plain_routes(collector.store)
        ]
        app = Application(list(routes), log_function=lambda _: None)
        guard(app, access)
        url = _url(access.host, _listen(app, access.host, port), access.prefix)
        if receivers:
            start_notifying(
                collector, receivers, NotificationFormatter(collector.store, collector.settings.page_url)
            )
        print(f"sglscope is at {url}metrics (Ctrl-C stops it)", flush=True)

    asyncio.run(_until_signalled(start))


async def _until_signalled(start: Callable[[], None]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task instead
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    start()
    await stop.wait()
    exit_regardless(_FLUSH_WITHIN_S)


def _listen(app: Application, host: str, port: int) -> int:
    listener = _bind(host, port)
    listener.setblocking(False)
    HTTPServer(app, max_body_size=REQUEST_BYTES).add_socket(listener)
    return int(listener.getsockname()[1])


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: OSError) -> InputError:
    if error.errno == errno.EADDRINUSE:
        return InputError(f"Port {port} is in use. Stop what is there, or choose another port.")
    return InputError(
        f"Cannot listen on {host}, port {port}: {(error.strerror or '').partition(' (while')[0]}."
    )


def _url(host: str, port: int, prefix: str = "") -> str:
    shown = "localhost" if host in ("0.0.0.0", "::", "") else f"[{host}]" if ":" in host else host
    return f"http://{shown}:{port}{prefix}/"


def _public_url(access: Access, port: int) -> str:
    """Our best guess at the address by which others reach the page."""
    is_everywhere = access.host in ("0.0.0.0", "::", "")
    return _url(socket.gethostname() if is_everywhere else access.host, port, access.prefix)
