"""Passes what is read from one target, and from its logs, to the writers of each kind of data."""

from collections.abc import Callable

from msgspec.structs import replace

from sglscope.collectors.failures import PollError
from sglscope.collectors.kv.sockets import Plan, plan_feeds
from sglscope.collectors.loads.writer import LoadsWriter
from sglscope.collectors.logs.follower import LogFollower
from sglscope.collectors.metrics.loads import ScrapedLoadsWriter
from sglscope.collectors.metrics.writer import MetricsWriter
from sglscope.config.settings import Settings
from sglscope.deprecations.callers import AddressBook, CallCounter
from sglscope.deprecations.visibility import doubt_about, followed_since
from sglscope.model.catalog import KV, ROUTES
from sglscope.model.messages import Message, message
from sglscope.model.records import Caller, TargetInfo, Visibility
from sglscope.model.samples import Sample
from sglscope.model.targets import Target
from sglscope.sglang.loads import Loads
from sglscope.sglang.logs.extractors import Call
from sglscope.sglang.logs.lifecycle import Record, Start
from sglscope.sglang.metrics import Scrape
from sglscope.sglang.router import PD_ROLES
from sglscope.sglang.server_info import ServerInfo
from sglscope.storage.memory import Store
from sglscope.watching.families import FamilyWriter
from sglscope.watching.followed_requests import FollowedRequests
from sglscope.watching.followed_run import FollowedRun

_KEPT_ON_RETURN = ("version", "model", "settings", "flags", "possible_flags", "deployment")
_LOG_DELAY_S = 2.0  # how much later than its counter a call's log line may reach us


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
        earlier: "TargetWriter | None" = None,
    ) -> None:
        """`earlier` wrote the same server before it departed, and knows what it ran then."""
        self.target = target
        self.polled = False
        self.last_reply: Loads | None = None  # as the server sent it, for the bridge
        self.call_counter = CallCounter(
            target.name, settings.routes, AddressBook(settings.caller_names), started
        )
        self.requests = FollowedRequests(store, target.name, settings, len(target.logs))
        self.run = FollowedRun(store, target.name)
        self.families = FamilyWriter(store, target.name)
        self.logs = [
            LogFollower(log, settings.routes, self._on_logged, settings.log_zone, self._on_log_record)
            for log in target.logs
        ]
        self._store, self._follow_kv, self._routes = store, follow_kv, settings.routes
        self._unlogged_paths: tuple[str, ...] | None = None  # until /server_info has been read
        self._saw_router = saw_router
        self._loads: LoadsWriter = (
            earlier._loads if earlier else LoadsWriter(store, target.name, self._on_restart)
        )
        self._loads.on_restart = self._on_restart
        self._metrics: MetricsWriter = earlier._metrics if earlier else MetricsWriter(store, target.name)
        self._scraped_loads = ScrapedLoadsWriter(store, target.name, self._loads)
        self._restarted = False
        self._rate_due = 0.0
        labels = dict(target.labels)
        role = labels["role"] if labels.get("role") in PD_ROLES else None  # until a reply says otherwise
        info = TargetInfo(target.name, target.url, labels, role=role, found_by=target.found_by)
        if earlier:
            last = store.target(target.name)
            info = replace(info, **{name: getattr(last, name) for name in _KEPT_ON_RETURN})
        store.put_target(info)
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

    def on_legacy_poll(self, route: str, count: int) -> None:
        self.call_counter.count_poll(route, count)

    def on_router(self) -> None:
        self._saw_router(self.target)

    def on_follower(self, now: float) -> None:
        self._loads.follower(now)
        self.polled = True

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
        self._loads.outages.mark(now, message("departed"))

    def close(self) -> None:
        for log in self.logs:
            log.close()
        self.requests.write(self._store.now(), caught_up=True, final=True)

    def write_callers(self, now: float, final: bool = False) -> None:
        """With `final`, this is the last write, so it does not wait for log lines that are still to come."""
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
        self.requests.add(record)
        self.run.add(record)
        if isinstance(record, Start) and self._unlogged_paths is None:
            starts = [log.evidence.start.time for log in self.logs if log.evidence.start]
            if record.time >= max(starts, default=0):
                flags, possible = record.info.flags, record.info.possible_flags
                self._store.update_target(self.target.name, flags=flags, possible_flags=possible)

    def _on_restart(self) -> None:
        self._restarted = True
        self._metrics.restart()
        self.call_counter.restart()
