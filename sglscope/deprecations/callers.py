"""Counts one target's legacy calls from its logs, its counters and the bridge, so that none counts twice."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from itertools import pairwise
from math import floor
from statistics import median
from typing import Literal, NamedTuple

from sglscope.collectors.logs.extractors import Call
from sglscope.collectors.protocol.metrics import RouteCount
from sglscope.collectors.protocol.releases import format_release, parse_release
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.deprecations.table import BRIDGED, Legacy
from sglscope.model.records import Caller

OVERFLOW = "other addresses"
_PLAUSIBLE_DELAY_S = 60
_UNSETTLED_SCRAPES = 256
_REMEMBERED_TIMES = 17


class AddressBook:
    """The names that the user has given to addresses and ranges of addresses."""

    def __init__(self, names: Mapping[str, str]) -> None:
        entries = [(_network(text), name) for text, name in names.items()]
        self._entries = sorted(entries, key=lambda entry: -entry[0].prefixlen)

    def name_of(self, text: str) -> str | None:
        """The name of the narrowest range that holds the address."""
        try:
            address = ip_address(text)
        except ValueError:
            return None
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return next((name for network, name in self._entries if address in network), None)


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        raise InputError(f"{text!r} is neither an address nor a range such as 10.0.0.0/8.") from None


@dataclass(slots=True)
class CallCount:
    """How often and when one caller has called one route."""

    calls: int = 0
    calls_before: int = 0
    first_seen: float | None = None
    last_seen: float | None = None
    not_found: bool = False  # Whether the latest call got a 404.
    user_agent: str | None = None
    _times: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_TIMES))

    def saw(self, time: float | None, not_found: bool) -> None:
        if time is None or self.last_seen is None or time >= self.last_seen:
            self.not_found = not_found
            if time is not None:
                self.last_seen = time
                self._times.append(time)
        if time is not None and (self.first_seen is None or time < self.first_seen):
            self.first_seen = time

    def per_minute(self, calls: int) -> float | None:
        """The rate of `calls` calls from the first to the last."""
        if self.first_seen is None or self.last_seen is None:
            return None
        seconds = self.last_seen - self.first_seen
        return round(60 * (calls - 1) / seconds, 2) if calls > 1 and seconds >= 1 else None

    def period_s(self) -> float | None:
        gaps = [later - earlier for earlier, later in pairwise(self._times)]
        if len(gaps) < 3 or (usual := median(gaps)) < 1:
            return None
        # A gap may be off by a second, because logs give whole seconds.
        regular = sum(abs(gap - usual) <= max(1, usual / 10) for gap in gaps)
        return round(usual) if regular >= 0.75 * len(gaps) else None


class Reading(NamedTuple):
    """A route's counter at one scrape, with the calls that were logged or made by us until then."""

    counted: int  # This keeps growing when the server restarts.
    not_found: bool  # Whether the latest calls got a 404.
    logged_since: int
    own_made: int


@dataclass(slots=True)
class RouteTotals:
    """Subtracts the calls with a known caller from one route's counter, so that none is counted twice."""

    logged_before: int = 0
    logged_since: int = 0
    own_logged: int = 0
    own_made: int = 0
    unknown: CallCount = field(default_factory=CallCount)
    _counted: int = 0
    _counter: tuple[int, int] = (0, 0)
    _not_found: bool = False
    _first: Reading | None = None
    _most_unknown: int = 0

    def read(self, calls: int, not_found: int) -> Reading:
        before = self._counter if calls >= self._counter[0] else (0, 0)
        if calls > before[0]:
            self._counted += calls - before[0]
            self._not_found = not_found > before[1]
        self._counter = (calls, not_found)
        reading = Reading(self._counted, self._not_found, self.logged_since, self.own_made)
        self._first = self._first or reading
        return reading

    def restart(self) -> None:
        self._counter = (0, 0)

    def settle(self, time: float, reading: Reading) -> int:
        """Work out the unknown calls as of a reading. Returns how many of them are new.

        Later log lines are subtracted too, because a late count does less harm than an invented caller.
        """
        first = self._first or reading
        # A log can go back to earlier processes, whose calls this counter never had.
        old_and_logged = min(self.logged_before, first.counted)
        before = max(0, first.counted - old_and_logged - first.logged_since - first.own_made)
        explained = old_and_logged + self.logged_since + max(self.own_logged, reading.own_made)
        self.unknown.calls, self.unknown.calls_before = max(0, reading.counted - explained), before
        new = max(0, self.unknown.calls - max(before, self._most_unknown))
        if new:
            self._most_unknown = self.unknown.calls
            self.unknown.saw(time, reading.not_found)
        elif self.unknown.last_seen is None:
            self.unknown.not_found = first.not_found
        return new


