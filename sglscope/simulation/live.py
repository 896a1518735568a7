"""Serves a fleet on loopback sockets by the real clock. All of it runs on one event loop."""

import asyncio
import contextlib
import errno
import random
import resource
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zmq
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, HTTPServerRequest, ResponseStartLine

from sglscope.simulation.exchange import write_exchanges
from sglscope.simulation.fleet import Fleet, Monitor
from sglscope.simulation.routes import Call, answer
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.server import Server
from sglscope.simulation.settings import Ports

HISTORY_FILE = "history.bin"
END_OF_REPLAY = b"\xff" * 8
TOPIC = b""
# These are below the ports that the system hands out, so a restarted server finds its own still free.
PORT_RANGE = (12_000, 29_000)
BIND_ATTEMPTS = 200
HISTORY_OVERRUN_S = 60.0  # recording goes on this long, so that a slow reader still reaches the present
DESCRIPTORS_PER_RANK = 12


class ServerAddress(NamedTuple):
    """Where to reach a simulated server, and where it logs."""

    name: str
    url: str
    log_path: Path

    @classmethod
    def of(cls, name: str, port: int, directory: Path) -> "ServerAddress":
        return cls(name, f"http://127.0.0.1:{port}", log_path(directory, name))


def log_path(directory: Path, name: str) -> Path:
    return directory / f"{name}.log"


class KvSockets:
    """The ZeroMQ sockets on which one rank publishes and replays KV events."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], server: Server, rank: int) -> None:
        self._server = server
        self._rank = rank
        self._publisher = context.socket(zmq.PUB)
        self._router = context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.SNDHWM, 0)  # The replay buffer already limits what is sent.
        asyncio.get_running_loop().add_reader(self._router.FD, self._serve_replays)

    def bind(self) -> None:
        self._publisher.bind(f"tcp://127.0.0.1:{self._server.ports.events + self._rank}")
        if self._server.settings.replay_batches:
            self._router.bind(f"tcp://127.0.0.1:{self._server.ports.replay + self._rank}")
        self._serve_replays()

    def publish(self, seq: int, payload: bytes) -> None:
        self._publisher.send_multipart([TOPIC, seq.to_bytes(8), payload])

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._router.FD)
        self._publisher.close(linger=0)
        self._router.close(linger=0)

    def _serve_replays(self) -> None:
        # The descriptor is edge-triggered, so every waiting message has to be read.
        while True:
            try:
                client, *frames = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            if len(frames) == 2:
                self._replay(client, int.from_bytes(frames[1]))

    def _replay(self, client: bytes, first_seq: int) -> None:
        head = [client, b"", TOPIC] if self._server.release >= (0, 5, 22) else [client, b""]
        for seq, payload in self._server.kv_streams[self._rank].replay(first_seq):
            self._router.send_multipart([*head, seq.to_bytes(8), payload])
        self._router.send_multipart([*head, END_OF_REPLAY, b""])


class Listener:
    """All the sockets of one server."""

    def __init__(
        self, server: Server, context: zmq.Context[zmq.Socket[bytes]], clock: Callable[[], float]
    ) -> None:
        self.kv_sockets: list[KvSockets] = []
        self._server = server
        self._context = context
        self._clock = clock
        self._http: HTTPServer | None = None
        self._blocked: deque[HTTPServerRequest] = deque(maxlen=64)

    async def open_on_free_ports(self) -> None:
        for _ in range(BIND_ATTEMPTS):
            http = random.SystemRandom().randrange(*PORT_RANGE)
            self._server.ports = Ports(http, events=http + 1, replay=http + 1 + self._server.settings.ranks)
            if await self._try_to_open():
                return
        raise OSError(errno.EADDRINUSE, f"found no free ports for {self._server.name}")

    async def reopen(self) -> None:
        for _ in range(BIND_ATTEMPTS):
            if await self._try_to_open():
                return
            await asyncio.sleep(0.01)  # ZeroMQ lets go of a port in its own thread.
        raise OSError(errno.EADDRINUSE, f"the ports of {self._server.name} have been taken")

    async def close(self) -> None:
        while self.kv_sockets:
            self.kv_sockets.pop().close()
        self._blocked.clear()
        if http := self._http:
            self._http = None
            http.stop()
            await http.close_all_connections()

    def retry_blocked(self) -> None:
        """Answer the requests that were waiting for a hung scheduler."""
        for _ in range(len(self._blocked)):
            self._handle(self._blocked.popleft())

    async def _try_to_open(self) -> bool:
        try:
            self._bind()
        except (OSError, zmq.ZMQError) as error:
            await self.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def _bind(self) -> None:
        for rank in range(len(self._server.kv_streams)):
            self.kv_sockets.append(KvSockets(self._context, self._server, rank))
            self.kv_sockets[rank].bind()
        listening = socket.create_server(("127.0.0.1", self._server.ports.http))
        listening.setblocking(False)
        self._http = HTTPServer(self._handle)
        self._http.add_socket(listening)

    def _handle(self, request: HTTPServerRequest) -> None:
        self._server.advance(self._clock())
        reply = answer(self._server, _as_call(request))
        if reply is None:
            self._blocked.append(request)
            return
        assert request.connection
        request.connection.write_headers(
            ResponseStartLine("HTTP/1.1", reply.status, HTTPStatus(reply.status).phrase),
            HTTPHeaders({"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))}),
            None if request.method == "HEAD" else reply.body,
        )
        request.connection.finish()


def _as_call(request: HTTPServerRequest) -> Call:
    host, port = request.connection.context.address  # type: ignore[union-attr]
    if forwarded := request.headers.get("X-Forwarded-For"):
        host, port = forwarded.split(",")[-1].strip(), 0  # uvicorn trusts this header from loopback.
    return Call(
        f"{host}:{port}", request.uri or "/", request.headers.get("Authorization"), request.method or "GET"
    )


class LiveFleet:
    """A fleet that follows the real clock, with its sockets and the file of its history."""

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

    def simulate_history(self) -> None:
        """Run from the start of the history until the model has caught up with the clock."""
        write_exchanges(self._history, self._monitor.server_infos())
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
        """Advance to the present, publish the KV events, and close the sockets of stopped servers."""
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
    """A fleet that has already simulated its history. Its logs and that history go into `directory`."""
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
            server.log.write(server.epoch + server.started_at, "The server is fired up and ready to roll!")
            stack.push_async_callback(live.listeners[server.name].close)
            await live.listeners[server.name].open_on_free_ports()
        if spec.history_s:
            live.simulate_history()
        await live.tick()
        yield live


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
