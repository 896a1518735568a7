"""Follows the queues of one server, and tells when the wait in them is harm."""

from collections import deque
from dataclasses import dataclass, field
from math import isnan, nan
from statistics import median

from sglscope.diagnosis.harm import Harm
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.model.queues import Queue

_RECURS_WITHIN_S = 300
_PATIENCE = 1.5  # A wait that keeps coming back has stopped once it is overdue by this factor.


@dataclass
class _Standing:
    """A rank's queue, for as long as every poll has found one."""

    since: float
    queue: Queue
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

    def forget_bursts(self) -> None:
        """They have had their finding."""
        self._bursts.clear()

    def harm(self, server: Observation, usual_s: float, is_estimate: bool) -> Harm | None:
        """Also tells the server's observation how long each rank's first in line has waited."""
        if not (server.waiting or self._standing or self._bursts):
            return None
        self._follow(server)
        limits, goal_s = self._limits, self._objective_s
        limit_s = goal_s or (
            max(limits.least_wait_s, limits.slow_factor * usual_s) if usual_s > 0 else 2 * limits.least_wait_s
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
                return Harm("waiting", self._recurring_since if recurring else since, critical, wait_s, facts)
        if recurring:
            return Harm("waiting", self._recurring_since, False, recurring["latency_s"], facts | recurring)
        return None

    def _follow(self, server: Observation) -> None:
        latest, now = server.latest, server.now
        finished_per_s = server.scraped["requests_per_s"].item() if server.scraped else nan
        columns = (latest.waiting, latest.received, latest.uncached, latest.prefilled)
        earlier, self._standing = self._standing, {}
        for rank, (length, received, uncached, prefilled) in zip(
            server.sample.keys, zip(*(each.tolist() for each in columns), strict=True), strict=True
        ):
            if not length > 0:
                continue
            standing = earlier.get(rank) or _Standing(now, Queue(was_there=server.watched_s < 3))
            if not isnan(received):
                wait_s = standing.queue.add(now, length, received - length)
            elif not isnan(uncached + prefilled) and server.info.role != "decode":  # It prefills nothing.
                wait_s = standing.queue.add(now, uncached, prefilled)
            else:
                wait_s = length * len(server.states) / finished_per_s if finished_per_s > 0 else nan
            while standing.waits and standing.waits[0][0] < now - self._limits.harm_s:
                standing.waits.popleft()
            standing.waits.append((now, wait_s))
            self._standing[rank], server.waits[rank] = standing, wait_s
            server.queued_s = max(server.queued_s, now - standing.since)

    def _recurring(self, server: Observation, limit_s: float) -> dict[str, float]:
        """The evidence of long waits that have come twice, and are not overdue."""
        now, bursts = server.now, self._bursts
        if (wait_s := max((each for each in server.waits.values() if each >= limit_s), default=0)) > 0:
            began = now - server.queued_s
            if not bursts or bursts[-1].until < began:
                if len(bursts) < 2:
                    self._recurring_since = bursts[-1].since if bursts else began
                bursts.append(_Burst(began, now, wait_s, server.waiting))
            burst = bursts[-1]
            burst.until, burst.wait_s = now, max(burst.wait_s, wait_s)
        if not bursts:
            return {}
        every_s = bursts[-1].since - bursts[0].since
        if now - bursts[-1].until > (_PATIENCE * every_s or _RECURS_WITHIN_S):
            bursts.clear()
        if len(bursts) < 2:
            return {}
        worst = max(bursts, key=lambda burst: burst.wait_s)
        return {"every_s": round(every_s), "latency_s": worst.wait_s, "queued": worst.queued}
