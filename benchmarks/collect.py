"""`collect` beside real Prometheus, both reading the same 128 servers × 8 ranks each second."""

import os
import time
from collections.abc import Iterator

import httpx
import numpy as np
import psutil

from benchmarks.measuring import Line, amount, at_most, cpu_s, fleet_of, memory_mb
from tests.support.processes import serving
from tests.support.prometheus import prometheus, query
from tests.support.waiting import wait_for

RUN_S = float(os.environ.get("BENCH_SECONDS", 900))
WARM_UP_S = 20


def shares_of_a_core(pids: list[int], seconds: float) -> np.ndarray:
    time.sleep(WARM_UP_S)
    before = np.array([cpu_s(pid) for pid in pids])
    time.sleep(seconds)
    return 100 * (np.array([cpu_s(pid) for pid in pids]) - before) / seconds


def lines() -> Iterator[Line]:
    # Prometheus cannot read KV events and is not given /metrics, so here the servers have neither.
    with fleet_of(1024, kv_events=False, metrics=False) as targets, serving("collect", *targets) as ours:
        ports = [httpx.URL(target.partition("=")[2]).port for target in targets]
        with prometheus(
            ports, labels={"__metrics_path__": "/v1/loads", "__param_format": "prometheus"}
        ) as url:
            (theirs,) = (child for child in psutil.Process().children() if child.name() == "prometheus")
            pids = [ours.process.pid, theirs.pid]
            cpu, memory = shares_of_a_core(pids, RUN_S), [memory_mb(pid) for pid in pids]
            wait_for(lambda: len(query(url, "sglang_num_running_reqs")) == 1024)
            wait_for(lambda: {target["state"] for target in ours.status()["targets"]} == {"up"})
    remark = f" ({cpu[0]:.1f}% and {cpu[1]:.1f}% of a core)"
    yield at_most("CPU over Prometheus's, 1,024 ranks at 1 Hz", cpu[0] / cpu[1], 1.5, "×", remark)
    remark = f" ({memory[0]:.0f} and {memory[1]:.0f} MB)"
    yield at_most(
        f"Memory over Prometheus's, after {RUN_S / 60:g} minutes", memory[0] / memory[1], 1, "×", remark
    )

    with fleet_of(1024) as targets, serving("collect", *targets) as ours:
        (share,) = shares_of_a_core([ours.process.pid], min(RUN_S, 120))
        measured = f"{amount(share, '%')} of a core, {amount(memory_mb(ours.process.pid), 'MB')}"
    yield Line("The same with KV events and /metrics", measured)
