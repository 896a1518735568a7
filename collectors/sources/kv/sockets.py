"""What the links of one subscriber share: a ZeroMQ context, a selector and a few turns at replaying."""

import resource
import selectors
from contextlib import suppress
from typing import Any, Self

import zmq

from sglscope.collectors import limits

Socket = zmq.Socket[bytes]

# A replay can be a server's whole buffer, and what we have yet to read of it waits in our memory.
REPLAYS_AT_ONCE = 16
_MOST_SOCKETS = 65_535


def allow_many_files() -> None:
    """A rank takes four file descriptors, so the usual soft limit of 1024 would not do for a large fleet."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_SOCKETS if hard == resource.RLIM_INFINITY else min(hard, _MOST_SOCKETS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # then each rank that cannot connect says so
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Sockets:
    def __init__(self) -> None:
        allow_many_files()
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(_MOST_SOCKETS, int(self._context.get(zmq.SOCKET_LIMIT))))
        self._selector = selectors.DefaultSelector()
        self.replays: set[Socket] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._selector.close()
        self._context.destroy(linger=0)

    def open(self, kind: int, endpoint: str, queued: int, owner: object) -> Socket:
        """A socket that suits the endpoint and is yet to be connected. It holds up to `queued` messages."""
        socket = self._context.socket(kind)
        socket.maxmsgsize, socket.rcvhwm = limits.KV_FRAME_BYTES, queued
        socket.reconnect_ivl_max, socket.ipv6 = 2000, "[" in endpoint
        # Silence is normal, so only a probe shows that a host has gone. ZeroMQ's own heartbeat would not
        # do: its replies wait behind a full queue.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 10
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 5, 4
        return self.watch(socket, owner)

    def watch(self, socket: Socket, owner: object) -> Socket:
        self._selector.register(socket.fileno(), selectors.EVENT_READ, owner)
        return socket

    def close(self, socket: Socket | None) -> None:
        if socket is not None:
            self._selector.unregister(socket.fileno())
            self.replays.discard(socket)
            socket.close(linger=0)

    def stirred(self) -> list[Any]:
        """The owners of the sockets on which something has happened."""
        return [key.data for key, _ in self._selector.select(0)]
