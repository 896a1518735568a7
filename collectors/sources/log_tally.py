"""Counts each logged call once, though rotation shows the same log again as a copy or compressed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path

from sglscope.collectors.protocol.access_log import Call, LogDecoder

MAX_REMEMBERED_LOGS = 4096

_ROTATION_SUFFIX = re.compile(r"(?:\.|[-_]\d{4}-?\d\d-?\d\d).*")


@dataclass
class KnownLog:
    path: str
    delivered: int = 0
    spans_time: bool = False


class Tally:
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

    def __init__(self, path: str, tally: Tally) -> None:
        self.decoder = tally.decoder()
        self._path = path
        self._tally = tally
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
            self._log = self._tally.recognise(self._path, self.decoder.first_access_line)
        if (first_time := self.decoder.first_time) is not None:
            self._tally.first_time = min(first_time, self._tally.first_time or first_time)
            self._log.spans_time |= first_time != self.decoder.last_time
        repeated = self._log.delivered - self._decoded
        self._decoded += len(calls)
        self._log.delivered = max(self._log.delivered, self._decoded)
        return calls[repeated:]


def _unrotated(path: str) -> Path:
    """The same for server.log, server.log.2.gz and server-20260105.log."""
    real = Path(os.path.realpath(path))
    return real.parent / _ROTATION_SUFFIX.sub("", real.name)
