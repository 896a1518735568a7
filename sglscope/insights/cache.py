"""Tells whether the prefix cache is too small, and whether routing wastes it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sglscope.model.catalog import KV, SAVINGS
from sglscope.model.rates import increase
from sglscope.model.records import WASTEFUL_COPIES, Accuracy, KvSharing, KvStream
from sglscope.model.samples import Floats, Sample, Series, with_keys
from sglscope.storage.history import History

_WORTH_HAVING = 0.05  # a smaller share of the computed tokens is no reason to buy memory
_MOST_OF_THE_GAIN = 0.8
# The load metrics that a Series must hold.
KV_METRICS_INPUTS = (
    "num_running_reqs",
    "max_running_requests",
    "token_usage",
    "max_total_num_tokens",
    "queues_waiting",
    "cache_hit_rate",
)


@dataclass(frozen=True, slots=True)
class Sizing:
    """What a larger cache would have saved of `computed_tokens`, the stored tokens that no tier held."""

    accuracy: Accuracy
    computed_tokens: int
    restored_tokens: int
    saved_tokens: dict[float, int]  # by multiple of the capacity: 1.5, 2 and 4

    @property
    def restored_share(self) -> float:
        return self.restored_tokens / self.computed_tokens

    @property
    def curve(self) -> dict[float, float]:
        """The share saved by each multiple of the capacity, from 1."""
        return {1.0: 0.0} | {
            factor: saved / self.computed_tokens for factor, saved in self.saved_tokens.items()
        }

    @property
    def advice(self) -> str:
        curve = self.curve
        largest = max(curve)
        paid_twice = f"{self.restored_share:.0%} of the tokens stored had been evicted before"
        if not self.restored_tokens:
            return (
                "No recently evicted block was needed again, so a larger cache would have saved no prefill."
            )
        if curve[largest] < _WORTH_HAVING:
            saving = f"only {curve[largest]:.0%}" if curve[largest] >= 0.01 else "under 1%"
            return (
                f"{paid_twice}. A larger cache would save little prefill: {largest:g}× the "
                f"capacity would save {saving}."
            )
        enough = min(factor for factor, share in curve.items() if share >= _MOST_OF_THE_GAIN * curve[largest])
        beyond = f", and {largest:g}× about {curve[largest]:.0%}" if enough < largest else ""
        return (
            f"{paid_twice}, so they were computed twice. {enough:g}× the capacity would have saved about "
            f"{curve[enough]:.0%} of the computed tokens{beyond}. Consider a larger or a hierarchical cache."
        )


def sizing(
    history: History,
    targets: Iterable[str],
    start: float | None = None,
    end: float | None = None,
    rank: int | None = None,
) -> Sizing | None:
    """The ranks of these targets together, or one; None if they are not known to have stored anything.

    The count runs from the first sample at or after `start`. Without a `start`, it runs from when watching
    began, and takes in what the server replayed then.
    """
    names = ("kv_computed_tokens", "kv_restored_tokens", *SAVINGS.values())
    totals = np.zeros(len(names))
    partial = sampled = False
    for target in targets:
        if (last := history.latest(target, KV, end)) is None:
            continue
        grown = _growth(None if start is None else _first(history, target, start, last.time), last)
        counted = ~np.isnan(grown["kv_computed_tokens"]) & np.array(
            [rank in (None, key) for key in last.keys], bool
        )
        totals += [grown[name][counted].sum() for name in names]
        ranks = {key for key, known in zip(last.keys, counted, strict=True) if known}
        partial |= bool((grown["kv_lost_batches"][counted] > 0).any()) or any(
            row.state == "partial" for row in history.table(KvStream, target, end) if row.dp_rank in ranks
        )
        sampled |= bool((last["kv_sampled_one_in"][counted] > 1).any())
    computed, restored, *saved = map(int, totals)
    if not computed:
        return None
    accuracy: Accuracy = "partial" if partial else "sampled" if sampled else "exact"
    return Sizing(accuracy, computed, restored, dict(zip(SAVINGS, saved, strict=True)))


def _first(history: History, target: str, start: float, end: float) -> Sample | None:
    """The sample has to lie in the range, so that a snapshot of the range gives the same figure."""
    start = min(max(start, history.detail_start(target, KV)), end)
    for until in (start + 60, end + 1e-6):
        if len(times := history.series(target, KV.names[:1], start, until).times):
            return history.latest(target, KV, float(times[0]))
    return None


def _growth(first: Sample | None, last: Sample) -> Sample:
    """How much each counter grew. One that was unknown at first, or that fell, is counted from 0."""
    if first is None:
        return last
    before = np.nan_to_num(with_keys(first, last.keys))
    return Sample(KV, last.time, last.keys, increase(before, last.values))


def sharing_advice(sharing: KvSharing) -> str:
    """A sentence or two on the target's peers, or why there is no figure."""
    ratio = sharing.peer_duplicate_ratio
    if ratio is None:
        return str(sharing.detail or "")
    servers = f" on {sharing.peer_targets} servers" if sharing.peer_targets > 1 else ""
    copies = f"Across {sharing.peer_ranks} ranks{servers}, {ratio:.0%} of the cached tokens are extra copies"
    if not (ratio >= WASTEFUL_COPIES if sharing.is_wasteful is None else sharing.is_wasteful):
        return f"{copies}. Cache-aware routing would free little."
    return (
        f"{copies}: requests with the same prefix reach different ranks. Cache-aware routing could free up "
        "to that much, though a prefix that most requests use belongs on every rank."
    )


def kv_metrics(loads: Series | Sample) -> dict[str, Floats]:
    """Each figure under SGLang's name, shaped like one metric of `loads`.

    Two names mislead, as they do in SGLang: the "blocks" are tokens, and the "perc" runs from 0 to 1.
    """
    usage, capacity = loads["token_usage"], loads["max_total_num_tokens"]
    return {
        "request_active_slots": loads["num_running_reqs"],
        "request_total_slots": loads["max_running_requests"],
        "kv_active_blocks": np.trunc(usage * capacity),
        "kv_total_blocks": capacity,
        "num_requests_waiting": loads["queues_waiting"],
        "gpu_cache_usage_perc": usage,
        "gpu_prefix_cache_hit_rate": loads["cache_hit_rate"],
        "data_parallel_rank": np.broadcast_to(np.array(loads.keys, dtype=np.float64), usage.shape),
    }
