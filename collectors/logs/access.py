"""Gives out the calls in a log, and sums up its other records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import tzinfo

from sglscope.collectors.logs import extractors
from sglscope.collectors.logs.extractors import Call as Call
from sglscope.collectors.logs.reader import LogReader


class LogDecoder:
    """Decodes the calls in one log, chunk by chunk. Its methods follow those of LogReader."""

    def __init__(self, routes: Iterable[str], zone: tzinfo | None = None) -> None:
        self.warnings: Counter[str] = Counter()
        """SGLang's deprecation warnings by route. Each stands beside an access line, so none is a call."""
        self.release: str | None = None
        self.first_access_line: str | None = None
        """With its time and its client's port, this tells a copy of a log from another log."""
        self.first_time: float | None = None
        self.last_time: float | None = None
        self._span: list[float] = []
        self._closing_time: float | None = None
        self._reader = LogReader(extractors.extractors(routes), zone)

    @property
    def saw_access_line(self) -> bool:
        return self.first_access_line is not None

    @property
    def damage(self) -> str | None:
        return self._reader.buffer.damage

    @property
    def overlong_lines(self) -> int:
        return self._reader.buffer.overlong_lines

    def feed(self, chunk: bytes) -> list[Call]:
        return [call for batch in self.batches(chunk) for call in batch]

    def batches(self, chunk: bytes) -> Iterator[list[Call]]:
        return map(self._take, self._reader.feed(chunk))

    def flush(self) -> list[Call]:
        return self._take(self._reader.flush(extractors.extract_request))

    def finish(self) -> list[Call]:
        return self._take(self._reader.finish())

    def _take(self, records: list[object]) -> list[Call]:
        calls, times = [], list[float | None](self._span)
        for record in records:
            if isinstance(record, Call):
                calls.append(record)
                times.append(record.time)  # The logs of several pods, joined, are not in order of time.
            elif isinstance(record, extractors.RouteWarning):
                self.warnings[record.route] += 1
            elif isinstance(record, extractors.ServerRelease):
                self.release = record.version
            elif isinstance(record, extractors.Request):
                self._closing_time = record.time
                if self.first_access_line is None:
                    self.first_access_line = record.text
                    times.append(record.time)
        known = [time for time in times if time is not None]
        self._span = [min(known), max(known)] if known else []
        ends = [time for time in (*self._span, self._closing_time) if time is not None]
        self.first_time, self.last_time = min(ends, default=None), max(ends, default=None)
        return calls
