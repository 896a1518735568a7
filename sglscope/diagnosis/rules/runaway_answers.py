"""Finds a server whose answers have suddenly stopped ending by themselves."""

from typing import Any

import numpy as np

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Count, Firing, Rule, Share, Verdict
from sglscope.model.records import Finding
from sglscope.model.requests import Requests

_RECENT_S, _BEFORE_S = 60, 900
_RARELY = 0.3  # Load tests and some clients always run to their limit, which is no change.


class RunawayAnswers(Rule, frozen=True):
    """**Warning.** At least `runaway_share` of the last minute's answers ran to their token limit, where
    fewer than a third of the earlier ones did. A model that has fallen into repeating itself looks like this.
    Needs request records in the server's log, and at least `runaway_reqs` answers.

    Read some of the answers. If they repeat themselves, restart the server. If they are sound, a client has
    lowered `max_tokens` or set `ignore_eos`.
    """

    id = "runaway-answers"
    category = "harm"
    needs = "nothing"
    runaway_share: Share = 0.9
    runaway_reqs: Count = 20

    def detect(self, server: Observation) -> Verdict:
        now, history = server.now, server.history
        lately = history.requests(now - 2 * _RECENT_S, now)
        if np.count_nonzero(lately["hit_limit"] == 1) < self.runaway_reqs:
            return None
        recent = _ended(lately.of_targets([server.name]), now - _RECENT_S, now)
        if len(recent) < self.runaway_reqs or (share := recent["hit_limit"].mean()) < self.runaway_share:
            return None
        facts = {"share": share, "answers": len(recent)}
        if found := server.open_finding(self.id):  # What was usual has since left the time that is read.
            return Firing("warning", (), found.since, usual_share=found.evidence["usual_share"], **facts)
        earlier = _ended(
            history.requests(now - _BEFORE_S, now).of_targets([server.name]), 0, now - 2 * _RECENT_S
        )
        if len(earlier) < self.runaway_reqs or (usual := earlier["hit_limit"].mean()) >= _RARELY:
            return None
        around = _ended(lately.of_targets([server.name]), 0, now)
        since = around.ends[around["hit_limit"] == 0].max(initial=now - 2 * _RECENT_S)
        return Firing("warning", (), float(min(since, now - _RECENT_S)), usual_share=usual, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{found.target} ran {facts['share']:.0%} of its last {facts['answers']:,} answers to their "
            f"token limit, where {facts['usual_share']:.0%} did before.",
            "Read some of the answers. If they repeat themselves, restart the server, and look at what "
            "changed in its weights, grammar or kernels. If they are sound, a client has lowered max_tokens "
            "or set ignore_eos.",
        )


def _ended(requests: Requests, start: float, end: float) -> Requests:
    return requests.where((requests.ends > start) & (requests.ends <= end) & (requests["hit_limit"] >= 0))
