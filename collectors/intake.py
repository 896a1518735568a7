"""Takes everything that arrives about one target to the writer that it belongs to."""

from collections.abc import Callable

from sglscope.collectors.legacy.addresses import AddressBook
from sglscope.collectors.legacy.ledger import Ledger
from sglscope.collectors.protocol.access_log import Call
from sglscope.collectors.protocol.loads import Loads
from sglscope.collectors.protocol.metrics import Scrape
from sglscope.collectors.protocol.router import PD_ROLES
from sglscope.collectors.protocol.server_info import ServerInfo
from sglscope.collectors.series.catalog import GROUPS, KV, ROUTES
from sglscope.collectors.series.records import Caller, Event, Sight, TargetInfo
from sglscope.collectors.series.samples import Sample
from sglscope.collectors.series.store import Store
from sglscope.collectors.settings import Settings
from sglscope.collectors.sources.failures import PollError
from sglscope.collectors.sources.kv.plan import Plan, plan_feeds
from sglscope.collectors.sources.loads import LoadsWriter
from sglscope.collectors.sources.logs import NO_ACCESS_LINE, LogFollower
from sglscope.collectors.sources.metrics import MetricsWriter
from sglscope.collectors.targets import Target

_LOG_DELAY_S = 2.0  # how much later than its counter a call's log line may reach us
_DEPARTED = "It is no longer among the targets. Its history is kept until that ages out."


class Intake:
    """The Listener of a target's Poller."""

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
        self.ledger = Ledger(target.name, settings.routes, AddressBook(settings.caller_names), started)
        self.logs = [
            LogFollower(log, settings.routes, self._on_logged, settings.log_zone) for log in target.logs
        ]
        self._store, self._follow_kv, self._started = store, follow_kv, started
        self._saw_router = saw_router
        self._loads = LoadsWriter(store, target.name, self._on_restart)
        self._metrics = MetricsWriter(store, target.name)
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
        self._loads.server_info(info)
        self._follow_kv(self.target.name, plan_feeds(self.target, info))

    def on_server_info_failure(self, detail: str) -> None:
        self._store.update_target(self.target.name, info_detail=detail)

    def on_scrape(self, now: float, scrape: Scrape) -> None:
        self._metrics.scrape(now, scrape)
        self.ledger.counted(now, scrape.routes)

    def on_scrape_failure(self, now: float, detail: str) -> None:
        self._metrics.failure(now, detail)
        self.ledger.counted(now, None)

    def on_own_call(self, route: str, count: int) -> None:
        self.ledger.own_call(route, count)

    def on_router(self) -> None:
        self._saw_router(self.target)

    def depart(self, now: float) -> None:
        """End the target's series, so that its last figures do not stand for the present."""
        name = self.target.name
        for group in GROUPS.values():
            # A timeline has one writer, and that of KV is the subscriber's thread.
            if group is not KV and (latest := self._store.latest(name, group)):
                self._store.append(name, Sample.unknown(group, now, latest.keys))
        self._store.update_target(name, state="departed", detail=_DEPARTED, failed_polls=0, aggregate={})
        self._store.add_event(Event(now, name, "gap", _DEPARTED))

    def write_callers(self, now: float, final: bool = False) -> None:
        """`final`: there will be no later chance, so do not wait for log lines."""
        name, logs = self.target.name, [log.status() for log in self.logs]
        if all(log.caught_up for log in logs):
            self.ledger.settle(now - _LOG_DELAY_S if logs and not final else now)
        self._store.put_rows(Caller, name, self.ledger.rows(self._store.target(name).version))

        speaking = [min(log.first_time or now, self._started) for log in logs if log.saw_access_line]
        detail = next((log.problem for log in logs if log.problem), None)
        if logs and not speaking and detail is None:
            detail = NO_ACCESS_LINE if all(log.caught_up for log in logs) else "The log is being read."
        sight = Sight(name, self.ledger.counted_since, min(speaking, default=None), detail)
        self._store.put_rows(Sight, name, [sight])

        if now >= self._rate_due and (calls := self.ledger.in_last_minute(now)):
            self._rate_due = now + (ROUTES.period_s or 0)
            sample = Sample.unknown(ROUTES, now, tuple(calls))
            if speaking or sight.counted_since is not None or any(calls.values()):
                sample["legacy_calls_per_min"] = list(calls.values())
            self._store.append(name, sample)

    def _on_logged(self, calls: list[Call], backlog: bool) -> None:
        self.ledger.logged(calls, backlog, self._store.now())

    def _on_restart(self) -> None:
        self._restarted = True
        self._metrics.restart()
        self.ledger.restart()
