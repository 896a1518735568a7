"""Writes the starts, crashes and errors in a server's followed logs to the store."""

import threading
from math import inf
from operator import attrgetter

from sglscope.model.messages import message
from sglscope.model.records import Event, Run
from sglscope.sglang.logs.lifecycle import Limits, LoggedError, LoggedStack, Mark, Record, Start
from sglscope.sglang.logs.runs import RunTracker
from sglscope.storage.memory import Store

_MOST_HELD, _MOST_REMEMBERED = 20_000, 4096


class FollowedRun:
    """The run of one target. Each of its logs has a thread that calls `add`."""

    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target, self._lock = store, target, threading.Lock()
        self._tracker = RunTracker(target, self._add_event)
        self._held: list[Record] = []  # Several files give them, and the tracker needs them in order.
        self._seen: dict[tuple[type, float, int], None] = {}
        self._launched = -inf
        self._row: Run | None = None

    def add(self, record: Record) -> None:
        if not isinstance(record, Start | Limits | Mark | LoggedError | LoggedStack):
            return
        with self._lock:
            # A copy of the log, as rotation makes, has the same lines under the same numbers.
            if (key := (type(record), record.time, record.place.line)) not in self._seen:
                self._seen[key] = None
                self._held.append(record)
            if len(self._seen) > _MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            if len(self._held) > _MOST_HELD:
                self._track()

    def write(self, now: float) -> None:
        """Call it only once the logs have been read up to the present."""
        with self._lock:
            self._track()
            if (row := self._tracker.row(now)) is not self._row:
                self._store.put_rows(Run, self._target, [row])
                self._row = row

    def _track(self) -> None:
        records, self._held = sorted(self._held, key=attrgetter("time")), []
        for record in records:
            if record.time < self._launched:  # An older file has turned up, which cannot change the present.
                if isinstance(record, Mark) and record.kind == "stop":
                    self._add_event(Event(record.time, self._target, "stop", message("stopped")))
            elif not isinstance(record, Start):
                self._tracker.add(record)
            elif self._tracker.launch(record):
                self._launched = record.time
                self._add_event(Event(record.time, self._target, "start", message("started")))

    def _add_event(self, event: Event) -> None:
        """An earlier run of sglscope may have recorded it already."""
        store, now = self._store, self._store.now()
        is_known = any(
            (each.target, each.kind) == (event.target, event.kind)
            for each in store.events(event.time - 0.001, event.time + 0.001)
        )
        if now - store.minutes_s < event.time < now + 60 and not is_known:
            store.add_event(event)
