"""Finds ranks that a server's replies no longer list."""

from math import inf, nextafter, prod
from typing import Any

import numpy as np

from sglscope.common import limits
from sglscope.common.words import counted, subject
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Count,
    Firing,
    Rule,
    Verdict,
)
from sglscope.measurement.loads import onset
from sglscope.model.catalog import LOADS
from sglscope.model.messages import code_of
from sglscope.model.records import Finding
from sglscope.model.samples import with_keys
from sglscope.storage.history import validity_s


class RankMissing(Rule, frozen=True):
    """**Critical.** A rank is absent from `missing_replies` replies in a row. sglscope expects each rank that
    an earlier reply listed, or that `--dp-size` and `--attn-dp-size` call for. Those flags are ignored for a
    server that lists only one rank, as each listener of the Rust front end does.

    Check that rank's scheduler process and its node.
    """

    id = "rank-missing"
    category = "outage"
    needs, hides, recovers = "a reply", True, True
    explains = KINDS
    missing_replies: Count = 3

    def detect(self, server: Observation) -> Verdict:
        if not server.is_polled:
            return Needs("polls of /v1/loads, which lists every rank")
        absent = [rank for rank, state in server.states.items() if state == "missing"]
        if not (ranks := tuple(sorted([*absent, *_never_seen(server)]))):
            return None
        wanted, end = self.missing_replies, nextafter(server.now, inf)
        start = server.now - (wanted + 1) * validity_s(server.history, LOADS)
        # A failed poll lacks every rank too, so only the replies since the last one count.
        for event in server.history.events(start, end):
            if event.target == server.name and event.kind in ("recovery", "restart"):
                start = event.time
        replies = server.history.series(server.name, ("num_running_reqs", "max_total_num_tokens"), start, end)
        if len(replies) < wanted:
            return Needs(f"{wanted} replies in a row")
        lacking = dict(zip(ranks, np.logical_and(*np.isnan(with_keys(replies, ranks))).T, strict=True))
        if not (missing := tuple(rank for rank in ranks if lacking[rank][-wanted:].all())):
            return None
        since = min(onset(replies.times, lacking[rank]) for rank in missing)
        present, expected = len(server.states) - len(absent), len({*server.states, *ranks})
        return Firing("critical", missing, since, present=present, expected=expected)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'is', 'are')} missing from the server's replies, "
            f"which list {facts['present']:.0f} of {counted(facts['expected'], 'rank')}.",
            "Check the scheduler process of each missing rank, and the node that it runs on.",
        )


def _never_seen(server: Observation) -> set[int]:
    """The ranks that were gone before watching began."""
    sizes = (server.info.settings.get(name) for name in ("dp_size", "attn_dp_size"))
    size = prod(each for each in sizes if isinstance(each, int))
    if len(server.states) == 1 or server.info.state != "up":
        return set()
    if code_of(server.info.detail) in ("other-nodes", "listener-failed"):  # Rust listeners of one node.
        return set()
    return set(range(min(size, limits.RANKS_PER_TARGET))) - server.states.keys()
