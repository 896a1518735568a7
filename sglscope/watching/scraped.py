"""Judges the SGLang servers that a Prometheus scrapes: first their past, and then each new scrape."""

from math import ceil, floor, inf

from msgspec.structs import replace

from sglscope.collectors.failures import PollError, unreadable
from sglscope.collectors.loads.writer import LoadsWriter
from sglscope.collectors.metrics.loads import ScrapedLoadsWriter
from sglscope.collectors.metrics.writer import MetricsWriter
from sglscope.common.errors import DecodeError
from sglscope.common.words import duration
from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS, POOL, SERVER
from sglscope.model.messages import message
from sglscope.model.records import METRICS_SOURCE, Event, TargetInfo
from sglscope.model.samples import Sample
from sglscope.sglang.metrics import SERIES_NAMES, decode_series
from sglscope.sglang.series import WORKER_LABEL
from sglscope.storage.history import validity_s
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.api import Api, PrometheusError
from sglscope.storage.prometheus.follower import USUAL_SCRAPE_S, Follower
from sglscope.storage.prometheus.nodes import TargetLabels
from sglscope.storage.prometheus.scraped import ScrapedServers, ServerScrape
from sglscope.watching.replay import MOST_MOMENTS, Replay, interval_for
from sglscope.watching.scraped_families import ScrapedFamilies
from sglscope.watching.scraped_routers import ScrapedRouter, link_to_routers

DEFAULT_PAST_S = 3600
_SHORTEST_PAST_S = 600
_SETTLE_S = 2  # A scrape bears the time at which it began, and can be read only once it has ended.
_DISCOVER_EVERY_S = 30
_KNOWN_FOR_S = 86_400  # A server that is down throughout is known from the series that it had before.


class NoServersError(PrometheusError):
    """Prometheus has no scrape of an SGLang server in the time that was asked for."""


class _ServerWriter:
    """Writes what Prometheus had of one server, through the writers that a polled server has."""

    def __init__(self, store: Store, name: str, labels: dict[str, str]) -> None:
        self._store, self._name = store, name
        self._metrics = MetricsWriter(store, name)
        self._loads = LoadsWriter(store, name, self._metrics.restart, logs_outages=False)
        self._scraped_loads = ScrapedLoadsWriter(store, name, self._loads)
        self.seen_at, self._has_departed = -inf, False
        unseen = message("settings-unseen")
        url = f"http://{labels['instance']}" if "instance" in labels else ""
        info = TargetInfo(name, labels.get(WORKER_LABEL, url), labels, source=METRICS_SOURCE)
        job = "/".join(labels[name] for name in ("cluster", "namespace", "job") if name in labels)
        store.put_target(replace(info, info_detail=unseen, kv_detail=unseen, found_by=job or None))

    def write(self, now: float, reading: ServerScrape) -> None:
        at = min(now, reading.scraped_at or -inf)
        if at > self.seen_at and (reading.up is False or reading.series):
            self.seen_at, self._has_departed = at, False
            try:
                self._write_scrape(at, reading)
            except PollError as error:
                self._loads.failure(at, error)
                self._metrics.failure(at, error.detail)
        elif not self._has_departed and now - self.seen_at > validity_s(self._store, LOADS):
            self._depart(now)

    def _write_scrape(self, at: float, reading: ServerScrape) -> None:
        if reading.up is False:
            raise PollError("unreachable", message("scrape-failed"))
        try:
            scrape = decode_series(reading.series, ())
        except DecodeError as error:
            raise unreadable(METRICS_SOURCE, error) from None
        self._scraped_loads.scrape(at, scrape)
        self._metrics.scrape(at, scrape)

    def _depart(self, now: float) -> None:
        self._has_departed, why = True, message("no-longer-scraped")
        for group in (LOADS, POOL, SERVER):
            if latest := self._store.latest(self._name, group, now):
                self._store.append(self._name, Sample.unknown(group, now, latest.keys))
        self._store.update_target(self._name, state="departed", detail=why, failed_polls=0, aggregate={})
        self._loads.outages.note(now, why)


