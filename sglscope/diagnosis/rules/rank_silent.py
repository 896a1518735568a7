"""Finds ranks whose scheduler has stopped, while the server still answers."""

from math import isnan
from typing import Any

import numpy as np

from sglscope.common.words import counted, duration, subject
from sglscope.diagnosis.failures import LogRule, evidence_of, failure_in
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Firing,
    Seconds,
    Verdict,
    advise_restart,
)
from sglscope.diagnosis.signals import HEARTBEAT
from sglscope.model.records import Finding
from sglscope.sglang.logs import explanations

_TOGETHER_S = 2.0  # A busy rank publishes only every 15 steps, so ranks that stop as one differ a little.


class RankSilent(LogRule, frozen=True):
    """**Warning** when a rank's own timestamp has not changed for `silent_s` seconds, **critical** at
    `silent_critical_s` or as soon as requests are stuck. The server still answers 200. Needs SGLang 0.5.16.

    Drain and restart the server. `--soft-watchdog-timeout` makes SGLang log where a scheduler is stuck. Ranks
    that freeze together, as under DP attention, are one finding with no culprit. An idle server that balances
    by load may stop reporting, and is not called silent. These are not hangs, but are reported as one:

    - a [pause](#paused) that cannot be seen, and the first two very long prefill steps;
    - up to 0.5.18, a rank with queued work and no batch to run.
    """

    id = "rank-silent"
    category = "outage"
    suspects_hardware = True
    rests_on = HEARTBEAT
    needs, hides, recovers = "a reply", True, True
    explains = KINDS
    silent_critical_s: Seconds = 30

    def detect(self, server: Observation) -> Verdict:
        sample, states = server.sample, list(server.states.values())
        ages = sample["heartbeat_age_s"]
        silent = server.unhidden(rank for rank, state in server.states.items() if state == "silent")
        if not (columns := [sample.keys.index(rank) for rank in silent]):
            in_doubt = any(
                isnan(age) for state, age in zip(states, ages.tolist(), strict=True) if state == "ok"
            )
            return Needs("a few seconds of rank timestamps (SGLang 0.5.16)") if in_doubt else None
        ranks, age = tuple(sample.keys[column] for column in columns), float(ages[columns].max())
        if server.is_idle_by_design:
            return None
        # A pause stops every rank, and shows only in a scrape from after it began.
        scraped_s = (
            server.now - server.scraped.time if server.scraped and server.info.metrics_detail is None else 0
        )
        if (
            not server.is_live
            and scraped_s > ages[columns].min() - _TOGETHER_S
            and scraped_s < 2 * self.silent_s
        ):
            return Needs("a scrape of /metrics, to tell a pause from a hang")
        together = np.ptp(ages[columns]) <= max(_TOGETHER_S, server.history.origin.interval_s)
        facts: dict[str, Any] = {"flags": server.flags("soft_watchdog_timeout")}
        if (run := server.run) and run.stall:
            facts = evidence_of(server, run.stall)
        return Firing(
            "critical" if age >= self.silent_critical_s else "warning",
            ranks,
            sample.time - age,
            silent_s=age,
            held=(sample["num_running_reqs"] + sample["num_waiting_reqs"])[columns].sum(),
            first_rank=None if together else ranks[int(ages[columns].argmax())],
            may_be_paused=not server.is_live and server.scrapes is None,
            **facts,
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        words = f"{subject(found.target, found.dp_ranks, 'has', 'have')} been silent for "
        held = duration(facts["silent_s"]) + (
            f", holding {counted(facts['held'], 'request')}." if facts["held"] else "."
        )
        if facts["first_rank"] is not None:
            held = f"up to {held} Rank {facts['first_rank']:.0f} froze first."
        elif len(found.dp_ranks) > 1:
            held += " They froze together, so the culprit is unknown."
        if "failure" not in facts:
            return words + held, advise_restart(found)
        stall = failure_in(facts)
        message = f"{words}{held} {explanations.cause(stall)} {explanations.details(stall)}".rstrip()
        return message, f"{explanations.remedy(stall, facts['flags'])} Then restart the server."
