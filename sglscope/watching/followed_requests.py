"""Writes the requests in a server's followed logs to the store."""

import threading
from math import inf

import numpy as np

from sglscope.collectors.logs.lifecycle import Record, RequestLine, Start
from sglscope.collectors.logs.requests import RequestReader
from sglscope.config.settings import Settings
from sglscope.model.requests import Requests
from sglscope.storage.memory import Store

_MOST_UNWRITTEN = 5000


class FollowedRequests:
    """The requests of one target. Each of its logs has a thread that calls `add`."""

    def __init__(self, store: Store, target: str, settings: Settings) -> None:
        self._store, self._target, self._lock = store, target, threading.Lock()
        self._reader = RequestReader(settings.client_header, settings.log_zone, is_past=False)
        self._has_records = False

    def add(self, record: Record) -> None:
        with self._lock:
            if isinstance(record, Start):
                self._reader.give_up_before(record.time)
            elif isinstance(record, RequestLine):
                self._has_records = True
                self._reader.add(record.time, "", record.record)
                self._write_ended(_MOST_UNWRITTEN)

    def write(self, now: float, final: bool = False) -> None:
        """With `final`, no more records will come."""
        if self._has_records:
            with self._lock:
                self._reader.give_up_before(inf if final else -inf)
                still_open = self._reader.still_open(now)
                self._write_ended()
                self._store.request_log.put_open(self._target, self._named(still_open))

    def _write_ended(self, at_least: int = 0) -> None:
        if ended := self._reader.take(at_least):
            self._store.add_requests(self._named(ended))

    def _named(self, requests: Requests) -> Requests:
        return requests.replace(target=np.full(len(requests), self._target, object))
