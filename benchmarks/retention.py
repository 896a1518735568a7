"""A server whose retention is full: its memory, and what it costs to open the page and to change the view.

Nobody waits a day for this. One simulated server is played for an hour, and every target is given a copy of
that as its past, with the minutes repeated 24 times. Then the collectors and the page run as usual.
"""

import asyncio
import pickle
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measuring import Line, at_most, fleet_of, in_fresh_process, memory_mb
from benchmarks.viewers import viewing
from sglscope.config.settings import settings_from
from sglscope.model.catalog import BUILT_IN, HEALTH
from sglscope.model.samples import NO_KEY, Series, join
from sglscope.server.access import Access
from sglscope.watching.collector import Collector
from tests.support.playing import simulated

HOUR_S = 3600
RUN_S = 60  # for the caches to fill
CHANGES = (
    "window=86400",
    "tab=kv",
    "tab=latency",
    "tab=balance",
    "tab=servers",
    "tab=",
    "window=3600",
    "window=300",
)


def an_hour() -> dict[str, tuple[Series, Series]]:
    """Each group's raw samples and a day of its minutes, with times counted back from 0."""
    store, past = simulated(HOUR_S, servers=1, ranks=8).store, {}
    for group in BUILT_IN.groups.values():
        raw = store.series("gpu-a", group.names)
        hour = store.minutes("gpu-a", group, group.minute_names)
        hours = [replace(hour, times=hour.times - store.now() - HOUR_S * ago) for ago in range(23, -1, -1)]
        past[group.name] = (replace(raw, times=raw.times - store.now()), join(hour.metrics, hours))
    polls = np.random.default_rng(1).random((len(HEALTH.names), HOUR_S, 1))
    past[HEALTH.name] = (
        Series(HEALTH.names, np.arange(-HOUR_S, 0.0), NO_KEY, polls),
        past[HEALTH.name][1],
    )
    return past


def serve_and_measure(targets: list[str], past_path: Path) -> tuple[float, float, dict[str, float]]:
    from sglscope.cli.running import prepare_process
    from sglscope.dashboard.app.server import start_page_server

    async def viewer_costs() -> tuple[float, dict[str, float]]:
        """By this thread's clock, which takes in our own viewer's small share."""
        url = f"http://127.0.0.1:{start_page_server(collector.store, 0, Access()).port}/"
        async with viewing(url):
            await asyncio.sleep(RUN_S)
        began, changes = time.thread_time(), {}
        async with viewing(url) as viewer:
            opening = time.thread_time() - began
            for change in CHANGES:
                began, before = time.thread_time(), viewer.query
                await viewer.tell({"change": change})
                while viewer.query == before:
                    await asyncio.sleep(0.02)
                changes[viewer.query] = time.thread_time() - began
        return opening, changes

    collector, minute = Collector(settings_from(targets)), time.time() // 60 * 60
    for name, (raw, minutes) in pickle.loads(past_path.read_bytes()).items():
        for target in collector.writers:
            timeline = collector.store.timeline(target, BUILT_IN.groups[name])
            timeline.extend(replace(raw, times=raw.times + minute))
            timeline.minutes.extend(replace(minutes, times=minutes.times + minute))
    del raw, minutes
    prepare_process()
    with collector:
        opening, changes = asyncio.run(viewer_costs())
        return memory_mb(), opening, changes


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        past_path = Path(folder, "past.pickle")
        past_path.write_bytes(pickle.dumps(an_hour()))
        for ranks, limit_mb in ((64, 400), (1024, 1500)):
            with fleet_of(ranks) as targets:
                memory, opening, changes = in_fresh_process(serve_and_measure, targets, past_path)
            slowest = max(changes, key=changes.get)
            yield at_most(f"Memory with retention full, {ranks:,} ranks", memory, limit_mb, "MB")
            yield at_most(f"Opening the page, {ranks:,} ranks", opening, 1, "s")
            what = f"The slowest change of window or tab, {ranks:,} ranks"
            yield at_most(what, changes[slowest], 0.4, "s", f" (`{slowest}`)")
