"""A month on a stepped clock, with real sockets, a recording, messages, and pods that come and go.

The clock moves two minutes at each round of polls. A pod is replaced every three hours, one is dead for
an hour each day, and the recording keeps a week.
"""

import re
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.measuring import MEGABYTE, Line, fleet_of, memory_mb
from benchmarks.soak import LEVEL
from sglscope.cli.running import prepare_process
from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.storage.recording.recorder import Recorder
from sglscope.watching.collector import Collector
from tests.drills.messages import notifier_for
from tests.support.receivers import Webhook
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_for

STEP_S, HOUR_S, DAY_S, DAYS = 120, 3600, 86_400, 30


def pods(urls: list[str], dead_url: str, elapsed_s: int) -> list[Target]:
    turns = elapsed_s // (3 * HOUR_S)
    targets = [Target(f"pod-{place}-{(turns + place) // len(urls)}", url) for place, url in enumerate(urls)]
    return targets + [Target(f"dead-{elapsed_s // DAY_S}", dead_url)] * (elapsed_s % DAY_S < HOUR_S)


def are_polled(collector: Collector, names: set[str]) -> bool:
    """Taking in a target needs a tenth of a real second, in which the clock must not run on."""
    return names == {name for name, writer in collector.writers.items() if writer.polled}


def run(urls: list[str], dead_url: str, hook: Webhook, folder: Path) -> Iterator[tuple[float, int, float]]:
    """Yields the memory, the threads and the size on disk once a day."""
    now = began = time.time()
    settings = Settings(tuple(pods(urls, dead_url, 0)), interval_s=0.01, metrics_interval_s=0.5)
    collector = Collector(settings)
    store = collector.store
    store.clock = lambda: now
    store.update_origin(interval_s=STEP_S)
    recorder = Recorder(store, folder, settings.record_max_bytes, 7 * DAY_S, DAY_S)
    notify = notifier_for(hook, store, folder)
    with patch("sglscope.common.clock.now", store.clock), collector:
        for elapsed_s in range(0, DAYS * DAY_S, STEP_S):
            now = began + elapsed_s
            if elapsed_s % HOUR_S == 0:
                collector.watch(wanted := pods(urls, dead_url, elapsed_s))
                recorder.flush()
                wait_for(partial(are_polled, collector, {each.name for each in wanted}))
            time.sleep(settings.interval_s)
            collector.evaluate(now)
            notify()
            if elapsed_s % DAY_S == DAY_S - STEP_S:
                size = sum(path.stat().st_size for path in folder.rglob("*.parquet"))
                yield memory_mb(), threading.active_count(), size / MEGABYTE
        recorder.close()
    assert store.origin.problems == (), store.origin.problems


def lines() -> Iterator[Line]:
    with (
        fleet_of(16, kv_events=False) as targets,
        ScriptedServer() as dead,
        Webhook() as hook,
        tempfile.TemporaryDirectory() as folder,
    ):
        dead.stop()
        prepare_process(with_page=False)
        days = np.array(list(run([each.partition("=")[2] for each in targets], dead.url, hook, Path(folder))))
    thirds = np.array([part.mean(axis=0) for part in np.array_split(days, 3)])
    for name, (first, middle, last) in zip(("Memory in MB", "Threads", "Disk in MB"), thirds.T, strict=True):
        what = f"{name}, the mean of each third of {DAYS} days"
        yield Line(what, f"{first:.0f}, {middle:.0f}, {last:.0f}", "levels off", bool(last <= LEVEL * middle))
    told = len({name for each in hook.got for name in re.findall(r"dead-\d+", each.title + each.body)})
    yield Line(f"Of its {DAYS} dead pods, those that a message names", str(told), str(DAYS), told == DAYS)
