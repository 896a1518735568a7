"""The ZeroMQ sockets of one rank."""

import selectors
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from sglscope.collectors import limits
from sglscope.collectors.errors import DecodeError
from sglscope.collectors.protocol.kv_events import decode_message, replay_request
from sglscope.collectors.sources.kv.plan import Feed
from sglscope.collectors.sources.kv.stream import RankStream

Socket = zmq.Socket[bytes]

QUEUED_BATCHES = 10_000  # past this the publisher drops, and we count lost batches
REPLAY_SILENCE_S = 3.0
REPLAY_LIMIT_S = 120.0
_TURN_S = 0.02  # one flooding rank must not starve the others


class Link:
    def __init__(
        self, context: zmq.Context[Socket], selector: selectors.BaseSelector, feed: Feed, stream: RankStream
    ) -> None:
        self.feed, self.stream = feed, stream
        self.problem: str | None = None
        self._context, self._selector = context, selector
        self._peers = 0
        self._events: Socket | None = None
        self._monitor: Socket | None = None
        self._replay: Socket | None = None
        self._replay_began = self._replay_heard = 0.0
        self.open()

    @property
    def connected(self) -> bool:
        return self._peers > 0

    @property
    def replay_overdue(self) -> bool:
        now = time.monotonic()
        late = now - self._replay_heard > REPLAY_SILENCE_S or now - self._replay_began > REPLAY_LIMIT_S
        return self._replay is not None and late

    def open(self) -> None:
        try:
            self._events = events = self._socket(zmq.SUB)
            self._monitor = events.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            self._watch(self._monitor)
            events.subscribe(self.feed.topic)
            # Silence is normal on this socket, so only a ping shows that the other host has gone.
            events.heartbeat_ivl, events.heartbeat_timeout = 10_000, 30_000
            events.ipv6 = "[" in self.feed.events
            (events.bind if self.feed.bind else events.connect)(self.feed.events)
            self.problem = None
        except zmq.ZMQError as error:
            self.close()
            verb = "listen on" if self.feed.bind else "connect to"
            self.problem = f"Cannot {verb} {self.feed.events}: {zmq.strerror(error.errno or 0)}."

    def close(self) -> None:
        if self._events is not None and self._monitor is not None:
            self._events.disable_monitor()
        for socket in (self._replay, self._monitor, self._events):
            self._release(socket)
        self._events = self._monitor = self._replay = None
        self._peers = 0

    def service(self) -> bool:
        """Take what has arrived. Returns whether to come back unprompted, since ZeroMQ signals only edges."""
        more = self._drain(lambda: self._monitor, self._on_monitor)
        more |= self._drain(lambda: self._replay, self._on_replayed)
        if self.replay_overdue:
            self._end_replay(complete=False)
        more |= self._drain(lambda: self._events, self._on_live)
        if (start := self.stream.take_replay_request()) is not None:
            self._ask_for_replay(start)
            return True
        return more

    def _drain(self, current: Callable[[], Socket | None], handle: Callable[[list[bytes]], None]) -> bool:
        deadline = time.monotonic() + _TURN_S
        while (socket := current()) is not None:
            try:
                frames = socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return False
            try:
                handle(frames)
            except DecodeError as error:
                self.stream.unreadable(str(error))
            if time.monotonic() > deadline:
                return True
        return False

    def _on_monitor(self, frames: list[bytes]) -> None:
        if parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._peers += 1
            self._stop_replay()
            self.stream.connected()
        else:
            self._peers = max(0, self._peers - 1)

    def _on_live(self, frames: list[bytes]) -> None:
        if (batch := decode_message(frames)) is not None:
            self.stream.live(batch)

    def _on_replayed(self, frames: list[bytes]) -> None:
        self._replay_heard = time.monotonic()
        if (batch := decode_message(frames)) is None:
            self._end_replay(complete=True)
            return
        self.stream.replayed(batch)
        if (start := self.stream.take_replay_request()) is not None:
            self._ask_for_replay(start)

    def _ask_for_replay(self, start: int) -> None:
        self._stop_replay()  # a new socket, so that no reply to an earlier request can reach us
        self._replay_began = self._replay_heard = time.monotonic()
        try:
            self._replay = self._socket(zmq.DEALER)
            self._replay.ipv6 = "[" in (self.feed.replay or "")
            self._replay.connect(self.feed.replay or "")
            self._replay.send_multipart(replay_request(start), zmq.NOBLOCK)
        except zmq.ZMQError:
            self._end_replay(complete=False)

    def _end_replay(self, complete: bool) -> None:
        self._stop_replay()
        self.stream.replay_ended(complete)

    def _stop_replay(self) -> None:
        self._release(self._replay)
        self._replay = None

    def _socket(self, kind: int) -> Socket:
        socket = self._context.socket(kind)
        socket.maxmsgsize, socket.rcvhwm, socket.reconnect_ivl_max = (
            limits.KV_FRAME_BYTES,
            QUEUED_BATCHES,
            2000,
        )
        self._watch(socket)
        return socket

    def _watch(self, socket: Socket) -> None:
        self._selector.register(socket.fileno(), selectors.EVENT_READ, self)

    def _release(self, socket: Socket | None) -> None:
        if socket is not None:
            self._selector.unregister(socket.fileno())
            socket.close(linger=0)
