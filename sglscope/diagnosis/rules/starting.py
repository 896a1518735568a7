"""Finds ranks that have yet to finish their first step."""

from typing import Any

import numpy as np

from sglscope.common.words import duration, subject
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.diagnosis.signals import HEARTBEAT
from sglscope.model.records import Finding
from sglscope.sglang.logs.explanations import DOING


class Starting(Rule, frozen=True):
    """**Info.** A rank has no KV pool yet, or has work and has never finished a step, as while kernels
    compile. After `starting_s` seconds of that, the other rules take it for hung.

    Wait, and watch the server's log.
    """

    id = "starting"
    rests_on = HEARTBEAT
    needs, hides, recovers, state = "a reply", True, True, "starting"

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if "starting" not in server.states.values() and 0 not in latest.steps.tolist():
            return None
        untried = (latest.steps + latest.prefilled == 0) & (latest.running + latest.waiting > 0)
        states = zip(server.states.items(), untried.tolist(), strict=True)
        if not (
            ranks := server.unhidden(rank for (rank, state), new in states if new or state == "starting")
        ):
            return None
        restarts = server.history.events(server.now - server.watched_s)
        times = [event.time for event in restarts if (event.target, event.kind) == (server.name, "restart")]
        age_s = server.now - times[-1] if times else server.watched_s
        age_s = max(age_s, np.fmax.reduce(server.sample["heartbeat_age_s"], initial=0))
        if not self.silent_s / 2 <= age_s < self.starting_s:
            return None
        run = server.run
        return Firing("info", ranks, float(server.now - age_s), age_s=age_s, stage=run and run.stage)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        doing = DOING.get(facts.get("stage") or "")
        progress = f"the start had got as far as {doing}" if doing else "the start was not over"
        return (
            f"{subject(found.target, found.dp_ranks, 'is', 'are')} starting. "
            f"After {duration(facts['age_s'])}, {progress}.",
            "Loading a model and compiling kernels can take many minutes. The server's log shows "
            "the progress.",
        )
