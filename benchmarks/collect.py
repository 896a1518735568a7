"""The CPU time of `collect` beside real Prometheus, both reading 128 servers × 8 ranks each second."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import psutil

from benchmarks.measuring import Line, at_most, cpu_s
from benchmarks.replayed import HEALTHY, IN_TROUBLE, replayed
from tests.support.processes import serving
from tests.support.prometheus import prometheus, query
from tests.support.waiting import wait_for

RUN_S = float(os.environ.get("BENCH_SECONDS", 60))
WARM_UP_S = 30  # By then the sick fleet has its findings.


def shares_of_a_core(pids: list[int], seconds: float) -> np.ndarray:
    time.sleep(WARM_UP_S)
    before = np.array([cpu_s(pid) for pid in pids])
    time.sleep(seconds)
    return 100 * (np.array([cpu_s(pid) for pid in pids]) - before) / seconds


@contextmanager
def side_by_side(ports: Sequence[int], labels: dict[str, str], ranks_in_trouble: int) -> Iterator[list[int]]:
    """The ids of our process and of Prometheus's. At the end, both must have read the whole fleet."""
    with (
        serving("collect", *(f"127.0.0.1:{port}" for port in ports)) as ours,
        prometheus(ports, labels=labels) as url,
    ):
        (theirs,) = (child for child in psutil.Process().children() if child.name() == "prometheus")
        yield [ours.process.pid, theirs.pid]
        wait_for(lambda: len(query(url, "sglang_num_running_reqs")) == 1024)
        wait_for(lambda: {target["state"] for target in ours.status()["targets"]} == {"up"})
        named = {(found["target"], rank) for found in ours.status()["findings"] for rank in found["dp_ranks"]}
        assert abs(len(named) - ranks_in_trouble) < 100, len(named)


def lines() -> Iterator[Line]:
    for recording, troubled, limit in ((HEALTHY, 0, 1), (IN_TROUBLE, 1024, 1.2)):
        with (
            replayed(recording) as ports,
            side_by_side(ports, {"__metrics_path__": "/lines"}, troubled) as pids,
        ):
            ours, theirs = shares_of_a_core(pids, RUN_S)
        what = f"CPU over Prometheus's, 1,024 ranks at 1 Hz, {'all in trouble' if troubled else 'healthy'}"
        yield at_most(what, ours / theirs, limit, "×", f" ({ours:.1f}% and {theirs:.1f}% of a core)")
