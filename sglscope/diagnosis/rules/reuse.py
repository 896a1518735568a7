"""Rules on the prefix cache, and on the KV events that show it."""

from math import isnan
from statistics import median

import numpy as np

from sglscope.common.words import choices, counted, duration, listed, subject
from sglscope.diagnosis.observation import Observation, onset
from sglscope.diagnosis.rule import Firing, Needs, Verdict, needs_samples
from sglscope.model.catalog import KV, SERVER
from sglscope.model.records import KvStream
from sglscope.model.samples import with_keys
from sglscope.storage.history import validity_s

_LONGEST_SCRAPE_GAP_S = 90.0


def cache_cold(server: Observation) -> Verdict:
    history, thresholds = server.history, server.thresholds
    if server.info.metrics_detail is not None:
        return Needs(server.metrics_need)
    if server.now - history.raw_start(server.name, SERVER) < thresholds.cold_min_baseline_s:
        return needs_samples(thresholds.cold_min_baseline_s)
    latest = history.latest(server.name, SERVER, server.now)
    if latest and not latest["token_hit_rate"][0] < thresholds.cold_share:  # no median is above 1
        return None

    series = server.recent(("token_hit_rate", "prompt_tokens_per_s"), thresholds.cold_baseline_s)
    if not len(series) or series.times[-1] < server.now - _LONGEST_SCRAPE_GAP_S:
        return Needs("a reply from /metrics")
    rates, traffic = series.values[..., 0]
    if isnan(rates[-1]):
        return None
    usual = median(rates[~np.isnan(rates)].tolist())
    cold = rates < thresholds.cold_share * usual
    if not cold[-1] or usual < thresholds.cold_min_hit_rate:
        return None
    since = onset(series.times, cold)
    tokens_per_s = np.nan_to_num(traffic[series.times >= since]).mean()
    if series.times[-1] - since < thresholds.cold_s or tokens_per_s < thresholds.cold_min_tokens_per_s:
        return None
    hierarchy = _hierarchical_cache(server)
    return Firing(
        "warning",
        (),
        since,
        f"{server.name} finds {rates[-1]:.0%} of prompt tokens in its prefix cache, down from a usual "
        f"{usual:.0%}, at {tokens_per_s:,.0f} prompt tokens/s.",
        "Check whether the routing or the start of the prompts has changed."
        + (f" If prefixes are being evicted, {hierarchy}." if hierarchy else ""),
    )


def cache_thrash(server: Observation) -> Verdict:
    thresholds = server.thresholds
    latest = server.history.latest(server.name, KV, server.now)
    if latest is None:
        return _needs_events(server)
    shares = dict(zip(latest.keys, latest["kv_thrash_share"].tolist(), strict=True))
    suspects = tuple(
        rank
        for rank, share in shares.items()
        if share > thresholds.thrash_share and server.states.get(rank) == "ok"
    )
    if not suspects:
        return None if server.reports(latest["kv_thrash_share"]) else Needs("more stored blocks in KV events")

    series = server.recent(("kv_thrash_share",), 2 * thresholds.thrash_s + validity_s(server.history, KV))
    (high,) = with_keys(series, suspects) > thresholds.thrash_share
    onsets = {rank: onset(series.times, column) for rank, column in zip(suspects, high.T, strict=True)}
    if not (ranks := tuple(rank for rank in suspects if latest.time - onsets[rank] >= thresholds.thrash_s)):
        return None
    return Firing(
        "warning",
        ranks,
        min(onsets.values()),
        f"{subject(server.name, ranks, 'keeps', 'keep')} recomputing evicted prefixes: "
        f"{'up to ' if len(ranks) > 1 else ''}{max(shares[rank] for rank in ranks):.0%} "
        "of what was stored in the last minute had been evicted shortly before.",
        choices(_hierarchical_cache(server), server.advise("raise", server.pool_limit), "add replicas"),
    )


def _hierarchical_cache(server: Observation) -> str | None:
    if server.info.settings.get("enable_hierarchical_cache"):
        return "enlarge the hierarchical cache"
    return server.advise("use", "enable_hierarchical_cache")


def kv_events_unreliable(server: Observation) -> Verdict:
    streams = server.history.table(KvStream, server.name)
    if not any(stream.lost_batches or stream.decode_errors for stream in streams):
        return None if any(stream.state != "not-connected" for stream in streams) else _needs_events(server)

    seconds = server.thresholds.kv_loss_s
    series = server.recent(("kv_lost_batches", "kv_decode_errors"), seconds + validity_s(server.history, KV))
    recent = series.times > server.now - seconds
    # The counters are our own, so they were 0 before their first sample.
    steps = np.diff(np.nan_to_num(series.values), axis=1, prepend=0)[:, recent].clip(min=0)
    if not steps.any():
        return None
    ranks = tuple(series.keys[column] for column in np.flatnonzero(steps.sum(axis=(0, 1))))
    lost, unreadable = steps.sum(axis=(1, 2)).tolist()
    harms = [
        f"lost {counted(lost, 'batch', 'batches')} of KV events" if lost else None,
        f"sent {counted(unreadable, 'unreadable KV event')}" if unreadable else None,
    ]
    remedies = [
        "Give --kv-events-config a replay_endpoint, or check that it can be reached." if lost else "",
        "Check that the port is SGLang's KV publisher, and that sglscope is up to date."
        if unreadable
        else "",
    ]
    return Firing(
        "warning",
        ranks,
        float(series.times[recent][steps.any(axis=(0, 2))][0]),
        f"{subject(server.name, ranks, 'has', 'have')} {listed(harms, 'and')} in the last "
        f"{duration(seconds)}, so the cache figures may be off.",
        " ".join(remedies).strip(),
    )


def _needs_events(server: Observation) -> Needs:
    if server.history.table(KvStream, server.name):
        return Needs("a connection to the KV event publishers")
    if server.info.lacks("--kv-events-config"):
        return Needs("--kv-events-config")
    return Needs("KV events" if server.info.settings else "a reply from /server_info")
