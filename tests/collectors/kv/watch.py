"""A running subscriber with one target."""

import threading
from concurrent.futures import ThreadPoolExecutor

from sglscope.collectors.kv.sockets import plan_feeds
from sglscope.collectors.kv.subscriber import Subscriber
from sglscope.model.records import KvStream, TargetInfo
from sglscope.model.targets import KvEndpoint, Target
from sglscope.storage.memory import Store
from tests.support.waiting import wait_for

URL = "http://127.0.0.1:1"  # never called


class Watch:
    def __init__(self):
        self.store = Store()
        self.store.put_target(TargetInfo("a", URL))
        self.subscriber = Subscriber(self.store)
        self.start()

    def start(self):
        self._stop, self._thread = threading.Event(), ThreadPoolExecutor(1)
        self._running = self._thread.submit(self.subscriber.run, self._stop)

    def close(self):
        self._stop.set()
        self._thread.shutdown()
        self._running.result()

    def follow(self, info=None, **options):
        self.subscriber.follow("a", plan_feeds(Target("a", URL, **options), info))

    def join(self, *publishers, replay=True, **options):
        """Follow a rank for each publisher, and return once all have the subscription."""
        endpoints = [KvEndpoint(each.events, each.replay if replay else None) for each in publishers]
        self.follow(kv_endpoints=dict(enumerate(endpoints)), **options)
        for publisher in publishers:
            publisher.await_subscriber()

    def row(self, rank=0, **expected):
        """Wait for the rank's row to have these values; `blocks` stands for the GPU's."""

        def look():
            if self._running.done():
                self._running.result()
            row = next((row for row in self.store.table(KvStream) if row.dp_rank == rank), None)
            seen[:] = [row]
            return row and all(_value(row, name) == value for name, value in expected.items()) and row

        seen = []
        try:
            return wait_for(look)
        except AssertionError:
            raise AssertionError(f"wanted {expected}, got {seen}") from None


def _value(row, name):
    if name == "blocks":
        return row.tiers["GPU"].blocks if "GPU" in row.tiers else 0
    if name == "tokens":
        return {tier: contents.tokens for tier, contents in row.tiers.items() if contents.tokens}
    return getattr(row, name)
