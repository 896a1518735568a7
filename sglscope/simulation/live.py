"""A fleet on real sockets and the real clock. All of it runs on one event loop."""

import asyncio
import contextlib
import resource
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

import zmq

from sglscope.simulation.address import HISTORY_FILE, log_path
from sglscope.simulation.exchange import write_exchanges
from sglscope.simulation.fleet import Fleet
from sglscope.simulation.listener import Listener
from sglscope.simulation.offline import Monitor
from sglscope.simulation.spec import FleetSpec

HISTORY_OVERRUN_S = 60.0
"""The history goes on into live time, so that it still ends at the present for a slow reader."""
DESCRIPTORS_PER_RANK = 12


class LiveFleet:
    def __init__(self, spec: FleetSpec, context: zmq.Context[zmq.Socket[bytes]], history: BinaryIO) -> None:
        self._origin = time.monotonic() - spec.history_s
        self.fleet = Fleet(spec, epoch=time.time() - spec.history_s)
        self.listeners = {server.name: Listener(server, context, self.clock) for server in self.fleet.servers}
        self._history = history
        self._monitor = Monitor(self.fleet)
        self._history_ends_at = -1.0
        self._next_poll_at = 0.0

    def clock(self) -> float:
        return time.monotonic() - self._origin

    def live_through_history(self) -> None:
        """Run from the start of the history until the model has caught up with the clock."""
        write_exchanges(self._history, self._monitor.introductions())
        while self._next_poll_at < self.clock():
            self.fleet.advance(self._next_poll_at)
            # KV events carry token ids: a large fleet's past would take gigabytes.
            if not self.fleet.spec.is_large:
                write_exchanges(self._history, self.fleet.publish())
            write_exchanges(self._history, self._monitor.poll())
            self._next_poll_at += self._monitor.step_s
        self._next_poll_at = self.fleet.now + 1
        self._history_ends_at = self.clock() + HISTORY_OVERRUN_S

    async def tick(self) -> None:
        """Bring the model up to the present, and the sockets up to the model."""
        self.fleet.advance(self.clock())
        recording = self.fleet.now < self._history_ends_at
        for server in self.fleet.servers:
            batches = list(server.publish())
            for batch in batches:
                self.listeners[server.name].kv_sockets[batch.rank].publish(batch.seq, batch.body or b"")
            if recording:
                write_exchanges(self._history, batches)
        if recording and self.fleet.now >= self._next_poll_at:
            write_exchanges(self._history, self._monitor.poll())
            self._next_poll_at = self.fleet.now // 1 + 1
        for server in self.fleet.servers:
            if not server.is_up:
                await self.listeners[server.name].close()

    async def run_until(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1.0 if self.fleet.spec.is_large else 0.1)
            await self.tick()


@contextlib.asynccontextmanager
async def listening(spec: FleetSpec, directory: Path) -> AsyncIterator[LiveFleet]:
    """A fleet that has lived through its history. Its logs and that history go into `directory`."""
    descriptors = 1024 + DESCRIPTORS_PER_RANK * spec.total_ranks
    _allow_open_files(descriptors)
    async with contextlib.AsyncExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, linger=0)
        context.set(zmq.MAX_SOCKETS, descriptors)
        live = LiveFleet(spec, context, stack.enter_context((directory / HISTORY_FILE).open("wb")))
        for server in live.fleet.servers:
            server.log.open(log_path(directory, server.name))
            stack.callback(server.log.close)
            server.log.say(server.epoch + server.started_at, "The server is fired up and ready to roll!")
            stack.push_async_callback(live.listeners[server.name].close)
            await live.listeners[server.name].open_on_free_ports()
        if spec.history_s:
            live.live_through_history()
        await live.tick()
        yield live


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
