"""One target's legacy calls, from its logs, its counters and the bridge: reconciled, never added."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from math import floor
from typing import Literal, NamedTuple

from sglscope.collectors import limits
from sglscope.collectors.legacy.addresses import AddressBook
from sglscope.collectors.legacy.tallies import Reading, RouteAccount, Tally
from sglscope.collectors.protocol.access_log import Call
from sglscope.collectors.protocol.deprecations import BRIDGED, Legacy
from sglscope.collectors.protocol.metrics import RouteCount
from sglscope.collectors.protocol.releases import format_release, parse_release
from sglscope.collectors.series.records import Caller

OVERFLOW = "other addresses"
_PLAUSIBLE_DELAY_S = 60
_UNSETTLED_SCRAPES = 256


class _Key(NamedTuple):
    route: str
    caller: str | None
    seen_in: Literal["log", "counter", "bridge"]
    own: bool = False


class Ledger:
    """Any thread may call it."""

    def __init__(self, target: str, routes: Mapping[str, Legacy], names: AddressBook, started: float) -> None:
        self.counted_since: float | None = None
        self._target, self._routes, self._names, self._started = target, routes, names, floor(started)
        self._lock = threading.Lock()
        self._tallies: dict[_Key, Tally] = {}
        self._accounts = {route: RouteAccount() for route in routes}
        self._unsettled: deque[tuple[float, dict[str, Reading]]] = deque(maxlen=_UNSETTLED_SCRAPES)
        self._by_second: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def logged(self, calls: Iterable[Call], backlog: bool, now: float) -> None:
        with self._lock:
            for call in calls:
                time = call.time
                # A live line whose clock is far from ours is in another zone.
                if not backlog and (time is None or abs(now - time) > _PLAUSIBLE_DELAY_S):
                    time = now
                before = backlog and (time is None or not self._started <= time <= now)
                self._tally(call, "log", time, before)
                account = self._accounts[call.route]
                if before:
                    account.logged_before += 1
                elif call.own:
                    account.own_logged += 1
                else:
                    account.logged_since += 1

    def bridged(self, call: Call) -> None:
        with self._lock:
            self._tally(call, "bridge", call.time, before=False)

    def own_call(self, route: str, count: int) -> None:
        with self._lock:
            self._accounts[route].own_made += count

    def counted(self, now: float, counts: Mapping[str, RouteCount] | None) -> None:
        """Take a scrape's counters; None if the server has none, or could not be scraped."""
        with self._lock:
            if counts is None:
                self.counted_since = None
                return
            readings = {}
            for route, account in self._accounts.items():
                count = counts.get(route, RouteCount())
                readings[route] = account.read(count.calls, count.not_found)
            self.counted_since = self.counted_since or now
            self._unsettled.append((now, readings))

    def restart(self) -> None:
        with self._lock:
            for account in self._accounts.values():
                account.restart()

    def settle(self, read_before: float) -> None:
        """Set against the logs those readings that are so old that their lines must have come."""
        with self._lock:
            while self._unsettled and self._unsettled[0][0] <= read_before:
                time, readings = self._unsettled.popleft()
                for route, reading in readings.items():
                    if new := self._accounts[route].settle(time, reading):
                        self._by_second[route][floor(time)] += new

    def in_last_minute(self, now: float) -> dict[str, int]:
        """Other clients' calls, for each route that has had one."""
        with self._lock:
            for seconds in self._by_second.values():
                for second in [second for second in seconds if second <= now - 60]:
                    del seconds[second]
            return {
                route: sum(calls for second, calls in seconds.items() if second <= now)
                for route, seconds in sorted(self._by_second.items())
            }

    def rows(self, version: str | None) -> list[Caller]:
        with self._lock:
            tallies = dict(self._tallies)
            for route, account in self._accounts.items():
                if account.unknown.calls:
                    tallies[_Key(route, None, "counter")] = account.unknown
                if account.own_made and not account.own_logged:
                    tallies[_Key(route, None, "counter", own=True)] = Tally(account.own_made)
            return [self._row(key, tally, version) for key, tally in tallies.items() if tally.calls > 0]

    def _tally(self, call: Call, seen_in: Literal["log", "bridge"], time: float | None, before: bool) -> None:
        key = _Key(call.route, call.caller, seen_in, call.own)
        if key not in self._tallies and len(self._tallies) >= limits.CALLERS_PER_TARGET:
            key = key._replace(caller=OVERFLOW)
        if (tally := self._tallies.get(key)) is None:
            tally = self._tallies[key] = Tally()
        tally.calls += 1
        tally.calls_before += before
        tally.user_agent = call.user_agent or tally.user_agent
        tally.saw(time, call.status == 404)
        if time is not None and not before and not call.own:
            self._by_second[call.route][floor(time)] += 1

    def _row(self, key: _Key, tally: Tally, version: str | None) -> Caller:
        legacy, release = BRIDGED.get(key.route) or self._routes[key.route], parse_release(version)
        gone = release is not None and legacy.breaks_in(release)
        by_counter = key.seen_in == "counter"  # whose times are those of scrapes
        calls_before = min(tally.calls, tally.calls_before)
        return Caller(
            target=self._target,
            route=key.route,
            caller=key.caller,
            calls=tally.calls,
            state="broken" if key.seen_in != "bridge" and (tally.not_found or gone) else "deprecated",
            replacement=legacy.replacement,
            removed_in=format_release(legacy.removed_in) if legacy.removed_in else None,
            migration=legacy.migration,
            seen_in=key.seen_in,
            own=key.own,
            name=self._names.name_of(key.caller) if key.caller else None,
            user_agent=tally.user_agent,
            calls_before=calls_before,
            first_seen=tally.first_seen,
            last_seen=tally.last_seen,
            per_minute=tally.per_minute(tally.calls - calls_before if by_counter else tally.calls),
            period_s=None if by_counter else tally.period_s(),
        )
