"""Starts and stops everything that fills a store."""

import asyncio
import threading
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple, Self

from sglscope.collectors.discovery.look_ups import RouterLookUp
from sglscope.collectors.discovery.servers import Discovery
from sglscope.collectors.failures import PollError
from sglscope.collectors.kv.subscriber import Subscriber
from sglscope.collectors.poller import Poller
from sglscope.collectors.polling import keep_polling, run_together
from sglscope.collectors.routers.scraper import RouterScraper
from sglscope.common import clock, limits
from sglscope.common.errors import InputError
from sglscope.common.workers import Workers
from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.messages import message
from sglscope.model.records import Event
from sglscope.model.targets import Target, metrics_source, tls_context
from sglscope.sglang.router import Worker
from sglscope.storage.history import History, Origin
from sglscope.storage.memory import Store
from sglscope.watching.deploys import DeployJudge
from sglscope.watching.exporters import Machines
from sglscope.watching.replay import evaluator_for
from sglscope.watching.routers import WatchedRouter
from sglscope.watching.target_writer import TargetWriter

EVALUATE_EVERY_S = 1.0
_DISCOVERY_S = 10  # A server that is found this soon after watching began was there before.


class _Departure(NamedTuple):
    time: float
    writer: TargetWriter | None = None  # It is kept for a while, in case the server returns.


