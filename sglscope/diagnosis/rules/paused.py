"""Finds a server that has been stopped on purpose."""

from math import nan
from typing import Any

import numpy as np

from sglscope.common.words import counted
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.diagnosis.signals import RESPONSES
from sglscope.model.messages import code_of
from sglscope.model.records import Finding


class Paused(Rule, frozen=True):
    """**Info.** `/pause_generation` was called and every rank stands still, or `/release_memory_occupation`
    was called and not yet undone. Reinforcement-learning jobs do that at each weight update. Without
    `--enable-metrics`, sglscope asks `/ready` when it sees all ranks stop. If the release has no `/ready`, or
    the pause began before sglscope started, it is reported as `rank-silent` instead.

    Call `/continue_generation` or `/resume_memory_occupation` if nothing else is going to.
    """

    id = "paused"
    rests_on = RESPONSES
    needs, hides, recovers, state = "a reply", True, True, "paused"

    def detect(self, server: Observation) -> Verdict:
        kind = server.scraped["paused"].item() if server.scraped else 0
        # The counter that serves as the heartbeat in /metrics goes on through a pause.
        is_still = not server.is_live or not (server.is_polled or (server.sample["est_throughput"] > 0).any())
        if code_of(server.info.detail) == "not-ready":
            kind, is_still = 1, True
        if not (kind == 2 or (kind == 1 and is_still)):
            return None
        frozen_s = np.fmin.reduce(server.sample["heartbeat_age_s"], initial=nan)
        seen_at = server.scraped.time if server.scraped else server.now
        since = server.now - frozen_s if kind == 1 and frozen_s > 0 else seen_at
        waiting = server.scraped["in_flight_reqs"].item() if server.scraped else nan
        return Firing("info", (), float(since), released=kind == 2, waiting=waiting)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        what = "has released its memory" if facts["released"] else "is paused"
        waiting = f", with {counted(facts['waiting'], 'request')} waiting" if facts["waiting"] else ""
        route = "/resume_memory_occupation" if facts["released"] else "/continue_generation"
        return f"{found.target} {what}{waiting}.", f"It goes on when {route} is called."
