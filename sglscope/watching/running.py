"""Running collectors, with what goes along with them: the recording and the simulated fleet."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sglscope.common.errors import InputError
from sglscope.common.words import parse_duration
from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.simulation.process import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from sglscope.watching.collector import Collector
from sglscope.watching.playback import play

MOST_DEMO_HISTORY_S = 3600
MOST_DEMO_RANKS = 2048

_FLUSH_EVERY_S = 5.0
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
    """The ordinary collectors on a simulated fleet, whose past they have been played first."""
    with FleetProcess(spec) as fleet:
        targets = tuple(Target(name, url, logs=(str(log),)) for name, url, log in fleet.servers)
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
        return FleetSpec(servers, ranks, release, scenario.strip().lower(), seed, history_s)
    except ValueError as error:
        raise InputError(f"Cannot simulate that: {error}.") from None


@contextmanager
def _running(collector: Collector) -> Iterator[Collector]:
    settings = collector.settings
    if settings.record is None:
        with _ending(collector):
            yield collector
        return
    from sglscope.storage.recording.recorder import Recorder

    recorder = Recorder(
        collector.store, settings.record, settings.record_max_bytes, settings.record_max_age_s
    )
    try:
        recorder.restore()
        with _ending(collector):
            collector.workers.repeat("recorder", _FLUSH_EVERY_S, recorder.flush)
            yield collector
    finally:
        recorder.close()


@contextmanager
def _ending(collector: Collector) -> Iterator[None]:
    try:
        with collector:
            yield
    finally:
        collector.store.stop()
