"""Builds incident.html from the recording of real SGLang 1.0.1: `python -m notebooks.data.make_incident`."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC
from pathlib import Path

from sglscope.common.files import write_atomically
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.deprecations.callers import CallCounter
from sglscope.deprecations.table import ROUTES
from sglscope.sglang.logs.extractors import LogDecoder
from sglscope.simulation.exchange import Exchange
from sglscope.watching.running import play
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import Recording

TARGET = "gpu-a"
RECORDING = Recording("1.0.1")
NOTE = "Real SGLang 1.0.1 on a CPU, with a tiny model. Rank 1 was held with SIGSTOP for 15 s."


def write_incident(path: Path) -> None:
    ready = RECORDING.facts["marks"]["ready"]
    first, *rest = (each for each in recorded_exchanges(RECORDING, TARGET) if each.time >= ready)
    collector = played([first], interval_s=0.5)
    play(collector, _with_log(rest, collector.writers[TARGET].call_counter))
    store = collector.store
    store.clock = lambda: rest[-1].time
    write_atomically(path, snapshot_html(store, store.start(), store.now(), note=NOTE))


def _with_log(exchanges: Iterable[Exchange], call_counter: CallCounter) -> Iterator[Exchange]:
    """Gives the ledger each logged call in its turn, as if the log were being followed."""
    batches = LogDecoder(ROUTES, UTC).batches(RECORDING.bytes("server.log"))
    calls = deque(call for batch in batches for call in batch)
    for exchange in exchanges:
        while calls and calls[0].time <= exchange.time:
            call_counter.logged([calls.popleft()], backlog=False, now=exchange.time)
        yield exchange


if __name__ == "__main__":
    write_incident(Path(__file__).with_name("incident.html"))
