"""Serves a fleet on loopback sockets, in a child process so that it takes no time from the page."""

import asyncio
import contextlib
import errno
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import msgspec
import zmq
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, HTTPServerRequest, ResponseStartLine

from sglscope.simulation.exchange import Exchange, read_exchanges, write_exchanges
from sglscope.simulation.fleet import Fleet, Monitor
from sglscope.simulation.routes import Call, Reply, answer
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
EXIT_TIMEOUT_S = 5


class ServerAddress(NamedTuple):
    """Where to reach a simulated server, and where it logs."""

    name: str
    url: str
    log_path: Path

    @classmethod
    def of(cls, name: str, port: int, directory: Path) -> "ServerAddress":
        return cls(name, f"http://127.0.0.1:{port}", log_path(directory, name))


def router_url(port: int | None) -> str | None:
    return None if port is None else f"http://127.0.0.1:{port}"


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
        else:
            _send(request, reply)


def _send(request: HTTPServerRequest, reply: Reply) -> None:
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
        self.router_port: int | None = None
        self._history = history
        self._monitor = Monitor(self.fleet)
        self._history_ends_at = -1.0
        self._next_poll_at = 0.0

    def clock(self) -> float:
        return time.monotonic() - self._origin

    @contextlib.asynccontextmanager
    async def routing(self) -> AsyncIterator[None]:
        """Open the router's port, which serves its metrics too."""
        http = HTTPServer(
            lambda request: _send(request, self.fleet.router.answer(request.path, self.clock()))
        )
        listening = socket.create_server(("127.0.0.1", 0))
        listening.setblocking(False)
        http.add_socket(listening)
        self.router_port = listening.getsockname()[1]
        try:
            yield
        finally:
            http.stop()
            await http.close_all_connections()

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
        if spec.has_router:
            await stack.enter_async_context(live.routing())
        if spec.history_s:
            live.simulate_history()
        await live.tick()
        yield live


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


class FleetProcess:
    """A fleet in a child process. Its servers are listening by the time the constructor returns."""

    def __init__(self, spec: FleetSpec) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="sglscope-fleet-"))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then closes the child.
        )
        assert self._child.stdin
        assert self._child.stdout
        self._stdin, self._stdout = self._child.stdin, self._child.stdout
        self.pid = self._child.pid
        try:
            ports, router_port = self._start(spec)
            self.servers = [ServerAddress.of(name, port, self._directory) for name, port in ports.items()]
            self.router_url = router_url(router_port)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def history(self) -> Iterator[Exchange]:
        """Past traffic, in time order per server. Read in the first minute, it ends at the present."""
        return read_exchanges(self._directory / HISTORY_FILE)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        try:
            self._child.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._stdout.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start(self, spec: FleetSpec) -> tuple[dict[str, int], int | None]:
        # The spec may hold a key, and other users can read a process's arguments.
        self._stdin.write(msgspec.json.encode(spec) + b"\n")
        self._stdin.flush()
        if not (line := self._stdout.readline()):
            raise RuntimeError(f"the simulated fleet failed to start (exit status {self._child.wait()})")
        return msgspec.json.decode(line, type=tuple[dict[str, int], int | None])


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    directory = Path(sys.argv[1])
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=FleetSpec)
    threading.Thread(target=_exit_with_parent, args=[directory], daemon=True).start()
    try:
        asyncio.run(_serve(spec, directory))
    except OSError as error:
        sys.exit(f"simulated fleet: {error}")


async def _serve(spec: FleetSpec, directory: Path) -> None:
    async with listening(spec, directory) as live:
        ports = {server.name: server.ports.http for server in live.fleet.servers}
        print(msgspec.json.encode([ports, live.router_port]).decode(), flush=True)
        await live.run_until(asyncio.Event())


def _exit_with_parent(directory: Path) -> None:
    """The pipe closes however the parent ends, and a thread notices that even during start-up."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
