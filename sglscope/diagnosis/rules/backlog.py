"""Finds a queue that does not drain, where no other rule has found why."""

from math import isnan, nan
from typing import Any

import numpy as np

from sglscope.common.words import choices, counted, duration, subject
from sglscope.diagnosis.baseline import COMPUTE_BOUND
from sglscope.diagnosis.harm import Harm
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    Firing,
    QueueRule,
    Seconds,
    Verdict,
    advise,
    advise_larger_pool,
)
from sglscope.measurement.loads import read_range
from sglscope.model.records import Finding

_LIMITS = {
    "slots": "request slots",
    "kv-memory": "KV memory",
    "prefill": "compute for prefill",
    "decode": "compute for decode, so more request slots would not help",
}
_FLAGS = ("schedule_conservativeness", "max_running_requests", "chunked_prefill_size")
_LONGEST_LOOK_BACK_S = 600
_STEADY_QUEUE = 0.9  # A queue that is still this share of what it was has not begun to drain.


class Backlog(QueueRule, frozen=True):
    """For `backlog_s` seconds, either the wait in a queue has counted as harm, or a long queue has not
    drained and its wait is over `backlog_wait_s` seconds. It also fires when the queue has mostly been at its
    limit for `queue_full_s`, and when long waits keep coming back although each burst drains. The finding
    names what holds the queue:

    | Limit | Sign | Remedy |
    |---|---|---|
    | Prefill | Prefill steps take most of the time | Add replicas, or spread the bursts |
    | Decode | A step takes time in proportion to its batch | Add replicas |
    | One long prompt | Chunks are prefilled, and no request is admitted | Send long prompts elsewhere |
    | Admission | It has room, but does not admit those that wait | Lower `--schedule-conservativeness` |
    """

    id = "backlog"
    window = "backlog_s"
    backlog_s: Seconds = 20
    backlog_wait_s: Seconds = 5
    queue_full_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        harm = server.worst_harm(("waiting",))
        if harm and harm.facts.get("every_s"):
            return self._recurring(server, harm)
        if not server.longest_queue or server.is_explained("waiting"):
            return None
        full = self.lasting(
            server, lambda then: self.has_full_queue(server, then), self.queue_full_s, self.steady_share
        )
        full = full if isinstance(full, Sustained) else None
        long = self.lasting(
            server, lambda then: then.queue >= (1 if harm else self.long_queue_reqs), self.backlog_s
        )
        if harm and harm.critical and not isinstance(long, Sustained):
            long = self._short_of_compute(server) or long
        waits = _waits(server, long, with_draining=bool(harm)) if isinstance(long, Sustained) else {}
        slow = {column for column, wait in waits.items() if wait > self.backlog_wait_s or harm}
        if isinstance(long, Sustained) and slow:
            columns = sorted(slow.union(full.columns if full else ()))
            long = long._replace(columns=columns, ranks=tuple(server.sample.keys[each] for each in columns))
            seconds = server.sample.time - long.window.times[long.window.first]
            before = long.total(np.nan_to_num(long.window.queue[long.window.first]))
            facts: dict[str, Any] = {"waiting_before": before}
            facts |= {"wait_s": max(waits[column] for column in slow), "window_s": round(seconds)}
            return self.firing(
                server, long, *_FLAGS, server.pool_limit, limit=self._limit(server, long), **facts
            )
        if full:
            return self.firing(server, full, *_FLAGS, server.pool_limit, limit=self._limit(server, full))
        if any(map(isnan, waits.values())):
            return Needs("--enable-metrics or SGLang 0.5.17, to estimate the wait")
        return long if isinstance(long, Needs) else None

    def _short_of_compute(self, server: Observation) -> Sustained | None:
        """A long wait for prefill is reported early, since no other rule is about to explain it."""
        if not isinstance(ranks := self.lasting(server, lambda then: then.queue > 0, self.harm_s), Sustained):
            return None
        limits = self.classifier.limits(ranks.window)
        is_prefill = self.classifier.holdup(ranks.window, ranks.columns) in ("prefill", "long-prompt")
        return ranks if is_prefill and all(limits[column] == "compute" for column in ranks.columns) else None

    def _recurring(self, server: Observation, harm: Harm) -> Firing:
        """Between two bursts there is no queue to look at, so the last of them is read again."""
        if (
            (found := server.open_finding(self.id))
            and "every_s" in found.evidence
            and not server.longest_queue
        ):
            limit = found.evidence["limit"]
        else:
            start = server.now - min(2 * harm.facts["every_s"], _LONGEST_LOOK_BACK_S)
            window = read_range(server.history, server.info, start, server.now + 1e-6)
            limits = self.classifier.limits(window)
            limit = next((each for each in limits if each in ("slots", "kv-memory")), None)
            limit = limit or self.classifier.holdup(
                window, [column for column, each in enumerate(limits) if each]
            )
        flags = server.flags(*_FLAGS, server.pool_limit)
        return Firing("warning", (), harm.since, limit=limit, waiting=harm.facts["queued"], flags=flags)

    def _limit(self, server: Observation, ranks: Sustained) -> str | None:
        """Earlier rules have ruled out slots and memory, unless more slots would be of no use."""
        holdup = self.classifier.holdup(ranks.window, ranks.columns)
        paces = [server.paces[rank] for rank in ranks.ranks if rank in server.paces]
        is_compute_bound = any(server.usual.step_growth(p.batch, p.step_s) >= COMPUTE_BOUND for p in paces)
        return "decode" if is_compute_bound and holdup in (None, "admission") else holdup

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        cause, remedy = _cause_and_remedy(found, facts["limit"])
        if not found.dp_ranks:
            queue = f"{found.target} gets bursts that queue up to {counted(facts['waiting'], 'request')}."
        elif facts.get("most_queued", 0) > 2 * facts["waiting"] and not facts["refusing"]:
            queue = f"{subject(found.target, found.dp_ranks, 'works', 'work')} off a burst."
        elif "wait_s" not in facts:
            queue = self.queueing(found, "and no room for more.")
        else:
            why = f"({duration(facts['window_s'])} ago: {facts['waiting_before']:,.0f})"
            # A harm gives the wait already, and one finding must not give two.
            wait = "" if "harm" in facts else f", and they wait about {duration(facts['wait_s'])}"
            queue = self.queueing(found, f"{why}{wait}.")
        return f"{queue} {cause}".strip(), remedy


