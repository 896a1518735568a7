"""Reads the log files of one server from their first line to their last."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from math import inf

import numpy as np

from sglscope.collectors.logs.evidence import EvidenceReader, LogEvidence, warned_calls
from sglscope.collectors.logs.files import Progress, began, chunks, has_records, modified, name_of
from sglscope.collectors.logs.requests import RequestReader
from sglscope.collectors.logs.summary import Summary
from sglscope.collectors.logs.tails import explain
from sglscope.common.errors import InputError
from sglscope.common.files import DamagedFileError
from sglscope.model.requests import Requests
from sglscope.sglang.logs import lifecycle
from sglscope.sglang.logs.errors import ErrorReader
from sglscope.sglang.logs.extractors import Call, ServerRelease, call_extractors
from sglscope.sglang.logs.forms import BulkReader, Rows
from sglscope.sglang.logs.reader import LineBuffer, LogReader, last_time_in
from sglscope.sglang.logs.routers import ROUTER_LINES, RouterLine, joined, without_router_lines

_BULK_BYTES = 1_500_000  # In smaller pieces, the calls of NumPy would cost more than their work.
_BULK_REQUESTS = 5000
_HEAD_BYTES = 65_536  # Two files that agree for so long, or to the end of one, are copies of one log.
_BACKWARDS_S = 60  # Lines can be a little out of order, since several threads write them.


def latest_plausible_time() -> float:
    """A later time is probably a garbled digit, and would stretch every chart."""
    return time.time() + 366 * 86_400


@dataclass
class _Content:
    """How much of one log has been read, from whichever of its copies."""

    head: bytes
    size: int = 0


class ServerLog:
    """Finds the legacy calls in the files of one server, and the evidence on whether it has seen them all."""

    def __init__(
        self, routes: Collection[str], zone: tzinfo | None, on_calls: Callable[[list[Call]], None]
    ) -> None:
        self.evidence = LogEvidence()
        self.release: str | None = None
        self.garbled_lines = 0
        self._routes, self._zone, self._on_calls = routes, zone, on_calls
        self._contents: list[_Content] = []

    def read(self, paths: Sequence[str], on_progress: Progress) -> None:
        for path in sorted(paths, key=self._order) if len(paths) > 1 else paths:
            self._read_file(path, self._new_blocks(path, on_progress))

    def _order(self, path: str) -> tuple[bool, float]:
        """The oldest file comes first. Request records come last, since a log also tells who sent each."""
        return has_records(path), began(path, self._zone)

    def _read_file(self, path: str, blocks: Iterator[bytes]) -> None:
        reader = LogReader(call_extractors(self._routes), self._zone)
        evidence = EvidenceReader(self.evidence, self._routes, self._zone)
        for block in blocks:
            evidence.read(block)
            self._take_calls(evidence, reader.records(block))

    def _take_calls(self, evidence: EvidenceReader, records: list[object]) -> None:
        calls = evidence.with_fallbacks([each for each in records if isinstance(each, Call)])
        self._on_calls(calls + warned_calls(records))
        self.release = next((r.version for r in records if isinstance(r, ServerRelease)), self.release)

    def _new_blocks(self, path: str, on_progress: Progress) -> Iterator[bytes]:
        """Lines that a copy of this file has given are left empty, so that the others keep their numbers."""
        content, position = None, 0
        for block in self._blocks(path, on_progress):
            content = content or self._content_beginning(block[:_HEAD_BYTES])
            repeated, position = max(0, content.size - position), position + len(block)
            content.size = max(content.size, position)
            yield b"\n" * block.count(b"\n", 0, repeated) + block[repeated:]

    def _blocks(self, path: str, on_progress: Progress) -> Iterator[bytes]:
        buffer, held = LineBuffer(), list[bytes]()
        try:
            for chunk in chunks(path, on_progress):
                for block in buffer.feed(chunk):
                    held.append(block)
                    if sum(map(len, held)) >= _BULK_BYTES:
                        yield b"".join(held)
                        held.clear()
        except DamagedFileError:
            self.evidence.damaged_files += 1
        except (OSError, InputError) as error:
            raise InputError(str(explain(path, error))) from error
        yield b"".join([*held, buffer.finish()])
        self.garbled_lines += buffer.overlong_lines

    def _content_beginning(self, head: bytes) -> _Content:
        known = (each for each in self._contents if each.head.startswith(head) or head.startswith(each.head))
        if (content := next(known, None)) is None:
            self._contents.append(content := _Content(head))
        content.head = max(content.head, head, key=len)
        return content


class FullServerLog(ServerLog):
    """Also reads the batches, answers and requests within `span`, and the server's starts and crashes."""

    def __init__(
        self,
        routes: Collection[str],
        zone: tzinfo | None,
        on_calls: Callable[[list[Call]], None],
        summary: Summary,
        on_requests: Callable[[Requests], None],
        client_header: str | None,
        span: tuple[float, float],
    ) -> None:
        super().__init__(routes, zone, on_calls)
        self.bulk, self.summary = BulkReader(zone, routes), summary
        self.records: defaultdict[str, list[lifecycle.Record]] = defaultdict(list)  # By writer.
        self.last_time = -inf  # Of any line, since a server that hangs goes on answering polls.
        self.future_time: float | None = None  # That of a line which is too far ahead to be believed.
        self.runs_backwards_after: float | None = None
        self.is_dated_by_file = False
        self.router_lines: list[RouterLine] = []
        self._router_reader = LogReader([ROUTER_LINES], zone)
        self._on_requests, self._span = on_requests, span
        self._request_reader = RequestReader(client_header, zone, is_past=True)

    def read(self, paths: Sequence[str], on_progress: Progress) -> None:
        super().read(paths, on_progress)
        self._request_reader.give_up_before()  # Until now, a request could have ended in the next file.
        self._keep_requests()
        self.garbled_lines += self.bulk.garbled_lines + self._request_reader.garbled

    def _read_file(self, path: str, blocks: Iterator[bytes]) -> None:
        extractors = (*lifecycle.EXTRACTORS, *call_extractors(self._routes))
        errors = ErrorReader(self._zone, partial(self._file_time, path))
        reader = LogReader(extractors, self._zone, None, errors, name_of(path))
        evidence, latest = EvidenceReader(self.evidence, self._routes, self._zone), latest_plausible_time()
        last_batches: dict[float, float] = {}
        for block in blocks:
            block = self._request_reader.without_records(block)
            if ROUTER_LINES.pattern in block:
                self._keep_router_lines(self._router_reader.records(block))
                block = without_router_lines(block)
            rows, rest, shapes = self.bulk.read(block)
            ends = [each.columns["time"][-1] for each in rows if len(each.columns["time"])]
            for written in filter(None, [last_time_in(rest, len(rest), self._zone), *map(float, ends)]):
                if written < latest:
                    self.last_time = max(self.last_time, written)
                else:
                    self.future_time = written
            records = reader.records(rest)
            self.summary.batches.configure(records)
            self._check_order(rows, last_batches)
            self.summary.add([each.within(*self._span) for each in rows])
            evidence.read(block, shapes)
            self._take_calls(evidence, records)
            self._keep_records(records)
            self._keep_requests(_BULK_REQUESTS)
        self._keep_records(reader.end())

    def _file_time(self, path: str) -> float:
        self.is_dated_by_file = True
        return modified(path) // 1

    def _keep_records(self, records: list[object]) -> None:
        for record in records:
            if isinstance(record, lifecycle.RequestLine):
                self._request_reader.add(record.time, record.writer, record.record)
            elif isinstance(record, lifecycle.Record):
                self.records[record.writer].append(record)

    def _keep_router_lines(self, records: list[object]) -> None:
        start, end = self._span
        lines = (each for each in records if isinstance(each, RouterLine))
        self.router_lines += joined(
            each for each in lines if each.time < end and (each.time >= start or not each.status)
        )

    def _check_order(self, rows: list[Rows], last_batches: dict[float, float]) -> None:
        """`last_batches` has the time of each process's last batch in the earlier blocks of this file."""
        if not (batches := [columns for kind, columns in rows if kind != "answer"]):
            return
        before = {"process": list(last_batches), "time": list(last_batches.values())}
        before["place"] = [-1.0] * len(last_batches)
        process, times, place = (np.concatenate([before[n], *(each[n] for each in batches)]) for n in before)
        order = np.lexsort([place, process])
        process, times = process[order], times[order]
        is_last = np.diff(process, append=inf) > 0
        if len(jumps := np.flatnonzero((np.diff(times, append=inf) < -_BACKWARDS_S) & ~is_last)):
            self.runs_backwards_after = self.runs_backwards_after or float(times[jumps[0]])
        last_batches.update(zip(process[is_last].tolist(), times[is_last].tolist(), strict=True))

    def _keep_requests(self, at_least: int = 0) -> None:
        start, end = self._span
        if ended := self._request_reader.take(at_least):
            self._on_requests(ended.where((ended["time"] >= start) & (ended["time"] < end)))
