"""Ten times the ranks, the history or the KV events, in CPU time."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, median

from benchmarks.kv_events import Case, traffic
from benchmarks.measuring import Line, at_most, cpu_of
from sglscope.dashboard.app.page import Page
from sglscope.simulation import fleet as offline
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.scenarios import FleetSpec
from tests.support.playing import played, simulated


def ratio(small: Callable[[], object], large: Callable[[], object]) -> float:
    """Each side takes about as long, and they take turns, so that a noisy host slows both alike."""
    small()  # fills the caches of the first call
    rounds = [(mean(cpu_of(small) for _ in range(10)), cpu_of(large)) for _ in range(5)]
    return median(large_s / small_s for small_s, large_s in rounds)


def lines() -> Iterator[Line]:
    minute = list(offline.play(FleetSpec(1, 8, kv_events=False), 60))
    small, large = (
        [each._replace(server=f"gpu-{copy}") for each in minute for copy in range(servers)]
        for servers in (12, 120)
    )
    yield at_most(
        "Storing and diagnosing 960 ranks over 96",
        ratio(partial(played, small), partial(played, large)),
        10,
        "×",
    )

    store = simulated(3000, servers=1, ranks=8, kv_events=False).store
    pages = (partial(Page, store, "server", f"window={seconds}") for seconds in (300, 3000))
    yield at_most("A page of 50 minutes over one of 5", ratio(*pages), 10, "×")

    bodies, _ = traffic(Case("", ranks=1, page=16, capacity=2000, prompt=64, requests=20_000))
    batches = [Exchange(offline.DEFAULT_START, "a", "kv", body, 0, seq) for seq, body in enumerate(bodies)]
    tenth = batches[: len(batches) // 10]
    yield at_most("Ten times the KV events", ratio(partial(played, tenth), partial(played, batches)), 10, "×")
