"""What it costs real SGLang 1.0.1, with two ranks, to be watched."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from statistics import median

from benchmarks.measuring import Line, cpu_s
from tests.real.servers import Server, sglang
from tests.real.traffic import burst, call
from tests.support.processes import serving

IDLE_S = 20
ROUNDS = 3


def cpu_during(server: Server, work: Callable[[], object], watched: bool) -> float:
    pids = [server.process.pid, *(child.pid for child in server.process.children(recursive=True))]
    call(server.port, "/flush_cache").raise_for_status()
    with serving("collect", server.url) if watched else nullcontext():
        time.sleep(2)
        before = sum(map(cpu_s, pids))
        work()
        return sum(map(cpu_s, pids)) - before


def lines() -> Iterator[Line]:
    with sglang("1.0.1") as server:
        burst(server.port, requests=24)  # so that /metrics has its usual series
        idle = [
            [cpu_during(server, lambda: time.sleep(IDLE_S), watched) for watched in (False, True)]
            for _ in range(ROUNDS)
        ]
        busy = [
            [
                cpu_during(server, lambda: burst(server.port, requests=32), watched)
                for watched in (False, True)
            ]
            for _ in range(ROUNDS)
        ]
    alone, watched = (100 * median(column) / IDLE_S for column in zip(*idle, strict=True))
    yield Line("Idle SGLang's share of a core, without and with us", f"{alone:.1f}% and {watched:.1f}%")
    spans = [f"{min(column):.1f}–{max(column):.1f} s" for column in zip(*busy, strict=True)]
    yield Line("Its CPU time for 32 requests, without and with us", " and ".join(spans))