class Collector:
    """Watches a fleet: it runs the pollers, log followers, KV subscriber and rules on one store."""

    def __init__(self, settings: Settings, since: float | None = None) -> None:
        """`since` is when watching began. Give it if earlier traffic is going to be fed in."""
        self.settings = settings
        origin = Origin(
            settings.interval_s,
            simulated=settings.simulated,
            silent_s=settings.thresholds.silent_s,
            starting_s=settings.thresholds.starting_s,
        )
        self.store = Store(origin, settings.retention_s, settings.minute_retention_s)
        self.history: History = self.store  # With a recording, this reaches back into it.
        self.subscriber = Subscriber(self.store, settings.kv_memory_bytes)
        self.workers = Workers(self.store.set_problem)
        self.writers: Mapping[str, TargetWriter] = {}  # Replaced whole, so that any thread can read it.
        self._evaluator = evaluator_for(self.store, settings)
        self._deploys = DeployJudge(self.store)
        self._evaluating = threading.Lock()  # also held while targets join and leave
        self.routers: Mapping[str, WatchedRouter] = {}
        self.discovery = Discovery(settings, self.store.set_problem, self._on_listing)
        self._departed: dict[str, _Departure] = {}  # in the order in which they left
        self._began = self.store.now() if since is None else since
        self._running = self._settled = self._skips_turn = False
        if settings.template:
            tls_context(settings.template.ca_file)
        self.watch(settings.targets, since)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def watch(self, targets: Iterable[Target], since: float | None = None) -> None:
        """Make these the given targets. Those that were there already carry on undisturbed."""
        given = tuple(targets)
        for target in given:  # the user's errors, raised where the user can see them
            tls_context(target.ca_file)
            metrics_source(target)
            _poller_type(target)
        self.discovery.give(given)
        if not self._running:  # otherwise the polling thread sees to it
            self.adopt_at_once(self.store.now() if since is None else since)

    def adopt_at_once(self, since: float) -> None:
        """Follow discovery in a collector that has not started."""
        before = self.writers
        self._adopt(since)
        for name, writer in before.items():
            if self.writers.get(name) is not writer:
                self._on_left(writer)

    def settled(self) -> bool:
        """Whether every look-up and target has been tried once, so that all routers' workers are known."""
        if not self._settled:
            with self._evaluating:
                present = (info for info in self.store.subjects() if info.state != "departed")
                in_store = {info.name for info in present if info.kind in ("server", "node")}
                polled = {name for name, writer in self.writers.items() if writer.polled}
                self._settled = in_store == polled and self.discovery.settled()
        return self._settled

    def follow_logs(self) -> None:
        for log in (
            log for each in (self.writers, self.routers) for owner in each.values() for log in owner.logs
        ):
            log.start()

    def start(self) -> None:
        self._running = True
        self.follow_logs()
        self.workers.run("polling", self._keep_polling)
        self.workers.run("KV subscriber", lambda: self.subscriber.run(self.workers.stopping))
        self.workers.repeat("diagnosis", EVALUATE_EVERY_S, self._evaluate_in_turn)

    def _evaluate_in_turn(self) -> None:
        """A large fleet is judged every other time. That halves the cost, and delays findings by a second."""
        self.store.set_problem("clock", clock.problem())
        self._skips_turn = len(self.writers) > limits.LARGE_FLEET and not self._skips_turn
        if not self._skips_turn:
            self.evaluate(self.store.now())

    def evaluate(self, now: float, final: bool = False) -> None:
        """Bring the callers and the findings up to date."""
        with self._evaluating:
            for writer in self.writers.values():
                writer.write_callers(now, final)
                is_caught_up = all(log.status().caught_up for log in writer.logs)
                writer.requests.write(now, is_caught_up)
                if writer.logs and is_caught_up:
                    writer.run.write(now)
                writer.families.write()
            self._evaluator.evaluate(now)
            self._deploys.evaluate(now, final)
            self._drop_departed(now)

    def close(self) -> None:
        self._running = False
        self.workers.stop()
        for writer in self.writers.values():
            writer.close()
        for router in self.routers.values():
            router.close()

    def _keep_polling(self) -> None:
        discovery, machines = self.discovery, Machines(self.store, self.settings.metrics_interval_s)
        run_together(
            keep_polling(self._current_writers, self._poll, self.workers, self._on_left),
            keep_polling(lambda: discovery.jobs, lambda key, job, _: discovery.run(key, job), self.workers),
            keep_polling(lambda: self.routers, self._scrape_router, self.workers),
            keep_polling(lambda: machines.of(self.writers), machines.scrape, self.workers),
        )

    def _current_writers(self) -> Mapping[str, TargetWriter]:
        if self.discovery.changed:
            self._adopt(self.store.now())
            self.follow_logs()
        return self.writers

    def _adopt(self, since: float) -> None:
        with self._evaluating:
            self.writers = {target.name: self._writer_for(target, since) for target in self.discovery.share()}
            self.store.families.keeps_all = len(self.writers) <= limits.FAMILY_TARGETS
            self._adopt_routers()

    def _writer_for(self, target: Target, since: float) -> TargetWriter:
        writer = self.writers.get(target.name)
        if writer and writer.target == target:
            return writer
        departure = self._departed.pop(target.name, None)
        if not writer and since - self._began > _DISCOVERY_S:
            self.store.add_event(Event(since, target.name, "join", message("joined")))
        earlier = departure and departure.writer
        earlier = earlier if earlier and earlier.target.url == target.url else None
        follow_kv, saw_router = self.subscriber.follow, self.discovery.saw_router
        return TargetWriter(target, self.settings, self.store, follow_kv, since, saw_router, earlier)

    def _adopt_routers(self) -> None:
        before, routers = self.routers, {}
        for target in self.discovery.our_routers():
            self._departed.pop(target.name, None)
            known = before.get(target.name)
            is_same = known is not None and known.target == target
            routers[target.name] = (
                known if known and is_same else WatchedRouter(target, self.settings, self.store)
            )
        self.routers = routers
        for name, router in before.items():
            if routers.get(name) is not router:
                router.close()
            if name not in routers and name not in self.writers:
                self._departed[name] = _Departure(self.store.now())
                router.depart(self.store.now())

    def _on_listing(self, look_up: RouterLookUp, listing: Sequence[Worker] | PollError) -> None:
        if router := self.routers.get(look_up.router.name):
            router.on_listing(self.store.now(), listing)

    async def _scrape_router(self, _: str, router: WatchedRouter, __: float) -> None:
        await RouterScraper(router.target, self.settings, router).run()

    async def _poll(self, _: str, writer: TargetWriter, phase: float) -> None:
        try:
            poller = _poller_type(writer.target)(
                writer.target, self.settings, writer, self.discovery.is_listed
            )
        except InputError as error:  # one target's fault must not stop the others
            writer.on_poll_failure(
                self.store.now(), PollError("unreachable", message("bad-options", reason=str(error)))
            )
            await asyncio.sleep(self.settings.interval_s)
        else:
            await poller.run(phase)

    def _on_left(self, writer: TargetWriter) -> None:
        name = writer.target.name
        writer.close()
        if name in self.writers:  # only its options changed
            return
        self.subscriber.follow(name, None)
        with self._evaluating:
            if writer.target.url not in self.discovery.routers:
                self._departed[name] = _Departure(self.store.now(), writer)
                writer.depart(self.store.now())

    def _drop_departed(self, now: float) -> None:
        kept_s = max(self.settings.retention_s, self.settings.minute_retention_s)
        for name, (left, _) in list(self._departed.items()):
            if now - left > kept_s or len(self._departed) > limits.DEPARTED:
                del self._departed[name]
                self.store.drop_target(name)
            elif now - left > self.store.raw_s:
                self._departed[name] = _Departure(left)
                if self.store.raw_start(name, LOADS) < inf:
                    self.store.drop_raw(name)


def _poller_type(target: Target) -> type[Poller]:
    if not target.is_grpc:
        return Poller
    try:
        from sglscope.collectors.grpc import GrpcPoller
    except ImportError:
        raise InputError(f"{target.url} needs the grpc extra: pip install 'sglscope[grpc]'.") from None
    return GrpcPoller
