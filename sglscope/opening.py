"""Opens a snapshot, a recording, logs or a Prometheus as a History."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from sglscope.collectors.logs.files import Progress, by_server, record_files
from sglscope.common.errors import InputError
from sglscope.common.times import Range, Span
from sglscope.config.settings import Settings
from sglscope.diagnosis.rules import describe
from sglscope.storage.formats import DamageError
from sglscope.storage.history import History
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.api import TENANT_VARIABLE, Api, PrometheusError
from sglscope.storage.prometheus.history import NoCollectorError, PrometheusHistory
from sglscope.storage.prometheus.scraped import ANCHORS
from sglscope.storage.recording.folder import MANIFEST_NAME, read_manifest
from sglscope.storage.recording.history import Recording
from sglscope.storage.snapshot.embedding import extract, is_page
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.past_logs import open_logs
from sglscope.watching.scraped import NoServersError, ScrapedFleet
from sglscope.watching.trial import add_own

PROMETHEUS_TOKEN_VARIABLE = "SGLSCOPE_PROMETHEUS_TOKEN"

_LONGEST_PAST_S = 3650 * 86_400
_LEAD_IN_S = 300  # So much is read before a range, to learn what is usual.


def open_files(
    sources: Sequence[str],
    settings: Settings,
    start: float | None = None,
    end: float | None = None,
    on_progress: Progress = lambda _: None,
) -> History:
    """Logs are judged by `settings`, and read from `start` to `end`. Other files open whole, as they are."""
    stored = [source for source in sources if _is_stored(Path(source).expanduser())]
    if not stored:
        return open_logs(sources, settings, start, end, on_progress)
    if len(sources) > 1:
        raise InputError(f"{stored[0]} is a snapshot or a folder, and has to be given alone.")
    add_own(history := open_history(stored[0]), settings)
    return history


def open_range(
    sources: Sequence[str], settings: Settings, asked: Range, on_progress: Progress = lambda _: None
) -> tuple[History, Span]:
    """Open files, and find the range in them. A log is read up to its end, in steps as fine as it allows."""
    paths = log_paths(sources)
    can_read_again = bool(paths) and all(path != "-" and Path(path).is_file() for path in paths)
    if asked and paths and (fixed := asked.fixed()):
        try:
            history = open_files(sources, settings, *fixed, on_progress)
            return history, asked.within(history)
        except InputError:
            # Only the whole log can tell what it covers, which the error has to say.
            if not can_read_again:
                raise
        history = open_files(sources, settings, on_progress=on_progress)
        return history, asked.within(history)
    history = open_files(sources, settings, on_progress=on_progress)
    span = asked.within(history)
    if asked and can_read_again:
        with suppress(InputError):  # The range may lie in a silence, which the first reading shows as such.
            end = None if asked.end is None else span.end
            finer = open_files(
                sources, settings, None if asked.start is None else span.start, end, on_progress
            )
            return finer, Range(*span).within(finer)
    return history, span


def log_paths(sources: Sequence[str]) -> list[str]:
    logs = [source for source in sources if not _is_stored(Path(source).expanduser())]
    return [path for paths in by_server(logs).values() for path in paths]


def _is_stored(path: Path) -> bool:
    """Whether it is meant to be a file of sglscope's own, and so not a log."""
    with suppress(OSError):
        if record_files(str(path)) and not (path / MANIFEST_NAME).exists():
            return False
        is_named_so = path.name == MANIFEST_NAME or {".html", ".htm", ".parquet"} & set(path.suffixes[-2:])
        return bool(is_named_so) or path.is_dir() or (path.is_file() and is_page(path))
    return False


def open_history(path: Path | str) -> Store | Recording:
    """A snapshot's HTML file or a recording's folder. Anything else raises InputError."""
    path = Path(path).expanduser()
    try:
        if path.is_dir():
            return _open_recording(path)
        if path.name == MANIFEST_NAME or path.suffix == ".parquet":
            raise InputError(
                f"{path} is not a snapshot. If it is part of a recording, give the whole folder."
            )
        return unpack(extract(path), path.name)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _open_recording(folder: Path) -> Recording:
    try:
        manifest = read_manifest(folder)
    except DamageError as error:
        raise InputError(
            f"{folder} is damaged: {error}. Recording into it again writes a new {MANIFEST_NAME}."
        ) from None
    if manifest is None:
        raise InputError(
            f"{folder} is not a recording: it has no {MANIFEST_NAME}. For the logs in it, give "
            f"{folder / '*.log'}."
        )
    recording = Recording(folder, manifest)
    if not recording.targets():
        raise InputError(" ".join([f"{folder} holds no recorded target.", *recording.origin.problems]))
    return recording


@contextmanager
def open_prometheus_range(
    url: str, settings: Settings, asked: Range, **options: Any
) -> Iterator[tuple[History, Span]]:
    """Open a Prometheus, and find the range in it. Times such as `02:10` are the latest up to now."""
    now = time.time()
    first, last = asked.around(Span(now - _LONGEST_PAST_S, now))
    start, end = None if asked.start is None else first, None if asked.end is None else last
    token, read_from = os.environ.get(PROMETHEUS_TOKEN_VARIABLE), start and start - _LEAD_IN_S
    with open_prometheus(url, token=token, start=read_from, end=end, settings=settings, **options) as history:
        yield history, Range(start, end, asked.zone).within(history)


def open_prometheus(
    url: str,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    labels: Mapping[str, str] | None = None,
    tenant: str | None = None,
    start: float | None = None,
    end: float | None = None,
    settings: Settings | None = None,
) -> AbstractContextManager[History]:
    """`labels` narrows it to series that have them, where one Prometheus holds several fleets.

    `tenant` is Mimir's, and defaults to SGLSCOPE_PROMETHEUS_TENANT.

    A Prometheus without sglscope's series is read for SGLang's own. Those are judged here, by `settings`,
    from `start` (by default an hour back) to `end` (by default for as long as it stays open).
    """
    api = Api(url, token, ca_file, labels or {}, tenant or os.environ.get(TENANT_VARIABLE))
    try:
        with suppress(NoCollectorError):
            return PrometheusHistory(api, describe)
        return ScrapedFleet(api, start, end, settings or Settings())
    except NoServersError as when:
        api.close()
        chosen = ", ".join(f"{name}={value}" for name, value in (labels or {}).items())
        raise InputError(
            f"Prometheus at {api.url} has no series of sglscope's, and no {' or '.join(ANCHORS)} {when}"
            f"{chosen and f' with {chosen}'}. Have it scrape SGLang, started with --enable-metrics, "
            "or `sglscope collect`."
        ) from None
    except PrometheusError as error:
        api.close()
        raise InputError(str(error)) from None
