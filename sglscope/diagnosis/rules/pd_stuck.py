"""Finds requests that are stuck between a prefill server and a decode server."""

from typing import Any

import numpy as np

from sglscope.common.words import choices, counted, duration, subject
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.rule import (
    Firing,
    Rule,
    Seconds,
    Verdict,
    advise_larger_pool,
)
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.measurement.loads import PD_STAGES, Bools, RankLoads
from sglscope.model.records import LOG_SOURCE, Finding

_REMEDIES = {
    "handshake": "They wait for a prefill server to answer, not for memory. Check its bootstrap port.",
    "bootstrap": "They wait for the decode side. "
    "Check that the decode servers are up and have free KV memory.",
    "in-flight": "Their KV is not getting across. Check the transfer link and the decode servers.",
    "transfer": "Their KV is not arriving. Check the transfer link and the prefill servers.",
}
# A stage that is stuck backs up those before it, so the last one with requests is to blame.
_LAST_FIRST = ("transfer", "in-flight", "prealloc", "retracted", "bootstrap")


class PdStuck(Rule, frozen=True):
    """**Critical.** A PD stage holds requests and the rank has run no step for `pd_stuck_s` seconds. Before
    0.5.17, unchanged used tokens and running requests stand in for the step counters. For a decode server
    that waits for prefill, the limit is `pd_wait_s` seconds instead. The shorter limit still applies if
    sglscope also watches the prefill servers and sees them idle.

    | Stage named | Check |
    |---|---|
    | bootstrap | That the decode servers are up and have free KV memory |
    | in-flight ("Sending KV" on the page) | The transfer link and the decode servers |
    | handshake (prealloc, with none ready) | That the prefill servers' bootstrap port can be reached |
    | prealloc, retracted | This decode server's memory: raise `--mem-fraction-static`, or add servers |
    | transfer ("Receiving KV") | The transfer link and the prefill servers |
    """

    id = "pd-stuck"
    category = "harm"
    rests_on = STEP_TIMES
    hides, explains = True, KINDS
    pd_stuck_s: Seconds = 30
    pd_wait_s: Seconds = 300

    def detect(self, server: Observation) -> Verdict:
        latest = server.latest
        if server.info.role is None:
            return None
        if server.watched_s < self.pd_stuck_s:
            return Needs.samples(self.pd_stuck_s)

        def stuck(then: RankLoads) -> Bools:
            depth, depth_now = np.nansum(then.stages, axis=0), np.nansum(latest.stages, axis=0)
            if server.info.source != LOG_SOURCE and server.reports(latest.prefill_us):
                still = server.no_step_since(then)
            else:  # Prompts of one length leave the gauges unchanged, so any counter that is known has a say.
                has_worked = (then.prefilled != latest.prefilled) & (latest.prefilled > 0) | (
                    then.steps < latest.steps
                )
                still = (then.used == latest.used) & (then.running == latest.running) & ~has_worked
            return np.asarray(still & (depth > 0) & (depth <= depth_now))

        if not isinstance(ranks := server.lasting(stuck, self.pd_stuck_s), Sustained):
            return ranks
        depths = {stage: ranks.total(row) for stage, row in zip(PD_STAGES, latest.stages, strict=True)}
        stage = next(stage for stage in _LAST_FIRST if depths[stage] > 0)
        if stage == "prealloc" and ranks.total(latest.ready) == 0:
            stage = "handshake"
        # A decode server waits for as long as the prefill takes, and rightly so.
        idle_prefill = server.partners and not any(map(_is_computing, server.partners))
        if (
            stage in ("transfer", "handshake")
            and not idle_prefill
            and not isinstance(server.lasting(stuck, self.pd_wait_s), Sustained)
        ):
            return None
        facts = {"stage": stage, "stuck": depths.get(stage, depths["prealloc"]), "window_s": self.pd_stuck_s}
        return Firing("critical", ranks.ranks, ranks.since, flags=server.flags(server.pool_limit), **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        more_memory = choices(advise_larger_pool(found), "add decode servers")
        return (
            f"{subject(found.target, found.dp_ranks, 'has', 'have')} {counted(facts['stuck'], 'request')} "
            f"stuck in the {facts['stage']} stage, "
            f"and nothing has moved for over {duration(facts['window_s'])}.",
            _REMEDIES.get(facts["stage"], f"They wait for KV memory on this decode server. {more_memory}"),
        )


def _is_computing(prefill: Observation) -> bool:
    """A rank that is frozen may be in one long step."""
    latest = prefill.latest
    return prefill.answers and bool((~np.isnan(latest.prefill_share) | np.isnan(latest.running)).any())
