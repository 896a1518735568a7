"""Everything that fills a store, started and stopped as one."""

import asyncio
import threading
from collections.abc import Iterable, Mapping
from typing import Self

from sglscope.collectors import limits
from sglscope.collectors.analysis.evaluator import Evaluator
from sglscope.collectors.errors import InputError
from sglscope.collectors.intake import Intake
from sglscope.collectors.polling import keep_polling, run_together
from sglscope.collectors.series.history import Origin
from sglscope.collectors.series.store import Store
from sglscope.collectors.settings import Settings
from sglscope.collectors.sources.discovery import Discovery
from sglscope.collectors.sources.failures import PollError
from sglscope.collectors.sources.http import tls_context
from sglscope.collectors.sources.kv.subscriber import Subscriber
from sglscope.collectors.sources.poller import Poller
from sglscope.collectors.targets import Target, metrics_source
from sglscope.collectors.workers import Workers

EVALUATE_EVERY_S = 1.0


class Collector:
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
        self.workers = Workers(self.store)
        self.intakes: Mapping[str, Intake] = {}  # replaced, never changed, so that any thread can read it
        self._evaluator = Evaluator(self.store, settings.thresholds)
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
            before = self.intakes
            self._adopt(self.store.now() if since is None else since)
            for name, intake in before.items():
                if self.intakes.get(name) is not intake:
                    self._on_left(intake)

    def settled(self) -> bool:
        """Whether each look-up and each target has been tried once, so that no router is still unexpanded."""
        if not self._settled:
            with self._evaluating:
                in_store = {info.name for info in self.store.targets() if info.state != "departed"}
                polled = {name for name, intake in self.intakes.items() if intake.polled}
                self._settled = in_store == polled and self._discovery.settled()
        return self._settled

    def follow_logs(self) -> None:
        for intake in self.intakes.values():
            for log in intake.logs:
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
            for intake in self.intakes.values():
                intake.write_callers(now, final)
            self._evaluator.evaluate(now)
            self._drop_departed(now)

    def close(self) -> None:
        self._running = False
        self.workers.stop()
        for intake in self.intakes.values():
            for log in intake.logs:
                log.close()

    def _keep_polling(self) -> None:
        discovery = self._discovery
        run_together(
            keep_polling(self._current_intakes, self._poll, self.workers, self._on_left),
            keep_polling(lambda: discovery.jobs, lambda key, job, _: discovery.run(key, job), self.workers),
        )

    def _current_intakes(self) -> Mapping[str, Intake]:
        if self._discovery.changed:
            self._adopt(self.store.now())
            self.follow_logs()
        return self.intakes

    def _adopt(self, since: float) -> None:
        intakes = {}
        with self._evaluating:
            for target in self._discovery.share():
                intake = self.intakes.get(target.name)
                if intake is None or intake.target != target:
                    self._departed.pop(target.name, None)
                    follow_kv, saw_router = self.subscriber.follow, self._discovery.saw_router
                    intake = Intake(target, self.settings, self.store, follow_kv, since, saw_router)
                intakes[target.name] = intake
            self.intakes = intakes

    async def _poll(self, _: str, intake: Intake, phase: float) -> None:
        try:
            poller = _poller_type(intake.target)(intake.target, self.settings, intake)
        except InputError as error:  # one target's fault must not stop the others
            intake.on_poll_failure(self.store.now(), PollError("unreachable", str(error)))
            await asyncio.sleep(self.settings.interval_s)
        else:
            await poller.run(phase)

    def _on_left(self, intake: Intake) -> None:
        name = intake.target.name
        for log in intake.logs:
            log.close()
        if name in self.intakes:  # only its options changed
            return
        self.subscriber.follow(name, None)
        with self._evaluating:
            if intake.target.url in self._discovery.routers:
                self.store.drop_target(name)
            else:
                self._departed[name] = self.store.now()
                intake.depart(self._departed[name])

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
        from sglscope.collectors.sources.grpc_poller import GrpcPoller
    except ImportError:
        raise InputError(f"{target.url} needs the grpc extra: pip install 'sglscope[grpc]'.") from None
    return GrpcPoller
