"""What a scrape costs, and reading it back from Prometheus: `python -m benchmarks.exporter [SERVERS]`."""

import sys
import time
from collections.abc import Callable
from functools import partial

from sglscope.collectors.prometheus import open_prometheus
from sglscope.collectors.prometheus.api import Api
from sglscope.collectors.prometheus.present import read_present
from sglscope.collectors.series.grid import Steps, peaks
from sglscope.collectors.serving import exporter
from tests.support.playing import simulated
from tests.support.prometheus import prometheus, query
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

RANKS = 8
SCRAPES = 20


def report(what: str, work: Callable[[], object], runs: int = 3) -> None:
    started = time.thread_time()
    for _ in range(runs):
        work()
    print(f"{what}: {(time.thread_time() - started) / runs * 1000:,.0f} ms of CPU")


def main(servers: int) -> None:
    store = simulated(20, servers=servers, ranks=RANKS).store
    text = exporter.render(store)
    series = sum(not line.startswith(b"#") for line in text.splitlines())
    print(f"{servers * RANKS:,} ranks: {series:,} series, {len(text) / 1e6:.1f} MB")
    report("one scrape", lambda: exporter.render(store))

    # The simulated clock is not ours.
    clock = b"sglscope_collector_timestamp_seconds{"
    lines = [line for line in text.splitlines(keepends=True) if not line.startswith(clock)]
    body = b"".join([*lines, clock + b'simulated="true"} %f\n' % time.time()])
    metrics = reply(body, headers={"Content-Type": exporter.CONTENT_TYPE})
    with ScriptedServer({"/metrics": metrics}) as shard, prometheus([shard.port]) as url:
        wait_for(lambda: query(url, f"sum_over_time(up[5m]) >= {SCRAPES}"), 120)
        api = Api(url, None, None, {})
        report("reading the present", lambda: read_present(api, time.time()))
        api.close()
        with open_prometheus(url) as history:
            keys = {info.name: tuple(range(RANKS)) for info in history.targets()}
            now = history.now()
            chart = partial(
                peaks, history, keys, ("num_waiting_reqs",), Steps.covering(now - SCRAPES, now, 1)
            )
            report(f"a chart of {SCRAPES} scrapes, fetched", chart, runs=1)
            report("the same from the cache", chart)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 128)
