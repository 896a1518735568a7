"""Whether each rank's figures can be trusted, in one word."""

from math import inf, isnan, nextafter

from sglscope.model.catalog import LOADS
from sglscope.model.samples import Sample
from sglscope.storage.history import History, Origin


def rank_states(history: History, target: str, at: float | None = None) -> dict[int, str]:
    """Each rank is ok, starting, silent, missing, quiet in its log, or unknown while it is down."""
    sample = history.latest(target, LOADS, at)
    if sample is None:
        return {}
    states = states_in(sample, history.origin)
    # A failed poll and a reply without ranks leave the same sample.
    if set(states.values()) == {"missing"} and not _was_reply(history, target, sample.time):
        return dict.fromkeys(states, "unknown")
    return states


def states_in(reply: Sample, origin: Origin) -> dict[int, str]:
    states = {}
    figures = (reply[name].tolist() for name in ("num_running_reqs", "heartbeat_age_s"))
    for column, (rank, running, age) in enumerate(zip(reply.keys, *figures, strict=True)):
        if isnan(running):
            absent = "missing" if isnan(age) else "quiet"  # Only a log knows how long it has said nothing.
            states[rank] = "starting" if reply["max_total_num_tokens"][column] == 0 else absent
        elif age >= origin.silent_s:
            work_done = reply["decode_steps"][column] + reply["total_prefill_uncached_tokens"][column]
            states[rank] = "starting" if work_done == 0 and age < origin.starting_s else "silent"
        else:
            states[rank] = "ok"
    return states


def _was_reply(history: History, target: str, time: float) -> bool:
    for event in reversed(history.events(end=nextafter(time, inf))):
        if event.target == target and event.kind in ("gap", "recovery"):
            return event.kind == "recovery"
    # The gap may have begun before the oldest event that is kept.
    return not any(info.name == target and (info.last_reply or 0) < time - 1e-3 for info in history.targets())
