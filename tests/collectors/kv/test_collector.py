"""The whole collector, against a simulated server."""

import time

from sglscope.config.settings import Settings
from sglscope.model.records import KvStream
from sglscope.model.targets import KvEndpoint, Target
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.watching.collector import Collector
from tests.collectors.kv.events import payload, stored
from tests.support.waiting import wait_for


def test_ranks_are_found_with_no_flag_and_match_the_server_across_a_restart():
    with (
        FleetThread(FleetSpec(servers=1, ranks=2, history_s=30)) as fleet,
        Collector(Settings((Target("gpu-a", fleet.servers[0].url),), interval_s=0.1)) as collector,
    ):

        def matches(restarts):
            rows = collector.store.table(KvStream)
            seen = [
                (row.state, row.restarts, sum(tier.tokens for tier in row.tiers.values())) for row in rows
            ]
            return seen == [("exact", restarts, fleet.resident_tokens("gpu-a", rank)) for rank in (0, 1)]

        fleet.idle()
        assert fleet.resident_tokens("gpu-a", 0) > 0
        wait_for(lambda: matches(restarts=0))
        fleet.start("gpu-a")
        fleet.idle()
        wait_for(lambda: matches(restarts=1))


def test_a_flood_shows_as_lost_batches_while_polling_goes_on(publishers):
    publisher = publishers(queued=10)
    body = payload(stored(range(2**40, 2**40 + 2000), page=1))
    with FleetThread(FleetSpec(servers=1, ranks=1)) as fleet:
        target = Target("a", fleet.servers[0].url, kv_endpoints={0: KvEndpoint(publisher.events)})
        with Collector(Settings((target,), interval_s=0.1)) as collector:
            store = collector.store
            wait_for(lambda: store.target("a").model and store.table(KvStream))
            publisher.await_subscriber()
            sequences, began = iter(range(10**7)), time.time()

            def flood_has_shown():
                for _ in range(2000):
                    publisher.send(next(sequences), body)
                return store.table(KvStream)[0].lost_batches and len(store.series("a", ["up"], began)) >= 5

            wait_for(flood_has_shown)
            assert store.series("a", ["up"], began)["up"].all()
            assert store.origin.problems == ()
