"""Polls each target over HTTP. Its three routes are read side by side, so that none can delay another."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import msgspec

from sglscope.collectors.discovery.routers import get_worker_list
from sglscope.collectors.failures import PollError, StatusError, unreadable
from sglscope.collectors.http import Connection
from sglscope.collectors.loads.listeners import Layout, ListenerReader, plan_layout
from sglscope.collectors.loads.reader import LoadReader
from sglscope.collectors.pauses import PauseProbe
from sglscope.common import clock, limits
from sglscope.common.errors import DecodeError
from sglscope.model.messages import Message, message
from sglscope.model.targets import PollSettings, Target, metrics_source
from sglscope.sglang.loads import (
    LEGACY_ROUTE,
    MODELS_ROUTE,
    PING_ROUTE,
    READY_ROUTE,
    Loads,
    may_be_one_listener,
)
from sglscope.sglang.metrics import Scrape, decode_metrics
from sglscope.sglang.router import WORKER_LISTS, decode_workers
from sglscope.sglang.series import METRICS_ROUTE
from sglscope.sglang.server_info import (
    INFO_ROUTE,
    LEGACY_INFO_ROUTE,
    ServerInfo,
    decode_server_info,
)

T = TypeVar("T")

# This marks our calls of legacy routes in the server's log, so that they are not taken for a client's.
_SGLSCOPE_QUERY = "?source=sglscope"
_SLOW_TIMEOUT_S = 10.0
_FIRST_INFO_WAIT_S = 0.5
_LONGEST_BACK_OFF_S = 120.0
_LONE_SCRAPE_EVERY_S = 5.0  # A scrape costs a server far more than a poll does.
_NO_SERIES_FOR_S = 30.0


class PollListener(Protocol):
    """Receives everything that a Poller reads, and each of its failures."""

    def on_loads(self, now: float, loads: Loads) -> bool:
        """Returns whether the reply came from a new process."""

    def on_poll_failure(self, now: float, error: PollError) -> None: ...
    def on_poll_timed(self, now: float, up: bool, duration_s: float, lateness_s: float) -> None: ...
    def on_server_info(self, info: ServerInfo) -> None: ...
    def on_server_info_failure(self, detail: Message) -> None: ...
    def on_scrape(self, now: float, scrape: Scrape) -> None: ...
    def on_lone_scrape(self, now: float, scrape: Scrape) -> None:
        """The server has no load route, so the scrape has to stand for a poll too."""

    def on_scrape_failure(self, now: float, detail: Message) -> None: ...
    def on_legacy_poll(self, route: str, count: int) -> None: ...
    def on_router(self) -> None: ...
    def on_follower(self, now: float) -> None: ...


class Poller:
    """Polls one target's loads, settings and metrics."""

    def __init__(
        self, target: Target, settings: PollSettings, listener: PollListener, is_listed: Callable[[str], bool]
    ) -> None:
        """`is_listed` tells whether a URL is a target of its own."""
        self._target, self._settings, self._listener, self._is_listed = target, settings, listener, is_listed
        self._resources = AsyncExitStack()
        self._connection = self._connect(target)
        source = metrics_source(target)
        self._metrics_connection = self._connect(source) if source else self._connection
        self._metrics_place = message("elsewhere", url=source.url) if source else None
        self._is_router = self._is_follower = False
        self._has_only_metrics = False
        self._no_series_until = 0.0
        self._info: ServerInfo | None = None
        self._identified = asyncio.Event()  # It is set once nothing need wait for /server_info.
        self._layout: Layout | None = None  # Only the Rust front end has one.
        self._rank_connections = {target.url: self._connection}
        self._rank_reader = ListenerReader(self._connect_to_rank, settings.timeout_s)
        self._reader = LoadReader(self._get_quickly, target.legacy_on_error)
        self._pauses = PauseProbe(partial(self._get, READY_ROUTE, limits.MIB, settings.timeout_s))
        self._answering = asyncio.Event()
        self._info_wanted = asyncio.Event()
        self._info_wanted.set()

    async def run(self, phase: float) -> None:
        """Poll until cancelled. `phase`, from 0 to 1, spreads a fleet's polls over the interval."""
        async with self._resources, aclosing(self._rank_reader):
            await asyncio.sleep(phase * min(self._settings.interval_s, 1))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._poll_loads())
                tasks.create_task(self._fetch_server_info())
                tasks.create_task(self._scrape_metrics(phase))
                tasks.create_task(self._pauses.run())

    def _connect(self, target: Target) -> Connection:
        connection = Connection(target)
        self._resources.push_async_callback(connection.close)
        return connection

    def _connect_to_rank(self, url: str) -> Connection:
        if url not in self._rank_connections:
            self._rank_connections[url] = self._connect(replace(self._target, url=url))
        return self._rank_connections[url]

    async def _poll_loads(self) -> None:
        interval, due = self._settings.interval_s, time.monotonic()
        while True:
            sent = time.monotonic()
            up = await self._poll_once()
            done = time.monotonic()
            self._listener.on_poll_timed(clock.now(), up, done - sent, max(0.0, sent - due))
            every = interval
            if up and self._has_only_metrics:
                every = max(interval, min(self._settings.metrics_interval_s, _LONE_SCRAPE_EVERY_S))
            due += every * (1 + max(0, (done - due) // every))  # a slow reply skips polls
            await asyncio.sleep(due - done)

    async def _poll_once(self) -> bool:
        try:
            loads = await self._read_loads_or_scrape()
        except PollError as error:
            self._is_follower &= error.detail.code == "not-sglang"
            if self._is_follower:
                self._listener.on_follower(clock.now())
                return True
            if self._has_only_metrics:
                self._listener.on_scrape_failure(clock.now(), error.detail)
            if self._is_router:
                self._listener.on_router()
                await asyncio.Event().wait()  # until cancelled: its workers take its place
            self._listener.on_poll_failure(clock.now(), error)
            if error.state == "unreachable":
                self._info_wanted.set()  # what comes back may be another process
            # A server whose /v1/loads is broken still has settings and metrics to show.
            if error.status == 500 and not self._has_only_metrics:
                self._answering.set()
            elif error.state != "timeout":
                self._answering.clear()
            return False
        self._has_only_metrics = isinstance(loads, Scrape)
        if isinstance(loads, Scrape):
            self._answering.clear()
            self._info_wanted.set()
            self._listener.on_lone_scrape(clock.now(), loads)
            return True
        if self._info and self._info.settings.get("enable_metrics") is False:
            self._pauses.follow(loads)
            if self._pauses.is_paused:
                loads = msgspec.structs.replace(loads, remark=message("not-ready"))
        if self._listener.on_loads(clock.now(), loads):
            self._info_wanted.set()
        self._answering.set()
        return True

    async def _read_loads_or_scrape(self) -> Loads | Scrape:
        """A worker under NVIDIA Dynamo has /metrics and no other route."""
        try:
            return await self._read_loads()
        except PollError as error:
            if (
                error.detail.code != "not-sglang"
                or self._is_follower
                or time.monotonic() < self._no_series_until
            ):
                raise
            no_route = error
        if not self._has_only_metrics and await self._looks_like_follower():
            self._is_follower = True
            raise no_route
        try:
            decode = partial(decode_metrics, routes=self._settings.routes, with_loads=True)
            if (
                scrape := await self._get_slowly(METRICS_ROUTE, limits.METRICS_BYTES, decode)
            ).reporting_ranks:
                return scrape
        except PollError as error:
            if error.state != "bad-reply" or self._has_only_metrics:
                raise
        self._no_series_until = time.monotonic() + _NO_SERIES_FOR_S
        raise no_route

    async def _looks_like_follower(self) -> bool:
        """A later node of a server has /ping, but unlike any server it lists no models."""
        statuses = []
        for route in (PING_ROUTE, MODELS_ROUTE):
            try:
                body = await self._get(route, limits.MIB, self._settings.timeout_s)
            except PollError as error:
                statuses.append(error.status)
            else:
                statuses.append(None if body else 200)
        return statuses == [200, 404]

    async def _read_loads(self) -> Loads:
        if self._layout is None:
            loads = await self._reader.read()
            if self._identified.is_set() or not may_be_one_listener(loads):
                self._identified.set()
                return loads
            self._answering.set()
            await self._wait_for_first_info()
            if self._layout is None:
                return loads
        if self._info and self._plan_layout(self._info) != self._layout:  # Targets have come or gone.
            self._adopt(self._info)
        return await self._rank_reader.read(self._layout, self._target.url)

    async def _wait_for_first_info(self) -> None:
        """Only /server_info tells which rank a Rust listener serves, so it gets one short head start."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_INFO_WAIT_S):
                await self._identified.wait()
        self._identified.set()

    def _plan_layout(self, info: ServerInfo) -> Layout | None:
        return plan_layout(self._target, info.node, self._is_listed) if info.node else None

    def _adopt(self, info: ServerInfo) -> None:
        self._info, self._layout = info, self._plan_layout(info)
        self._reader.version = info.version
        self._listener.on_server_info(
            replace(info, served=tuple(self._layout.urls)) if self._layout else info
        )

    async def _fetch_server_info(self) -> None:
        back_off = 1.0
        while True:
            await self._info_wanted.wait()
            await self._answering.wait()
            self._info_wanted.clear()
            try:
                self._adopt(await self._read_server_info())
                self._identified.set()
                back_off = 1.0
            except PollError as error:
                self._listener.on_server_info_failure(error.detail)
                self._identified.set()
                self._info_wanted.set()
                await asyncio.sleep(back_off)
                back_off = min(back_off * 2, _LONGEST_BACK_OFF_S)

    async def _read_server_info(self) -> ServerInfo:
        try:
            return await self._get_slowly(INFO_ROUTE, limits.SERVER_INFO_BYTES, decode_server_info)
        except StatusError as error:
            if error.status != 404:
                raise
        return await self._get_slowly(LEGACY_INFO_ROUTE, limits.SERVER_INFO_BYTES, decode_server_info)

    async def _scrape_metrics(self, phase: float) -> None:
        pause = self._settings.metrics_interval_s * (1 - phase / 2)  # the first round is bunched; spread it
        while True:
            await self._answering.wait()
            await self._wait_for_first_info()
            if detail := self._why_no_metrics() or await self._scrape_once():
                self._listener.on_scrape_failure(clock.now(), detail)
            await asyncio.sleep(pause)
            pause = self._settings.metrics_interval_s

    def _why_no_metrics(self) -> Message | None:
        if self._layout and self._layout.metrics_reader:
            return message("metrics-of-other-target", url=self._layout.metrics_reader)
        if self._layout and not self._layout.metrics_url and not self._metrics_place:
            return message("metrics-on-first-listener")
        return None

    async def _scrape_once(self) -> Message | None:
        """Returns why it failed, if it did."""
        try:
            scrape = await self._get_slowly(METRICS_ROUTE, limits.METRICS_BYTES, self._decode_metrics)
        except PollError as error:
            if error.status == 404:
                return message("metrics-off")
            return self._metrics_place.followed_by(error.detail) if self._metrics_place else error.detail
        self._listener.on_scrape(clock.now(), scrape)
        return None

    def _connection_for(self, route: str) -> Connection:
        if route != METRICS_ROUTE:
            return self._connection
        if self._layout and self._layout.metrics_url and not self._metrics_place:
            return self._connect_to_rank(self._layout.metrics_url)
        return self._metrics_connection

    def _decode_metrics(self, body: bytes) -> Scrape:
        return decode_metrics(body, self._settings.routes)

    async def _get_quickly(self, route: str, max_bytes: int) -> bytes:
        if route not in WORKER_LISTS:  # Those are asked for only where /v1/loads is missing.
            return await self._get(route, max_bytes, self._settings.timeout_s)
        body = await get_worker_list(self._target, route, self._settings.timeout_s, known_router=False)
        with suppress(DecodeError):
            decode_workers(route, body)
            self._is_router = True
        return body

    async def _get_slowly(self, route: str, max_bytes: int, decode: Callable[[bytes], T]) -> T:
        body = await self._get(route, max_bytes, max(_SLOW_TIMEOUT_S, self._settings.timeout_s))
        try:
            return await asyncio.to_thread(decode, body)
        except DecodeError as error:
            raise unreadable(route, error) from None

    async def _get(self, route: str, max_bytes: int, timeout_s: float) -> bytes:
        if route not in (LEGACY_ROUTE, LEGACY_INFO_ROUTE):
            return await self._connection_for(route).get(route, timeout_s=timeout_s, max_bytes=max_bytes)
        # Count the call before sending it, or a scrape could report it as another client's.
        self._listener.on_legacy_poll(route, 1)
        try:
            return await self._connection.get(
                route, timeout_s=timeout_s, max_bytes=max_bytes, query=_SGLSCOPE_QUERY
            )
        except PollError as error:
            if error.state in ("unreachable", "unauthorized"):
                self._listener.on_legacy_poll(route, -1)
            raise
