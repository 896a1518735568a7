"""Reads all that the log files of one server say."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import tzinfo
from math import inf

from sglscope.collectors.logs.evidence import EvidenceReader, LogEvidence, warned_calls
from sglscope.collectors.logs.files import CUT_SHORT, Progress, chunks
from sglscope.collectors.logs.requests import RequestReader
from sglscope.collectors.logs.summary import Summary
from sglscope.collectors.logs.tails import explain
from sglscope.common.errors import InputError
from sglscope.model.messages import message
from sglscope.model.requests import Requests
from sglscope.sglang.logs import lifecycle
from sglscope.sglang.logs.extractors import Call, ServerRelease, call_extractors
from sglscope.sglang.logs.forms import BulkReader
from sglscope.sglang.logs.reader import LogReader, unwrap

_BULK_BYTES = 1_500_000  # In smaller pieces, the calls of NumPy would cost more than their work.
_BULK_REQUESTS = 5000
_HEAD_BYTES = 65_536  # Two files that agree for so long, or to the end of one, are copies of one log.
_KILLED = re.compile(rb"(?:^|\d )Killed(?: +\S*(?:python|sglang).*)?$")  # The shell writes it, with no time.


def latest_plausible_time() -> float:
    """A later one is a garbled digit, and would stretch every chart."""
    return time.time() + 366 * 86_400


@dataclass
class _Content:
    """How much of one log has been read, from whichever of its copies."""

    head: bytes
    size: int = 0


class ServerLog:
    """All that the files of one server say."""

    def __init__(
        self,
        routes: Collection[str],
        zone: tzinfo | None,
        summary: Summary,
        on_calls: Callable[[list[Call]], None],
        on_requests: Callable[[Requests], None],
        client_header: str | None,
    ) -> None:
        self.bulk, self.summary = BulkReader(zone, routes), summary
        self.records: defaultdict[str, list[lifecycle.Record]] = defaultdict(list)  # By writer.
        self._on_requests = on_requests
        self._request_reader = RequestReader(client_header, zone, is_past=True)
        self.release: str | None = None
        self.damaged_files = 0
        self._contents: list[_Content] = []
        self.last_time = -inf  # Of any line, since a server that hangs goes on answering polls.
        self._extractors, self._zone = (*lifecycle.EXTRACTORS, *call_extractors(routes)), zone
        self._on_calls, self._routes, self.evidence = on_calls, routes, LogEvidence()

    def read(self, path: str, span: tuple[float, float], on_progress: Progress) -> None:
        """Only the batches and answers within `span` are kept."""
        reader, life = LogReader(self._extractors, self._zone), lifecycle.Lifecycle()
        held, last_line, latest = list[bytes](), b"", latest_plausible_time()
        evidence = EvidenceReader(self.evidence, self._routes, self._zone)

        content: _Content | None = None
        position = 0

        def take(block: bytes) -> None:
            nonlocal last_line, content, position
            content = content or self._content_beginning(block[:_HEAD_BYTES])
            repeated, position = max(0, content.size - position), position + len(block)
            block, content.size = block[repeated:], max(content.size, position)
            last_line = block[-4096:].rstrip().rpartition(b"\n")[2] or last_line
            block = self._request_reader.without_records(block)
            if (written := self._last_time_in(block)) < latest:
                self.last_time = max(self.last_time, min(written, span[1] - 0.001))
            rows, rest = self.bulk.read(block)
            records = reader.records(rest)
            for limits in (each for each in records if isinstance(each, lifecycle.Limits)):
                self.summary.batches.chunk_tokens = limits.chunk_tokens
            self.summary.add([each.within(*span) for each in rows])
            evidence.read(block)
            calls = evidence.with_fallbacks([each for each in records if isinstance(each, Call)])
            self._on_calls(calls + warned_calls(records))
            self.release = next((r.version for r in records if isinstance(r, ServerRelease)), self.release)
            for record in life.add(records):
                if isinstance(record, lifecycle.RequestLine):
                    self._request_reader.add(record.time, record.writer, record.record)
                else:
                    self.records[record.writer].append(record)
            self._keep_requests(span, _BULK_REQUESTS)

        try:
            for chunk in chunks(path, on_progress):
                for block in reader.buffer.feed(chunk):
                    held.append(block)
                    if sum(map(len, held)) >= _BULK_BYTES:
                        take(b"".join(held))
                        held.clear()
        except CUT_SHORT as error:
            reader.buffer.damage = str(error)
        except (OSError, InputError) as error:
            raise InputError(str(explain(path, error))) from error
        take(b"".join([*held, reader.buffer.finish()]))
        for crash in life.finish():
            self.records[crash.writer].append(crash)
        if _KILLED.search(last_line) and -inf < self.last_time < span[1] - 1:
            killed = lifecycle.Occurrence(self.last_time, "", None, "crash", message("crash-killed"))
            self.records[""].append(killed)
        self.bulk.garbled_lines += reader.buffer.overlong_lines
        self.damaged_files += reader.buffer.damage is not None

    def finish(self, span: tuple[float, float]) -> None:
        """Call it after the last file, since a request can begin in one file and end in the next."""
        self._request_reader.give_up_before()
        self._keep_requests(span)
        self.bulk.garbled_lines += self._request_reader.garbled

    def _content_beginning(self, head: bytes) -> _Content:
        known = (each for each in self._contents if each.head.startswith(head) or head.startswith(each.head))
        if (content := next(known, None)) is None:
            self._contents.append(content := _Content(head))
        content.head = max(content.head, head, key=len)
        return content

    def _keep_requests(self, span: tuple[float, float], at_least: int = 0) -> None:
        if ended := self._request_reader.take(at_least):
            self._on_requests(ended.where((ended["time"] >= span[0]) & (ended["time"] < span[1])))

    def _last_time_in(self, block: bytes) -> float:
        if (at := block.rfind(b"[20")) < 0:
            return -inf
        raw = block[block.rfind(b"\n", 0, at) + 1 :].partition(b"\n")[0]
        return max((line.time for line in unwrap(raw, self._zone) if line.time), default=-inf)
