"""Rules on why requests queue: uneven routing, memory, request slots, or plain lack of capacity."""

from math import inf, isnan, nan

import numpy as np

from sglscope.collectors.analysis.figures import Bools, Figures
from sglscope.collectors.analysis.scene import Scene, Spell
from sglscope.collectors.analysis.verdicts import NEEDS_USAGE, Firing, Needs, Verdict
from sglscope.collectors.analysis.wording import choices, listed, sentence, subject
from sglscope.collectors.protocol.flags import best_balance_method
from sglscope.collectors.series.rates import increase
from sglscope.collectors.series.samples import Floats, with_keys
from sglscope.collectors.words import counted, duration

_STEADY_QUEUE = 0.9  # a queue that is this share of what it was has not begun to drain


def imbalance(scene: Scene) -> Verdict:
    thresholds = scene.thresholds
    if scene.longest_queue < thresholds.long_queue_reqs:
        return None
    spell = scene.lasting(lambda then: then.queue >= thresholds.long_queue_reqs, thresholds.imbalance_s)
    if not isinstance(spell, Spell):
        return spell
    other = scene if scene.roomy else next((peer for peer in scene.peers if peer.roomy), None)
    if other is None:
        return None
    column = min(other.roomy, key=lambda column: other.latest.running[column])
    where = f"rank {other.sample.keys[column]}"
    return _queueing(
        scene,
        spell,
        f"while {where if other is scene else f'{other.name} {where}'} has room, "
        f"with {other.latest.running[column]:.0f} running and no queue.",
        _balancer_remedy(scene)
        if other is scene
        else "Check the router's policy, and whether sticky sessions pin clients to this server.",
    )


def _balancer_remedy(scene: Scene) -> str:
    method, best = scene.info.settings.get("load_balance_method"), best_balance_method(scene.info.version)
    pinning = "Check whether a router or a client pins requests to one rank."
    # A PD prefill server that follows the bootstrap room does so for the decode side to find its KV.
    if method in (best, "follow_bootstrap_room"):
        return f"{pinning} The server already has --load-balance-method {method}."
    switch = scene.advise("Use", "load_balance_method", to=best)
    return f"{switch}. {pinning}" if switch else pinning


def kv_exhausted(scene: Scene) -> Verdict:
    latest, thresholds = scene.latest, scene.thresholds
    if scene.info.role == "prefill":
        return None
    if not scene.reports(latest.usage):
        return NEEDS_USAGE
    if not scene.longest_queue:
        return None

    def short_of_memory(then: Figures) -> Bools:
        no_fit = _free_tokens(then) * then.queue < thresholds.kv_free_reqs * (then.total - then.used)
        short: Bools = (then.queue > 0) & ((then.usage >= thresholds.kv_full_usage) | no_fit)
        return short & ~(then.running >= thresholds.slots_full_share * then.slots)

    spell = scene.lasting(
        short_of_memory, thresholds.kv_exhausted_s, thresholds.kv_exhausted_share, from_start=False
    )
    if spell is None and not scene.reports(latest.total):
        return Needs("num_total_tokens (SGLang 0.5.11), to see whether queued prompts fit")
    if not isinstance(spell, Spell):
        return spell

    worst = spell.worst(latest.queue)
    evidence = (
        f"usage is {latest.usage[worst]:.0%}, with {counted(_free_tokens(latest)[worst], 'token')} free"
    )
    if (each := (latest.total - latest.used)[worst] / latest.queue[worst]) > 0:
        evidence += f" and {each:,.0f} needed per request"
    if len(spell.ranks) > 1:
        evidence = f"on rank {scene.sample.keys[worst]}, {evidence}"
    quantized = str(scene.info.settings.get("kv_cache_dtype")).startswith(("fp8", "fp4"))
    remedy = choices(
        scene.advise("raise", scene.pool_limit),
        None
        if quantized or scene.pool_limit == "max_total_tokens"
        else scene.advise("use an 8-bit", "kv_cache_dtype"),
        "add replicas",
    )
    retracted = _retractions(scene, spell)
    if retracted and (caution := scene.advise("raise", "schedule_conservativeness")):
        remedy += f" Against retractions, {caution}."
    return _queueing(
        scene,
        spell,
        f"for KV memory: {evidence}.",
        remedy,
        f"{counted(retracted, 'request was', 'requests were')} retracted in the last "
        f"{duration(thresholds.retractions_s)}"
        if retracted
        else None,
        critical=retracted >= thresholds.retractions,
    )


def _free_tokens(figures: Figures) -> Floats:
    """By usage and not by used tokens, as only usage shows the fuller of a hybrid model's two pools."""
    return np.maximum(figures.capacity * (1 - figures.usage), 0)


def _retractions(scene: Scene, spell: Spell) -> float:
    seconds = scene.thresholds.retractions_s
    series = scene.recent(("num_retracted_requests_total",), 2 * seconds)
    (counts,) = with_keys(series, spell.ranks)
    return float(np.nansum(increase(counts[:-1], counts[1:])[series.times[1:] > scene.now - seconds]))


