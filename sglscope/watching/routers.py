"""Passes what is read from one router, and from its log, to its writer."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from sglscope.collectors.discovery.look_ups import RouterLookUp, not_inherited
from sglscope.collectors.failures import PollError
from sglscope.collectors.logs.follower import LogFollower
from sglscope.collectors.routers.writer import RouterWriter
from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.messages import Message, message
from sglscope.model.records import Routed, TargetInfo
from sglscope.model.targets import Target, is_log_template
from sglscope.sglang.logs.lifecycle import Mark, Record, Start
from sglscope.sglang.logs.routers import RouterLine, RouterLog
from sglscope.sglang.router import Worker
from sglscope.sglang.router_metrics import RouterScrape
from sglscope.storage.memory import Store


class WatchedRouter:
    """Joins a router's list of workers, which shows no circuit breakers, with its metrics or else its log."""

    def __init__(self, target: Target, settings: Settings, store: Store) -> None:
        self.target, self._store, self._look_up = target, store, RouterLookUp(target)
        self._writer = RouterWriter(store, target.name)
        self._workers: Sequence[Worker] | None = None
        self._open_breakers: set[str] = set()
        self._log, self._lock, self._since = RouterLog(), threading.Lock(), store.now()
        self._is_counted_by_log = self._has_server_lines = self._has_router_lines = False
        self.logs = [
            LogFollower(log, (), lambda *_: None, settings.log_zone, self._on_log_record)
            for log in target.logs
            if not is_log_template(log)
        ]
        store.put_target(TargetInfo(target.name, target.url, dict(target.labels), kind="router"))

    @property
    def listed_urls(self) -> Collection[str] | None:
        return None if self._workers is None else [worker.url for worker in self._workers]

    def on_listing(self, now: float, listing: Sequence[Worker] | PollError) -> None:
        if isinstance(listing, PollError):
            self._writer.failure(now, listing)
        else:
            self._workers = listing
            self._writer.reply(now)
            self._write_workers()

    def on_readiness(self, is_ready: bool | None) -> None:
        self._writer.readiness(is_ready)

    def on_scrape(self, now: float, scrape: RouterScrape) -> None:
        self._count(now, scrape, by_log=False)

    def on_scrape_failure(self, now: float, detail: Message) -> None:
        with self._lock:
            logged = self._log.scrape() if self._log.has_responses else None
        if logged and not self._store.target(self.target.name).failed_polls:
            self._count(now, logged, by_log=True)
        else:
            self._open_breakers = set()
            self._writer.scrape_failure(now, detail)

    def depart(self, now: float) -> None:
        self._writer.depart(now, message("departed"))

    def close(self) -> None:
        for log in self.logs:
            log.close()

    def _count(self, now: float, scrape: RouterScrape, by_log: bool) -> None:
        if by_log != self._is_counted_by_log:  # The counters of one have nothing to do with the other's.
            self._is_counted_by_log = by_log
            self._writer.forget_counters()
        self._open_breakers = {url for url, state in scrape.workers.items() if state == "breaker-open"}
        self._writer.scrape(now, scrape)
        self._write_workers()

    def _write_workers(self) -> None:
        states: dict[str, Routed] = {}
        for worker in self._workers or ():
            url = worker.url
            with suppress(InputError):
                url = self._look_up.target_of(worker).url
            is_cut_off = worker.state == "routed" and worker.url in self._open_breakers
            states[url] = "breaker-open" if is_cut_off else worker.state
        self._writer.workers(states, Counter(worker.role or "" for worker in self._workers or ()))

    def _on_log_record(self, record: Record) -> None:
        # A followed log is read from its start, and its past must not count as one burst.
        if isinstance(record, RouterLine) and record.time >= self._since - 1:
            with self._lock:
                self._log.add(record)
        self._has_server_lines |= isinstance(record, Start | Mark)
        self._has_router_lines |= isinstance(record, RouterLine)
        is_of_server = self._has_server_lines and not self._has_router_lines
        self._store.set_problem(
            f"log of {self.target.name}", not_inherited(self.target) if is_of_server else None
        )
