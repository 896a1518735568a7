"""The load figures of a server's ranks, at one time or over a window. A frozen sample reads as unknown."""

from collections.abc import Callable
from math import inf, nextafter

import numpy as np
from numpy.typing import NDArray

from sglscope.model.catalog import LOADS
from sglscope.model.records import TargetInfo
from sglscope.model.samples import Floats, Sample, with_keys
from sglscope.sglang.releases import has_dp_attention, pipeline_stages
from sglscope.storage.history import History, validity_s

Bools = NDArray[np.bool_]

# In pipeline order.
PD_STAGES = {
    "bootstrap": "disagg_prefill_bootstrap_queue_reqs",
    "in-flight": "disagg_prefill_inflight_queue_reqs",
    "prealloc": "disagg_decode_prealloc_queue_reqs",
    "transfer": "disagg_decode_transfer_queue_reqs",
    "retracted": "disagg_decode_retracted_queue_reqs",
}
_NAMES = {
    "age": "heartbeat_age_s",
    "running": "num_running_reqs",
    "waiting": "num_waiting_reqs",
    "admitted": "est_admitted_reqs",
    "main_queue": "queues_waiting",
    "cap": "max_running_requests",
    "usage": "token_usage",
    "used": "num_used_tokens",
    "total": "num_total_tokens",
    "capacity": "max_total_num_tokens",
    "uncached": "num_waiting_uncached_tokens",
    "steps": "decode_steps",
    "prefilled": "total_prefill_uncached_tokens",
    "prefill_share": "est_prefill_share",
    "prefill_steps": "total_prefill_steps",
    "prefill_us": "total_prefill_busy_us",
    "batch_sum": "decode_batch_sum",
    "decode_us": "decode_busy_us",
    "generated": "decode_generated_tokens",
    "adapters": "lora_slots_used",
    "adapter_slots": "lora_slots_total",
    "ready": "queues_prealloc_ready",
    "transfer_ms": "disagg_kv_transfer_latency_ms",
    **PD_STAGES,
}
_USUAL_CHUNK_TOKENS, _RESERVED_TOKENS = 8192, 512  # These are SGLang's defaults.
_METRICS = tuple(_NAMES.values())
_ROWS = np.array([LOADS.rows[metric] for metric in _METRICS])
_AGE, _RUNNING = (list(_NAMES).index(name) for name in ("age", "running"))


class _Figure:
    def __set_name__(self, owner: type, name: str) -> None:
        self._row = list(_NAMES).index(name)

    def __get__(self, figures: "RankLoads", owner: type) -> Floats:
        row: Floats = figures.values[self._row]
        return row


class RankLoads:
    """Each figure has a value per rank, or per time and rank, so one condition serves for both."""

    running = _Figure()
    waiting = _Figure()
    admitted = _Figure()
    main_queue = _Figure()
    cap = _Figure()
    usage = _Figure()
    used = _Figure()
    total = _Figure()
    capacity = _Figure()
    uncached = _Figure()
    steps = _Figure()
    prefilled = _Figure()
    prefill_share = _Figure()
    prefill_steps = _Figure()
    prefill_us = _Figure()
    batch_sum = _Figure()
    decode_us = _Figure()
    generated = _Figure()
    adapters = _Figure()
    adapter_slots = _Figure()
    ready = _Figure()
    transfer_ms = _Figure()

    def __init__(self, values: Floats, info: TargetInfo) -> None:
        self.values = values
        self.stages: Floats = values[-len(PD_STAGES) :]
        # Under pipeline parallelism the running requests are those of one micro-batch.
        self.slots = (
            self.cap if (stages := pipeline_stages(info.settings)) == 1 else np.fmax(1, self.cap // stages)
        )
        chunk, reserved = (
            info.settings.get(name) for name in ("chunked_prefill_size", "num_reserved_decode_tokens")
        )
        self.chunk_tokens = chunk if isinstance(chunk, int) and chunk > 0 else _USUAL_CHUNK_TOKENS
        # On PD decode, each request also reserves memory for the tokens that it has yet to make.
        self.reserved_tokens = (
            0 if not info.role else reserved if isinstance(reserved, int) else _RESERVED_TOKENS
        )
        self.is_lockstep = has_dp_attention(info.settings)
        self.queue = self.waiting
        """Requests that wait for this rank's slots or memory, and not for the other side of a PD pair."""
        if info.role:
            bootstrap, _, prealloc, transfer, _ = np.fmax(self.stages, 0)
            self.queue = self.waiting - bootstrap - transfer - np.fmax(prealloc - self.ready, 0)


Condition = Callable[[RankLoads], Bools]


class Window(RankLoads):
    """Replies up to the latest, with no long gap. Those from `first` on span the seconds asked for."""

    def __init__(self, times: Floats, first: int, values: Floats, info: TargetInfo) -> None:
        super().__init__(values, info)
        self.times, self.first = times, first


def latest_loads(sample: Sample, frozen_s: float, info: TargetInfo) -> RankLoads:
    values = sample.values[_ROWS]
    if np.count_nonzero(frozen := values[_AGE] >= frozen_s):
        values[:, frozen] = np.nan
    return RankLoads(values, info)


def read_window(
    history: History, target: str, latest: Sample, seconds: float, frozen_s: float, info: TargetInfo
) -> Window | None:
    """None until it is full. As much again is read, to find when a condition began."""
    longest_gap = validity_s(history, LOADS)
    start = latest.time - 2 * seconds - longest_gap
    series = history.series(target, _METRICS, start, nextafter(latest.time, inf))
    values = with_keys(series, latest.keys)
    replies = np.flatnonzero(~np.isnan(values[_RUNNING]).all(axis=1))
    if len(gaps := np.flatnonzero(np.diff(series.times[replies]) > longest_gap)):
        replies = replies[gaps[-1] + 1 :]
    times, values = series.times[replies], values[:, replies]
    first = int(times.searchsorted(latest.time - seconds, side="right")) - 1
    if first < 0:
        return None
    if np.count_nonzero(frozen := values[_AGE] >= frozen_s):
        # A freeze shows only after a while. Every sample since the last heartbeat belongs to it.
        last_beat = np.where(frozen, times[:, None] - values[_AGE], inf)
        values[:, times[:, None] > np.minimum.accumulate(last_beat[::-1])[::-1] + 0.1] = np.nan
    return Window(times, first, values, info)


def read_range(history: History, info: TargetInfo, start: float, end: float) -> Window:
    series = history.series(info.name, _METRICS, start, end)
    return Window(series.times, 0, series.values, info)


def onset(times: Floats, holds: Bools, lapse_s: float = 0) -> float:
    """When the last run of samples that hold began. It may lapse for up to `lapse_s` at a time."""
    (held,) = holds.nonzero()
    then = times[held]
    (breaks,) = ((held[1:] - held[:-1] > 1) & (then[1:] - then[:-1] > lapse_s)).nonzero()
    return float(then[breaks[-1] + 1 if len(breaks) else 0])
