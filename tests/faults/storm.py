"""Every misbehaving server at once, beside a healthy one."""

import itertools
import random
import re
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import psutil

from tests.collectors.kv.events import payload, stored
from tests.collectors.kv.publisher import END, Publisher
from tests.collectors.logs.log_forms import access
from tests.support.faults import FAULTS, IMPLAUSIBLE, MIB, healthy
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply

FLOODED_BLOCKS = 600_000
HOUR = 3600

_STILL_UP = ("implausible", "clock off", "clock steps", "upgraded", "KV flood", "endless replay", "long line")


def _call_now(caller):
    """With an old time, the log would be reported as stopped."""
    return time.strftime("[%Y-%m-%d %H:%M:%S]") + access(caller=caller).partition("]")[2]


class Storm:
    """Every server is healthy until `begin`, and again after `end`."""

    def __init__(self, stack: ExitStack, folder, seed):
        self._random = random.Random(seed)
        names = ["healthy", "refused", *_STILL_UP, *FAULTS]
        self._random.shuffle(names)  # which polls coincide follows from the order
        self.servers = {name: stack.enter_context(ScriptedServer({"/v1/loads": healthy()})) for name in names}
        numbers = itertools.count(1)
        self._answer("healthy", reply(lambda: loads_body(rank(num_waiting_reqs=next(numbers)))))
        self._answer("upgraded", reply(lambda: loads_body(version="0.5.20")))
        self._flood, self._replay = (stack.enter_context(closing(Publisher())) for _ in range(2))
        self._replay.answer = self._endless_answer
        self._over = threading.Event()
        stack.callback(self._over.set)
        self._log = folder / "server.log"
        self._log.write_text(_call_now("10.0.0.1"))

    @property
    def arguments(self):
        return [
            *(f"{name}={server.url}" for name, server in self.servers.items()),
            f"--log=long line={self._log}",
            f"--kv-endpoint=KV flood/0={self._flood.events}",
            f"--kv-endpoint=endless replay/0={self._replay.events},{self._replay.replay}",
        ]

    def begin(self):
        for name, fault in FAULTS.items():
            self._answer(name, fault.behaviour)
        self.servers["refused"].stop()
        self._answer("implausible", IMPLAUSIBLE)
        self._answer("clock off", healthy(-5 * HOUR))
        self._answer("clock steps", lambda peer: healthy(self._random.randint(-9, 9) * HOUR)(peer))
        self._answer("upgraded", reply(lambda: loads_body(version="1.0.1")))
        with self._log.open("ab") as log:
            log.writelines(itertools.repeat(b"x" * MIB, 100))
            log.write(f"\n{_call_now('10.0.0.2')}".encode())
        self._flood.await_subscriber()
        for sequence, first in enumerate(range(0, FLOODED_BLOCKS, 1000)):
            self._flood.send(sequence, payload(stored(range(first, first + 1000), page=1), time=time.time()))

    def end(self):
        self._over.set()
        self._log.write_text("")
        self.servers["refused"].start()
        for name in (*FAULTS, "implausible"):
            self._answer(name, healthy())

    def _answer(self, name, behaviour):
        self.servers[name].routes["/v1/loads"] = behaviour

    def _endless_answer(self, start):
        for sequence in itertools.count(start):
            yield sequence.to_bytes(8), payload(stored([sequence]))
            if self._over.wait(0.05):
                break
        yield END, b""


@contextmanager
def deaf_viewer(running):
    """Opens a session and asks for its document, and then never reads."""
    token = re.search(r'"token":"([^"]+)"', running.get("").text)[1]
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", urlsplit(running.url).port))
        connection.sendall(
            "GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
            f"Sec-WebSocket-Protocol: bokeh, {token}\r\n\r\n".encode()
        )
        with connection.makefile("rb") as heard:
            _read_until(heard, b"ACK")
            for part in (b'{"msgid": "1", "msgtype": "PULL-DOC-REQ"}', b"{}", b"{}"):
                connection.sendall(bytes([0x81, 0x80 | len(part), 0, 0, 0, 0]) + part)  # a masked text frame
            _read_until(heard, b"PULL-DOC-REPLY")
            yield


def _read_until(stream, wanted):
    heard = b""
    while wanted not in heard:
        chunk = stream.read1(1024)
        assert chunk, heard
        heard += chunk


@contextmanager
def memory_readings(pid):
    """A list that fills with the process's resident MiB."""
    process, done = psutil.Process(pid), threading.Event()
    readings = [process.memory_info().rss / MIB]

    def read():
        while not done.wait(0.02):
            readings.append(process.memory_info().rss / MIB)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield readings
    finally:
        done.set()
        reader.join()
