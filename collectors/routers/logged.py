"""Writes a router that is known from a past log."""

from sglscope.collectors.routers.writer import RouterWriter
from sglscope.model.catalog import ROUTER
from sglscope.model.sink import Sink
from sglscope.sglang.logs.routers import RouterLine, RouterLog


class LoggedRouter:
    """Give it the lines up to a time, and then call `write`."""

    def __init__(self, store: Sink, name: str, interval_s: float) -> None:
        self._writer, self._log, self._interval_s = RouterWriter(store, name), RouterLog(), interval_s
        self._written_at: float | None = None
        self._is_quiet = True

    def add(self, now: float, line: RouterLine) -> None:
        # The counts of a burst must not be spread over the quiet time before it.
        if self._is_quiet and (self._written_at or 0) < now - self._interval_s:
            self._write(now - self._interval_s)
        self._log.add(line)
        self._is_quiet = False

    def write(self, now: float, is_last: bool = False) -> None:
        if is_last or now - (self._written_at or 0) >= (ROUTER.period_s or 0):
            self._write(now)

    def _write(self, now: float) -> None:
        scrape = self._log.scrape()
        self._writer.reply(now)
        self._writer.scrape(now, scrape)
        self._writer.workers(scrape.workers, scrape.pools)
        self._written_at, self._is_quiet = now, True
