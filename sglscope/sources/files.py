"""Opens logs, a snapshot or a recording."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sglscope.collectors.logs.files import by_server, record_files
from sglscope.common.errors import InputError
from sglscope.common.times import Range
from sglscope.sources.callers import CallerAudit, audit_logs
from sglscope.sources.source import Opened, Options, Source
from sglscope.storage.formats import DamageError
from sglscope.storage.history import History
from sglscope.storage.memory import Store
from sglscope.storage.recording.folder import MANIFEST_NAME, read_manifest
from sglscope.storage.recording.history import Recording
from sglscope.storage.snapshot.embedding import extract, is_page
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.backtest import add_custom
from sglscope.watching.past_logs import open_logs


def files_source(paths: Sequence[str]) -> Source:
    if not (archives := [path for path in paths if _is_archive(Path(path).expanduser())]):
        return Logs(paths)
    if len(paths) > 1:
        raise InputError(f"{archives[0]} is a snapshot or a folder, and has to be given alone.")
    return Archive(archives[0])


@dataclass(frozen=True)
class Archive(Source):
    """A snapshot or a recording. It opens whole, with the findings of its time."""

    path: str
    noun = "a snapshot or a recording"

    @contextmanager
    def follow(self, options: Options) -> Iterator[Opened]:
        settings = options.settings(None)
        with _without_garbage_collection():
            add_custom(history := open_history(self.path), settings)
        yield Opened(history, options.asked.within(history))


@dataclass(frozen=True)
class Logs(Source):
    """Servers' logs, which are judged as they are read. Each argument is `[NAME=]PATH`."""

    arguments: Sequence[str]
    noun = "a log"

    @contextmanager
    def follow(self, options: Options) -> Iterator[Opened]:
        """A log is read up to the end of the range, in steps as fine as the range allows."""
        settings, asked = options.settings(None), options.asked
        can_read_again = self._size() is not None

        def read(start: float | None = None, end: float | None = None) -> History:
            with options.progress("bytes", self._size()) as advance, _without_garbage_collection():
                return open_logs(self.arguments, settings, start, end, advance)

        if asked and (fixed := asked.fixed()):
            try:
                span = asked.within(history := read(*fixed))
            except InputError:
                if not can_read_again:
                    raise
                span = asked.within(history := read())  # Only the whole log can tell what it covers.
        else:
            span = asked.within(history := read())
            if asked and can_read_again:
                with suppress(InputError):  # The range may lie in a silence, which the first reading shows.
                    finer = read(
                        None if asked.start is None else span.start, None if asked.end is None else span.end
                    )
                    history, span = finer, Range(*span).within(finer)
        yield Opened(history, span)

    def callers(self, options: Options) -> CallerAudit:
        with options.progress("bytes", self._size()) as advance:
            return audit_logs(self.arguments, options.settings(None), options.asked, advance)

    def _size(self) -> int | None:
        """None if one of the logs is a pipe."""
        paths = [path for paths in by_server(self.arguments).values() for path in paths]
        are_files = all(path != "-" and Path(path).is_file() for path in paths)
        return sum(map(os.path.getsize, paths)) if are_files else None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading makes millions of objects and hardly a cycle, and collections would add a tenth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_archive(path: Path) -> bool:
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
