"""A snapshot of 64 ranks × 15 minutes, polled each second, with KV events and metrics."""

import time
from collections.abc import Iterator
from heapq import merge

from benchmarks.measuring import MEGABYTE, Line, at_most
from sglscope.cli.running import prepare_process
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.simulation import fleet as offline
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.scenarios import FleetSpec
from tests.support.playing import played


def half(seed: int) -> Iterator[Exchange]:
    """A simulated past of more than 32 ranks is polled less often, so the fleet is made of two."""
    for exchange in offline.play(FleetSpec(4, 8, scenario="default", seed=seed, incident_at_s=600), 900):
        yield exchange._replace(server=f"{exchange.server}{seed}")


def lines() -> Iterator[Line]:
    store = played(merge(half(1), half(2), key=lambda exchange: exchange.time)).store
    prepare_process()  # as `serve` has, so that imports are not counted
    began = time.process_time()
    html = snapshot_html(store, store.start(), store.now())
    yield at_most("Building 64 ranks × 15 minutes", time.process_time() - began, 4, "s")
    yield at_most("Its size", len(html.encode()) / MEGABYTE, 6, "MB")
