"""Reads one file or pipe as it grows, and counts each call once even if rotation shows it again."""

import errno
import os
import re
import select
import stat
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from io import FileIO
from pathlib import Path

from sglscope.collectors.logs.evidence import EvidenceReader, LogEvidence, warned_calls
from sglscope.collectors.logs.files import STDIN, began, modified, name_of
from sglscope.common.errors import InputError
from sglscope.common.files import is_packed, unpacked
from sglscope.model.messages import Message, message
from sglscope.sglang.logs.errors import ErrorReader
from sglscope.sglang.logs.extractors import Call, LogDecoder
from sglscope.sglang.logs.lifecycle import BATCHES, EXTRACTORS, OnRecord, Record
from sglscope.sglang.logs.reader import Extractor
from sglscope.sglang.logs.routers import ROUTER_LINES

MAX_REMEMBERED_LOGS = 4096
CHUNK_BYTES = 1024 * 1024

# Without this suffix, server.log, server.log.2.gz and server-20260105.log have the same name.
_ROTATION_SUFFIX = re.compile(r"(?:\.|[-_]\d{4}-?\d\d-?\d\d).*")
_OVERLAP_BYTES = 256
_CODES = {errno.ENOENT: "log-missing", errno.EISDIR: "log-directory", errno.EACCES: "log-denied"}


@dataclass
class _KnownLog:
    path: str
    delivered: int = 0
    spans_time: bool = False


class KnownLogs:
    """Remembers how many calls of each log have been delivered.

    A log is known by its first access line, because every run of SGLang begins with the same warnings.
    """

    def __init__(
        self,
        routes: Iterable[str],
        zone: tzinfo | None,
        evidence: LogEvidence,
        on_record: OnRecord | None = None,
    ) -> None:
        """`on_record` gets each start, error and request, and gets it again if a copy of a log repeats it."""
        self.routes, self.zone, self.evidence, self.on_record = tuple(routes), zone, evidence, on_record
        self.saw_access_line = False
        self._logs: dict[tuple[Path, str, int], _KnownLog] = {}

    def recognise(self, path: str, first_line: str) -> _KnownLog:
        real = Path(os.path.realpath(path))
        key = (real.parent, _ROTATION_SUFFIX.sub("", real.name), hash(first_line))
        log = self._logs.pop(key, None)
        # If all of the known log is from one second, a new log under its name can begin with the same line.
        if log is None or (log.path == path and not log.spans_time):
            log = _KnownLog(path)
        self._logs[key] = log
        if len(self._logs) > MAX_REMEMBERED_LOGS:
            del self._logs[next(iter(self._logs))]
        return log


class _Unseen:
    """Passes on those of a file's calls that no copy of the file has delivered."""

    def __init__(self, log: _KnownLog) -> None:
        self.log, self._decoded = log, 0

    def of(self, calls: list[Call]) -> list[Call]:
        repeated = self.log.delivered - self._decoded
        self._decoded += len(calls)
        self.log.delivered = max(self.log.delivered, self._decoded)
        return calls[repeated:]


class NewCallDecoder(LogDecoder):
    """A decoder that adds SGLang's warnings to the calls, and leaves out what a copy of the log has given."""

    def __init__(self, path: str, known_logs: KnownLogs) -> None:
        self._evidence = EvidenceReader(known_logs.evidence, known_logs.routes, known_logs.zone)
        extractors: tuple[Extractor, ...] = ()
        errors = None
        if known_logs.on_record:
            extractors, errors = (
                (*EXTRACTORS, BATCHES, ROUTER_LINES),
                ErrorReader(known_logs.zone, partial(modified, path)),
            )
        zone, file = known_logs.zone, name_of(path)
        super().__init__(known_logs.routes, zone, extractors, self._evidence.read, errors, file)
        self._path, self._known_logs = path, known_logs
        self._calls: _Unseen | None = None
        self._warnings: _Unseen | None = None  # They may be in a file that has no access line.

    def _take(self, records: list[object]) -> list[Call]:
        known = self._known_logs
        if on_record := known.on_record:
            for record in records:
                if isinstance(record, Record):
                    on_record(record)
        calls, warnings = self._evidence.with_fallbacks(super()._take(records)), warned_calls(records)
        if warnings:
            self._warnings = self._warnings or _Unseen(known.recognise(self._path, repr(warnings[0])))
            warnings = self._warnings.of(warnings)
        if self.first_access_line is not None:
            known.saw_access_line = True
            self._calls = self._calls or _Unseen(known.recognise(self._path, self.first_access_line))
            calls = self._calls.of(calls)
        for unseen in filter(None, (self._calls, self._warnings)):
            unseen.log.spans_time |= self.first_time != self.last_time
        return calls + warnings


def explain(path: str, error: OSError | InputError) -> Message:
    """Why a log cannot be read, and what to do about it."""
    if isinstance(error, OSError) and error.errno in _CODES:
        return _about(path, _CODES[error.errno])
    return _about(path, "log-unreadable", reason=getattr(error, "strerror", None) or str(error))


