"""Counts the calls of one caller, and works out the calls of one route that have no known caller."""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple, Self

_REMEMBERED_TIMES = 17


@dataclass(slots=True)
class CallCount:
    """How often and when one caller has called one route."""

    calls: int = 0
    calls_before: int = 0
    first_seen: float | None = None
    last_seen: float | None = None
    not_found: bool = False  # Whether the latest call got a 404.
    user_agent: str | None = None
    fallbacks: int = 0
    head_start: int = 0  # The most calls that it can have made before it was counted by name.
    _times: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_TIMES))

    @classmethod
    def total(cls, parts: list[Self]) -> Self:
        total = cls(sum(part.calls for part in parts), sum(part.calls_before for part in parts))
        total.fallbacks = sum(part.fallbacks for part in parts)
        total.first_seen = min(
            (part.first_seen for part in parts if part.first_seen is not None), default=None
        )
        latest = max(parts, key=lambda part: (part.last_seen or 0, part.calls))
        total.last_seen, total.not_found = latest.last_seen, latest.not_found
        return total

    @property
    def weight(self) -> int:
        return self.calls + self.head_start

    def add(self, calls: int, time: float | None, before: bool, not_found: bool) -> None:
        self.calls += calls
        self.calls_before += calls * before
        self.saw(time, not_found)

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


class CounterReading(NamedTuple):
    """A route's counter at one scrape, with the calls that were logged or made by us until then."""

    counted: int  # This keeps growing when the server restarts.
    not_found: bool  # Whether the latest calls got a 404.
    logged_since: int
    polls_made: int


@dataclass(slots=True)
class RouteTotals:
    """Subtracts the calls with a known caller from one route's counter, so that none is counted twice."""

    logged_before: int = 0
    logged_since: int = 0
    polls_logged: int = 0  # This and the next count the calls that sglscope itself made.
    polls_made: int = 0
    unknown: CallCount = field(default_factory=CallCount)
    warned: CallCount = field(default_factory=CallCount)
    settled_warnings: int = 0  # Their access lines have had time to arrive.
    answered: int = 0  # The access lines that SGLang would have warned of, apart from this process's own.
    _counted: int = 0
    _counter: tuple[int, int] = (0, 0)
    _not_found: bool = False
    _first: CounterReading | None = None
    _most_unknown: int = 0

    def read(self, calls: int, not_found: int) -> CounterReading:
        before = self._counter if calls >= self._counter[0] else (0, 0)
        if calls > before[0]:
            self._counted += calls - before[0]
            self._not_found = not_found > before[1]
        self._counter = (calls, not_found)
        reading = CounterReading(self._counted, self._not_found, self.logged_since, self.polls_made)
        self._first = self._first or reading
        return reading

    def unmatched_warnings(self) -> CallCount:
        explained = self.answered + max(self.polls_logged, self.polls_made)
        return replace(self.warned, calls=max(0, self.settled_warnings - explained))

    def restart(self) -> None:
        self._counter = (0, 0)

    def settle(self, time: float, reading: CounterReading) -> int:
        """Work out the unknown calls as of a reading. Returns how many of them are new.

        Later log lines are subtracted too, because a late count does less harm than an invented caller.
        """
        first = self._first or reading
        # A log can go back to earlier processes, whose calls this counter never had.
        old_and_logged = min(self.logged_before, first.counted)
        before = max(0, first.counted - old_and_logged - first.logged_since - first.polls_made)
        explained = old_and_logged + self.logged_since + max(self.polls_logged, reading.polls_made)
        self.unknown.calls, self.unknown.calls_before = max(0, reading.counted - explained), before
        new = max(0, self.unknown.calls - max(before, self._most_unknown))
        if new:
            self._most_unknown = self.unknown.calls
            self.unknown.saw(time, reading.not_found)
        elif self.unknown.last_seen is None:
            self.unknown.not_found = first.not_found
        return new
