"""Tells what keeps a rank's queue waiting. The rules, comparisons and capacity all ask here."""

from math import nan
from typing import Literal, NamedTuple

import numpy as np

from sglscope.measurement.loads import Bools, RankLoads, Window
from sglscope.model.samples import Floats

Limit = Literal["slots", "kv-memory", "compute"]
LIMITS = {"slots": "request slots", "kv-memory": "KV memory", "compute": "compute"}

# What holds a queue while slots and memory are free.
Holdup = Literal["long-prompt", "prefill", "admission"]

_FEWEST_CHUNKS = 4  # So many prefill steps that admit no request are one long prompt.
_LIGHT_PREFILL, _LEAST_RESERVED, _FILLING = 0.3, 0.3, 1.05
_LARGE_BATCH = 0.7  # Of the slots. Short requests leave so often that a full batch averages no more.


class LimitClassifier(NamedTuple):
    """Its fields are the thresholds of the same names in the config."""

    slots_full_share: float = 0.95
    kv_full_usage: float = 0.9
    kv_free_reqs: float = 2
    kv_exhausted_share: float = 0.6
    steady_share: float = 0.8

    def limits(self, window: Window) -> list[Limit | None]:
        """For each rank, what it lacked while it had a queue. None if it had none, or its size is unknown."""
        queued = (window.queue > 0)[window.first :]
        lacked_memory = self.lacks_memory(window)[window.first :].sum(
            axis=0
        ) >= self.kv_exhausted_share * queued.sum(axis=0)
        is_known: Bools = np.any(queued, axis=0) & np.any(window.slots > 0, axis=0)
        return [
            None if not known else "slots" if slots else "kv-memory" if memory else "compute"
            for known, slots, memory in zip(is_known, self.lacks_slots(window), lacked_memory, strict=True)
        ]

    def holdup(self, window: Window, columns: list[int]) -> Holdup | None:
        """Why these ranks had a queue, given that slots and memory were free.

        SGLang prefills before it decodes. So a rank that decodes beside a queue has chosen not to admit it.
        """
        first = window.first
        has_queue = window.queue[first:, columns] > 0
        queued = (has_queue[1:] & has_queue[:-1]).any(axis=1)
        if not (seconds := np.diff(window.times[first:])[queued].sum()):
            return None

        def grown(counter: Floats) -> Floats:
            return np.asarray(np.nansum(np.diff(counter[first:], axis=0)[queued].clip(min=0), axis=0))

        # A long prompt takes up more memory with each chunk, while no request joins the running ones.
        steps, joined, taken, prefilled = (
            grown(each)[columns]
            for each in (window.prefill_steps, window.running, window.used, window.prefilled)
        )
        if ((steps >= _FEWEST_CHUNKS) & (joined <= 1) & (taken >= prefilled / 2)).all() and (
            prefilled >= 0.9 * window.chunk_tokens * steps
        ).all():
            return "long-prompt"
        # Under DP attention a rank also stands still while another prefills.
        prefill_us, decode_us = grown(window.prefill_us), grown(window.decode_us)[columns].mean()
        prefill_s = (prefill_us.sum() if window.is_lockstep else prefill_us[columns].mean()) / 1e6
        if prefill_s > max(decode_us / 1e6, _LIGHT_PREFILL * seconds) or (
            steps.any() and not grown(window.steps)[columns].any() and not prefill_s
        ):
            return "prefill"
        # A rank that takes in more and more requests is not keeping its memory back.
        running = np.nansum(window.running[first:, columns][has_queue.any(axis=1)], axis=1)
        if running[-1] > _FILLING * running[0] + len(columns):
            return "prefill" if steps.any() else None
        is_reserved = np.fmax.reduce(window.usage[first:, columns], axis=None, initial=0) >= _LEAST_RESERVED
        return "admission" if is_reserved and decode_us > 0 and prefill_s < _LIGHT_PREFILL * seconds else None

    def has_full_slots(self, then: RankLoads) -> Bools:
        return then.running >= self.slots_full_share * then.slots

    def lacks_slots(self, window: Window) -> Bools:
        """For each rank. With short requests a poll often falls between batches, so counters are used too."""
        queued = (window.queue > 0)[window.first :]
        full = self.has_full_slots(window)[window.first :] & queued
        steps, batch_sum, prefill_steps, prefilled = (
            np.nansum(np.diff(counter[window.first :], axis=0).clip(min=0) * queued[1:], axis=0)
            for counter in (window.steps, window.batch_sum, window.prefill_steps, window.prefilled)
        )
        slots, usage = (
            np.fmax.reduce(each[window.first :], initial=nan) for each in (window.slots, window.usage)
        )
        has_large_batches = (steps > 0) & (batch_sum >= _LARGE_BATCH * slots * steps)
        has_small_prefills = prefilled < 0.5 * window.chunk_tokens * prefill_steps
        is_mostly_full: Bools = full.sum(axis=0) >= self.steady_share * queued.sum(axis=0) - 1e-9
        return np.asarray(
            is_mostly_full | (has_large_batches & has_small_prefills & (usage < self.kv_full_usage))
        )

    def lacks_memory(self, then: RankLoads, prompt_tokens: float = nan) -> Bools:
        """`prompt_tokens` stands in for the length of the queued prompts, where that is not reported."""
        reserved = then.reserved_tokens
        free = free_tokens(then) - reserved * (then.running + np.fmax(then.stages[3], 0))
        queued = np.where(np.isnan(then.total), prompt_tokens * then.queue, then.total - then.used)
        no_fit: Bools = free * then.queue < self.kv_free_reqs * (queued + reserved * then.queue)
        return (then.queue > 0) & ((then.usage >= self.kv_full_usage) | no_fit) & ~self.has_full_slots(then)


def free_tokens(loads: RankLoads) -> Floats:
    """It goes by usage and not by used tokens, since only usage shows the fuller pool of a hybrid model."""
    return np.maximum(loads.capacity * (1 - loads.usage), 0)
