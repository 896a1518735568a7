"""Watches live servers: for as long as the caller likes, for a set time, or while a command runs."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.messages import code_of
from sglscope.sources.short_watch import watch_briefly
from sglscope.sources.source import Opened, Options, Source
from sglscope.storage.history import History
from sglscope.storage.notes import add_note
from sglscope.watching.running import collecting

_USUAL_WATCH_S, _SHORT_WATCH_S = 60, 300
_RUN_SCRAPE_S = 2.0  # In a short watch or a load test, latencies are read more often.
_COUNTED_WITHIN_S = 2.2  # SGLang counts a stream's response two seconds after its end.
_PATIENCE_S = 3


@dataclass(frozen=True)
class Servers(Source):
    """The servers or routers that were typed, and those of the config."""

    targets: Sequence[str]
    noun, has_past = "a live server", False

    @contextmanager
    def follow(self, options: Options) -> Iterator[Opened]:
        with collecting(options.settings(self.targets)) as collector:
            yield Opened.whole(collector.history, collector)

    @contextmanager
    def read(self, options: Options) -> Iterator[Opened]:
        """Ctrl-C ends the watch early, and keeps what there is."""
        settings, seconds = self._settings_for_one_look(options), options.watch_s or _USUAL_WATCH_S
        if seconds <= _SHORT_WATCH_S:
            settings = replace(settings, metrics_interval_s=min(settings.metrics_interval_s, _RUN_SCRAPE_S))
        with collecting(replace(settings, retention_s=max(settings.retention_s, seconds + 60))) as collector:
            with suppress(KeyboardInterrupt), options.progress("seconds", seconds) as advance:
                deadline = time.monotonic() + seconds
                while (step_s := min(deadline - time.monotonic(), 0.2)) > 0:
                    time.sleep(step_s)
                    advance(step_s)
                    _refuse_unknown_names(collector.store)
            collector.evaluate(collector.store.now(), final=True)
        yield Opened.whole(collector.store)

    @contextmanager
    def glance(self, options: Options) -> Iterator[Opened]:
        yield Opened.whole(watch_briefly(self._settings_for_one_look(options), options.watch_s))

    def read_during(self, options: Options, command: list[str]) -> tuple[Opened, int]:
        """Also returns the command's exit status. Its arguments may hold keys, and are not kept."""
        settings, name = self._settings_for_one_look(options), Path(command[0]).name
        settings = replace(
            settings,
            retention_s=max(settings.retention_s, settings.minute_retention_s),
            metrics_interval_s=min(settings.metrics_interval_s, _RUN_SCRAPE_S),
        )
        with collecting(settings) as collector:
            store, deadline = collector.store, time.monotonic() + settings.timeout_s + _RUN_SCRAPE_S
            # Counters show only what happens after their first reading, so wait for that.
            while time.monotonic() < deadline and not (collector.settled() and _is_scraped(store)):
                time.sleep(0.05)
            add_note(store, f"{name} began", store.now())
            status = _run(command)
            add_note(store, f"{name} ended with status {status}", store.now())
            with suppress(KeyboardInterrupt):
                time.sleep(_COUNTED_WITHIN_S + _RUN_SCRAPE_S)
            collector.evaluate(store.now(), final=True)
        return Opened.whole(store), status

    def _settings_for_one_look(self, options: Options) -> Settings:
        if options.asked:
            raise InputError(
                "--from and --to need a past, such as a log, a recording or a snapshot. To watch "
                "servers, use --for."
            )
        return replace(options.settings(self.targets), record=None)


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
