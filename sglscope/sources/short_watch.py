"""Watches for as short a time as gives an answer that can be trusted."""

import time
from dataclasses import replace
from math import isnan

from msgspec import structs

from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.messages import code_of
from sglscope.model.records import Finding, Service, TargetInfo
from sglscope.model.samples import Sample
from sglscope.storage.history import History
from sglscope.watching.collector import Collector
from sglscope.watching.running import collecting

USUAL_S, LONGEST_S, LONGEST_FOR_HARM_S = 3.0, 12.0, 25.0

_INTERVAL_S, _METRICS_INTERVAL_S = 0.5, 1.0
_SUSPECT_WAIT_S, _FAILED_POLLS = 0.5, 2
_SUSPECT_AFTER_S = 2.0  # without a reply or a heartbeat


def watch_briefly(settings: Settings, seconds: float | None) -> History:
    settings = replace(settings, interval_s=min(settings.interval_s, _INTERVAL_S))
    # A short watch may have no room for the usual number of failed polls.
    failed_polls = min(_FAILED_POLLS, getattr(settings.thresholds, "failed_polls", _FAILED_POLLS))
    settings = replace(settings, thresholds=structs.replace(settings.thresholds, failed_polls=failed_polls))
    if (seconds or 0) <= 60:
        settings = replace(settings, metrics_interval_s=min(settings.metrics_interval_s, _METRICS_INTERVAL_S))
    with collecting(settings) as collector:
        store, began = collector.store, time.monotonic()
        time.sleep(seconds or USUAL_S)
        while seconds is None and time.monotonic() - began < _worth_waiting_s(collector):
            time.sleep(0.1)
    _believe_timestamps(collector)
    collector.evaluate(store.now(), final=True)
    return store


def _worth_waiting_s(collector: Collector) -> float:
    """How long to watch in all. A queue takes longest, since it must last a while and then be explained."""
    explained = {
        name
        for found in collector.store.table(Finding)
        if found.category in ("outage", "harm")
        for name in (found.target, found.deployment)
    }
    for row in collector.store.table(Service):
        suspect = row.state in ("degraded", "failing") or (row.wait_s or 0) >= _SUSPECT_WAIT_S
        if row.target not in explained and (suspect or code_of(row.detail) == "queue-unjudged"):
            return LONGEST_FOR_HARM_S
    too_early = any(code_of(row.detail) == "too-early" for row in collector.store.table(Service))
    return LONGEST_S if too_early or _in_doubt(collector) else 0


def _in_doubt(collector: Collector) -> bool:
    store = collector.store
    if not collector.settled():
        return True
    if any(not log.status().caught_up for writer in collector.writers.values() for log in writer.logs):
        return True
    explained = {found.target for found in store.table(Finding) if found.category == "outage"}
    explained |= {row.target for row in store.table(Service) if row.state in ("paused", "starting")}
    for target in store.targets():
        if target.name in explained or target.state == "departed":
            continue
        sample = store.latest(target.name, LOADS)
        if sample is None or target.failed_polls or store.now() - (target.last_reply or 0) > _SUSPECT_AFTER_S:
            return True
        if (sample["heartbeat_age_s"] > _SUSPECT_AFTER_S).any() or _claimed_ages(collector, sample, target):
            return True
    return False


def _claimed_ages(collector: Collector, sample: Sample, target: TargetInfo) -> dict[int, float]:
    """The heartbeat ages that the server claims, by column, for the ranks that we cannot yet judge."""
    writer = collector.writers.get(target.name)
    loads = writer and writer.last_reply
    if not loads or loads.sent_at is None or target.failed_polls:
        return {}
    stamps = dict(zip(loads.ranks, loads["timestamp"].tolist(), strict=True))
    return {
        column: round(max(0, loads.sent_at - stamps[rank]), 1)
        for column, rank in enumerate(sample.keys)
        if isnan(sample["heartbeat_age_s"][column]) and stamps.get(rank, 0) > 0
    }


def _believe_timestamps(collector: Collector) -> None:
    """Use the ages that the server claims, since no poll follows and a hung rank must not look fine."""
    store = collector.store
    for target in store.targets():
        sample = store.latest(target.name, LOADS)
        if sample is not None and (ages := _claimed_ages(collector, sample, target)):
            last = replace(sample, values=sample.values.copy())
            last["heartbeat_age_s"][list(ages)] = list(ages.values())
            store.append(target.name, last)
