"""The ZeroMQ sockets of one rank: a publisher, and a router that serves replays."""

import asyncio

import zmq

from sglscope.simulation.server import Server

END_OF_REPLAY = b"\xff" * 8
TOPIC = b""


class KvSockets:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], server: Server, rank: int) -> None:
        self._server = server
        self._rank = rank
        self._publisher = context.socket(zmq.PUB)
        self._router = context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.SNDHWM, 0)  # The replay buffer is the bound.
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
        # The descriptor signals edges only, so it must be drained every time.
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
