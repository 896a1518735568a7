"""Works out where each rank publishes its KV events, and keeps ZeroMQ sockets connected there."""

import resource
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import zmq
from zmq.utils.monitor import parse_monitor_message

from sglscope.collectors.kv.stream import RankStream
from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.messages import Message, message
from sglscope.model.targets import Target
from sglscope.sglang.kv_events import decode_message, replay_request
from sglscope.sglang.server_info import ServerInfo

Socket = zmq.Socket[bytes]
# A replay can be a server's whole buffer, and what we have yet to read of it waits in our memory.
REPLAYS_AT_ONCE = 16
_MOST_SOCKETS = 65_535
QUEUED_LIVE = 32  # further batches wait at the publisher, which drops them at its own limit
QUEUED_REPLAYED = 1000
REPLAY_TIMEOUT_S = 3.0
REPLAY_LIMIT_S = 60.0  # retries included
REPLAY_BACK_OFF_S = 30.0  # The pause after a failed replay, or each gap would delay live batches again.
_TURN_S = 0.02  # one flooding rank must not starve the others
_MONITORED = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


@dataclass(frozen=True, slots=True)
class Feed:
    """The addresses at which one rank's events are read."""

    events: str
    replay: str | None
    topic: str
    bind: bool
    hint: Message  # what to say while nothing is connected


@dataclass(frozen=True, slots=True)
class Plan:
    """Where to read each of a target's ranks, or why there is nothing to read."""

    feeds: dict[int, Feed] = field(default_factory=dict)
    detail: Message | None = None  # why there are none
    replay_on_join: bool = True


def plan_feeds(target: Target, info: ServerInfo | None) -> Plan:
    """We connect only to the target's own host or where the user says, whatever the server advertises."""
    if not target.kv_events:
        return Plan(detail=message("kv-turned-off"))
    publisher = info.kv_publisher if info else None
    topic = publisher.topic if publisher else ""
    replay_port = publisher.replay_port if publisher else None

    def replay(host: str, rank: int) -> str | None:
        return f"tcp://{host}:{replay_port + rank}" if replay_port else None

    feeds = {}
    if info and publisher and publisher.port:
        for rank in info.served or range(info.rank_count):
            bind = target.kv_bind and not publisher.binds
            events = f"tcp://{publisher.host if bind else target.host}:{publisher.port + rank}"
            hint = _not_connected(events, bind)
            if not publisher.binds and not bind:
                endpoint = f"tcp://{publisher.host}:{publisher.port + rank}"
                hint = message("kv-connects-out", endpoint=endpoint)
            elif not bind and publisher.host.startswith("127.") and not target.is_local:
                hint = message("kv-loopback-only", port=publisher.port + rank)
            feeds[rank] = Feed(events, replay(target.host, rank), topic, bind, hint)
    for rank, given in target.kv_endpoints.items():
        is_on_target = target.kv_bind or not given.events.startswith("tcp://")
        host = target.host if is_on_target else given.events.removeprefix("tcp://").rpartition(":")[0]
        hint = _not_connected(given.events, target.kv_bind)
        feeds[rank] = Feed(given.events, given.replay or replay(host, rank), topic, target.kv_bind, hint)
    if info and info.served is not None:
        # A Rust listener advertises the publishers of all ranks, also of those that are not this target's.
        feeds = {rank: feed for rank, feed in feeds.items() if rank in info.served}
    if feeds:
        return Plan(feeds, None, target.kv_replay_on_join)
    return Plan(detail=message("no-server-info" if info is None else "kv-not-tcp" if publisher else "kv-off"))


def _not_connected(endpoint: str, bind: bool) -> Message:
    return message("kv-listening" if bind else "kv-no-publisher", endpoint=endpoint)