def _about(path: str, code: str, **values: str) -> Message:
    return message(code, path=name_of(path), **values)


class Tail(ABC):
    """An open log that may still grow."""

    def __init__(self, path: str, file: FileIO, known_logs: KnownLogs) -> None:
        self.problem: Message | None = None
        self.file = file
        self.decoder = NewCallDecoder(path, known_logs)
        self.last_input = time.monotonic()
        self._path, self._known_logs = path, known_logs

    def began(self) -> float:
        """When the log begins, for reading the oldest first."""
        return time.time()

    @abstractmethod
    def look(self) -> None:
        """Find out whether there is more for `read`."""

    def read(self) -> Iterator[list[Call]]:
        """The calls that are new, in lists of bounded length, some of them empty."""
        try:
            yield from self._read()
        except (OSError, InputError) as error:
            self.problem = explain(self._path, error)

    def finish(self) -> list[Call]:
        """End this log. Whatever comes next is the start of another."""
        decoder, self.decoder = self.decoder, NewCallDecoder(self._path, self._known_logs)
        return decoder.finish()

    @abstractmethod
    def _read(self) -> Iterator[list[Call]]: ...

    def _decode(self, chunk: bytes) -> Iterator[list[Call]]:
        self.last_input = time.monotonic()
        yield from self.decoder.batches(chunk)
        self.problem = _about(self._path, "log-overlong") if self.decoder.buffer.overlong_lines else None


class FileTail(Tail):
    """Follows a regular file, and starts again when it is truncated."""

    def __init__(self, path: str, file: FileIO, known_logs: KnownLogs) -> None:
        super().__init__(path, file, known_logs)
        self._size = os.fstat(file.fileno()).st_size
        self._offset = 0
        self._overlap = b""
        self._packed_size = 0  # The size at which a compressed file was last unpacked.

    def began(self) -> float:
        return began(self._path, self._known_logs.zone)

    def look(self) -> None:
        with suppress(OSError):  # `read` will meet the same error, and report it.
            self._size = os.fstat(self.file.fileno()).st_size

    def _from_start(self) -> Iterator[bytes]:
        with open(self.file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield from unpacked(file)

    def _read(self) -> Iterator[list[Call]]:
        return self._read_packed() if is_packed(os.pread(self.file.fileno(), 8, 0)) else self._read_plain()

    def _read_packed(self) -> Iterator[list[Call]]:
        """A file that is still being compressed is unpacked again when it has grown."""
        if self._size == self._packed_size:
            return
        self._packed_size, position = self._size, 0
        for chunk in self._from_start():
            new, position = chunk[max(0, self._offset - position) :], position + len(chunk)
            self._offset = max(self._offset, position)
            yield from self._decode(new)
        yield self.decoder.flush()

    def _read_plain(self) -> Iterator[list[Call]]:
        grew = False
        while True:
            # Reading the last bytes again exposes a truncation even if the file has since regrown.
            known = len(self._overlap)
            wanted = min(CHUNK_BYTES, max(self._size - self._offset, 0))
            data = os.pread(self.file.fileno(), known + wanted, self._offset - known)
            if not data.startswith(self._overlap):
                self._offset, self._overlap = 0, b""
                yield self.finish()
            elif len(data) > known:
                grew = True
                self._offset += len(data) - known
                self._overlap = data[-_OVERLAP_BYTES:]
                yield from self._decode(data[known:])
            else:
                break
        if grew:
            yield self.decoder.flush()


class PipeTail(Tail):
    """Follows standard input or a named pipe."""

    has_writer = True
    """False after the end of input. Waiting on such a pipe would return at once, and so spin."""

    def look(self) -> None:
        self.has_writer = True  # A named pipe may have a new writer.

    def _read(self) -> Iterator[list[Call]]:
        if not wait_for_input([self], 0):
            return
        if chunk := self.file.read(CHUNK_BYTES):
            yield from self._decode(chunk)
        elif chunk is not None:  # None means that another reader took the input first.
            self.has_writer = False
            if self._path == STDIN or self._path.startswith("/dev/"):
                self.problem = self.problem or _about(self._path, "log-ended")
            yield self.finish()


def open_tail(path: str, known_logs: KnownLogs) -> Tail:
    if path == STDIN:
        return PipeTail(path, FileIO(os.dup(sys.stdin.fileno())), known_logs)
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    return (FileTail if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else PipeTail)(path, file, known_logs)


def wait_for_input(pipes: Iterable[PipeTail], timeout: float) -> list[PipeTail]:
    """The pipes that can be read, as soon as there is one, or none after `timeout` seconds."""
    waiting = {pipe.file.fileno(): pipe for pipe in pipes if pipe.has_writer}
    poll = select.poll()
    for descriptor in waiting:
        poll.register(descriptor, select.POLLIN)
    return [waiting[descriptor] for descriptor, _ in poll.poll(timeout * 1000)]
