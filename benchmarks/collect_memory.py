"""The memory of `collect` beside real Prometheus, after 15 minutes of a simulated fleet of 1,024 ranks."""

import os
import time
from collections.abc import Iterator

import httpx

from benchmarks.collect import shares_of_a_core, side_by_side
from benchmarks.measuring import Line, amount, at_most, fleet_of, memory_mb
from tests.support.processes import serving

RUN_S = float(os.environ.get("BENCH_SECONDS", 900))
_LABELS = {"__metrics_path__": "/v1/loads", "__param_format": "prometheus"}


def lines() -> Iterator[Line]:
    for scenario, troubled in (("healthy", 0), ("slots-full", 1024)):
        # Prometheus cannot read KV events and is not given /metrics, so here the servers have neither.
        with fleet_of(1024, scenario=scenario, kv_events=False, metrics=False) as targets:
            ports = [httpx.URL(target.partition("=")[2]).port for target in targets]
            with side_by_side(ports, _LABELS, troubled) as pids:
                time.sleep(RUN_S)
                ours, theirs = map(memory_mb, pids)
        what = f"Memory over Prometheus's after {RUN_S / 60:g} minutes, {troubled:,} ranks in trouble"
        yield at_most(what, ours / theirs, 0.7, "×", f" ({ours:.0f} and {theirs:.0f} MB)")

    with fleet_of(1024) as targets, serving("collect", *targets) as running:
        (share,) = shares_of_a_core([running.process.pid], min(RUN_S, 120))
        measured = f"{amount(share, '%')} of a core, {amount(memory_mb(running.process.pid), 'MB')}"
    yield Line("Healthy, with KV events and /metrics", measured)
