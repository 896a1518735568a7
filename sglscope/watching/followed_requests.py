"""Writes the requests in a server's followed logs to the store."""

import threading
from collections import deque
from math import inf, isnan, nan

import numpy as np

from sglscope.collectors.logs.requests import RequestReader
from sglscope.common import clock, limits
from sglscope.config.settings import Settings
from sglscope.model.requests import Requests
from sglscope.sglang.logs.lifecycle import Record, RequestLine, Start
from sglscope.storage.memory import Store

_MOST_UNWRITTEN, _LOG_DELAY_S = 5000, 3


class FollowedRequests:
    """The requests of one target. Each of its logs has a thread that calls `add`."""

    def __init__(self, store: Store, target: str, settings: Settings, logs: int) -> None:
        # An export repeats a log's requests without their clients, so the log's have to come first.
        self._waits_for_logs = logs > 1
        self._store, self._target, self._lock = store, target, threading.Lock()
        self._reader = RequestReader(settings.client_header, settings.log_zone, is_past=False)
        self._has_records = False
        self._exported: deque[RequestLine] = deque(maxlen=limits.REQUESTS)

    def add(self, record: Record) -> None:
        with self._lock:
            if isinstance(record, Start):
                self._reader.give_up_before(record.time)
            elif isinstance(record, RequestLine):
                self._has_records = True
                if isnan(record.time) and self._waits_for_logs:
                    self._exported.append(record)
                    return
                self._reader.add(record.time, "", record.record)
                self._write_ended(_MOST_UNWRITTEN)

    def write(self, now: float, caught_up: bool, final: bool = False) -> None:
        """With `final`, no more records will come."""
        if self._has_records:
            with self._lock:
                while (
                    (caught_up or final)
                    and self._exported
                    and (final or self._is_due(self._exported[0], now))
                ):
                    if record := self._exported.popleft().record:
                        self._reader.add(nan, "", record)
                self._reader.give_up_before(inf if final else -inf)
                # In the old part of a log, a request that seems long overdue may end on the next line.
                earliest_now = now + min(0, clock.system_ahead_s())
                still_open = self._reader.still_open(earliest_now) if caught_up else Requests.of()
                self._write_ended()
                self._store.request_log.put_open(self._target, self._as_stored(still_open))

    @staticmethod
    def _is_due(line: RequestLine, now: float) -> bool:
        figures = line.record.out.meta_info if line.record and line.record.out else None
        return (
            not figures
            or (figures.request_received_ts or 0) + (figures.e2e_latency or 0) < now - _LOG_DELAY_S
        )

    def _write_ended(self, at_least: int = 0) -> None:
        if ended := self._reader.take(at_least):
            self._store.add_requests(self._as_stored(ended))

    def _as_stored(self, requests: Requests) -> Requests:
        requests = requests.replace(target=np.full(len(requests), self._target, object))
        if ahead_s := clock.system_ahead_s():
            # A server on this machine follows the step of the system clock, and one elsewhere does not.
            late_s = requests.ends - self._store.now()
            is_stepped = np.abs(late_s - ahead_s) < np.abs(late_s)
            return Requests.joined([requests.replace(time=requests["time"] - ahead_s * is_stepped)])
        return requests
