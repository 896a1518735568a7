"""A plain HTTP server that replays the replies of real SGLang 1.0.1, as 128 servers of 8 ranks.

Prometheus gets the same figures as bare `name{dp_rank} value` lines. The replies of each second are made
once, so all arrive at once. Both make a scrape as cheap for Prometheus as it can be.
"""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from multiprocessing import get_context
from multiprocessing.connection import Connection

import numpy as np

from sglscope.simulation.loads import as_prometheus
from tests.drills.tuning import recorded

SERVERS, RANKS = 128, 8
HEALTHY, IN_TROUBLE = "8-slots", "2-slots"
_LAP_S = (16, 36)  # In both recordings, the load is steady from and until so long after the first poll.


class Replies:
    """A recording's steady seconds, round and round. Each rank is at another place in the lap."""

    def __init__(self, name: str) -> None:
        replies = recorded(name).replies
        info = json.loads(next(body for _, kind, body in replies if kind == "server_info"))
        without = {"kv_events": None, "kv_events_config": None, "enable_metrics": False}
        self.info = json.dumps(info | without | {"dp_size": RANKS})
        times, bodies = zip(*((at, body) for at, kind, body in replies if kind == "loads"), strict=True)
        places = np.searchsorted(times, times[0] + np.arange(_LAP_S[0], _LAP_S[1] + 1))
        self._lap, self._began = [json.loads(bodies[place]) for place in places], int(time.time())

    def _rank(self, dp_rank: int, second: int) -> dict:
        laps, place = divmod(second - self._began + 2 * dp_rank, len(self._lap) - 1)
        now, first, last = (self._lap[each]["loads"][0] for each in (place, 0, -1))
        counters = {
            name: np.add(value, laps * np.subtract(last[name], first[name])).tolist()
            for name, value in now.items()
            if value and name.startswith(("total_", "decode_moments"))
        }
        return now | counters | {"dp_rank": dp_rank, "timestamp": second - 0.1}

    def loads(self, second: int) -> dict:
        sent = {"timestamp": datetime.fromtimestamp(second, UTC).isoformat()}
        return self._lap[0] | sent | {"loads": [self._rank(dp_rank, second) for dp_rank in range(RANKS)]}


async def _serve(name: str, parent: Connection) -> None:
    replies = Replies(name)

    @lru_cache(8)
    def answer(path: bytes, second: int) -> bytes:
        status, kind, text = "200 OK", "application/json", replies.info
        if path == b"/v1/loads":
            text = json.dumps(replies.loads(second), separators=(",", ":"))
        elif path == b"/lines":
            lines = as_prometheus(replies.loads(second)).splitlines(keepends=True)
            kind, text = "text/plain", "".join(line for line in lines if not line.startswith("#"))
        elif path != b"/server_info":
            status, text = "404 Not Found", ""
        return (
            f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )

    class Answering(asyncio.Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:
            self._transport = transport

        def data_received(self, request: bytes) -> None:
            self._transport.write(answer(request.split(b" ", 2)[1], int(time.time())))

    loop = asyncio.get_running_loop()
    servers = [await loop.create_server(Answering, "127.0.0.1", 0) for _ in range(SERVERS)]
    parent.send([server.sockets[0].getsockname()[1] for server in servers])
    await asyncio.Event().wait()


def _run(name: str, parent: Connection) -> None:
    asyncio.run(_serve(name, parent))


@contextmanager
def replayed(name: str) -> Iterator[list[int]]:
    """The ports of the servers."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_run, args=(name, theirs), daemon=True)).start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
