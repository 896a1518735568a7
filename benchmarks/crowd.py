"""Whether polls stay on time at 1,024 ranks, with ten viewers and a snapshot being built."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

import sglscope
from benchmarks.measuring import Line, at_most, fleet_of
from benchmarks.viewers import viewing
from tests.support.processes import Running, serving

VIEWERS = 10
WARM_UP_S = WATCH_S = 60


async def crowd(server: Running) -> None:
    async with AsyncExitStack() as viewers:
        for _ in range(VIEWERS):
            await viewers.enter_async_context(viewing(server.url))
        await asyncio.sleep(WATCH_S / 2)
        (await asyncio.to_thread(server.get, "api/snapshot")).raise_for_status()
        await asyncio.sleep(WATCH_S / 2)


def lines() -> Iterator[Line]:
    with (
        fleet_of(1024) as targets,
        serving("serve", *targets) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        time.sleep(WARM_UP_S)
        began = time.time()
        asyncio.run(crowd(server))
        path = Path(folder, "polls.html")
        path.write_bytes(server.get(f"api/snapshot?start={began}").content)
        polls = sglscope.read(path).frame(group="health")
    due = polls["time"] - (polls["poll_duration_s"] + polls["poll_lateness_s"]) * np.timedelta64(
        1_000_000, "us"
    )
    skipped = (due.groupby(polls["target"]).diff().dt.total_seconds().round() - 1).clip(lower=0).sum()
    missed = int(skipped + (polls["up"] == 0).sum())
    server = f"1,024 ranks, {VIEWERS} viewers and a snapshot"
    yield Line(f"Missed polls: {server}", f"{missed:,} of {len(polls) + int(skipped):,}", "none", missed == 0)
    yield at_most("Their lateness, p99", 1000 * polls["poll_lateness_s"].quantile(0.99), 300, "ms")
