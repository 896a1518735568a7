"""Starts and stops everything that fills a store, and passes what arrives to the right writer."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from sglscope.collectors.discovery.servers import Discovery
from sglscope.collectors.failures import PollError
from sglscope.collectors.kv.sockets import Plan, plan_feeds
from sglscope.collectors.kv.subscriber import Subscriber
from sglscope.collectors.loads.writer import LoadsWriter
from sglscope.collectors.logs.extractors import Call
from sglscope.collectors.logs.follower import LogFollower
from sglscope.collectors.logs.lifecycle import Occurrence, Record, Start
from sglscope.collectors.metrics.loads import ScrapedLoadsWriter
from sglscope.collectors.metrics.writer import MetricsWriter
from sglscope.collectors.poller import Poller, keep_polling, run_together
from sglscope.collectors.protocol.loads import Loads
from sglscope.collectors.protocol.metrics import Scrape
from sglscope.collectors.protocol.router import PD_ROLES
from sglscope.collectors.protocol.server_info import ServerInfo
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.workers import Workers
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.deprecations.visibility import doubt_about, followed_since
from sglscope.model.catalog import KV, ROUTES
from sglscope.model.messages import Message, message
from sglscope.model.records import Caller, Event, TargetInfo, Visibility
from sglscope.model.samples import Sample
from sglscope.model.targets import Target, metrics_source, tls_context
from sglscope.storage.history import Origin
from sglscope.storage.memory import Store
from sglscope.watching.families import FamilyWriter
from sglscope.watching.followed_requests import FollowedRequests
from sglscope.watching.replay import evaluator_for

_LOG_DELAY_S = 2.0  # how much later than its counter a call's log line may reach us
EVALUATE_EVERY_S = 1.0


class TargetWriter:
    """Listens to one target's Poller, and passes what it reads to the writers."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        store: Store,
        follow_kv: Callable[[str, Plan], None],
        started: float,
        saw_router: Callable[[Target], None],
    ) -> None:
        self.target = target
        self.polled = False
        self.last_reply: Loads | None = None  # as the server sent it, for the bridge
        self.call_counter = CallCounter(
            target.name, settings.routes, AddressBook(settings.caller_names), started
        )
        self.requests = FollowedRequests(store, target.name, settings)
        self.families = FamilyWriter(store, target.name)
        self.logs = [
            LogFollower(log, settings.routes, self._on_logged, settings.log_zone, self._on_log_record)
            for log in target.logs
        ]
        self._store, self._follow_kv, self._routes = store, follow_kv, settings.routes
        self._unlogged_paths: tuple[str, ...] | None = None  # until /server_info has been read
        self._saw_router = saw_router
        self._loads = LoadsWriter(store, target.name, self._on_restart)
        self._metrics = MetricsWriter(store, target.name)
        self._scraped_loads = ScrapedLoadsWriter(store, target.name, self._loads)
        self._restarted = False
        self._rate_due = 0.0
        labels = dict(target.labels)
        role = labels["role"] if labels.get("role") in PD_ROLES else None  # until a reply says otherwise
        store.put_target(TargetInfo(target.name, target.url, labels, role=role))
        follow_kv(target.name, plan_feeds(target, None))

    def on_loads(self, now: float, loads: Loads) -> bool:
        self._restarted = False
        self._loads.reply(now, loads)
        if not self.last_reply and loads.role and self.target.labels.get("role") in PD_ROLES:
            self._store.update_target(self.target.name, labels={**self.target.labels, "role": loads.role})
        self.last_reply, self.polled = loads, True
        return self._restarted

    def on_poll_failure(self, now: float, error: PollError) -> None:
        self._loads.failure(now, error)
        self.polled = True

    def on_poll_timed(self, now: float, up: bool, duration_s: float, lateness_s: float) -> None:
        self._loads.health(now, up, duration_s, lateness_s)

    def on_server_info(self, info: ServerInfo) -> None:
        self._loads.server_info(self._store.now(), info)
        self._unlogged_paths = info.unlogged_paths
        self._follow_kv(self.target.name, plan_feeds(self.target, info))

    def on_server_info_failure(self, detail: Message) -> None:
        self._store.update_target(self.target.name, info_detail=detail)

    def on_scrape(self, now: float, scrape: Scrape) -> None:
        self._metrics.scrape(now, scrape)
        self.families.add(now, scrape.body)
        self.call_counter.counted(now, scrape.routes)

    def on_lone_scrape(self, now: float, scrape: Scrape) -> None:
        self._scraped_loads.scrape(now, scrape)
        self.last_reply, self.polled = None, True
        self.on_scrape(now, scrape)

    def on_scrape_failure(self, now: float, detail: Message) -> None:
        self._metrics.failure(now, detail)
        self.call_counter.counted(now, None)

    def on_own_call(self, route: str, count: int) -> None:
        self.call_counter.own_call(route, count)

    def on_router(self) -> None:
        self._saw_router(self.target)

    def depart(self, now: float) -> None:
        """End the target's series, so that its last figures do not stand for the present."""
        name = self.target.name
        for group in self._store.catalog.groups.values():
            # A timeline has one writer, and that of KV is the subscriber's thread.
            if group is not KV and (latest := self._store.latest(name, group)):
                self._store.append(name, Sample.unknown(group, now, latest.keys))
        self._store.update_target(
            name, state="departed", detail=message("departed"), failed_polls=0, aggregate={}
        )
        self._store.add_event(Event(now, name, "gap", message("departed")))

    def close(self) -> None:
        for log in self.logs:
            log.close()
        self.requests.write(self._store.now(), final=True)

    def write_callers(self, now: float, final: bool = False) -> None:
        """`final`: there will be no later chance, so do not wait for log lines."""
        name = self.target.name
        if all(log.status().caught_up for log in self.logs):
            self.call_counter.settle(now - _LOG_DELAY_S if self.logs and not final else now)
        rows = self.call_counter.rows(self._store.target(name).version)
        self._store.put_rows(Caller, name, rows)

        doubt = doubt_about([log.evidence for log in self.logs], self._routes, rows, self._unlogged_paths)
        logged = followed_since(self.logs, doubt, now, self._store.origin.interval_s)
        visibility = Visibility(name, self.call_counter.counted_since, *logged)
        self._store.put_rows(Visibility, name, [visibility])

        if now >= self._rate_due and (calls := self.call_counter.in_last_minute(now)):
            self._rate_due = now + (ROUTES.period_s or 0)
            sample = Sample.unknown(ROUTES, now, tuple(calls))
            if visibility.logged_since or visibility.counted_since is not None or any(calls.values()):
                sample["legacy_calls_per_min"] = list(calls.values())
            self._store.append(name, sample)

    def _on_logged(self, calls: list[Call], backlog: bool) -> None:
        self.call_counter.logged(calls, backlog, self._store.now())

    def _on_log_record(self, record: Record) -> None:
        name, now = self.target.name, self._store.now()
        self.requests.add(record)
        if isinstance(record, Start):
            event = Event(record.time, name, "start", message("started"))
            starts = [log.evidence.start.time for log in self.logs if log.evidence.start]
            if self._unlogged_paths is None and record.time >= max(starts, default=0):
                self._store.update_target(
                    name, flags=record.info.flags, possible_flags=record.info.possible_flags
                )
        elif isinstance(record, Occurrence) and record.kind != "clear":  # KV events tell of those.
            event = Event(
                record.time, name, record.kind, record.what, () if record.rank is None else (record.rank,)
            )
        else:
            return
        # A rotated copy, or an earlier run's recording, may have brought it already.
        if now - self._store.minutes_s < event.time < now + 60 and event not in self._store.events(
            event.time - 1, event.time + 1
        ):
            self._store.add_event(event)

    def _on_restart(self) -> None:
        self._restarted = True
        self._metrics.restart()
        self.call_counter.restart()


