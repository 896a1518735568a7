"""Runs a collector on real servers or on the simulated fleet, and records if asked to."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from sglscope.collectors import failures
from sglscope.collectors.discovery.look_ups import RouterLookUp
from sglscope.common.errors import DecodeError, InputError
from sglscope.common.words import parse_duration
from sglscope.config.settings import Settings
from sglscope.model.deployments import DEPLOYMENT_LABEL, ROUTER_LABEL
from sglscope.model.targets import Target
from sglscope.sglang.kv_events import decode_batch
from sglscope.sglang.loads import LEGACY_ROUTE, LOADS_ROUTE, decode_get_load, decode_loads
from sglscope.sglang.metrics import decode_metrics
from sglscope.sglang.router import decode_workers
from sglscope.sglang.router_metrics import decode_router_metrics
from sglscope.sglang.server_info import decode_server_info
from sglscope.simulation import router
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from sglscope.watching.collector import EVALUATE_EVERY_S, Collector
from sglscope.watching.target_writer import TargetWriter

MOST_DEMO_HISTORY_S = 3600
MOST_DEMO_RANKS = 2048

_FLUSH_EVERY_S = 5.0
_OF_ROUTER = ("workers", "router_metrics")
_DEMO_DEPLOYMENT = "chat"
_DEMO_NAMES = {"10.0.3.17": "old router", "10.0.8.0/24": "batch jobs"}


@contextmanager
def collecting(settings: Settings) -> Iterator[Collector]:
    if not settings.targets and not settings.file_sd:
        raise InputError(
            "There is nothing to watch. Give a server, as in gpu-a:30000, or try `sglscope demo`."
        )
    with _running(Collector(settings)) as collector:
        yield collector


@contextmanager
def simulating(settings: Settings, spec: FleetSpec) -> Iterator[Collector]:
    """Run the ordinary collectors on a simulated fleet, after feeding them its past."""
    with FleetProcess(spec) as fleet:
        labels = {DEPLOYMENT_LABEL: _DEMO_DEPLOYMENT, ROUTER_LABEL: router.NAME} if fleet.router_url else {}
        targets = tuple(
            Target(name, url, labels=labels, logs=(str(log),)) for name, url, log in fleet.servers
        )
        if url := fleet.router_url:
            targets += (Target(router.NAME, url, labels=labels, metrics_url=url),)
        settings = replace(settings, targets=targets, simulated=True, caller_names=_DEMO_NAMES, log_zone=None)
        collector = Collector(settings, since=next(fleet.history()).time if spec.history_s else None)
        collector.follow_logs()
        try:
            logs = [log for writer in collector.writers.values() for log in writer.logs]
            while not all(log.status().caught_up or log.status().problem for log in logs):
                time.sleep(0.01)
            play(collector, fleet.history())
        except BaseException:
            collector.close()
            raise
        with _running(collector):
            yield collector


def demo_spec(
    servers: int, ranks: int, scenario: str, release: str, seed: int, history: str | float
) -> FleetSpec:
    history_s = 0 if str(history).strip() in ("0", "0s") else parse_duration(history)
    if history_s > MOST_DEMO_HISTORY_S:
        raise InputError("The simulated fleet can have an hour of history, and no more.")
    if servers * ranks > MOST_DEMO_RANKS:
        raise InputError(f"The simulated fleet can have {MOST_DEMO_RANKS:,} ranks in all, and no more.")
    try:
        return FleetSpec(
            servers, ranks, release, scenario.strip().lower(), seed, history_s, router=servers > 1
        )
    except ValueError as error:
        raise InputError(f"Cannot simulate that: {error}.") from None


@contextmanager
def _running(collector: Collector) -> Iterator[Collector]:
    settings = collector.settings
    with ExitStack() as stack:
        if settings.record is not None:
            from sglscope.storage.recording.history import RecordedHistory
            from sglscope.storage.recording.recorder import Recorder

            limits = (settings.record_max_bytes, settings.record_max_age_s, settings.record_detail_s)
            recorder = stack.enter_context(closing(Recorder(collector.store, settings.record, *limits)))
            recorder.restore()
            collector.history = RecordedHistory(collector.store, settings.record)
        stack.callback(collector.store.stop)
        stack.enter_context(collector)
        if settings.record is not None:
            collector.workers.repeat("recorder", _FLUSH_EVERY_S, recorder.flush)
        yield collector


def play(
    collector: Collector, exchanges: Iterable[Exchange], evaluate_every_s: float = EVALUATE_EVERY_S
) -> None:
    """Feed past traffic, in order of time, to a collector that has not started. Its clock follows along."""
    store, real_clock = collector.store, collector.store.clock
    now = written = evaluated = 0.0
    store.clock = lambda: now

    def write_kv() -> None:
        for name in collector.writers:
            collector.subscriber.writer(name).write(now, {})

    try:
        for exchange in exchanges:
            # The rules run only when the time moves on, so that they see every reply of the moment before.
            if now and exchange.time > now:
                if now >= written + 0.99:
                    write_kv()
                    written = now
                if now >= evaluated + 0.99 * evaluate_every_s:
                    collector.evaluate(now)
                    evaluated = now
            now = max(now, exchange.time)
            if exchange.kind in _OF_ROUTER:
                _deliver_from_router(collector, exchange)
            elif writer := collector.writers.get(exchange.server):  # Its router may no longer list it.
                _deliver(collector, writer, exchange)
        if now:
            write_kv()
            collector.evaluate(now)
    finally:
        store.clock = real_clock


def _deliver_from_router(collector: Collector, exchange: Exchange) -> None:
    time, body, discovery = exchange.time, exchange.body, collector.discovery
    if writer := collector.writers.get(exchange.server):
        writer.on_router()
        collector.adopt_at_once(time)
    router = collector.routers[exchange.server]
    refusal = failures.from_transport("/workers", ConnectionRefusedError())
    if exchange.kind == "router_metrics" and body:
        router.on_scrape(time, decode_router_metrics(body))
    elif exchange.kind == "router_metrics":
        router.on_scrape_failure(time, refusal.detail)
    elif body:
        found = RouterLookUp(router.target).servers_among(decode_workers("/workers", body))
        discovery.note_found(router.target.url, found)
    else:
        discovery.note_failure(router.target.url, refusal)
    if discovery.changed:
        collector.adopt_at_once(time)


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
            writer.on_legacy_poll(LEGACY_ROUTE, 1)
        try:
            writer.on_loads(time, decode_loads(body) if kind == "loads" else decode_get_load(body))
        except DecodeError as error:
            writer.on_poll_failure(time, failures.unreadable(LOADS_ROUTE, error))