def slots_full(scene: Scene) -> Verdict:
    latest, thresholds = scene.latest, scene.thresholds
    if not scene.reports(latest.slots):
        return Needs("max_running_requests from /v1/loads (SGLang 0.5.8)")
    if not scene.longest_queue:
        return None
    spell = scene.lasting(
        lambda then: (then.queue > 0) & (then.running >= thresholds.slots_full_share * then.slots),
        thresholds.slots_full_s,
        thresholds.steady_share,
    )
    if not isinstance(spell, Spell):
        return spell
    usage = latest.usage[spell.columns].max()
    has_memory = usage < thresholds.kv_full_usage
    return _queueing(
        scene,
        spell,
        f"for a request slot: {spell.total(latest.running):,.0f} of {spell.total(latest.slots):,.0f} "
        f"are taken, at a KV usage of {usage:.0%}.",
        choices(scene.advise("raise", "max_running_requests"), "add replicas")
        if has_memory
        else f"Add replicas. KV memory is nearly full too, so a higher "
        f"{scene.flag('max_running_requests') or 'cap'} would not help.",
    )


def backlog(scene: Scene) -> Verdict:
    thresholds = scene.thresholds
    if not scene.longest_queue:
        return None
    remedy = "Add replicas, or send this server less traffic."
    full = _full_queues(scene)
    spell = None
    if scene.longest_queue >= thresholds.long_queue_reqs:
        spell = scene.lasting(lambda then: then.queue >= thresholds.long_queue_reqs, thresholds.backlog_s)
    waits = _standing_waits(scene, spell) if isinstance(spell, Spell) else {}
    slow = {column for column, wait in waits.items() if wait > thresholds.backlog_wait_s}

    if isinstance(spell, Spell) and slow:
        columns = sorted(slow.union(full.columns if full else ()))
        spell = spell._replace(columns=columns, ranks=tuple(scene.sample.keys[column] for column in columns))
        wait = max(waits[column] for column in slow)
        before = np.nan_to_num(spell.window.queue[spell.window.first])
        pace = "none is finishing" if wait == inf else f"a new one waits about {duration(wait)}"
        why = f"({duration(thresholds.backlog_s)} ago: {spell.total(before):,.0f}), and {pace}."
        return _queueing(scene, spell, why, remedy)
    if full:
        return _queueing(scene, full, "and no room for more.", remedy)
    if any(map(isnan, waits.values())):
        return Needs("--enable-metrics or SGLang 0.5.17, to estimate the wait")
    return spell if isinstance(spell, Needs) else None


def _full_queues(scene: Scene) -> Spell | None:
    thresholds = scene.thresholds
    spell = scene.lasting(
        lambda then: _at_limit(scene, then), thresholds.queue_full_s, thresholds.steady_share
    )
    return spell if isinstance(spell, Spell) else None


def _standing_waits(scene: Scene, spell: Spell) -> dict[int, float]:
    """By column, for the queues that grow or hold their length: one that has levelled off still hurts."""
    queues = spell.window.queue[spell.window.first :]
    third = max(1, len(queues) // 3)
    draining = queues[-third:].mean(axis=0) < _STEADY_QUEUE * queues[:third].mean(axis=0)
    return {column: _wait_s(scene, spell, column) for column in spell.columns if not draining[column]}


def _wait_s(scene: Scene, spell: Spell, column: int) -> float:
    """The queue over the pace at which work was done in the window."""
    latest, window = scene.latest, spell.window
    seconds = window.times[-1] - window.times[window.first]
    prefilled = latest.prefilled[column] - window.prefilled[window.first, column]
    if latest.uncached[column] > 0 and prefilled > 0:
        return float(latest.uncached[column] / prefilled * seconds)
    finished = scene.recent(("requests_per_s",), seconds).values
    if not len(finished := finished[~np.isnan(finished)]):
        return nan
    per_rank = finished.mean() / len(scene.states)
    return float(latest.queue[column] / per_rank) if per_rank else inf


def _at_limit(scene: Scene, figures: Figures) -> Bools:
    """The limit applies to the main queue alone."""
    limit = scene.info.settings.get("max_queued_requests")
    if not isinstance(limit, int) or limit < 1:
        return np.zeros(figures.queue.shape, dtype=bool)
    return np.fmin(figures.main_queue, figures.queue) >= scene.thresholds.queue_full_share * limit


def _queueing(
    scene: Scene, spell: Spell, why: str, remedy: str, harm: str | None = None, critical: bool = False
) -> Firing:
    """These rules all hide `backlog`, so each of them has to say when requests are refused."""
    waiting = counted(spell.total(scene.latest.queue), "request")
    message = f"{subject(scene.name, spell.ranks, 'has', 'have')} {waiting} waiting {why}"
    refusing = bool(_at_limit(scene, scene.latest)[spell.columns].any())
    refusal = f"new requests are being refused at {scene.flag('max_queued_requests')}" if refusing else None
    if harm or refusal:
        message += f" {sentence(listed([harm, refusal], 'and'))}"
    return Firing(
        "critical" if critical or refusing else "warning", spell.ranks, spell.since, message, remedy
    )
