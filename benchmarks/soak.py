"""Half an hour at a short retention, while viewers and targets come and go."""

import asyncio
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import Line, fleet_of, memory_mb
from benchmarks.viewers import viewing
from sglscope.dashboard.views.tabs import TABS
from tests.support.processes import Running, serving

RUN_S = float(os.environ.get("BENCH_SECONDS", 1800))
VISIT_S = 15
LEVEL = 1.05  # the last third may be so much above the middle one


async def churn(server: Running, urls: list[str], file_sd: Path) -> list[tuple[float, int, int]]:
    choices, process, readings = random.Random(1), psutil.Process(server.process.pid), []
    end = time.monotonic() + RUN_S
    while time.monotonic() < end:
        # A new name each time, as a new pod has.
        visit = len(readings) // 4
        present = [
            f"pod-{index}-{(visit + index) // 8}={url}"
            for index, url in enumerate(urls)
            if (visit + index) % 8
        ]
        file_sd.write_text(json.dumps([{"targets": present}]))
        async with viewing(server.url) as first, viewing(server.url, "tab=kv"):
            await asyncio.sleep(VISIT_S / 2)
            await first.tell({"change": f"tab={choices.choice(list(TABS))}"})
            await asyncio.sleep(VISIT_S / 2)
            readings.append((memory_mb(process.pid), process.num_threads(), process.num_fds()))
    return readings


def lines() -> Iterator[Line]:
    with fleet_of(64) as targets, tempfile.TemporaryDirectory() as folder:
        file_sd = Path(folder, "targets.json")
        file_sd.write_text("[]")
        with serving(
            "serve", "--file-sd", file_sd, "--retention", "2m", "--minute-retention", "3m"
        ) as server:
            readings = asyncio.run(churn(server, [target.partition("=")[2] for target in targets], file_sd))
            assert "Traceback" not in server.output, server.output
    thirds = np.array([part.mean(axis=0) for part in np.array_split(np.array(readings), 3)])
    for name, (first, middle, last) in zip(("Memory in MB", "Threads", "Open files"), thirds.T, strict=True):
        what = f"{name}, the mean of each third of {RUN_S / 60:g} minutes"
        yield Line(what, f"{first:.0f}, {middle:.0f}, {last:.0f}", "levels off", bool(last <= LEVEL * middle))
