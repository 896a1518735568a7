"""Rules on ranks that are alive, but on which nothing moves."""

import numpy as np

from sglscope.common.words import choices, counted, duration, subject
from sglscope.diagnosis.observation import PD_STAGES, Bools, Figures, Observation, Sustained
from sglscope.diagnosis.rule import NEEDS_USAGE, Firing, Needs, Verdict, needs_samples

_LEAK_DRIFT = 0.01  # a long prompt in chunked prefill is in no count of requests, but its usage grows


def pd_stuck(server: Observation) -> Verdict:
    latest, seconds = server.latest, server.thresholds.pd_stuck_s
    if server.info.role is None:
        return None
    if server.watched_s < seconds:
        return needs_samples(seconds)
    has_counters = server.reports(latest.steps)

    def stuck(then: Figures) -> Bools:
        depth, depth_now = np.nansum(then.stages, axis=0), np.nansum(latest.stages, axis=0)
        if has_counters:
            still = _no_step_since(then, latest)
        else:
            still = (then.used == latest.used) & (then.running == latest.running)
        stuck: Bools = still & (depth > 0) & (depth <= depth_now) & _may_be_still(latest)
        return stuck

    sustained = server.lasting(stuck, seconds)
    if not isinstance(sustained, Sustained):
        return sustained
    depths = {stage: sustained.total(row) for stage, row in zip(PD_STAGES, latest.stages, strict=True)}
    # A stage that is stuck backs up those before it, so the last one with requests is to blame.
    stage = next(s for s in ("transfer", "in-flight", "prealloc", "retracted", "bootstrap") if depths[s] > 0)
    return Firing(
        "critical",
        sustained.ranks,
        sustained.since,
        f"{subject(server.name, sustained.ranks, 'has', 'have')} {counted(depths[stage], 'request')} "
        f"stuck in the {stage} stage, and nothing has moved for over {duration(seconds)}.",
        _stage_remedy(server, stage),
    )


def _stage_remedy(server: Observation, stage: str) -> str:
    if stage == "bootstrap":
        return "They wait for the decode side. Check that the decode servers are up and have free KV memory."
    if stage == "in-flight":
        return "Their KV is not getting across. Check the transfer link and the decode servers."
    if stage == "transfer":
        return "Their KV is not arriving. Check the transfer link and the prefill servers."
    more_memory = choices(server.advise("raise", server.pool_limit), "add decode servers")
    return f"They wait for KV memory on this decode server. {more_memory}"


def no_progress(server: Observation) -> Verdict:
    latest, seconds = server.latest, server.thresholds.no_progress_s
    if not server.reports(latest.steps):
        return Needs("the step counters of /v1/loads (SGLang 0.5.17)")
    if not server.longest_queue:
        return None
    sustained = server.lasting(
        lambda then: (then.waiting > 0) & _no_step_since(then, latest) & _may_be_still(latest), seconds
    )
    if not isinstance(sustained, Sustained):
        return sustained
    return Firing(
        "critical",
        sustained.ranks,
        sustained.since,
        f"{subject(server.name, sustained.ranks, 'is', 'are')} alive, with "
        f"{counted(sustained.total(latest.waiting), 'request')} waiting, "
        f"but no prefill or decode step has run for over {duration(seconds)}.",
        "Look at the KV cache for memory that is never freed, and at any PD stage queues. "
        "If neither explains it, take a snapshot and restart the server.",
    )


def _no_step_since(then: Figures, latest: Figures) -> Bools:
    same: Bools = (then.steps == latest.steps) & (then.prefilled == latest.prefilled)
    return same


def _may_be_still(latest: Figures) -> Bools:
    """Spares reading a window: prefill's share of busy time is known only if there was some just now."""
    unknown: Bools = np.isnan(latest.prefill_share)
    return unknown


def kv_leak(server: Observation) -> Verdict:
    latest, thresholds = server.latest, server.thresholds
    if not server.reports(latest.usage):
        return NEEDS_USAGE
    if 0 not in latest.running.tolist():
        return None

    def leaking(then: Figures) -> Bools:
        idle: Bools = then.running + then.waiting + np.nansum(then.stages, axis=0) == 0
        held: Bools = (then.usage > thresholds.leak_usage) & (abs(then.usage - latest.usage) <= _LEAK_DRIFT)
        return held & idle

    sustained = server.lasting(leaking, thresholds.leak_s)
    if not isinstance(sustained, Sustained):
        return sustained
    return Firing(
        "warning",
        sustained.ranks,
        sustained.since,
        f"{subject(server.name, sustained.ranks, 'has', 'have')} had no request for over "
        f"{duration(thresholds.leak_s)}, yet {latest.usage[sustained.columns].mean():.0%} of the KV pool "
        f"({counted(sustained.total(latest.used), 'token')}) is still held.",
        "Take a snapshot for the bug report, then restart the server to get the memory back.",
    )
