"""Finds requests that wait for the other side of a prefill and decode pair, though they do get through."""

from typing import Any

import numpy as np

from sglscope.common.words import counted, subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.records import Finding

_WORDS = {
    "decode": (
        "for their KV cache from the prefill side",
        "Look at the prefill servers. If they have a queue, add some. If not, check the transfer link.",
    ),
    "prefill": (
        "for the decode side to take them",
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
    hides, explains = True, ("waiting", "late-start", "late-end", "gave-up")

    def detect(self, server: Observation) -> Verdict:
        if server.info.role is None or not server.worst_harm(("waiting",)):
            return None
        ranks = server.lasting(lambda then: then.waiting > 2 * then.queue, self.harm_s, self.steady_share)
        if not isinstance(ranks, Sustained):
            return None
        waiting = ranks.total(np.nan_to_num(server.latest.waiting - server.latest.queue))
        return Firing("warning", ranks.ranks, ranks.since, waiting=waiting, role=server.info.role)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        why, remedy = _WORDS[facts["role"]]
        waiting = counted(facts["waiting"], "request")
        return f"{subject(found.target, found.dp_ranks, 'has', 'have')} {waiting} waiting {why}.", remedy
