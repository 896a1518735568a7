"""Running counts of one caller's calls, and of the calls that only a counter shows."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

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
        if self.first_seen is None or self.last_seen is None or self.last_seen - self.first_seen < 1:
            return None
        return round(60 * (calls - 1) / (self.last_seen - self.first_seen), 2)

    def period_s(self) -> float | None:
        gaps = [later - earlier for earlier, later in pairwise(self._times)]
        if len(gaps) < 3 or (usual := median(gaps)) < 1:
            return None
        # Logs give whole seconds.
        regular = sum(abs(gap - usual) <= max(1, usual / 10) for gap in gaps)
        return round(usual) if regular >= 0.75 * len(gaps) else None


@dataclass(slots=True)
class RouteAccount:
    """Sets one route's counter against the calls whose maker is known, so that none is counted twice."""

    counted: int = 0  # across restarts
    logged_before: int = 0
    logged_since: int = 0
    own_logged: int = 0
    own_made: int = 0
    unknown: Tally = field(default_factory=Tally)
    _reading: tuple[int, int] = (0, 0)
    _not_found: bool = False
    _old_and_logged: int | None = None
    _most_unknown: int = 0

    def read(self, calls: int, not_found: int) -> None:
        before = self._reading if calls >= self._reading[0] else (0, 0)
        if calls > before[0]:
            self.counted += calls - before[0]
            self._not_found = not_found > before[1]
        self._reading = (calls, not_found)

    def restart(self) -> None:
        self._reading = (0, 0)

    def settle(self, time: float, own_made: int) -> int:
        """Work out the unknown calls as of the last reading. Returns how many of them are new."""
        rest = max(0, self.counted - self.logged_since - max(self.own_logged, own_made))
        if self._old_and_logged is None:
            # A log can go back to earlier processes, whose calls this counter never had.
            self._old_and_logged = min(self.logged_before, rest)
            self._most_unknown = self.unknown.calls_before = rest - self._old_and_logged
            self.unknown.not_found = self._not_found
        self.unknown.calls = max(0, rest - self._old_and_logged)
        new = max(0, self.unknown.calls - self._most_unknown)
        if new:
            self._most_unknown = self.unknown.calls
            self.unknown.saw(time, self._not_found)
        return new
