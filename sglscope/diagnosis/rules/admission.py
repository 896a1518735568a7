"""Rules on why requests queue: uneven routing, memory, request slots, or plain lack of capacity."""

from math import inf, isnan, nan

import numpy as np

from sglscope.collectors.protocol.releases import best_balance_method
from sglscope.common.words import choices, counted, duration, listed, sentence, subject
from sglscope.diagnosis.observation import Bools, Figures, Observation, Sustained
from sglscope.diagnosis.rule import NEEDS_USAGE, Firing, Needs, Verdict
from sglscope.model.rates import increase
from sglscope.model.samples import Floats, with_keys

_STEADY_QUEUE = 0.9  # a queue that is this share of what it was has not begun to drain


def imbalance(server: Observation) -> Verdict:
    thresholds = server.thresholds
    if server.longest_queue < thresholds.long_queue_reqs:
        return None
    sustained = server.lasting(lambda then: then.queue >= thresholds.long_queue_reqs, thresholds.imbalance_s)
    if not isinstance(sustained, Sustained):
        return sustained
    other = (
        server
        if server.ranks_with_room
        else next((peer for peer in server.peers if peer.ranks_with_room), None)
    )
    if other is None:
        return None
    column = min(other.ranks_with_room, key=lambda column: other.latest.running[column])
    where = f"rank {other.sample.keys[column]}"
    return _queueing(
        server,
        sustained,
        f"while {where if other is server else f'{other.name} {where}'} has room, "
        f"with {other.latest.running[column]:.0f} running and no queue.",
        _balancer_remedy(server)
        if other is server
        else "Check the router's policy, and whether sticky sessions pin clients to this server.",
    )


def _balancer_remedy(server: Observation) -> str:
    method, best = server.info.settings.get("load_balance_method"), best_balance_method(server.info.version)
    pinning = "Check whether a router or a client pins requests to one rank."
    # A PD prefill server that follows the bootstrap room does so for the decode side to find its KV.
    if method in (best, "follow_bootstrap_room"):
        return f"{pinning} The server already has --load-balance-method {method}."
    switch = server.advise("Use", "load_balance_method", to=best)
    return f"{switch}. {pinning}" if switch else pinning


