"""Estimates how long requests wait in a rank's queue, from /v1/loads alone."""

from collections import deque
from math import isnan, nan
from statistics import median

_LONGEST_S = 3600
_MOST_EXTRAPOLATED = 3  # Times as long as a queue has been watched.


class Queue:
    """A rank's queue, for as long as every poll has found one.

    The prompt tokens that have arrived are those that were prefilled plus those that wait. So the first in
    line arrived when that sum reached the number that has been prefilled by now.
    """

    def __init__(self, since: float, window_s: float, was_there: bool) -> None:
        """`was_there` says that it may be older than `since`, because watching began then."""
        self.since, self._window_s, self._was_there = since, window_s, was_there
        self._arrivals: deque[tuple[float, float]] = deque()
        self._waits: deque[tuple[float, float]] = deque()
        self._first_prefilled = nan

    def add(self, now: float, uncached: float, prefilled: float, otherwise_s: float) -> float:
        """Returns how long the first in line has waited, or `otherwise_s` if the figures are missing."""
        wait_s = otherwise_s if isnan(uncached + prefilled) else self._wait_s(now, uncached, prefilled)
        while self._waits and self._waits[0][0] < now - self._window_s:
            self._waits.popleft()
        self._waits.append((now, wait_s))
        return wait_s

    @property
    def wait_s(self) -> float:
        return self._waits[-1][1]

    @property
    def typical_wait_s(self) -> float:
        """The median of the window, or the latest wait if that is shorter, so that recovery shows at once."""
        known = [wait_s for _, wait_s in self._waits if not isnan(wait_s)]
        return min(self.wait_s, median(known)) if known else nan

    def _wait_s(self, now: float, uncached: float, prefilled: float) -> float:
        arrivals = self._arrivals
        if not arrivals:
            self._first_prefilled = prefilled
        # Requests whose clients left were never prefilled, so they are taken off the earlier sums.
        while arrivals and arrivals[-1][1] > prefilled + uncached:
            time = arrivals.pop()[0]
            if not arrivals or arrivals[-1][1] <= prefilled + uncached:
                arrivals.append((time, prefilled + uncached))
        arrivals.append((now, prefilled + uncached))
        while len(arrivals) > 1 and (arrivals[1][1] <= prefilled or arrivals[0][0] < now - _LONGEST_S):
            arrivals.popleft()
        then, arrived = arrivals[0]
        if arrived <= prefilled and len(arrivals) > 1:
            later, more = arrivals[1]
            return now - then - (later - then) * (prefilled - arrived) / (more - arrived)
        done = prefilled - self._first_prefilled
        if self._was_there and done > 0:  # It came before we did, so the pace of prefill has to tell.
            return (now - then) * min(max(1, uncached / done), _MOST_EXTRAPOLATED)
        return now - then
