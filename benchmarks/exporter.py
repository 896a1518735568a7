"""What a scrape costs, and reading it back from Prometheus."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.measuring import Line, amount, cpu_of
from sglscope.diagnosis.rules import describe
from sglscope.server import exporter
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.history import Steps
from sglscope.storage.prometheus.api import Api
from sglscope.storage.prometheus.present import read_fleet_state
from tests.support.playing import simulated
from tests.support.prometheus import prometheus, query
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

SERVERS, RANKS = 128, 8
SCRAPES = 20


def report(what: str, work: Callable[[], object], runs: int = 3) -> Line:
    return Line(what, amount(1000 * min(cpu_of(work) for _ in range(runs)), "ms"))


def lines() -> Iterator[Line]:
    store = simulated(20, servers=SERVERS, ranks=RANKS).store
    text = exporter.render(store)
    series = sum(not line.startswith(b"#") for line in text.splitlines())
    size = f"{SERVERS * RANKS:,} ranks: {series:,} series, {len(text) / 1e6:.1f} MB"
    yield report(f"Rendering /metrics at {size}", lambda: exporter.render(store))

    # The simulated clock is not ours.
    clock = b"sglscope_collector_timestamp_seconds{"
    kept = [line for line in text.splitlines(keepends=True) if not line.startswith(clock)]
    body = b"".join([*kept, clock + b'simulated="true"} %f\n' % time.time()])
    metrics = reply(body, headers={"Content-Type": exporter.CONTENT_TYPE})
    with ScriptedServer({"/metrics": metrics}) as shard, prometheus([shard.port]) as url:
        wait_for(lambda: query(url, f"sum_over_time(up[5m]) >= {SCRAPES}"), 120)
        api = Api(url, None, None, {})
        yield report(
            "Reading their present from Prometheus", lambda: read_fleet_state(api, describe, time.time())
        )
        api.close()
        with open_prometheus(url) as history:
            keys = {info.name: tuple(range(RANKS)) for info in history.targets()}
            now = history.now()
            chart = partial(
                history.fleet_series, ("num_waiting_reqs",), Steps.covering(now - SCRAPES, now, 1), keys
            )
            yield report(f"Fetching a chart of {SCRAPES} scrapes", chart, runs=1)