def _cause_and_remedy(found: Finding, limit: str | None) -> tuple[str, str]:
    if limit == "long-prompt":
        return (
            "One long prompt holds the queue: SGLang admits nothing else until its last chunk is prefilled.",
            "Send very long prompts to a server of their own, or limit them with --context-length.",
        )
    if limit == "admission":
        less_caution = advise(found, "lower", "schedule_conservativeness")
        return (
            "Slots and KV memory are free, but SGLang keeps that memory for the tokens that the running "
            "requests may still make.",
            choices("have clients ask for a smaller max_tokens", less_caution, advise_larger_pool(found)),
        )
    larger = {"slots": advise(found, "raise", "max_running_requests"), "kv-memory": advise_larger_pool(found)}
    spread = "have clients spread their bursts" if not found.dp_ranks else "send this server less traffic"
    cause = f"The server is saturated, limited by {_LIMITS[limit]}." if limit else ""
    return cause, choices(larger.get(limit or ""), "add replicas", spread)


def _waits(server: Observation, long: Sustained, with_draining: bool) -> dict[int, float]:
    """The wait on each rank, by column. A queue that has levelled off is not draining."""
    queues = long.window.queue[long.window.first :]
    third = max(1, len(queues) // 3)
    draining = queues[-third:].mean(axis=0) < _STEADY_QUEUE * queues[:third].mean(axis=0)
    ranks = zip(long.columns, long.ranks, strict=True)
    return {
        column: server.waits.get(rank, nan) for column, rank in ranks if with_draining or not draining[column]
    }
