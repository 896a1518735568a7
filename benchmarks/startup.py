"""How long the commands keep a person waiting, by the clock; the median of five runs."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.measuring import Line, at_most, fleet_of
from tests.support.processes import run, serving


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def first_page_s(targets: list[str]) -> float:
    began = time.perf_counter()
    with serving("serve", *targets) as server:
        server.get("").raise_for_status()
        return time.perf_counter() - began


def lines() -> Iterator[Line]:
    yield at_most(
        "`--help`", median(seconds(lambda: run("--help").check_returncode()) for _ in range(5)), 0.3, "s"
    )
    with fleet_of(8) as targets:
        status = median(seconds(lambda: run("status", *targets).check_returncode()) for _ in range(5))
        yield at_most("`status`, beyond its 3 s of watching", status - 3, 1, "s")
        yield at_most("`serve`, to the first page", median(first_page_s(targets) for _ in range(5)), 4, "s")
