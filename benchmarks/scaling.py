"""Ten times the ranks, the history or the KV events, in CPU time; the least of three runs."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.measuring import Line, at_most, cpu_of
from sglscope.dashboard.web.page import Page
from sglscope.simulation import offline
from sglscope.simulation.spec import FleetSpec
from tests.support.playing import played, simulated


def ratio(small: Callable[[], object], large: Callable[[], object]) -> float:
    pairs = [(cpu_of(small), cpu_of(large)) for _ in range(3)]
    return min(large_s for _, large_s in pairs) / min(small_s for small_s, _ in pairs)


def lines() -> Iterator[Line]:
    traffic = list(offline.play(FleetSpec(1, 8, kv_events=False), 60))
    small, large = (
        [each._replace(server=f"gpu-{copy}") for each in traffic for copy in range(servers)]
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

    events = [each for each in offline.play(FleetSpec(1, 8), 1200) if each.kind in ("server_info", "kv")]
    tenth = events[: len(events) // 10]
    times = sum(len(each.body) for each in events) / sum(len(each.body) for each in tenth)
    yield at_most(
        "Ten times the KV events",
        ratio(partial(played, tenth), partial(played, events)) * 10 / times,
        10,
        "×",
    )
