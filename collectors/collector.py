"""Everything that fills a store, started and stopped as one."""

import asyncio
import threading
from collections.abc import Iterable, Mapping
from typing import Self

from sglscope.collectors.analysis.evaluator import Evaluator
from sglscope.collectors.intake import Intake
from sglscope.collectors.polling import keep_polling
from sglscope.collectors.series.history import Origin
from sglscope.collectors.series.store import Store
from sglscope.collectors.settings import Settings
from sglscope.collectors.sources.http import tls_context
from sglscope.collectors.sources.kv.subscriber import Subscriber
from sglscope.collectors.sources.poller import Poller
from sglscope.collectors.targets import Target
from sglscope.collectors.workers import Workers

EVALUATE_EVERY_S = 1.0


class Collector:
    def __init__(self, settings: Settings, since: float | None = None) -> None:
        """`since`: when watching began, if a past is going to be played in."""
        self.settings = settings
        origin = Origin(settings.interval_s, simulated=settings.simulated)
        self.store = Store(origin, settings.retention_s, settings.minute_retention_s)
        self.subscriber = Subscriber(self.store)
        self.workers = Workers(self.store)
        self.intakes: Mapping[str, Intake] = {}  # replaced, never changed, so that any thread can read it
        self._evaluator = Evaluator(self.store, settings.thresholds)
        self._evaluating = threading.Lock()
        self._running = False
        self.watch(settings.targets, since)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def watch(self, targets: Iterable[Target], since: float | None = None) -> None:
        """Make these the targets. Those that were there already carry on undisturbed."""
        intakes = {}
        for target in targets:
            intake = self.intakes.get(target.name)
            if intake is None or intake.target != target:
                tls_context(target.ca_file)  # a bad file is the user's error, and is raised here
                started = self.store.now() if since is None else since
                intake = Intake(target, self.settings, self.store, self.subscriber.follow, started)
            intakes[target.name] = intake
        self.intakes = intakes
        if self._running:
            self.follow_logs()

    def follow_logs(self) -> None:
        for intake in self.intakes.values():
            for log in intake.logs:
                log.start()

    def start(self) -> None:
        self._running = True
        self.follow_logs()
        self.workers.run(
            "polling",
            lambda: asyncio.run(keep_polling(lambda: self.intakes, self._poll, self._on_left, self.workers)),
        )
        self.workers.run("KV subscriber", lambda: self.subscriber.run(self.workers.stopping))
        self.workers.repeat("diagnosis", EVALUATE_EVERY_S, lambda: self.evaluate(self.store.now()))

    def evaluate(self, now: float, final: bool = False) -> None:
        """Bring the callers and the findings up to date."""
        with self._evaluating:
            for intake in self.intakes.values():
                intake.write_callers(now, final)
            self._evaluator.evaluate(now)

    def close(self) -> None:
        self._running = False
        self.workers.stop()
        for intake in self.intakes.values():
            for log in intake.logs:
                log.close()

    async def _poll(self, intake: Intake, phase: float) -> None:
        await Poller(intake.target, self.settings, intake).run(phase)

    def _on_left(self, intake: Intake) -> None:
        for log in intake.logs:
            log.close()
        if intake.target.name not in self.intakes:
            self.subscriber.follow(intake.target.name, None)
