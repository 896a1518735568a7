"""Writes the routers that a Prometheus scrapes, and finds the servers behind each."""

from math import inf

from sglscope.collectors.failures import PollError, unreadable
from sglscope.collectors.routers.writer import RouterWriter
from sglscope.common.errors import DecodeError
from sglscope.model.catalog import LOADS
from sglscope.model.deployments import ROUTER_LABEL
from sglscope.model.messages import message
from sglscope.model.records import METRICS_SOURCE, Routing, TargetInfo
from sglscope.model.targets import same_place
from sglscope.sglang.router_metrics import decode_router_series
from sglscope.storage.history import validity_s
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.scraped import ServerScrape


class ScrapedRouter:
    """Writes what Prometheus had of one router."""

    def __init__(self, store: Store, name: str, labels: dict[str, str]) -> None:
        self._store, self._name, self._writer = store, name, RouterWriter(store, name)
        self.seen_at = -inf
        store.put_target(TargetInfo(name, "", labels, source=METRICS_SOURCE, kind="router"))

    def write(self, now: float, reading: ServerScrape) -> None:
        at = min(now, reading.scraped_at or -inf)
        if at > self.seen_at and (reading.up is False or reading.series):
            self.seen_at = at
            try:
                self._write_scrape(at, reading)
            except PollError as error:
                self._writer.failure(at, error)
                self._writer.scrape_failure(at, error.detail)
        elif now - self.seen_at > validity_s(self._store, LOADS):
            self._writer.depart(now, message("no-longer-scraped"))

    def _write_scrape(self, at: float, reading: ServerScrape) -> None:
        if reading.up is False:
            raise PollError("unreachable", message("scrape-failed"))
        try:
            scrape = decode_router_series(reading.series)
        except DecodeError as error:
            raise unreadable(METRICS_SOURCE, error) from None
        self._writer.reply(at)
        self._writer.scrape(at, scrape)
        self._writer.workers(scrape.workers, scrape.pools)


def link_to_routers(store: Store) -> None:
    """Label each server with the router that lists its address, and each further router with the first."""
    if not (routings := store.table(Routing)):
        return
    owners: dict[str, str] = {}
    for row in routings:
        firsts = {owners.setdefault(same_place(url), row.target) for url in row.workers} - {row.target}
        _label(store, store.target(row.target), min(firsts, default=None))
    servers = store.targets()
    linked = {owners.get(same_place(info.url)) or info.labels.get(ROUTER_LABEL) for info in servers}
    # A router may know its workers by other addresses than Prometheus does.
    alone = set(owners.values()) - linked
    for info in servers:
        _label(store, info, owners.get(same_place(info.url)) or (min(alone) if len(alone) == 1 else None))


def _label(store: Store, info: TargetInfo, router: str | None) -> None:
    if router and ROUTER_LABEL not in info.labels:
        store.update_target(info.name, labels={**info.labels, ROUTER_LABEL: router})
