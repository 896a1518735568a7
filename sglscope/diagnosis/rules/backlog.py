"""Finds a queue that does not drain, where no other rule has found why."""

from math import inf, isnan, nan
from typing import Any

import numpy as np

from sglscope.common.words import duration
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import QueueRule, Seconds, Verdict
from sglscope.model.records import Finding

_STEADY_QUEUE = 0.9  # A queue that is still this share of what it was has not begun to drain.


class Backlog(QueueRule, frozen=True):
    """A long queue has grown or held its length for `backlog_s` seconds, with an estimated wait over
    `backlog_wait_s`; or the queue has mostly been at its limit for `queue_full_s`. The wait is the queued
    uncached tokens over the recent prefill rate (0.5.17), or else the queue over the rate of finished
    requests (`--enable-metrics`).

    Add replicas, or send less traffic.
    """

    id = "backlog"
    window = "backlog_s"
    backlog_s: Seconds = 60
    backlog_wait_s: Seconds = 5
    queue_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        if not server.longest_queue:
            return None
        full = server.lasting(
            lambda then: self.has_full_queue(server, then), self.queue_full_s, self.steady_share
        )
        full = full if isinstance(full, Sustained) else None
        long = server.lasting(self.has_long_queue, self.backlog_s)
        waits = _standing_waits(server, long) if isinstance(long, Sustained) else {}
        slow = {column for column, wait in waits.items() if wait > self.backlog_wait_s}
        if isinstance(long, Sustained) and slow:
            columns = sorted(slow.union(full.columns if full else ()))
            long = long._replace(columns=columns, ranks=tuple(server.sample.keys[each] for each in columns))
            before = long.total(np.nan_to_num(long.window.queue[long.window.first]))
            wait_s = max(waits[column] for column in slow)
            return self.firing(server, long, waiting_before=before, wait_s=wait_s, window_s=self.backlog_s)
        if full:
            return self.firing(server, full)
        if any(map(isnan, waits.values())):
            return Needs("--enable-metrics or SGLang 0.5.17, to estimate the wait")
        return long if isinstance(long, Needs) else None

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        why = "and no room for more."
        if "wait_s" in facts:
            pace = (
                f"a new one waits about {duration(facts['wait_s'])}"
                if facts["wait_s"]
                else "none is finishing"
            )
            why = f"({duration(facts['window_s'])} ago: {facts['waiting_before']:,.0f}), and {pace}."
        return self.queueing(found, why), "Add replicas, or send this server less traffic."


def _standing_waits(server: Observation, long: Sustained) -> dict[int, float]:
    """The wait on each rank whose queue grows or holds its length. One that has levelled off still hurts."""
    queues = long.window.queue[long.window.first :]
    third = max(1, len(queues) // 3)
    draining = queues[-third:].mean(axis=0) < _STEADY_QUEUE * queues[:third].mean(axis=0)
    return {column: _wait_s(server, long, column) for column in long.columns if not draining[column]}


def _wait_s(server: Observation, long: Sustained, column: int) -> float:
    """The queue, divided by the pace at which work was done in the window."""
    latest, window = server.latest, long.window
    seconds = window.times[-1] - window.times[window.first]
    prefilled = latest.prefilled[column] - window.prefilled[window.first, column]
    if latest.uncached[column] > 0 and prefilled > 0:
        return float(latest.uncached[column] / prefilled * seconds)
    finished = server.recent(("requests_per_s",), seconds).values
    if not len(finished := finished[~np.isnan(finished)]):
        return nan
    per_rank = finished.mean() / len(server.states)
    return float(latest.queue[column] / per_rank) if per_rank else inf
