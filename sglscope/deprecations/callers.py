"""Counts one target's legacy calls from its logs, its counters and the bridge, so that none counts twice."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from math import floor, inf
from typing import Literal, NamedTuple

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.deprecations.counts import CallCount, CounterReading, RouteTotals
from sglscope.deprecations.table import BRIDGED, Legacy
from sglscope.model.records import OVERFLOW, Caller
from sglscope.sglang.logs.extractors import Call
from sglscope.sglang.metrics import RouteCount
from sglscope.sglang.releases import format_release, parse_release

_PLAUSIBLE_DELAY_S = 60
_UNSETTLED_SCRAPES = 256
_UNSETTLED_WARNINGS = 4096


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


class _Key(NamedTuple):
    route: str
    caller: str | None
    seen_in: Literal["log", "counter", "bridge", "warning"]
    own: bool = False


class CallCounter:
    """Counts the legacy calls to one target, by route and caller. Any thread may call it."""

    def __init__(self, target: str, routes: Mapping[str, Legacy], names: AddressBook, started: float) -> None:
        self.counted_since: float | None = None
        self._target, self._routes, self._names, self._started = target, routes, names, floor(started)
        self._lock = threading.Lock()
        self._counts: dict[_Key, CallCount] = {}
        self._totals = {route: RouteTotals() for route in routes}
        self._unsettled: deque[tuple[float, dict[str, CounterReading]]] = deque(maxlen=_UNSETTLED_SCRAPES)
        self._warned: deque[tuple[float, str, int]] = deque(maxlen=_UNSETTLED_WARNINGS)
        self._evicted_weight = 0
        self._by_second: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def logged(self, calls: Iterable[Call], backlog: bool, now: float) -> None:
        warned = set()
        with self._lock:
            for call in calls:
                time = call.time
                # A new line with a time far from ours was written in another zone, so ours is used.
                if not backlog and (time is None or abs(now - time) > _PLAUSIBLE_DELAY_S):
                    time = now
                before = backlog and (time is None or not self._started <= time <= now)
                totals = self._totals[call.route]
                if call.is_warning:
                    totals.warned.add(call.times, time, before, not_found=False)
                    warned.add(call.route)
                    continue
                self._count(call, "log", time, before)
                totals.answered += call.times * (call.status != 404 and (before or not call.own))
                if before:
                    totals.logged_before += call.times
                elif call.own:
                    totals.polls_logged += call.times
                else:
                    totals.logged_since += call.times
            self._warned.extend(
                (-inf if backlog else now, route, self._totals[route].warned.calls) for route in warned
            )

    def bridged(self, call: Call) -> None:
        with self._lock:
            self._count(call, "bridge", call.time, before=False)

    def count_poll(self, route: str, count: int) -> None:
        with self._lock:
            self._totals[route].polls_made += count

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
        """Compare the logs with the readings and warnings old enough for their lines to have come."""
        with self._lock:
            while self._warned and self._warned[0][0] <= read_before:
                _, route, calls = self._warned.popleft()
                self._totals[route].settled_warnings = calls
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
            _keep_heaviest(counts)
            for route, totals in self._totals.items():
                if (
                    totals.settled_warnings
                    and (unmatched := totals.unmatched_warnings()).calls > totals.unknown.calls
                ):
                    counts[_Key(route, None, "warning")] = unmatched
                elif totals.unknown.calls:
                    counts[_Key(route, None, "counter")] = totals.unknown
                if totals.polls_made and not totals.polls_logged:
                    counts[_Key(route, None, "counter", own=True)] = CallCount(totals.polls_made)
            return [self._row(key, count, version) for key, count in counts.items() if count.calls > 0]

    def _count(self, call: Call, seen_in: Literal["log", "bridge"], time: float | None, before: bool) -> None:
        key = _Key(call.route, call.caller, seen_in, call.own)
        if (count := self._counts.get(key)) is None:
            if len(self._counts) >= 2 * limits.CALLERS_PER_TARGET:
                self._evicted_weight = max(self._evicted_weight, _keep_heaviest(self._counts))
            count = self._counts[key] = CallCount(head_start=self._evicted_weight)
        count.add(call.times, time, before, call.status == 404)
        count.fallbacks += call.is_fallback
        count.user_agent = call.user_agent or count.user_agent
        if time is not None and not before and not call.own:
            self._by_second[call.route][floor(time)] += call.times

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
            fallback=count.fallbacks == count.calls,
        )


def _keep_heaviest(counts: dict[_Key, CallCount]) -> int:
    """Merge the callers past the limit into one row a route. Returns the greatest weight among them.

    This is the Space-Saving algorithm: a newcomer starts with the weight of those that were evicted, so a
    caller with more than a thousandth of the calls is kept, however late it comes.
    """
    named = [key for key in counts if key.caller != OVERFLOW and not key.own]
    if len(named) <= limits.CALLERS_PER_TARGET:
        return 0
    named.sort(key=lambda key: -counts[key].weight)
    heaviest, others = counts[named[limits.CALLERS_PER_TARGET]].weight, defaultdict(list)
    for key in named[limits.CALLERS_PER_TARGET :]:
        others[key._replace(caller=OVERFLOW)].append(counts.pop(key))
    for key, evicted in others.items():
        counts[key] = CallCount.total([counts.get(key, CallCount()), *evicted])
    return heaviest
