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
from pathlib import Path

from sglscope.collectors.logs.access import Call, LogDecoder
from sglscope.common.errors import InputError

MAX_REMEMBERED_LOGS = 4096

_ROTATION_SUFFIX = re.compile(r"(?:\.|[-_]\d{4}-?\d\d-?\d\d).*")


@dataclass
class KnownLog:
    path: str
    delivered: int = 0
    spans_time: bool = False


class KnownLogs:
    """What has been delivered of each log that one follower has met.

    A log is known by its first access line. Its first bytes would not do: every run of SGLang begins
    with the same warnings.
    """

    def __init__(self, routes: tuple[str, ...], zone: tzinfo | None) -> None:
        self.saw_access_line = False
        self.first_time: float | None = None
        self._routes = routes
        self._zone = zone
        self._logs: dict[tuple[Path, int], KnownLog] = {}

    def decoder(self) -> LogDecoder:
        return LogDecoder(self._routes, self._zone)

    def recognise(self, path: str, first_access_line: bytes) -> KnownLog:
        self.saw_access_line = True
        key = (_unrotated(path), hash(first_access_line))
        log = self._logs.pop(key, None)
        # A successor under the same name can begin alike, unless the clock has moved on since.
        if log is None or (log.path == path and not log.spans_time):
            log = KnownLog(path)
        self._logs[key] = log
        if len(self._logs) > MAX_REMEMBERED_LOGS:
            del self._logs[next(iter(self._logs))]
        return log


class Reading:
    """One pass over a log from its start, which leaves out the calls that another pass has delivered."""

    def __init__(self, path: str, known_logs: KnownLogs) -> None:
        self.decoder = known_logs.decoder()
        self._path = path
        self._known_logs = known_logs
        self._log: KnownLog | None = None
        self._decoded = 0

    def feed(self, chunk: bytes) -> Iterator[list[Call]]:
        return map(self._new, self.decoder.batches(chunk))

    def flush(self) -> list[Call]:
        return self._new(self.decoder.flush())

    def finish(self) -> list[Call]:
        return self._new(self.decoder.finish())

    def _new(self, calls: list[Call]) -> list[Call]:
        if self.decoder.first_access_line is None:
            return calls
        if self._log is None:
            self._log = self._known_logs.recognise(self._path, self.decoder.first_access_line)
        if (first_time := self.decoder.first_time) is not None:
            self._known_logs.first_time = min(first_time, self._known_logs.first_time or first_time)
            self._log.spans_time |= first_time != self.decoder.last_time
        repeated = self._log.delivered - self._decoded
        self._decoded += len(calls)
        self._log.delivered = max(self._log.delivered, self._decoded)
        return calls[repeated:]


def _unrotated(path: str) -> Path:
    """The same for server.log, server.log.2.gz and server-20260105.log."""
    real = Path(os.path.realpath(path))
    return real.parent / _ROTATION_SUFFIX.sub("", real.name)


STDIN = "-"
CHUNK_BYTES = 1024 * 1024

_OVERLAP_BYTES = 256
_ENDED = "it has ended, so new calls go unseen. Pipe in a command that goes on, such as `kubectl logs -f`"
_OVERLONG = "a line in it is too long, and was skipped. The rest is read"
_CAUSES = {
    errno.ENOENT: "there is no such file. Check the path",
    errno.EISDIR: "it is a directory. Name the files in it, or give a glob such as '*.log'",
    errno.EACCES: "permission is denied. Run as a user who may read it, or pipe it in and give - as the log",
}


def explain(path: str, error: OSError | InputError) -> str:
    """Why a log cannot be read, and what to do about it."""
    cause = _CAUSES.get(error.errno or 0, error.strerror or error) if isinstance(error, OSError) else error
    return f"Cannot read {'standard input' if path == STDIN else path}: {cause}."


