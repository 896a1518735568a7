"""What the benchmarks share."""

import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import NamedTuple

import psutil

from sglscope.collectors.kv.sockets import allow_many_files
from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from tests.support.processes import COMMAND

MEGABYTE = 1_000_000
DESKTOP = {"width": 1440, "height": 900}


class Line(NamedTuple):
    what: str
    measured: str
    goal: str = ""
    holds: bool | None = None


def at_most(what: str, value: float, limit: float, unit: str, remark: str = "") -> Line:
    return Line(what, amount(value, unit) + remark, f"≤ {amount(limit, unit)}", bool(value <= limit))


def at_least(what: str, value: float, limit: float, unit: str, remark: str = "") -> Line:
    return Line(what, amount(value, unit) + remark, f"≥ {amount(limit, unit)}", bool(value >= limit))


def amount(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
    return number + ("" if unit in ("×", "%", "") else " ") + unit


def cpu_of(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def cpu_s(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def main_thread_cpu_s(pid: int) -> float:
    """In `serve`, that of the viewers: the collectors have threads of their own."""
    return next(sum(thread[1:]) for thread in psutil.Process(pid).threads() if thread.id == pid)


def memory_mb(pid: int | None = None) -> float:
    return psutil.Process(pid).memory_info().rss / MEGABYTE


def cost_of(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of a command of sglscope's."""
    peak = seconds = 0.0
    with psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.status() != psutil.STATUS_ZOMBIE:
            peak, seconds = max(peak, memory_mb(process.pid)), cpu_s(process.pid)
            time.sleep(0.05)
    assert process.returncode == 0
    return seconds, peak


def in_fresh_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def fleet_of(ranks: int, **spec: object) -> Iterator[list[str]]:
    """The targets of a simulated fleet with eight ranks to a server."""
    allow_many_files()
    with FleetProcess(FleetSpec(ranks // 8, 8, **spec)) as fleet:
        yield [f"{server.name}={server.url}" for server in fleet.servers]