def allow_many_files() -> None:
    """A rank takes four file descriptors, so the usual soft limit of 1024 would not do for a large fleet."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_SOCKETS if hard == resource.RLIM_INFINITY else min(hard, _MOST_SOCKETS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # If this fails, each rank that cannot connect reports it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Sockets:
    """The ZeroMQ context, and a selector over the sockets of all ranks."""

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
        # An idle rank sends nothing, so only TCP keepalive shows that its host has gone. ZeroMQ's own
        # heartbeat would give false alarms, because its replies wait behind a full queue.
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

    def ready(self) -> list[Any]:
        """The owners of the sockets on which something has happened."""
        return [key.data for key, _ in self._selector.select(0)]


class RankSockets:
    """One rank's live and replay sockets, whose batches go to its RankStream."""

    def __init__(self, sockets: Sockets, feed: Feed, stream: RankStream) -> None:
        self.feed, self._stream, self._sockets = feed, stream, sockets
        self._problem: Message | None = None
        self._peers = 0
        self._failed_handshakes = 0  # When one of these closes, no publisher has been lost.
        self._dropped = False
        self._events: Socket | None = None
        self._monitor: Socket | None = None
        self._replay: Socket | None = None
        self._replay_began: float | None = None
        self._replay_heard = self._back_off_until = 0.0
        self._open()

    @property
    def why_disconnected(self) -> Message | None:
        """Why nothing is connected, if nothing is."""
        return None if self._peers else self._problem or self.feed.hint

    def reopen_if_broken(self) -> bool:
        """Call about once a second. Returns whether the sockets are new, and need service."""
        # After an oversized or malformed frame, ZeroMQ drops the connection and never makes it again.
        if self._problem or (self._dropped and not self.feed.bind):
            self._close_events()
            self._open()
            return True
        return False

    def service(self) -> bool:
        """Read what has arrived. Returns whether more is left, since ZeroMQ will not signal it again."""
        stream = self._stream
        stream.can_replay = self.feed.replay is not None and time.monotonic() >= self._back_off_until
        more = self._drain(lambda: self._monitor, self._on_monitor)
        more |= self._drain(lambda: self._replay, self._on_replayed)
        if self._replay is not None and self._replay_is_overdue():
            self._end_replay(complete=False)
        more |= self._drain(self._live_socket, self._on_live)
        return self._ask_for_replay() or more

    @property
    def waiting(self) -> bool:
        """Whether it needs service even without input, to start a replay or to time one out."""
        return self._stream.replaying

    def close(self) -> None:
        self._stop_replay()
        self._close_events()
        if self._stream.replaying:
            self._stream.can_replay = False
            self._stream.replay_ended(complete=False)

    def _open(self) -> None:
        endpoint = self.feed.events
        try:
            self._events = events = self._sockets.open(zmq.SUB, endpoint, QUEUED_LIVE, self)
            self._monitor = self._sockets.watch(events.get_monitor_socket(_MONITORED), self)
            events.subscribe(self.feed.topic)
            (events.bind if self.feed.bind else events.connect)(endpoint)
            self._problem = None
        except zmq.ZMQError as error:
            self._close_events()
            code = "kv-cannot-listen" if self.feed.bind else "kv-cannot-connect"
            self._problem = message(code, endpoint=endpoint, reason=zmq.strerror(error.errno or 0))

    def _close_events(self) -> None:
        if self._events is not None and self._monitor is not None:
            self._events.disable_monitor()
        self._sockets.close(self._monitor)
        self._sockets.close(self._events)
        self._events = self._monitor = None
        self._peers, self._failed_handshakes, self._dropped = 0, 0, False

    def _live_socket(self) -> Socket | None:
        # If a batch were read before its connection is reported, that would look like a reconnection.
        has_connected = self._peers or self._dropped
        return self._events if has_connected and not self._stream.replaying else None

    def _drain(self, current: Callable[[], Socket | None], handle: Callable[[list[bytes]], None]) -> bool:
        deadline = time.monotonic() + _TURN_S
        taken = 0
        while (socket := current()) is not None:
            try:
                frames = socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return taken >= QUEUED_LIVE  # the queue was full, so more is on its way
            taken += 1
            try:
                handle(frames)
            except DecodeError as error:
                self._stream.unreadable(str(error))
            if time.monotonic() > deadline:
                return True
        return False

    def _on_monitor(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._peers += 1
            self._dropped = False
            self._stop_replay()
            self._replay_began, self._back_off_until = None, 0.0
            self._stream.can_replay = self.feed.replay is not None
            self._stream.connected()
        elif event != zmq.EVENT_DISCONNECTED:
            self._failed_handshakes += 1
        else:
            self._dropped = True
            if self._failed_handshakes:
                self._failed_handshakes -= 1
            elif self._peers:
                self._peers -= 1

    def _on_live(self, frames: list[bytes]) -> None:
        if (batch := decode_message(frames)) is None:
            raise DecodeError("the end of a replay among live batches")
        self._stream.live(batch)

    def _on_replayed(self, frames: list[bytes]) -> None:
        self._replay_heard = time.monotonic()
        if (batch := decode_message(frames)) is None:
            self._end_replay(complete=True)
            return
        self._stream.replayed(batch)
        if self._stream.replay_request is not None:
            self._stop_replay()  # a new socket will ask, so that no more of this reply can reach us

    def _ask_for_replay(self) -> bool:
        start, endpoint = self._stream.replay_request, self.feed.replay
        if start is None or endpoint is None or len(self._sockets.replays) >= REPLAYS_AT_ONCE:
            return False
        self._stream.replay_request = None
        self._replay_heard = time.monotonic()
        self._replay_began = self._replay_began or self._replay_heard
        try:
            self._replay = self._sockets.open(zmq.DEALER, endpoint, QUEUED_REPLAYED, self)
            self._sockets.replays.add(self._replay)
            self._replay.connect(endpoint)
            self._replay.send_multipart(replay_request(start), zmq.NOBLOCK)
        except zmq.ZMQError:
            self._end_replay(complete=False)
        return True

    def _replay_is_overdue(self) -> bool:
        now = time.monotonic()
        if now - (self._replay_began or now) > REPLAY_LIMIT_S:
            self._stream.can_replay = False  # so it does not try again
            return True
        return now - self._replay_heard > REPLAY_TIMEOUT_S

    def _end_replay(self, complete: bool) -> None:
        self._stop_replay()
        self._stream.replay_ended(complete)
        if not self._stream.replaying:
            self._replay_began = None
            if not complete:
                self._back_off_until = time.monotonic() + REPLAY_BACK_OFF_S
                self._stream.can_replay = False

    def _stop_replay(self) -> None:
        self._sockets.close(self._replay)
        self._replay = None
