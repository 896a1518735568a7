"""One open file or pipe, read as it grows, without ever blocking."""

import errno
import os
import select
import stat
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sglscope.collectors.errors import InputError
from sglscope.collectors.protocol.access_log import Call
from sglscope.collectors.sources.log_tally import Reading, Tally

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
    def __init__(self, path: str, descriptor: int, tally: Tally) -> None:
        self.problem: str | None = None
        self.descriptor = descriptor
        opened = os.fstat(descriptor)
        self.identity = (opened.st_dev, opened.st_ino)
        self._path = path
        self._tally = tally
        self._reading = Reading(path, tally)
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
        reading, self._reading = self._reading, Reading(self._path, self._tally)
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
    def __init__(self, path: str, descriptor: int, tally: Tally) -> None:
        super().__init__(path, descriptor, tally)
        self._size = os.fstat(descriptor).st_size
        self._offset = 0
        self._overlap = b""

    def began(self) -> float:
        """When the log begins, if its start tells; compressing a file can make an old one look new."""
        decoder = self._tally.decoder()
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


def open_tail(path: str, tally: Tally) -> Tail:
    if path == STDIN:
        return PipeTail(path, os.dup(sys.stdin.fileno()), tally)
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode):
        os.close(descriptor)
        raise IsADirectoryError(errno.EISDIR, path)
    return (FileTail if stat.S_ISREG(mode) else PipeTail)(path, descriptor, tally)


def wait_for_input(pipes: Iterable[PipeTail], timeout: float) -> list[PipeTail]:
    """The pipes that can be read, as soon as there is one, or none after `timeout` seconds."""
    waiting = {pipe.descriptor: pipe for pipe in pipes if pipe.has_writer}
    poll = select.poll()
    for descriptor in waiting:
        poll.register(descriptor, select.POLLIN)
    return [waiting[descriptor] for descriptor, _ in poll.poll(timeout * 1000)]
