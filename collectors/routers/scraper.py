"""Reads a router's readiness and its `/metrics`, which it serves on a port of their own."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from typing import Protocol
from urllib.parse import urlsplit

from sglscope.collectors.failures import PollError, unreadable
from sglscope.collectors.http import Connection
from sglscope.common import clock, limits
from sglscope.common.errors import DecodeError
from sglscope.model.messages import Message, message
from sglscope.model.targets import PollSettings, Target, metrics_source
from sglscope.sglang.router import READINESS_ROUTE
from sglscope.sglang.router_metrics import DEFAULT_METRICS_PORT, RouterScrape, decode_router_metrics
from sglscope.sglang.series import METRICS_ROUTE

_SEARCH_EVERY_S = 60


class RouterListener(Protocol):
    """Receives what a RouterScraper reads."""

    @property
    def listed_urls(self) -> Collection[str] | None:
        """The router's workers as it spells them, or None until it has listed them."""

    def on_readiness(self, is_ready: bool | None) -> None: ...
    def on_scrape(self, now: float, scrape: RouterScrape) -> None: ...
    def on_scrape_failure(self, now: float, detail: Message) -> None: ...


def likely_metrics_ports(router_port: int) -> list[int]:
    """The default of both routers, and the port that people choose when two of them share a host."""
    return [DEFAULT_METRICS_PORT, router_port + 1]


class RouterScraper:
    """Scrapes one router. Unless it is told where the metrics are, it looks for them on the router's host."""

    def __init__(self, router: Target, settings: PollSettings, listener: RouterListener) -> None:
        self._router, self._settings, self._listener = router, settings, listener
        self._source = metrics_source(router)
        self._search_due, self._pause_s = 0.0, 1.0

    async def run(self) -> None:
        async with AsyncExitStack() as resources:
            resources.push_async_callback((connection := Connection(self._router)).close)
            while True:
                if self._listener.listed_urls is None:
                    await asyncio.sleep(0.05)
                    continue
                self._listener.on_readiness(await self._is_ready(connection))
                if detail := await (self._scrape(self._source) if self._source else self._search()):
                    self._listener.on_scrape_failure(clock.now(), detail)
                await asyncio.sleep(
                    min(self._settings.metrics_interval_s, self._settings.discovery_interval_s)
                )

    async def _is_ready(self, connection: Connection) -> bool | None:
        try:
            await connection.get(READINESS_ROUTE, timeout_s=self._settings.timeout_s, max_bytes=limits.MIB)
        except PollError as error:
            return False if error.status == 503 else None
        return True

    async def _scrape(self, source: Target) -> Message | None:
        """Returns why it failed, if it did."""
        try:
            scrape = await self._read(source)
        except PollError as error:
            return message("router-metrics-failed", url=source.url).followed_by(error.detail)
        self._listener.on_scrape(clock.now(), scrape)
        return None

    async def _search(self) -> Message | None:
        """A port may belong to another router, so its metrics have to name this one's workers."""
        ports = likely_metrics_ports(urlsplit(self._router.url).port or 80)
        listed = set(self._listener.listed_urls or ())
        if listed and clock.now() >= self._search_due:
            # The list and the metrics are read at different moments, so the first tries come sooner.
            self._search_due, self._pause_s = (
                clock.now() + self._pause_s,
                min(2 * self._pause_s, _SEARCH_EVERY_S),
            )
            for port in ports:
                # It is not yet known who listens there, so nothing of the router's credentials is sent.
                guess = Target("", f"http://{self._router.host}:{port}")
                with suppress(PollError):
                    if (scrape := await self._read(guess)).workers.keys() == listed:
                        self._source = guess
                        self._listener.on_scrape(clock.now(), scrape)
                        return None
        return message("router-metrics-unseen")

    async def _read(self, source: Target) -> RouterScrape:
        connection = Connection(source)
        try:
            timeout_s = self._settings.timeout_s
            body = await connection.get(METRICS_ROUTE, timeout_s=timeout_s, max_bytes=limits.METRICS_BYTES)
            return await asyncio.to_thread(decode_router_metrics, body)
        except DecodeError as error:
            raise unreadable(METRICS_ROUTE, error) from None
        finally:
            await connection.close()
