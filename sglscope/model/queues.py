"""Estimates how long requests wait in a rank's queue, from its length and from how much has left it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from sglscope.model.catalog import LOADS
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
        self.was_there = was_there
        self._arrivals: deque[tuple[float, float]] = deque()  # When the sum reached each level.
        self._first_served = self._served = nan
        self.waited_s = 0.0  # The sum of the waits of what was served since the sample before.

    def add(self, now: float, waiting: float, served: float, late_s: float = 0) -> float:
        """Returns how long the first in line has waited. Those that are new in it came `late_s` ago."""
        arrivals, arrived = self._arrivals, served + waiting
        if not arrivals or served < self._served:
            arrivals.clear()
            self._first_served = self._served = served
        # Requests whose clients left were never served, so they are taken off the earlier sums.
        while arrivals and arrivals[-1][1] > arrived:
            time = arrivals.pop()[0]
            if not arrivals or arrivals[-1][1] <= arrived:
                arrivals.append((time, arrived))
        if late_s and arrivals and arrivals[-1][1] < served:
            arrivals.append((now, served))
        arrivals.append((now - late_s, arrived))
        self.waited_s, self._served = self._waits_between(self._served, served, now), served
        while len(arrivals) > 1 and (arrivals[1][1] <= served or arrivals[0][0] < now - _LONGEST_S):
            arrivals.popleft()
        then, level = arrivals[0]
        if level <= served and len(arrivals) > 1:
            later, higher = arrivals[1]
            return now - then - (later - then) * (served - level) / (higher - level)
        if self.was_there and (done := served - self._first_served) > 0:  # Only the pace can tell its age.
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


class Hints(NamedTuple):
    """What a log adds to a rank's sample."""

    after_queue_s: float  # The time from the queue to a first token, summed over the new requests.
    late_s: float  # How long ago those that are new in the queue came, since the log shows it only at times.


class _Rank(NamedTuple):
    """The figures of a sample that FirstTokens reads."""

    num_waiting_reqs: float
    est_admitted_reqs: float
    num_waiting_uncached_tokens: float
    total_prefill_uncached_tokens: float
    total_prefill_steps: float
    total_prefill_busy_us: float
    est_step_time_ms: float


_ROWS = np.array([LOADS.rows[name] for name in _Rank._fields])


class FirstTokens:
    """Estimates the time to a first token from a server's loads: the wait in the queue, and then prefill."""

    def __init__(self) -> None:
        self._queues = defaultdict[int, Queue](Queue)
        self._last: dict[int, _Rank] = {}
        self._admitted: dict[int, float] = {}
        self._carried_s: dict[int, float] = {}
        self.chunk_tokens = inf

    def fill(self, sample: Sample, hints: Mapping[int, Hints] | None = None) -> None:
        """Sets `est_ttft_s`, and also `est_admitted_reqs` where the server does not count its requests."""
        rows = sample.values[_ROWS].T.tolist()
        estimates = [
            self._follow(sample.time, number, _Rank._make(row), (hints or {}).get(number))
            for number, row in zip(sample.keys, rows, strict=True)
        ]
        sample["est_ttft_s"] = [round(each, 4) for each in estimates]
        sample["est_admitted_reqs"] = [self._admitted.get(number, nan) for number in sample.keys]

    def _follow(self, now: float, number: int, rank: _Rank, hints: Hints | None) -> float:
        counts_requests = not isnan(rank.est_admitted_reqs)
        if not counts_requests and isnan(rank.total_prefill_steps + rank.num_waiting_uncached_tokens):
            return nan
        before, self._last[number] = self._last.get(number, rank), rank
        queue = self._queues[number]
        steps = rank.total_prefill_steps - before.total_prefill_steps
        if counts_requests:
            waiting = 0 if isnan(rank.num_waiting_reqs) else rank.num_waiting_reqs
            queue.add(now, waiting, rank.est_admitted_reqs, hints.late_s if hints else 0)
            served = admitted = rank.est_admitted_reqs - before.est_admitted_reqs
            self._admitted[number] = rank.est_admitted_reqs
        else:
            queue.add(now, rank.num_waiting_uncached_tokens, rank.total_prefill_uncached_tokens)
            served = rank.total_prefill_uncached_tokens - before.total_prefill_uncached_tokens
            admitted = self._requests_in(served, steps, before, rank)
            self._admitted[number] = round(self._admitted.get(number, 0) + admitted, 1)
        busy_s = (rank.total_prefill_busy_us - before.total_prefill_busy_us) / 1e6
        # The later chunks of a long prompt admit no request, so their time goes to the next that is admitted.
        carried_s = self._carried_s.pop(number, 0)
        spent_s = carried_s + (hints.after_queue_s if hints else busy_s)
        if not (admitted > 0 and served > 0):
            self._carried_s[number] = spent_s if spent_s > 0 else carried_s
            return nan
        if hints:
            after_s = spent_s / admitted
        else:  # Requests share a step, and half a decode step is ahead of each.
            after_s = spent_s / min(steps, admitted) if steps > 0 else nan
            after_s += 0 if isnan(rank.est_step_time_ms) else rank.est_step_time_ms / 2000
        waited_s = queue.waited_s / served
        return (waited_s or nan) if isnan(after_s) else waited_s + after_s

    def _requests_in(self, tokens: float, steps: float, before: _Rank, rank: _Rank) -> float:
        """The prompts in the queue tell how many requests these tokens were. With none, the steps do."""
        waiting = before.num_waiting_reqs + rank.num_waiting_reqs
        queued = before.num_waiting_uncached_tokens + rank.num_waiting_uncached_tokens
        if waiting > 0 and queued > 0:
            return max(0, tokens * waiting / queued)
        return max(0, steps - tokens // self.chunk_tokens)
