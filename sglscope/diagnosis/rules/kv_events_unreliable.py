"""Finds KV events that were lost or could not be read."""

from typing import Any

import numpy as np

from sglscope.common.words import counted, duration, listed, subject
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Seconds, Verdict
from sglscope.model.catalog import KV
from sglscope.model.records import Finding, KvStream
from sglscope.storage.history import validity_s


class KvEventsUnreliable(Rule, frozen=True):
    """**Warning.** KV event batches were lost, or could not be read, in the last `kv_loss_s` seconds. Serving
    is not affected, but the cache figures may be off. Events from before sglscope connected do not count as
    lost.

    For lost batches, give `--kv-events-config` a `replay_endpoint`. For unreadable ones, check the port and
    update sglscope.
    """

    id = "kv-events-unreliable"
    needs = "nothing"
    kv_loss_s: Seconds = 120

    def detect(self, server: Observation) -> Verdict:
        streams = server.history.table(KvStream, server.name)
        if not any(stream.lost_batches or stream.decode_errors for stream in streams):
            return None if any(each.state != "not-connected" for each in streams) else server.needs_kv_events
        seconds = self.kv_loss_s
        series = server.recent(
            ("kv_lost_batches", "kv_decode_errors"), seconds + validity_s(server.history, KV)
        )
        recent = series.times > server.now - seconds
        # The counters are our own, so they were 0 before their first sample.
        steps = np.diff(np.nan_to_num(series.values), axis=1, prepend=0)[:, recent].clip(min=0)
        if not steps.any():
            return None
        ranks = tuple(series.keys[column] for column in np.flatnonzero(steps.sum(axis=(0, 1))))
        since = float(series.times[recent][steps.any(axis=(0, 2))][0])
        lost, unreadable = steps.sum(axis=(1, 2)).tolist()
        return Firing("warning", ranks, since, lost=lost, unreadable=unreadable, window_s=seconds)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        harms, remedies = [], []
        if facts["lost"]:
            harms.append(f"lost {counted(facts['lost'], 'batch', 'batches')} of KV events")
            remedies.append(
                "Give --kv-events-config a replay_endpoint on the same address as its endpoint, "
                "or check that it can be reached."
            )
        if facts["unreadable"]:
            harms.append(f"sent {counted(facts['unreadable'], 'unreadable KV event')}")
            remedies.append("Check that the port is SGLang's KV publisher, and that sglscope is up to date.")
        return (
            f"{subject(found.target, found.dp_ranks, 'has', 'have')} {listed(harms, 'and')} in the last "
            f"{duration(facts['window_s'])}, so the cache figures may be off.",
            " ".join(remedies),
        )