class Tail(ABC):
    def __init__(self, path: str, descriptor: int, known_logs: KnownLogs) -> None:
        self.problem: str | None = None
        self.descriptor = descriptor
        opened = os.fstat(descriptor)
        self.identity = (opened.st_dev, opened.st_ino)
        self._path = path
        self._known_logs = known_logs
        self._reading = Reading(path, known_logs)
        self._unreadable = False
        self._last_input = time.monotonic()

    @property
    def last_time(self) -> float | None:
        return self._reading.decoder.last_time

    def silent_for(self) -> float:
        return time.monotonic() - self._last_input

    @abstractmethod
    def look(self) -> None:
        """Find out whether there is more for `read`."""

    def read(self) -> Iterator[list[Call]]:
        """The calls that are new, in lists of bounded length, some of them empty."""
        try:
            yield from self._read()
        except OSError as error:
            self.problem = explain(self._path, error)

    def finish(self) -> list[Call]:
        """End this log. Whatever comes next is the start of another."""
        reading, self._reading = self._reading, Reading(self._path, self._known_logs)
        self._unreadable = False
        return reading.finish()

    def close(self) -> None:
        os.close(self.descriptor)

    @abstractmethod
    def _read(self) -> Iterator[list[Call]]: ...

    def _decode(self, chunk: bytes) -> Iterator[list[Call]]:
        self._last_input = time.monotonic()
        if self._unreadable:
            return
        try:
            yield from self._reading.feed(chunk)
        except InputError as error:
            self.problem, self._unreadable = explain(self._path, error), True
        else:
            decoder = self._reading.decoder
            damage = decoder.damage or (_OVERLONG if decoder.overlong_lines else None)
            self.problem = explain(self._path, InputError(damage)) if damage else None


class FileTail(Tail):
    def __init__(self, path: str, descriptor: int, known_logs: KnownLogs) -> None:
        super().__init__(path, descriptor, known_logs)
        self._size = os.fstat(descriptor).st_size
        self._offset = 0
        self._overlap = b""

    def began(self) -> float:
        """When the log begins, if its start tells; compressing a file can make an old one look new."""
        decoder = self._known_logs.decoder()
        with suppress(InputError, OSError):
            for _ in decoder.batches(os.pread(self.descriptor, CHUNK_BYTES, 0)):
                if decoder.saw_access_line:
                    break
        return decoder.first_time or os.fstat(self.descriptor).st_mtime

    def look(self) -> None:
        with suppress(OSError):  # `read` will meet the same error, and report it
            self._size = os.fstat(self.descriptor).st_size

    def _read(self) -> Iterator[list[Call]]:
        grew = False
        while True:
            # Reading the last bytes again exposes a truncation even if the file has since regrown.
            known = len(self._overlap)
            wanted = min(CHUNK_BYTES, max(self._size - self._offset, 0))
            data = os.pread(self.descriptor, known + wanted, self._offset - known)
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
            yield self._reading.flush()


class PipeTail(Tail):
    has_writer = True
    """False after the end of input, when waiting on the pipe would return at once, for ever."""

    def look(self) -> None:
        self.has_writer = True  # a named pipe may have found another

    def _read(self) -> Iterator[list[Call]]:
        if not wait_for_input([self], 0):
            return
        try:
            chunk = os.read(self.descriptor, CHUNK_BYTES)
        except BlockingIOError:
            return
        if chunk:
            yield from self._decode(chunk)
            return
        self.has_writer = False
        if self._path == STDIN or self._path.startswith("/dev/"):
            self.problem = self.problem or explain(self._path, InputError(_ENDED))
        yield self.finish()


def open_tail(path: str, known_logs: KnownLogs) -> Tail:
    if path == STDIN:
        return PipeTail(path, os.dup(sys.stdin.fileno()), known_logs)
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode):
        os.close(descriptor)
        raise IsADirectoryError(errno.EISDIR, path)
    return (FileTail if stat.S_ISREG(mode) else PipeTail)(path, descriptor, known_logs)


def wait_for_input(pipes: Iterable[PipeTail], timeout: float) -> list[PipeTail]:
    """The pipes that can be read, as soon as there is one, or none after `timeout` seconds."""
    waiting = {pipe.descriptor: pipe for pipe in pipes if pipe.has_writer}
    poll = select.poll()
    for descriptor in waiting:
        poll.register(descriptor, select.POLLIN)
    return [waiting[descriptor] for descriptor, _ in poll.poll(timeout * 1000)]
