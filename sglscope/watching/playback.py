"""Feeds past traffic to a collector that has yet to start, as if it had been watching."""

from collections.abc import Iterable
from typing import Protocol

from sglscope.collectors import failures
from sglscope.collectors.protocol.kv_events import decode_batch
from sglscope.collectors.protocol.loads import LOADS_ROUTE, decode_get_load, decode_loads
from sglscope.collectors.protocol.metrics import decode_metrics
from sglscope.collectors.protocol.server_info import decode_server_info
from sglscope.common.errors import DecodeError
from sglscope.watching.collector import EVALUATE_EVERY_S, Collector, TargetWriter


class Exchange(Protocol):
    @property
    def time(self) -> float: ...
    @property
    def server(self) -> str: ...
    @property
    def kind(self) -> str:
        """One of server_info, loads, get_load, metrics, kv, and timeout for a poll that hung."""

    @property
    def body(self) -> bytes | None:
        """None if the connection was refused."""

    @property
    def rank(self) -> int: ...
    @property
    def seq(self) -> int: ...


def play(
    collector: Collector, exchanges: Iterable[Exchange], evaluate_every_s: float = EVALUATE_EVERY_S
) -> None:
    """The exchanges are in order of time. The store's clock follows them, and is then put back."""
    store, real_clock = collector.store, collector.store.clock
    now = written = evaluated = 0.0
    store.clock = lambda: now

    def write_kv() -> None:
        for name in collector.writers:
            collector.subscriber.writer(name).write(now, {})

    try:
        for exchange in exchanges:
            # Between two moments, so that the rules see every server's reply of the first.
            if now and exchange.time > now:
                if now >= written + 0.99:
                    write_kv()
                    written = now
                if now >= evaluated + 0.99 * evaluate_every_s:
                    collector.evaluate(now)
                    evaluated = now
            now = max(now, exchange.time)
            _deliver(collector, collector.writers[exchange.server], exchange)
        if now:
            write_kv()
            collector.evaluate(now)
    finally:
        store.clock = real_clock


def _deliver(collector: Collector, writer: TargetWriter, exchange: Exchange) -> None:
    time, kind, body = exchange.time, exchange.kind, exchange.body
    if kind == "timeout":
        writer.on_poll_failure(time, failures.timed_out(LOADS_ROUTE, collector.settings.timeout_s))
    elif body is None:
        if kind in ("loads", "get_load"):
            writer.on_poll_failure(time, failures.from_transport(LOADS_ROUTE, ConnectionRefusedError()))
    elif kind == "kv":
        stream = collector.subscriber.writer(exchange.server).stream(exchange.rank)
        stream.live(decode_batch(exchange.seq, body))
    elif kind == "server_info":
        writer.on_server_info(decode_server_info(body))
    elif kind == "metrics":
        writer.on_scrape(time, decode_metrics(body, collector.settings.routes))
    else:
        if kind == "get_load":
            writer.on_own_call("/get_load", 1)
        try:
            writer.on_loads(time, decode_loads(body) if kind == "loads" else decode_get_load(body))
        except DecodeError as error:
            writer.on_poll_failure(time, failures.unreadable(LOADS_ROUTE, error))
