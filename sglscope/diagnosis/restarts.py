"""Finds the restart with which a harm began, and what that restart changed."""

from typing import Any

import numpy as np

from sglscope.common import words
from sglscope.diagnosis.observation import Observation
from sglscope.model.catalog import LOADS
from sglscope.sglang.setups import changes_in_words, differences

RESTART_FACTS = ("restarted_at", "restart_changes")

_WORK_S = 90  # A harm began with a restart if the new process had worked for no longer than this.
_LOOK_BACK_S = 6 * 3600
_BUSY = ("decode_busy_us", "total_prefill_busy_us")


def restart_evidence(server: Observation, since: float) -> dict[str, Any]:
    history, step_s = server.history, server.history.origin.interval_s
    events = history.events(since - _LOOK_BACK_S, since + step_s)
    restarts = [each.time for each in events if (each.target, each.kind) == (server.name, "restart")]
    if not restarts or not _worked_s(server, restarts[-1], since) <= _WORK_S + 2 * step_s:
        return {}
    before = history.target_at(server.name, restarts[-1] - 0.001)
    changes = changes_in_words(differences(before, server.info)) if before else ""
    return {"restarted_at": restarts[-1], "restart_changes": changes}


def _worked_s(server: Observation, start: float, end: float) -> float:
    """A log's counters miss some steps, and old samples expire, so the larger of the two figures counts."""
    history = server.history
    loads = history.series(server.name, ("num_running_reqs", *_BUSY), start, end)
    sampled_s = (loads["num_running_reqs"] > 0).any(axis=1).sum() * history.origin.interval_s
    counted_s = np.fmax.reduce(loads.values[1:, -1:].sum(axis=0), axis=None, initial=np.nan) / 1e6
    has_expired = history.raw_start(server.name, LOADS) > start
    return float(counted_s if has_expired else np.fmax(sampled_s, counted_s))


def restart_sentence(facts: dict[str, Any]) -> str:
    """What a finding's evidence says of a restart, with a space in front; or nothing."""
    if "restarted_at" not in facts:
        return ""
    changes = facts["restart_changes"]
    what = f"which changed {changes}" if changes else "in which no change of release or flags was seen"
    return f" This began with its restart at {words.clock(facts['restarted_at'])} UTC, {what}."
