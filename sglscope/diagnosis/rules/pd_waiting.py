"""Finds requests that wait for the other side of a prefill and decode pair, though they do get through."""

from typing import Any

from sglscope.common.words import counted, subject
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.records import Finding

_WORDS = {
    "decode": (
        "for KV cache from the prefill side",
        "Look at the prefill servers. If they have a queue, add some. If not, check the transfer link.",
    ),
    "prefill": (
        "for the decode side to make room",
        "Look at the decode servers. If their KV memory or request slots are full, add some. "
        "If not, check that they can reach this server's bootstrap port.",
    ),
}


class PdWaiting(Rule, frozen=True):
    """Users of a PD server wait, and most of its waiting requests are held up by the other side. With no
    objective, the wait has to reach `critical_wait_s` seconds, since it includes the other side's own work.

    On a decode server, look at the prefill servers and the transfer link. On a prefill server, look at the
    memory and the request slots of the decode servers.
    """

    id = "pd-waiting"
    category = "harm"
    hides, needs_harm, explains = True, True, ("waiting", "late-start", "late-end", "gave-up")

    def detect(self, server: Observation) -> Verdict:
        if server.info.role is None or not (harm := server.worst_harm(("waiting",))):
            return None
        latest = server.latest
        held_up = {
            rank: waiting - queue
            for rank, waiting, queue in zip(server.sample.keys, latest.waiting, latest.queue, strict=True)
            if waiting > 2 * queue and server.waits.get(rank, 0) >= harm.size / 2
        }
        if not (ranks := server.unhidden(held_up)):
            return None
        return Firing("warning", ranks, harm.since, waiting=sum(held_up.values()), role=server.info.role)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        why, remedy = _WORDS[facts["role"]]
        waiting = counted(facts["waiting"], "request")
        return f"{subject(found.target, found.dp_ranks, 'has', 'have')} {waiting} waiting {why}.", remedy
