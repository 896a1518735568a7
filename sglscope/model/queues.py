"""Estimates how long requests wait in a rank's queue, from its length and from how much has left it."""

from collections import deque
from collections.abc import Mapping
from math import isnan, nan

import numpy as np

from sglscope.model.samples import Sample

_LONGEST_S = 3600
_MOST_EXTRAPOLATED = 3  # Times as long as a queue has been watched.


class Queue:
    """A queue that is served in order of arrival. It counts either requests or their prompt tokens.

    What has arrived is what was served plus what waits. So the first in line arrived when that sum reached
    the amount that has been served by now.
    """

    def __init__(self, was_there: bool = False) -> None:
        """`was_there` says that it may be older than its first sample, because watching began then."""
        self._was_there = was_there
        self._arrivals: deque[tuple[float, float]] = deque()  # When the sum reached each level.
        self._first_served = self._served = nan
        self.waited_s = 0.0  # The sum of the waits of what was served since the sample before.

    def add(self, now: float, waiting: float, served: float) -> float:
        """Returns how long the first in line has waited."""
        arrivals, arrived = self._arrivals, served + waiting
        if not arrivals or served < self._served:
            arrivals.clear()
            self._first_served = self._served = served
        # Requests whose clients left were never served, so they are taken off the earlier sums.
        while arrivals and arrivals[-1][1] > arrived:
            time = arrivals.pop()[0]
            if not arrivals or arrivals[-1][1] <= arrived:
                arrivals.append((time, arrived))
        arrivals.append((now, arrived))
        self.waited_s, self._served = self._waits_between(self._served, served, now), served
        while len(arrivals) > 1 and (arrivals[1][1] <= served or arrivals[0][0] < now - _LONGEST_S):
            arrivals.popleft()
        then, level = arrivals[0]
        if level <= served and len(arrivals) > 1:
            later, higher = arrivals[1]
            return now - then - (later - then) * (served - level) / (higher - level)
        if self._was_there and (done := served - self._first_served) > 0:  # Only the pace can tell its age.
            return (now - then) * min(max(1, waiting / done), _MOST_EXTRAPOLATED)
        return now - then

    def _waits_between(self, low: float, high: float, now: float) -> float:
        waited_s = 0.0
        for time, level in self._arrivals:
            if low >= high:
                break
            if level > low:
                waited_s += (min(level, high) - low) * (now - time)
                low = level
        return waited_s


class FirstTokens:
    """Estimates the time to a first token from a server's loads: the wait in the queue, and then prefill."""

    def __init__(self) -> None:
        self._queues: dict[int, Queue] = {}
        self._last: dict[int, tuple[float, float, float]] = {}  # Admitted requests, prefill time and steps.

    def fill(self, sample: Sample, prefill_s: Mapping[int, float] | None = None) -> None:
        """Sets `est_ttft_s`. `prefill_s` is the time after the queue, summed over a rank's new requests."""
        names = ("total_received_reqs", "num_waiting_reqs", "total_prefill_busy_us", "total_prefill_steps")
        estimates = []
        for rank, (received, waiting, busy_us, steps) in zip(
            sample.keys, np.array([sample[name] for name in names]).T.tolist(), strict=True
        ):
            if isnan(served := received - (0 if isnan(waiting) else waiting)):
                estimates.append(nan)
                continue
            queue = self._queues.setdefault(rank, Queue())
            queue.add(sample.time, received - served, served)
            before = self._last.get(rank, (served, busy_us, steps))
            self._last[rank] = (served, busy_us, steps)
            admitted, own_s = served - before[0], nan
            if prefill_s is not None:
                own_s = prefill_s.get(rank, nan)
            elif (new_steps := steps - before[2]) > 0:  # Requests share a step, or a long one takes several.
                own_s = (busy_us - before[1]) / 1e6 * max(1, admitted / new_steps)
            is_known = admitted > 0 and (queue.waited_s > 0 or not isnan(own_s))
            estimates.append(
                round((queue.waited_s + (0 if isnan(own_s) else own_s)) / admitted, 4) if is_known else nan
            )
        sample["est_ttft_s"] = estimates
