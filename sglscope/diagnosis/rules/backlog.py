"""Finds a queue that does not drain, where no other rule has found why."""

from math import inf, isnan, nan
from typing import Any

import numpy as np

from sglscope.common.words import duration
from sglscope.diagnosis.baseline import COMPUTE_BOUND
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    QueueRule,
    Seconds,
    Verdict,
)
from sglscope.model.records import Finding

_LIMITS = {
    "prefill": "It is short of compute for prefill.",
    "decode": "It is short of compute for decode, so more request slots would not help.",
}
_STEADY_QUEUE = 0.9  # A queue that is still this share of what it was has not begun to drain.


class Backlog(QueueRule, frozen=True):
    """For `backlog_s` seconds there has been a queue whose wait is harm, or a long one that does not drain
    and has a wait over `backlog_wait_s`; or the queue has mostly been at its limit for `queue_full_s`. The
    wait is the queued uncached tokens over the recent prefill rate (0.5.17), or else the queue over the rate
    of finished requests (`--enable-metrics`). The finding says whether prefill or decode compute is the
    limit.

    Add replicas, or send less traffic.
    """

    id = "backlog"
    window = "backlog_s"
    backlog_s: Seconds = 20
    backlog_wait_s: Seconds = 5
    queue_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        if not server.longest_queue or server.is_explained("waiting"):
            return None
        full = self.lasting(
            server, lambda then: self.has_full_queue(server, then), self.queue_full_s, self.steady_share
        )
        full = full if isinstance(full, Sustained) else None
        hurts = server.worst_harm(("waiting",)) is not None
        long = self.lasting(
            server, lambda then: then.queue >= (1 if hurts else self.long_queue_reqs), self.backlog_s
        )
        waits = _waits(server, long, with_draining=hurts) if isinstance(long, Sustained) else {}
        slow = {column for column, wait in waits.items() if wait > self.backlog_wait_s or hurts}
        if isinstance(long, Sustained) and slow:
            columns = sorted(slow.union(full.columns if full else ()))
            long = long._replace(columns=columns, ranks=tuple(server.sample.keys[each] for each in columns))
            before = long.total(np.nan_to_num(long.window.queue[long.window.first]))
            wait_s = max(waits[column] for column in slow)
            return self.firing(
                server,
                long,
                waiting_before=before,
                wait_s=wait_s,
                limit=_limit(server, long),
                window_s=self.backlog_s,
            )
        if full:
            return self.firing(server, full, limit=_limit(server, full))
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
        limit = _LIMITS.get(facts["limit"], "")
        return (
            f"{self.queueing(found, why)} {limit}".strip(),
            "Add replicas, or send this server less traffic.",
        )


def _limit(server: Observation, ranks: Sustained) -> str | None:
    """Slots and memory have been ruled out, so it is whichever kind of step takes most of the time."""
    prefill_us, decode_us = ranks.growth(ranks.window.prefill_us), ranks.growth(ranks.window.decode_us)
    if prefill_us > decode_us:
        return "prefill"
    paces = [server.paces[rank] for rank in ranks.ranks if rank in server.paces]
    return (
        "decode" if any(server.usual.step_growth(p.batch, p.step_s) >= COMPUTE_BOUND for p in paces) else None
    )


def _waits(server: Observation, long: Sustained, with_draining: bool) -> dict[int, float]:
    """The wait on each rank, by column. A queue that has levelled off is not draining."""
    queues = long.window.queue[long.window.first :]
    third = max(1, len(queues) // 3)
    draining = queues[-third:].mean(axis=0) < _STEADY_QUEUE * queues[:third].mean(axis=0)
    return {
        column: _wait_s(server, long, column)
        for column in long.columns
        if with_draining or not draining[column]
    }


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
