"""Runs a simulated fleet in a thread, so that a test can stop, restart and freeze its servers."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self, TypeVar

from sglscope.simulation.live import LiveFleet, ServerAddress, listening, router_url
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.server import Server
from sglscope.simulation.workload import Workload

T = TypeVar("T")


class FleetThread:
    """A fleet that any thread may control. Each method has taken effect by the time it returns."""

    def __init__(self, spec: FleetSpec) -> None:
        with contextlib.ExitStack() as stack:
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sglscope-fleet-")))
            executor = stack.enter_context(ThreadPoolExecutor(1, "simulated-fleet"))
            ready: Future[None] = Future()
            self._serving = executor.submit(asyncio.run, self._serve(spec, ready))
            stack.callback(self._serving.result)
            wait([ready, self._serving], return_when="FIRST_COMPLETED")
            if self._serving.done():
                self._serving.result()
            stack.callback(self._ask_to_stop)
            self._resources = stack.pop_all()
        self.servers = [
            ServerAddress.of(server.name, server.ports.http, self._directory)
            for server in self._live.fleet.servers
        ]
        self.router_url = router_url(self._live.router_port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def freeze(self, server: str, rank: int) -> None:
        """Hang a scheduler."""
        self._change(server, lambda model: model.ranks[rank].freeze())

    def thaw(self, server: str, rank: int) -> None:
        def thaw(model: Server) -> None:
            model.ranks[rank].thaw(model.now)
            self._live.listeners[server].retry_blocked()

        self._change(server, thaw)

    def stop(self, server: str) -> None:
        self._change(server, Server.stop)

    def start(self, server: str, release: str | None = None) -> None:
        """Start a server afresh on its old ports. One that is running is stopped first."""

        async def start() -> None:
            model = self._live.fleet.server(server)
            await self._live.listeners[server].reopen()
            model.boot(release or model.version, self._live.clock())
            await self._live.tick()

        self.stop(server)
        self._run(start())

    def idle(self) -> None:
        """Stop the traffic for good and end every request."""

        def idle(model: Server) -> None:
            model.switch(Workload(requests_per_s=0))
            for rank in model.ranks:
                rank.drain()

        for server in self.servers:
            self._change(server.name, idle)

    def resident_tokens(self, server: str, rank: int) -> int:
        return self._change(server, lambda model: model.ranks[rank].pool.cache.resident_tokens)

    def _change(self, server: str, change: Callable[[Server], T]) -> T:
        async def between_ticks() -> T:
            await self._live.tick()
            result = change(self._live.fleet.server(server))
            await self._live.tick()
            return result

        return self._run(between_ticks())

    def _run(self, coroutine: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=30)

    def _ask_to_stop(self) -> None:
        if not self._serving.done():
            self._loop.call_soon_threadsafe(self._stop.set)

    async def _serve(self, spec: FleetSpec, ready: Future[None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        async with listening(spec, self._directory) as live:
            self._live: LiveFleet = live
            ready.set_result(None)
            await live.run_until(self._stop)