class _Key(NamedTuple):
    route: str
    caller: str | None
    seen_in: Literal["log", "counter", "bridge"]
    own: bool = False


class CallCounter:
    """Counts the legacy calls to one target, by route and caller. Any thread may call it."""

    def __init__(self, target: str, routes: Mapping[str, Legacy], names: AddressBook, started: float) -> None:
        self.counted_since: float | None = None
        self._target, self._routes, self._names, self._started = target, routes, names, floor(started)
        self._lock = threading.Lock()
        self._counts: dict[_Key, CallCount] = {}
        self._totals = {route: RouteTotals() for route in routes}
        self._unsettled: deque[tuple[float, dict[str, Reading]]] = deque(maxlen=_UNSETTLED_SCRAPES)
        self._by_second: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def logged(self, calls: Iterable[Call], backlog: bool, now: float) -> None:
        with self._lock:
            for call in calls:
                time = call.time
                # A new line with a time far from ours was written in another zone, so ours is used.
                if not backlog and (time is None or abs(now - time) > _PLAUSIBLE_DELAY_S):
                    time = now
                before = backlog and (time is None or not self._started <= time <= now)
                self._count(call, "log", time, before)
                totals = self._totals[call.route]
                if before:
                    totals.logged_before += 1
                elif call.own:
                    totals.own_logged += 1
                else:
                    totals.logged_since += 1

    def bridged(self, call: Call) -> None:
        with self._lock:
            self._count(call, "bridge", call.time, before=False)

    def own_call(self, route: str, count: int) -> None:
        with self._lock:
            self._totals[route].own_made += count

    def counted(self, now: float, counts: Mapping[str, RouteCount] | None) -> None:
        """Take a scrape's counters; None if the server has none, or could not be scraped."""
        with self._lock:
            if counts is None:
                self.counted_since = None
                return
            readings = {}
            for route, totals in self._totals.items():
                count = counts.get(route, RouteCount())
                readings[route] = totals.read(count.calls, count.not_found)
            self.counted_since = self.counted_since or now
            self._unsettled.append((now, readings))

    def restart(self) -> None:
        with self._lock:
            for totals in self._totals.values():
                totals.restart()

    def settle(self, read_before: float) -> None:
        """Compare the logs with the counter readings that are old enough for their lines to have arrived."""
        with self._lock:
            while self._unsettled and self._unsettled[0][0] <= read_before:
                time, readings = self._unsettled.popleft()
                for route, reading in readings.items():
                    if new := self._totals[route].settle(time, reading):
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
            counts = dict(self._counts)
            for route, totals in self._totals.items():
                if totals.unknown.calls:
                    counts[_Key(route, None, "counter")] = totals.unknown
                if totals.own_made and not totals.own_logged:
                    counts[_Key(route, None, "counter", own=True)] = CallCount(totals.own_made)
            return [self._row(key, count, version) for key, count in counts.items() if count.calls > 0]

    def _count(self, call: Call, seen_in: Literal["log", "bridge"], time: float | None, before: bool) -> None:
        key = _Key(call.route, call.caller, seen_in, call.own)
        if key not in self._counts and len(self._counts) >= limits.CALLERS_PER_TARGET:
            key = key._replace(caller=OVERFLOW)
        if (count := self._counts.get(key)) is None:
            count = self._counts[key] = CallCount()
        count.calls += 1
        count.calls_before += before
        count.user_agent = call.user_agent or count.user_agent
        count.saw(time, call.status == 404)
        if time is not None and not before and not call.own:
            self._by_second[call.route][floor(time)] += 1

    def _row(self, key: _Key, count: CallCount, version: str | None) -> Caller:
        legacy, release = BRIDGED.get(key.route) or self._routes[key.route], parse_release(version)
        gone = release is not None and legacy.breaks_in(release)
        by_counter = key.seen_in == "counter"  # A counter gives only the times of scrapes.
        calls_before = min(count.calls, count.calls_before)
        return Caller(
            target=self._target,
            route=key.route,
            caller=key.caller,
            calls=count.calls,
            state="broken" if key.seen_in != "bridge" and (count.not_found or gone) else "deprecated",
            replacement=legacy.replacement,
            removed_in=format_release(legacy.removed_in) if legacy.removed_in else None,
            migration=legacy.migration,
            seen_in=key.seen_in,
            own=key.own,
            name=self._names.name_of(key.caller) if key.caller else None,
            user_agent=count.user_agent,
            calls_before=calls_before,
            first_seen=count.first_seen,
            last_seen=count.last_seen,
            per_minute=count.per_minute(count.calls - calls_before if by_counter else count.calls),
            period_s=None if by_counter else count.period_s(),
        )
