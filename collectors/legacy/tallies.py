"""Running counts of one caller's calls, and of the calls that only a counter shows."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_REMEMBERED_TIMES = 17


@dataclass(slots=True)
class Tally:
    calls: int = 0
    calls_before: int = 0
    first_seen: float | None = None
    last_seen: float | None = None
    not_found: bool = False  # the latest call was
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
        # Logs give whole seconds.
        regular = sum(abs(gap - usual) <= max(1, usual / 10) for gap in gaps)
        return round(usual) if regular >= 0.75 * len(gaps) else None


class Reading(NamedTuple):
    """A route's counter at one scrape, with what we knew by then."""

    counted: int  # across restarts
    not_found: bool  # the latest calls were
    logged_since: int
    own_made: int


@dataclass(slots=True)
class RouteAccount:
    """Sets one route's counter against the calls whose maker is known, so that none is counted twice."""

    logged_before: int = 0
    logged_since: int = 0
    own_logged: int = 0
    own_made: int = 0
    unknown: Tally = field(default_factory=Tally)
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

        Lines that came after the reading are subtracted too: better to be late than to invent a caller.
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
