"""The loopback sockets of one server."""

import asyncio
import errno
import random
import socket
from collections import deque
from collections.abc import Callable
from http import HTTPStatus

import zmq
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, HTTPServerRequest, ResponseStartLine

from sglscope.simulation.kv_sockets import KvSockets
from sglscope.simulation.routes import Call, answer
from sglscope.simulation.server import Server
from sglscope.simulation.settings import Ports

# Below the ports that the system hands out, so that a stopped server finds its own still free.
PORT_RANGE = (12_000, 29_000)
BIND_ATTEMPTS = 200


class Listener:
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
