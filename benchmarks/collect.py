"""`collect` beside real Prometheus, both reading the same 128 servers × 8 ranks each second."""

import os
import time
from collections.abc import Iterator

import numpy as np
import psutil

from benchmarks.measuring import Line, amount, at_most, cpu_s, fleet_of, memory_mb
from benchmarks.replayed import HEALTHY, IN_TROUBLE, replayed
from tests.support.processes import serving
from tests.support.prometheus import prometheus, query
from tests.support.waiting import wait_for

RUN_S = float(os.environ.get("BENCH_SECONDS", 900))
WARM_UP_S = 60  # By then the sick fleet has its findings.


def shares_of_a_core(pids: list[int], seconds: float) -> np.ndarray:
    time.sleep(WARM_UP_S)
    before = np.array([cpu_s(pid) for pid in pids])
    time.sleep(seconds)
    return 100 * (np.array([cpu_s(pid) for pid in pids]) - before) / seconds


def side_by_side(recording: str) -> tuple[np.ndarray, list[float], int]:
    """The shares of a core and the megabytes, ours and then theirs; and how many ranks were in trouble."""
    # Prometheus cannot read KV events and is not given /metrics, so here the servers have neither.
    with (
        replayed(recording) as ports,
        serving("collect", *(f"127.0.0.1:{port}" for port in ports)) as ours,
        prometheus(ports, labels={"__metrics_path__": "/lines"}) as url,
    ):
        (theirs,) = (child for child in psutil.Process().children() if child.name() == "prometheus")
        pids = [ours.process.pid, theirs.pid]
        cpu, memory = shares_of_a_core(pids, RUN_S), [memory_mb(pid) for pid in pids]
        wait_for(lambda: len(query(url, "sglang_num_running_reqs")) == 1024)
        wait_for(lambda: {target["state"] for target in ours.status()["targets"]} == {"up"})
        findings = ours.status()["findings"]
    return cpu, memory, len({(found["target"], rank) for found in findings for rank in found["dp_ranks"]})


def lines() -> Iterator[Line]:
    for recording, limit in ((HEALTHY, 1), (IN_TROUBLE, 1.2)):
        cpu, memory, troubled = side_by_side(recording)
        what = f"CPU over Prometheus's, 1,024 ranks at 1 Hz, {troubled:,} of them in trouble"
        yield at_most(what, cpu[0] / cpu[1], limit, "×", f" ({cpu[0]:.1f}% and {cpu[1]:.1f}% of a core)")
        what = f"Memory over Prometheus's, after {RUN_S / 60:g} minutes of that"
        yield at_most(what, memory[0] / memory[1], 0.7, "×", f" ({memory[0]:.0f} and {memory[1]:.0f} MB)")

    with fleet_of(1024) as targets, serving("collect", *targets) as ours:
        (share,) = shares_of_a_core([ours.process.pid], min(RUN_S, 120))
        measured = f"{amount(share, '%')} of a core, {amount(memory_mb(ours.process.pid), 'MB')}"
    yield Line("The same with KV events and /metrics", measured)
