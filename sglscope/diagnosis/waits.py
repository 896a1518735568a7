"""Follows the queues of one server, and tells when the wait in them is harm."""

from collections import deque
from dataclasses import dataclass, field
from math import isnan, nan
from statistics import median

import numpy as np

from sglscope.diagnosis.harm import Harm
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.model.catalog import LOADS
from sglscope.model.queues import Queue
from sglscope.model.records import LOG_SOURCE
from sglscope.storage.history import validity_s

RECURS_WITHIN_S = 300
_PATIENCE = 1.5  # A wait that keeps coming back has stopped once it is overdue by this factor.


@dataclass
class _Standing:
    """A rank's queue, for as long as it has not been empty for more than a moment."""

    since: float
    queue: Queue
    seen_at: float = 0
    longest: float = 0
    waits: deque[tuple[float, float]] = field(default_factory=deque)  # Each has its time.

    @property
    def wait_s(self) -> float:
        return self.waits[-1][1]

    @property
    def typical_wait_s(self) -> float:
        """The median of the recent waits, or the latest if it is shorter, so that recovery shows at once."""
        known = [wait_s for _, wait_s in self.waits if not isnan(wait_s)]
        return min(self.wait_s, median(known)) if known else nan


@dataclass
class _Burst:
    """A time in which some request had waited for long."""

    since: float
    until: float
    wait_s: float
    queued: float


class WaitJudge:
    """A burst makes a queue too. It is harm only if its wait stays long, or keeps coming back."""

    def __init__(self, limits: SharedThresholds, objective_s: float | None) -> None:
        self._limits, self._objective_s = limits, objective_s
        self._standing: dict[int, _Standing] = {}
        self._bursts: deque[_Burst] = deque(maxlen=2)
        self._recurring_since = nan
        self._cause: str | None = None

    def forget(self) -> None:
        self._bursts.clear()
        self._standing.clear()

    def blame(self, rule: str) -> None:
        """A wait has not come back if its cause is another than before."""
        if self._cause not in (None, rule) and len(self._bursts) > 1:
            self._bursts.popleft()
        self._cause = rule

    @property
    def _most_queued(self) -> float:
        return sum(each.longest for each in self._standing.values())

    def harm(self, server: Observation, usual_s: float, is_estimate: bool) -> Harm | None:
        """Also tells the server's observation how long each rank's first in line has waited."""
        if not (server.waiting or self._standing or self._bursts):
            return None
        self._follow(server)
        limits, goal_s = self._limits, self._objective_s
        limit_s = goal_s or (
            max(limits.least_wait_s, limits.slow_factor * usual_s)
            if usual_s > 0
            else limits.first_look_wait_s
        )
        if not goal_s and server.info.role and not server.longest_queue:
            limit_s = max(limit_s, limits.critical_wait_s)  # This wait includes the other side's own work.
        facts = {"usual_s": usual_s, "objective_s": goal_s, "estimated": is_estimate}
        recurring = self._recurring(server, max(limit_s, limits.critical_wait_s))
        standing = [each for each in self._standing.values() if server.now - each.since >= limits.harm_s]
        if long := [each for each in standing if each.typical_wait_s >= limit_s]:
            wait_s, since = max(each.wait_s for each in long), min(each.since for each in long)
            critical = wait_s >= max(2 * limit_s, 0 if goal_s else limits.critical_wait_s)
            if not recurring or wait_s > recurring["latency_s"]:
                facts |= {**recurring, "latency_s": wait_s, "queued": server.waiting}
                facts["most_queued"] = self._most_queued
                return Harm("waiting", self._recurring_since if recurring else since, critical, wait_s, facts)
        if recurring:
            return Harm("waiting", self._recurring_since, False, recurring["latency_s"], facts | recurring)
        return None

    def _follow(self, server: Observation) -> None:
        latest, now = server.latest, server.sample.time
        finished_per_s = server.scraped["requests_per_s"].item() if server.scraped else nan
        # A rank's figures are those of its last report, so the wait in them does not grow until the next.
        reported = now - np.fmax(server.sample["heartbeat_age_s"], 0)
        columns = (reported, latest.waiting, latest.admitted, latest.uncached, latest.prefilled)
        # A decode server prefills nothing, and a log counts requests more exactly than tokens.
        counts_tokens = server.info.role != "decode" and server.info.source != LOG_SOURCE
        valid_s = 2 * validity_s(server.history, LOADS)
        lapse_s = (1 - self._limits.steady_share) * self._limits.harm_s
        earlier, self._standing = self._standing, {}
        for rank, (at, length, admitted, uncached, prefilled) in zip(
            server.sample.keys, zip(*(each.tolist() for each in columns), strict=True), strict=True
        ):
            standing = earlier.get(rank)
            if standing and now - standing.seen_at > valid_s:  # Nothing is known of the time between.
                standing = None
            if length > 0:
                standing = standing or _Standing(now, Queue(was_there=server.watched_s < 3))
                standing.seen_at = now
            elif not (standing and length == 0 and now - standing.seen_at <= lapse_s):
                continue
            standing.longest = max(standing.longest, length)
            if counts_tokens and not isnan(uncached + prefilled):
                wait_s = standing.queue.add(at, uncached, prefilled)
            elif not isnan(admitted):
                wait_s = standing.queue.add(at, length, admitted)
            else:
                wait_s = length * len(server.states) / finished_per_s if finished_per_s > 0 else nan
                # No request can have waited for longer than there has been a queue.
                wait_s = wait_s if standing.queue.was_there else min(wait_s, now - standing.since)
            while standing.waits and standing.waits[0][0] < now - self._limits.harm_s / 2:
                standing.waits.popleft()
            standing.waits.append((now, wait_s if length else 0))
            self._standing[rank] = standing
            if length:
                server.waits[rank], server.queued_s = wait_s, max(server.queued_s, now - standing.since)

    def _recurring(self, server: Observation, limit_s: float) -> dict[str, float]:
        """The evidence of long waits that have come twice, and are not overdue."""
        now, bursts = server.now, self._bursts
        if (wait_s := max((each for each in server.waits.values() if each >= limit_s), default=0)) > 0:
            began = now - server.queued_s
            if not bursts or bursts[-1].until < began:
                if len(bursts) < 2:
                    self._recurring_since = bursts[-1].since if bursts and not self._cause else began
                bursts.append(_Burst(began, now, wait_s, self._most_queued))
            burst = bursts[-1]
            burst.until, burst.wait_s = now, max(burst.wait_s, wait_s)
        if not bursts:
            return {}
        every_s = bursts[-1].since - bursts[0].since
        if now - bursts[-1].until > (_PATIENCE * every_s or RECURS_WITHIN_S):
            bursts.clear()
        if len(bursts) < 2:
            return {}
        worst = max(bursts, key=lambda burst: burst.wait_s)
        return {"every_s": round(every_s), "latency_s": worst.wait_s, "queued": worst.queued}