def kv_exhausted(server: Observation) -> Verdict:
    latest, thresholds = server.latest, server.thresholds
    if server.info.role == "prefill":
        return None
    if not server.reports(latest.usage):
        return NEEDS_USAGE
    if not server.longest_queue:
        return None

    def short_of_memory(then: Figures) -> Bools:
        no_fit = _free_tokens(then) * then.queue < thresholds.kv_free_reqs * (then.total - then.used)
        short: Bools = (then.queue > 0) & ((then.usage >= thresholds.kv_full_usage) | no_fit)
        return short & ~(then.running >= thresholds.slots_full_share * then.slots)

    sustained = server.lasting(
        short_of_memory, thresholds.kv_exhausted_s, thresholds.kv_exhausted_share, from_start=False
    )
    if sustained is None and not server.reports(latest.total):
        return Needs("num_total_tokens (SGLang 0.5.11), to see whether queued prompts fit")
    if not isinstance(sustained, Sustained):
        return sustained

    worst = sustained.worst(latest.queue)
    evidence = (
        f"usage is {latest.usage[worst]:.0%}, with {counted(_free_tokens(latest)[worst], 'token')} free"
    )
    if (each := (latest.total - latest.used)[worst] / latest.queue[worst]) > 0:
        evidence += f" and {each:,.0f} needed per request"
    if len(sustained.ranks) > 1:
        evidence = f"on rank {server.sample.keys[worst]}, {evidence}"
    quantized = str(server.info.settings.get("kv_cache_dtype")).startswith(("fp8", "fp4"))
    remedy = choices(
        server.advise("raise", server.pool_limit),
        None
        if quantized or server.pool_limit == "max_total_tokens"
        else server.advise("use an 8-bit", "kv_cache_dtype"),
        "add replicas",
    )
    retracted = _retractions(server, sustained)
    if retracted and (caution := server.advise("raise", "schedule_conservativeness")):
        remedy += f" Against retractions, {caution}."
    return _queueing(
        server,
        sustained,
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


def _retractions(server: Observation, sustained: Sustained) -> float:
    seconds = server.thresholds.retractions_s
    series = server.recent(("num_retracted_requests_total",), 2 * seconds)
    (counts,) = with_keys(series, sustained.ranks)
    return float(np.nansum(increase(counts[:-1], counts[1:])[series.times[1:] > server.now - seconds]))


def slots_full(server: Observation) -> Verdict:
    latest, thresholds = server.latest, server.thresholds
    if not server.reports(latest.slots):
        return Needs("max_running_requests from /v1/loads (SGLang 0.5.8)")
    if not server.longest_queue:
        return None
    sustained = server.lasting(
        lambda then: (then.queue > 0) & (then.running >= thresholds.slots_full_share * then.slots),
        thresholds.slots_full_s,
        thresholds.steady_share,
    )
    if not isinstance(sustained, Sustained):
        return sustained
    usage = latest.usage[sustained.columns].max()
    has_memory = usage < thresholds.kv_full_usage
    return _queueing(
        server,
        sustained,
        f"for a request slot: {sustained.total(latest.running):,.0f} of {sustained.total(latest.slots):,.0f} "
        f"are taken, at a KV usage of {usage:.0%}.",
        choices(server.advise("raise", "max_running_requests"), "add replicas")
        if has_memory
        else f"Add replicas. KV memory is nearly full too, so a higher "
        f"{server.flag('max_running_requests') or 'cap'} would not help.",
    )


def backlog(server: Observation) -> Verdict:
    thresholds = server.thresholds
    if not server.longest_queue:
        return None
    remedy = "Add replicas, or send this server less traffic."
    full = _full_queues(server)
    sustained = None
    if server.longest_queue >= thresholds.long_queue_reqs:
        sustained = server.lasting(
            lambda then: then.queue >= thresholds.long_queue_reqs, thresholds.backlog_s
        )
    waits = _standing_waits(server, sustained) if isinstance(sustained, Sustained) else {}
    slow = {column for column, wait in waits.items() if wait > thresholds.backlog_wait_s}

    if isinstance(sustained, Sustained) and slow:
        columns = sorted(slow.union(full.columns if full else ()))
        sustained = sustained._replace(
            columns=columns, ranks=tuple(server.sample.keys[column] for column in columns)
        )
        wait = max(waits[column] for column in slow)
        before = np.nan_to_num(sustained.window.queue[sustained.window.first])
        pace = "none is finishing" if wait == inf else f"a new one waits about {duration(wait)}"
        why = f"({duration(thresholds.backlog_s)} ago: {sustained.total(before):,.0f}), and {pace}."
        return _queueing(server, sustained, why, remedy)
    if full:
        return _queueing(server, full, "and no room for more.", remedy)
    if any(map(isnan, waits.values())):
        return Needs("--enable-metrics or SGLang 0.5.17, to estimate the wait")
    return sustained if isinstance(sustained, Needs) else None


def _full_queues(server: Observation) -> Sustained | None:
    thresholds = server.thresholds
    sustained = server.lasting(
        lambda then: _at_limit(server, then), thresholds.queue_full_s, thresholds.steady_share
    )
    return sustained if isinstance(sustained, Sustained) else None


def _standing_waits(server: Observation, sustained: Sustained) -> dict[int, float]:
    """By column, for the queues that grow or hold their length: one that has levelled off still hurts."""
    queues = sustained.window.queue[sustained.window.first :]
    third = max(1, len(queues) // 3)
    draining = queues[-third:].mean(axis=0) < _STEADY_QUEUE * queues[:third].mean(axis=0)
    return {
        column: _wait_s(server, sustained, column) for column in sustained.columns if not draining[column]
    }


def _wait_s(server: Observation, sustained: Sustained, column: int) -> float:
    """The queue over the pace at which work was done in the window."""
    latest, window = server.latest, sustained.window
    seconds = window.times[-1] - window.times[window.first]
    prefilled = latest.prefilled[column] - window.prefilled[window.first, column]
    if latest.uncached[column] > 0 and prefilled > 0:
        return float(latest.uncached[column] / prefilled * seconds)
    finished = server.recent(("requests_per_s",), seconds).values
    if not len(finished := finished[~np.isnan(finished)]):
        return nan
    per_rank = finished.mean() / len(server.states)
    return float(latest.queue[column] / per_rank) if per_rank else inf


def _at_limit(server: Observation, figures: Figures) -> Bools:
    """The limit applies to the main queue alone."""
    limit = server.info.settings.get("max_queued_requests")
    if not isinstance(limit, int) or limit < 1:
        return np.zeros(figures.queue.shape, dtype=bool)
    return np.fmin(figures.main_queue, figures.queue) >= server.thresholds.queue_full_share * limit


def _queueing(
    server: Observation,
    sustained: Sustained,
    why: str,
    remedy: str,
    harm: str | None = None,
    critical: bool = False,
) -> Firing:
    """These rules all hide `backlog`, so each of them has to say when requests are refused."""
    waiting = counted(sustained.total(server.latest.queue), "request")
    message = f"{subject(server.name, sustained.ranks, 'has', 'have')} {waiting} waiting {why}"
    refusing = bool(_at_limit(server, server.latest)[sustained.columns].any())
    refusal = f"new requests are being refused at {server.flag('max_queued_requests')}" if refusing else None
    if harm or refusal:
        message += f" {sentence(listed([harm, refusal], 'and'))}"
    return Firing(
        "critical" if critical or refusing else "warning", sustained.ranks, sustained.since, message, remedy
    )
