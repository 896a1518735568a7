"""Reads every rank's sockets in a thread of its own, since a backlog would stall an event loop."""

import queue
import threading
import time
from contextlib import suppress

from sglscope.collectors.kv.cache import Budget
from sglscope.collectors.kv.sharing import Sharing
from sglscope.collectors.kv.sockets import Plan, RankSockets, Sockets
from sglscope.collectors.kv.writer import KvWriter, RankMeter
from sglscope.common import clock
from sglscope.common.limits import KV_MEMORY_BYTES
from sglscope.model.catalog import KV
from sglscope.model.records import KvOverlap, KvSharing, KvStream
from sglscope.model.sink import Sink

WRITE_EVERY_S = KV.period_s or 1
_PAUSE_S = 0.05  # letting batches pile up between drains makes each cheaper
_REPLAY_PAUSE_S = 0.005  # other ranks may be waiting for their turn


class Subscriber:
    """Reads the KV events of all targets, and writes their figures once a second."""

    def __init__(self, store: Sink, memory_bytes: int = KV_MEMORY_BYTES) -> None:
        """`memory_bytes` bounds the block hashes that are remembered, of all targets together."""
        self._store = store
        self._budget = Budget(memory_bytes)
        self._new_plans: queue.SimpleQueue[tuple[str, Plan | None]] = queue.SimpleQueue()
        self._plans: dict[str, Plan] = {}
        self._writers: dict[str, KvWriter] = {}
        self._meters: dict[str, dict[int, RankMeter]] = {}
        self._sharing = Sharing(store, self._meters)
        self._links: dict[str, dict[int, RankSockets]] = {}

    def follow(self, target: str, plan: Plan | None) -> None:
        """From any thread: subscribe as planned, or with None, forget the target."""
        if plan is not None:
            with suppress(KeyError):  # the target has just been dropped
                self._store.update_target(target, kv_detail=plan.detail)
        self._new_plans.put((target, plan))

    def writer(self, target: str) -> KvWriter:
        """Once `run` has started, only its thread may call this."""
        if target not in self._writers:
            self._writers[target] = KvWriter(self._store, target, self._budget, self._sharing.refresh)
            self._meters[target] = self._writers[target].meters
        return self._writers[target]

    def run(self, stop: threading.Event) -> None:
        """After a failure it can be run again, and carries on."""
        with Sockets() as sockets:
            try:
                self._loop(stop, sockets)
            finally:
                links, self._links = self._all_links(), {}
                for link in links:
                    link.close()

    def _loop(self, stop: threading.Event, sockets: Sockets) -> None:
        busy = {link for target, plan in self._plans.items() for link in self._link(target, plan, sockets)}
        waiting: set[RankSockets] = set()
        write_due = time.monotonic() + WRITE_EVERY_S  # by then the sockets have had their chance to connect
        while not stop.wait(0 if busy else _REPLAY_PAUSE_S if waiting else _PAUSE_S):
            while not self._new_plans.empty():
                busy.update(self._adopt(*self._new_plans.get(), sockets))
            due = {*busy, *waiting, *sockets.ready()}
            busy = {link for link in due if link.service()}
            waiting = {link for link in due if link.waiting}
            if time.monotonic() >= write_due:
                write_due = time.monotonic() + WRITE_EVERY_S
                self._write()
                busy.update(
                    [link for link in self._all_links() if link not in busy and link.reopen_if_broken()]
                )

    def _adopt(self, target: str, plan: Plan | None, sockets: Sockets) -> list[RankSockets]:
        links, writer = self._links.setdefault(target, {}), self.writer(target)
        feeds = plan.feeds if plan else {}
        for rank in [rank for rank, link in links.items() if link.feed != feeds.get(rank)]:
            links.pop(rank).close()
            writer.drop(rank)
        if plan is not None:
            self._plans[target] = plan
            return self._link(target, plan, sockets)
        for rank in list(writer.meters):
            writer.drop(rank)
        for table in (self._plans, self._links, self._writers, self._meters):
            table.pop(target, None)
        for row_type in (KvStream, KvSharing, KvOverlap):
            self._store.put_rows(row_type, target, [])
        return []

    def _link(self, target: str, plan: Plan, sockets: Sockets) -> list[RankSockets]:
        links = self._links.setdefault(target, {})
        for rank in plan.feeds.keys() - links.keys():
            stream = self.writer(target).stream(rank)
            stream.replay_on_join = plan.replay_on_join
            links[rank] = RankSockets(sockets, plan.feeds[rank], stream)
        return list(links.values())

    def _write(self) -> None:
        now = clock.now()
        disconnected = {
            target: {rank: why for rank, link in links.items() if (why := link.why_disconnected)}
            for target, links in self._links.items()
        }
        for target, reasons in disconnected.items():  # first, since a write compares the ranks of all targets
            self._writers[target].mark_disconnected(reasons)
        for target, reasons in disconnected.items():
            self._writers[target].write(now, reasons)

    def _all_links(self) -> list[RankSockets]:
        return [link for links in self._links.values() for link in links.values()]