class ScrapedFleet:
    """Fills `store` from a Prometheus that scrapes SGLang. With no end, it follows until closed."""

    def __init__(self, api: Api, start: float | None, end: float | None, settings: Settings) -> None:
        self._servers = ScrapedServers(api, SERIES_NAMES)
        self._writers: dict[TargetLabels, _ServerWriter | ScrapedRouter] = {}
        self._follower = Follower(api, _SETTLE_S)
        until = self._discovered_at = min(self._follower.now(), inf if end is None else end)
        since = until - DEFAULT_PAST_S if start is None else start
        self._servers.discover(min(since, until), until, _KNOWN_FOR_S)
        if since >= until or (span := self._servers.span(since, until)) is None:
            raise NoServersError("in the last hour" if start is end is None else "in that range of time")
        first, last = span[0], until if end is None else span[1]
        scrape_s = self._servers.scrape_interval_s(span[1])
        past_s = max(
            _SHORTEST_PAST_S, min(DEFAULT_PAST_S, scrape_s * MOST_MOMENTS / len(self._servers.names))
        )
        if start is None:  # A large fleet gets less of its past, so that it opens just as quickly.
            first = max(first, span[1] - past_s)
        self._step_s = max(scrape_s, interval_for(last - first, len(self._servers.names)))
        self._replay = Replay(api.url, self._step_s, settings, skips_calm=False)
        self.store = self._replay.store
        if end is None:
            self.store.raw_s = max(settings.retention_s, last - first)
            self.store.minutes_s = max(settings.minute_retention_s, last - first)
        self._families = ScrapedFamilies(
            api, self._servers, self.store, first, self._step_s, self._step_s > scrape_s
        )
        self.store.families = self._families
        self._next_step = ceil(first / self._step_s)
        # The last scrape of a closed range shows only at the step after it.
        self._advance(last if end is None else min(last + self._step_s, until))
        if end is not None:
            self._replay.judge(is_last=True)
        note = self._note(scrape_s, past_s if start is None else None)
        self.store.update_origin(note=note + self._follower.note * (end is None), live=end is None)
        self.store.set_problem("Prometheus", api.warning)
        if end is None:
            self.store.clock = self._follower.now
            self._follower.start(until, self._step_s, self._keep_up, self.store.set_problem)

    def __enter__(self) -> Store:
        return self.store

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._follower.close()
        self.store.stop()

    def _note(self, scrape_s: float, default_past_s: float | None) -> str:
        words = [f"From Prometheus, which scrapes SGLang every {duration(scrape_s)}."]
        if scrape_s > USUAL_SCRAPE_S:
            words.append(f"An incident of less than {duration(2 * scrape_s)} can be missed.")
        if self._step_s > scrape_s:
            words.append(f"Only one scrape in {duration(self._step_s)} is read; a shorter range reads more.")
        if default_past_s:
            words.append(f"No start was given, so {duration(default_past_s)} of the past was read.")
        return " ".join(words)

    def _advance(self, until: float) -> None:
        self._families.last = until
        for now, readings in self._servers.read(self._next_step, floor(until / self._step_s), self._step_s):
            self._replay.now, self._next_step = now, self._next_step + 1
            for target, reading in readings.items():
                if (
                    target not in self._writers
                    and reading.scraped_at
                    and (reading.series or reading.up is False)
                ):
                    kind = ScrapedRouter if target in self._servers.routers else _ServerWriter
                    self._writers[target] = kind(self.store, self._servers.names[target], dict(target))
                    if now > self.store.start() + 2 * self._step_s:
                        self.store.add_event(
                            Event(now, self._servers.names[target], "join", message("joined"))
                        )
            for target, writer in self._writers.items():
                writer.write(now, readings[target])
            link_to_routers(self.store)
            self._replay.judge()

    def _keep_up(self, now: float) -> None:
        self._advance(now)
        if now >= self._discovered_at + _DISCOVER_EVERY_S:
            self._discover(now)

    def _discover(self, now: float) -> None:
        """Pods come and go, so those whose history has aged out make room for new ones."""
        for target, writer in list(self._writers.items()):
            if now - writer.seen_at > self.store.minutes_s:
                self.store.drop_target(self._servers.names[target])
                self._servers.forget(target)
                del self._writers[target]
        self._discovered_at, problem = now, None
        try:
            self._servers.discover(now - 2 * max(self._step_s, _DISCOVER_EVERY_S), now)
        except PrometheusError as error:  # The servers that are known must still be followed.
            problem = str(error)
        self.store.set_problem("new servers", problem)