class Collector:
    """Watches a fleet: it runs the pollers, log followers, KV subscriber and rules on one store."""

    def __init__(self, settings: Settings, since: float | None = None) -> None:
        """`since`: when watching began, if a past is going to be played in."""
        self.settings = settings
        origin = Origin(
            settings.interval_s,
            simulated=settings.simulated,
            silent_s=settings.thresholds.silent_s,
            starting_s=settings.thresholds.starting_s,
        )
        self.store = Store(origin, settings.retention_s, settings.minute_retention_s)
        self.subscriber = Subscriber(self.store, settings.kv_memory_bytes)
        self.workers = Workers(self.store.set_problem)
        self.writers: Mapping[str, TargetWriter] = {}  # Replaced whole, so that any thread can read it.
        self._evaluator = evaluator_for(self.store, settings)
        self._evaluating = threading.Lock()  # also held while targets join and leave
        self._discovery = Discovery(settings, self.store.set_problem)
        self._departed: dict[str, float] = {}  # when each left, in that order
        self._running = self._settled = False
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
        self._discovery.give(given)
        if not self._running:  # otherwise the polling thread sees to it
            before = self.writers
            self._adopt(self.store.now() if since is None else since)
            for name, writer in before.items():
                if self.writers.get(name) is not writer:
                    self._on_left(writer)

    def settled(self) -> bool:
        """Whether each look-up and each target has been tried once, so that no router is still unexpanded."""
        if not self._settled:
            with self._evaluating:
                in_store = {info.name for info in self.store.targets() if info.state != "departed"}
                polled = {name for name, writer in self.writers.items() if writer.polled}
                self._settled = in_store == polled and self._discovery.settled()
        return self._settled

    def follow_logs(self) -> None:
        for writer in self.writers.values():
            for log in writer.logs:
                log.start()

    def start(self) -> None:
        self._running = True
        self.follow_logs()
        self.workers.run("polling", self._keep_polling)
        self.workers.run("KV subscriber", lambda: self.subscriber.run(self.workers.stopping))
        self.workers.repeat("diagnosis", EVALUATE_EVERY_S, lambda: self.evaluate(self.store.now()))

    def evaluate(self, now: float, final: bool = False) -> None:
        """Bring the callers and the findings up to date."""
        with self._evaluating:
            for writer in self.writers.values():
                writer.write_callers(now, final)
                writer.requests.write(now)
                writer.families.write()
            self._evaluator.evaluate(now)
            self._drop_departed(now)

    def close(self) -> None:
        self._running = False
        self.workers.stop()
        for writer in self.writers.values():
            writer.close()

    def _keep_polling(self) -> None:
        discovery = self._discovery
        run_together(
            keep_polling(self._current_writers, self._poll, self.workers, self._on_left),
            keep_polling(lambda: discovery.jobs, lambda key, job, _: discovery.run(key, job), self.workers),
        )

    def _current_writers(self) -> Mapping[str, TargetWriter]:
        if self._discovery.changed:
            self._adopt(self.store.now())
            self.follow_logs()
        return self.writers

    def _adopt(self, since: float) -> None:
        writers = {}
        with self._evaluating:
            for target in self._discovery.share():
                writer = self.writers.get(target.name)
                if writer is None or writer.target != target:
                    self._departed.pop(target.name, None)
                    follow_kv, saw_router = self.subscriber.follow, self._discovery.saw_router
                    writer = TargetWriter(target, self.settings, self.store, follow_kv, since, saw_router)
                writers[target.name] = writer
            self.writers = writers
            self.store.families.keeps_all = len(writers) <= limits.FAMILY_TARGETS

    async def _poll(self, _: str, writer: TargetWriter, phase: float) -> None:
        try:
            poller = _poller_type(writer.target)(
                writer.target, self.settings, writer, self._discovery.is_listed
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
            if writer.target.url in self._discovery.routers:
                self.store.drop_target(name)
            else:
                self._departed[name] = self.store.now()
                writer.depart(self._departed[name])

    def _drop_departed(self, now: float) -> None:
        kept_s = max(self.settings.retention_s, self.settings.minute_retention_s)
        for name, left in list(self._departed.items()):
            if now - left <= kept_s and len(self._departed) <= limits.DEPARTED:
                break
            del self._departed[name]
            self.store.drop_target(name)


def _poller_type(target: Target) -> type[Poller]:
    if not target.is_grpc:
        return Poller
    try:
        from sglscope.collectors.grpc import GrpcPoller
    except ImportError:
        raise InputError(f"{target.url} needs the grpc extra: pip install 'sglscope[grpc]'.") from None
    return GrpcPoller
