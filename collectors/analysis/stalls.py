"""Rules on ranks that are alive, but on which nothing moves."""

import numpy as np

from sglscope.collectors.analysis.figures import PD_STAGES, Bools, Figures
from sglscope.collectors.analysis.scene import Scene, Spell
from sglscope.collectors.analysis.verdicts import NEEDS_USAGE, Firing, Needs, Verdict, needs_samples
from sglscope.collectors.analysis.wording import choices, subject
from sglscope.collectors.words import counted, duration

_LEAK_DRIFT = 0.01  # a long prompt in chunked prefill is in no count of requests, but its usage grows


def pd_stuck(scene: Scene) -> Verdict:
    latest, seconds = scene.latest, scene.thresholds.pd_stuck_s
    if scene.info.role is None:
        return None
    if scene.watched_s < seconds:
        return needs_samples(seconds)
    has_counters = scene.reports(latest.steps)

    def stuck(then: Figures) -> Bools:
        depth, depth_now = np.nansum(then.stages, axis=0), np.nansum(latest.stages, axis=0)
        if has_counters:
            still = _no_step_since(then, latest)
        else:
            still = (then.used == latest.used) & (then.running == latest.running)
        stuck: Bools = still & (depth > 0) & (depth <= depth_now) & _may_be_still(latest)
        return stuck

    spell = scene.lasting(stuck, seconds)
    if not isinstance(spell, Spell):
        return spell
    depths = {stage: spell.total(row) for stage, row in zip(PD_STAGES, latest.stages, strict=True)}
    # A stage that is stuck backs up those before it, so the last one with requests is to blame.
    stage = next(s for s in ("transfer", "in-flight", "prealloc", "retracted", "bootstrap") if depths[s] > 0)
    return Firing(
        "critical",
        spell.ranks,
        spell.since,
        f"{subject(scene.name, spell.ranks, 'has', 'have')} {counted(depths[stage], 'request')} stuck in the "
        f"{stage} stage, and nothing has moved for over {duration(seconds)}.",
        _stage_remedy(scene, stage),
    )


def _stage_remedy(scene: Scene, stage: str) -> str:
    if stage == "bootstrap":
        return "They wait for the decode side. Check that the decode servers are up and have free KV memory."
    if stage == "in-flight":
        return "Their KV is not getting across. Check the transfer link and the decode servers."
    if stage == "transfer":
        return "Their KV is not arriving. Check the transfer link and the prefill servers."
    more_memory = choices(scene.advise("raise", scene.pool_limit), "add decode servers")
    return f"They wait for KV memory on this decode server. {more_memory}"


def no_progress(scene: Scene) -> Verdict:
    latest, seconds = scene.latest, scene.thresholds.no_progress_s
    if not scene.reports(latest.steps):
        return Needs("the step counters of /v1/loads (SGLang 0.5.17)")
    if not scene.longest_queue:
        return None
    spell = scene.lasting(
        lambda then: (then.waiting > 0) & _no_step_since(then, latest) & _may_be_still(latest), seconds
    )
    if not isinstance(spell, Spell):
        return spell
    return Firing(
        "critical",
        spell.ranks,
        spell.since,
        f"{subject(scene.name, spell.ranks, 'is', 'are')} alive, with "
        f"{counted(spell.total(latest.waiting), 'request')} waiting, "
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


def kv_leak(scene: Scene) -> Verdict:
    latest, thresholds = scene.latest, scene.thresholds
    if not scene.reports(latest.usage):
        return NEEDS_USAGE
    if 0 not in latest.running.tolist():
        return None

    def leaking(then: Figures) -> Bools:
        idle: Bools = then.running + then.waiting + np.nansum(then.stages, axis=0) == 0
        held: Bools = (then.usage > thresholds.leak_usage) & (abs(then.usage - latest.usage) <= _LEAK_DRIFT)
        return held & idle

    spell = scene.lasting(leaking, thresholds.leak_s)
    if not isinstance(spell, Spell):
        return spell
    return Firing(
        "warning",
        spell.ranks,
        spell.since,
        f"{subject(scene.name, spell.ranks, 'has', 'have')} had no request for over "
        f"{duration(thresholds.leak_s)}, yet {latest.usage[spell.columns].mean():.0%} of the KV pool "
        f"({counted(spell.total(latest.used), 'token')}) is still held.",
        "Take a snapshot for the bug report, then restart the server to get the memory back.",
    )
