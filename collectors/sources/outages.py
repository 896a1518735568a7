"""Marks each outage of a target in the history, and says each cause once in the log."""

import logging

from sglscope.collectors.series.records import Event
from sglscope.collectors.series.store import Store

log = logging.getLogger(__name__)

REPEAT_AFTER_S = 300.0  # a target that fails every other poll must not fill the log
MAX_CAUSES = 8  # of one outage, and of those that were logged lately


class Outages:
    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self._marked: set[str] = set()  # the causes of the present outage
        self._logged: set[str] = set()
        self._logged_at: dict[str, float] = {}

    def note(self, now: float, cause: str) -> None:
        if cause not in self._marked and len(self._marked) < MAX_CAUSES:
            self._marked.add(cause)
            self._store.add_event(Event(now, self._target, "gap", cause))
        if cause in self._marked - self._logged and self._may_log(now, cause):
            self._logged.add(cause)
            self._logged_at[cause] = now
            log.warning("%s: %s", self._target, cause)

    def end(self, now: float) -> None:
        if self._marked:
            self._store.add_event(Event(now, self._target, "recovery", "Answers again"))
        if self._logged:
            log.info("%s answers again", self._target)
        self._marked.clear()
        self._logged.clear()

    def _may_log(self, now: float, cause: str) -> bool:
        self._logged_at = {said: at for said, at in self._logged_at.items() if now - at < REPEAT_AFTER_S}
        return cause not in self._logged_at and len(self._logged_at) < MAX_CAUSES
