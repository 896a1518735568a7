"""Finds a queue on one rank while another has room."""

from typing import Any

import numpy as np

from sglscope.common.words import duration
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import (
    QueueRule,
    Seconds,
    Share,
    Verdict,
    advise,
)
from sglscope.measurement.limits import LIMITS
from sglscope.measurement.loads import Bools, RankLoads
from sglscope.model.records import Finding
from sglscope.sglang.releases import best_balance_method

_LEAST_ROOM = 0.2  # With fewer ranks with room than this for each that queues, moving requests is no cure.
_GRACE_S = 5  # A queue may take this long to become a long one.


class Imbalance(QueueRule, frozen=True):
    """A rank has had a long queue for `imbalance_s` seconds, while another rank mostly had room. A rank has
    room if it has no queue, and its KV usage and its slots are both under `room_share`. It can be on the same
    server, or on another with the same model and PD role. In a log, a rank that writes nothing has room.

    The rule stays quiet if the whole fleet is short of capacity, and a later rule then says so. The fleet is
    short if the ranks with room could not absorb half of the queues' growth. It is also short if more than
    five ranks have a queue for each rank with room.

    Within a server, use `--load-balance-method total_tokens` (`shortest_queue` before 0.5.8), unless a router
    or a client pins requests to a rank. Between servers, check the router's policy and sticky sessions.
    """

    id = "imbalance"
    window = "imbalance_s"
    imbalance_s: Seconds = 20
    room_share: Share = 0.8

    def detect(self, server: Observation) -> Verdict:
        if server.longest_queue < self.long_queue_reqs:
            return None
        if not isinstance(ranks := self.lasting(server, self.has_long_queue, self.imbalance_s), Sustained):
            # The later rules need less time, and would blame the rank's own limit first.
            if 0 < server.queued_s < self.imbalance_s + _GRACE_S and len(server.states) > 1:
                has_room = server.mostly(
                    self._has_room, server.queued_s // _GRACE_S * _GRACE_S, self.steady_share
                )
                server.may_be_imbalance = bool(has_room) or "quiet" in server.states.values()
            return ranks
        for (rank, state), age_s in zip(server.states.items(), server.sample["heartbeat_age_s"], strict=True):
            if state == "quiet" and age_s >= self.steady_share * self.imbalance_s:
                return self.firing(server, ranks, other_rank=rank, quiet_s=age_s)
        if self._lacks_capacity(server, ranks):
            return None
        for other in (server, *server.peers):
            if columns := other.mostly(self._has_room, self.imbalance_s, self.steady_share):
                column = min(columns, key=other.latest.running.tolist().__getitem__)
                facts = {"other_target": other.name, "other_rank": other.sample.keys[column]}
                facts["other_running"] = other.latest.running[column]
                facts["pinned"] = other is server and _is_pinned(server, ranks, column)
                limits = self.classifier.limits(ranks.window)
                facts["limit"] = limits[max(ranks.columns, key=server.latest.queue.tolist().__getitem__)]
                facts["best_method"] = best_balance_method(server.info.version)
                return self.firing(server, ranks, "load_balance_method", **facts)
        return None

    def _lacks_capacity(self, server: Observation, ranks: Sustained) -> bool:
        """Whether the queues grow by more than the ranks with room could take on."""
        if (key := (self.id, "balance")) not in server.pool_facts:
            queued = sum(int(self.has_long_queue(each.latest).sum()) for each in server.peers)
            roomy = sum(
                len(each.mostly(self._has_room, self.imbalance_s, self.steady_share)) for each in server.peers
            )
            server.pool_facts[key] = roomy / max(1, queued)
        # A rank that admits one request while two more join its queue has work for two other ranks.
        window = ranks.window
        surplus = ranks.growth(window.uncached) / done if (done := ranks.growth(window.prefilled)) > 0 else 0
        return server.pool_facts[key] < max(_LEAST_ROOM, surplus / 2 if surplus > 0 else 0)

    def _has_room(self, then: RankLoads) -> Bools:
        busy = (then.usage >= self.room_share) | (then.running >= self.room_share * then.slots)
        return np.asarray((then.queue == 0) & ~busy)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        if "quiet_s" in facts:
            why = (
                f"while rank {facts['other_rank']:.0f} has logged no batch for {duration(facts['quiet_s'])}."
            )
            remedy = (
                "Check whether a router or a client pins requests to a rank, and that the other still runs."
            )
            return self.queueing(found, why), remedy
        where, best = f"rank {facts['other_rank']:.0f}", facts["best_method"]
        remedy = "Check whether a router or a client pins requests to one rank."
        if facts["other_target"] != found.target:
            where = f"{facts['other_target']} {where}"
            remedy = "Check the router's policy, and whether sticky sessions pin clients to this server."
        elif facts["pinned"]:
            remedy = (
                "A router or a client pins requests to a rank, so no balancing method can help. Spread them."
            )
        # A PD prefill server follows the bootstrap room so that the decode side can find its KV.
        elif (method := facts["flags"].get("load_balance_method")) in (best, "follow_bootstrap_room"):
            remedy += f" The server already has --load-balance-method {method}."
        elif switch := advise(found, "Use", "load_balance_method", to=best):
            remedy = f"{switch}. {remedy}"
        why = f"while {where} has room, with {facts['other_running']:.0f} running and no queue."
        if facts["other_target"] != found.target and (limit := LIMITS.get(facts.get("limit") or "")):
            why += f" {found.target} itself is limited by {limit}."
        return self.queueing(found, why), remedy


def _is_pinned(server: Observation, ranks: Sustained, other: int) -> bool:
    """Round robin would have given the other rank as many requests, and so about as many prefill steps."""
    steps = ranks.window.prefill_steps[-1] - ranks.window.prefill_steps[ranks.window.first]
    is_round_robin = server.info.settings.get("load_balance_method") == "round_robin"
    return is_round_robin and bool(steps[other] < 0.25 * steps[ranks.columns].min())
