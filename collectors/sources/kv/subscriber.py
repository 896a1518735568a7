"""The thread that drains every rank's sockets. It is synchronous: a backlog would stall an event loop."""

import queue
import selectors
import threading
import time

import zmq

from sglscope.collectors.series.catalog import KV
from sglscope.collectors.series.store import Store
from sglscope.collectors.sources.kv.link import Link, Socket
from sglscope.collectors.sources.kv.plan import Plan
from sglscope.collectors.sources.kv.writer import KvWriter

_PAUSE_S = 0.05  # letting batches pile up between drains halves the cost of each
_MOST_SOCKETS = 65_535


class Subscriber:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._plans: queue.SimpleQueue[tuple[str, Plan | None]] = queue.SimpleQueue()
        self._writers: dict[str, KvWriter] = {}
        self._links: dict[str, dict[int, Link]] = {}

    def follow(self, target: str, plan: Plan | None) -> None:
        """From any thread: subscribe as planned, or with None, forget the target."""
        self._plans.put((target, plan))

    def writer(self, target: str) -> KvWriter:
        """For this thread, or for any before it runs."""
        if target not in self._writers:
            self._writers[target] = KvWriter(self._store, target)
        return self._writers[target]

    def run(self, stop: threading.Event) -> None:
        context: zmq.Context[Socket] = zmq.Context()
        context.set(zmq.MAX_SOCKETS, min(_MOST_SOCKETS, int(context.get(zmq.SOCKET_LIMIT))))
        with selectors.DefaultSelector() as selector:
            try:
                self._loop(stop, context, selector)
            finally:
                for link in self._all_links():
                    link.close()
                context.destroy(linger=0)

    def _loop(
        self, stop: threading.Event, context: zmq.Context[Socket], selector: selectors.BaseSelector
    ) -> None:
        busy: set[Link] = set()
        write_due = 0.0
        while not stop.wait(0 if busy else _PAUSE_S):
            while not self._plans.empty():
                busy.update(self._adopt(*self._plans.get(), context, selector))
            busy.update(key.data for key, _ in selector.select(0))
            busy = {link for link in busy if link.service()}
            if time.monotonic() >= write_due:
                write_due = time.monotonic() + (KV.period_s or 1)
                self._write()
                for link in self._all_links():
                    if link.problem:
                        link.open()
                        busy.add(link)
                    elif link.replay_overdue:
                        busy.add(link)

    def _adopt(
        self, target: str, plan: Plan | None, context: zmq.Context[Socket], selector: selectors.BaseSelector
    ) -> list[Link]:
        links, writer = self._links.setdefault(target, {}), self.writer(target)
        feeds = plan.feeds if plan else {}
        for rank in [rank for rank, link in links.items() if link.feed != feeds.get(rank)]:
            links.pop(rank).close()
            del writer.streams[rank]
        if plan is None:
            del self._links[target], self._writers[target]
            return []
        for rank in feeds.keys() - links.keys():
            stream = writer.stream(rank)
            stream.can_replay, stream.replay_on_join = feeds[rank].replay is not None, plan.replay_on_join
            links[rank] = Link(context, selector, feeds[rank], stream)
        self._store.update_target(target, kv_detail=plan.detail)
        return list(links.values())

    def _write(self) -> None:
        for target, links in self._links.items():
            silent = {
                rank: link.problem or link.feed.silence for rank, link in links.items() if not link.connected
            }
            self._writers[target].write(time.time(), silent)

    def _all_links(self) -> list[Link]:
        return [link for links in self._links.values() for link in links.values()]
