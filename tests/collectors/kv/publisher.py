"""One rank's KV sockets on loopback, with the faults of real ones."""

import threading

import zmq

from tests.collectors.kv.events import payload, stored

END = b"\xff" * 8
ANY_PORT = "tcp://127.0.0.1:*"


class Publisher:
    def __init__(self, events=ANY_PORT, replay=ANY_PORT, connect=False, topic_in_replay=True, queued=1000):
        self.buffer = {}  # payloads by sequence number
        self.requests = []  # where each replay was to start
        self.answer = self.whole_answer
        self._topic_in_replay = topic_in_replay
        self._context = zmq.Context()
        self._events = self._context.socket(zmq.XPUB)  # a PUB that shows who has subscribed
        self._events.xpub_verbose, self._events.sndhwm = True, queued
        (self._events.connect if connect else self._events.bind)(events)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.sndhwm = 0
        self._router.bind(replay)
        self.events, self.replay = self._events.last_endpoint.decode(), self._router.last_endpoint.decode()
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self._serve_replays)
        self._thread.start()

    def close(self):
        self.closing.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def await_subscriber(self):
        self._events.rcvtimeo = 30_000
        while not self._events.recv().startswith(b"\x01"):
            pass

    def keep(self, *sequences, time=1.0):
        """Buffer batches without sending them. Each stores one block."""
        for sequence in sequences:
            self.buffer[sequence] = payload(stored([sequence + 1000 * int(time)]), time=time + sequence / 1e6)

    def publish(self, *sequences, time=1.0):
        for sequence in sequences:
            self.keep(sequence, time=time)
            self.send(sequence, self.buffer[sequence])

    def send(self, sequence, body, topic=b""):
        self.send_frames(topic, sequence.to_bytes(8), body)

    def send_frames(self, *frames):
        self._events.send_multipart(frames)

    def whole_answer(self, start):
        batches = [
            (sequence.to_bytes(8), body)
            for sequence, body in sorted(self.buffer.items())
            if sequence >= start
        ]
        return [*batches, (END, b"")]

    def _serve_replays(self):
        while not self.closing.is_set():
            if self._router.poll(20):
                client, _, start = self._router.recv_multipart()
                self.requests.append(int.from_bytes(start))
                for frames in self.answer(int.from_bytes(start)):
                    self._router.send_multipart([client, b"", *[b""] * self._topic_in_replay, *frames])
