"""Makes load figures of `/metrics`, for a server whose load routes cannot be read.

A scheduler sets its gauges when it reports a batch, so they keep their last value if it hangs. Only its
counters show whether it is alive.
"""

from dataclasses import dataclass, field
from math import isnan, nan

import numpy as np

from sglscope.model.messages import message
from sglscope.model.records import METRICS_SOURCE
from sglscope.sglang.loads import FIELDS, Loads
from sglscope.sglang.metrics import ITERATIONS, Scrape

Figures = dict[str, float]

# Each load figure that is a gauge of /metrics, with that gauge's names from the newest to the oldest.
_GAUGES = {
    "num_running_reqs": ("num_running_reqs",),
    "queues_waiting": ("num_queue_reqs",),
    "queues_grammar": ("num_grammar_queue_reqs",),
    "token_usage": ("token_usage",),
    "num_used_tokens": ("num_used_tokens",),
    "max_total_num_tokens": ("max_total_num_tokens",),
    "max_running_requests": ("max_running_requests_under_SLO",),
    "gen_throughput": ("gen_throughput",),
    "cache_hit_rate": ("cache_hit_rate",),
    "lora_slots_used": ("lora_pool_slots_used",),
    "lora_slots_total": ("lora_pool_slots_total",),
    "disagg_prefill_bootstrap_queue_reqs": (
        "num_prefill_bootstrap_queue_reqs",
        "num_prefill_prealloc_queue_reqs",
    ),
    "disagg_prefill_inflight_queue_reqs": ("num_prefill_inflight_queue_reqs",),
    "disagg_decode_prealloc_queue_reqs": ("num_decode_prealloc_queue_reqs",),
    "disagg_decode_transfer_queue_reqs": ("num_decode_transfer_queue_reqs",),
    "disagg_kv_transfer_latency_ms": ("kv_transfer_latency_ms",),
}
_COUNTERS = {
    "total_prefill_uncached_tokens": "realtime_tokens_total:prefill_compute",
    "decode_generated_tokens": "realtime_tokens_total:decode",
    "total_prefill_steps": "cuda_graph_passes_total:prefill",
    "decode_steps": "cuda_graph_passes_total:decode",
}
# The stages that /v1/loads counts as waiting. A request that is sending its KV has had its turn.
_WAITING_STAGES = (
    "disagg_prefill_bootstrap_queue_reqs",
    "disagg_decode_prealloc_queue_reqs",
    "disagg_decode_transfer_queue_reqs",
)
_STALE_GAUGES_S = 45  # Before 1.0, a rank that has become idle corrects its gauges only after 30 s.


@dataclass(slots=True)
class _Rank:
    """What is carried from one scrape of a rank to the next."""

    time: float
    moved_at: float  # When its counters were last seen to change, or else when they were first seen.
    series: Figures = field(default_factory=dict)
    counters: Figures = field(default_factory=dict)
    prefill_s: float = 0
    decode_s: float = 0
    step_s: float = 0
    transfer_ms: float = nan


class ScrapedLoads:
    """Turns one server's scrapes, in order, into what a load route would have replied."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._pauses = 0
        self._restarted_at: float | None = None

    def of(self, now: float, scrape: Scrape) -> Loads:
        by_rank = {rank: scrape.series_of(rank) for rank in scrape.reporting_ranks}
        if any(_was_reset(self._ranks[rank], by_rank[rank]) for rank in by_rank.keys() & self._ranks.keys()):
            self._ranks, self._restarted_at = {}, now
        pauses = scrape.pause_calls.total()
        was_paused, self._pauses = pauses != self._pauses, pauses
        columns = []
        for rank, series in by_rank.items():
            state = self._ranks.setdefault(rank, _Rank(now, now))
            figures = _gauges(series) | (counters := _counters(series))
            figures["heartbeat_age_s"] = _heartbeat_age_s(state, now, series, counters, scrape.role)
            figures |= _busy_times(state, now, series, counters, was_paused) | _transfer(state, series)
            if figures["heartbeat_age_s"] == 0:
                state.moved_at = now
            state.time, state.series, state.counters = now, series, counters
            columns.append([figures.get(name, nan) for name in FIELDS])
        return Loads(
            METRICS_SOURCE,
            tuple(by_rank),
            np.array(columns).reshape(len(columns), len(FIELDS)).T,
            sent_at=now,
            process_start_time=self._restarted_at,
            role=scrape.role,
            remark=message("metrics-only"),
        )


def _gauges(series: Figures) -> Figures:
    figures = {
        figure: next((series[name] for name in names if name in series), nan)
        for figure, names in _GAUGES.items()
    }
    if "num_running_reqs" not in series:  # The rank has a pool, but has yet to make its first report.
        figures["max_total_num_tokens"] = 0
    if figures["max_running_requests"] == 0:
        figures["max_running_requests"] = nan
    in_stages = sum(figures[stage] for stage in _WAITING_STAGES if figures[stage] > 0)
    figures["num_waiting_reqs"] = figures["queues_waiting"] + in_stages
    if series.get("spec_accept_length", 0) > 0:
        figures |= {name: series.get(name, nan) for name in ("spec_accept_length", "spec_accept_rate")}
    return figures


def _counters(series: Figures) -> Figures:
    """A counter appears with its first event. It is 0 until then, if the release is known to have it."""
    known = {name.partition(":")[0] for name in series}
    counters = {
        figure: series.get(name, 0)
        for figure, name in _COUNTERS.items()
        if ITERATIONS in known or name.partition(":")[0] in known
    }
    if "realtime_spec_verify_calls_total" in series:
        counters["decode_batch_sum"] = series["realtime_spec_verify_calls_total"]
    elif "decode_generated_tokens" in counters and not series.get("spec_accept_length"):
        counters["decode_batch_sum"] = counters["decode_generated_tokens"]
    return counters


def _was_reset(before: _Rank, series: Figures) -> bool:
    return any(series.get(name, 0) < before.series.get(name, 0) for name in (ITERATIONS, *_COUNTERS.values()))


def _heartbeat_age_s(
    before: _Rank, now: float, series: Figures, counters: Figures, role: str | None
) -> float:
    """From 1.0 a counter follows the scheduler's loop. Before that, only work shows that a rank is alive."""
    if not before.series:
        return nan
    if counters != before.counters or series.get(ITERATIONS) != before.series.get(ITERATIONS):
        return 0
    still_s = round(now - before.moved_at, 1)
    if ITERATIONS in series:
        return still_s
    # A PD prefill rank never takes back the size of its last batch.
    claims_work = bool(counters) and series.get("num_running_reqs", 0) > 0 and role != "prefill"
    return still_s if claims_work and still_s >= _STALE_GAUGES_S else nan


def _busy_times(rank: _Rank, now: float, series: Figures, counters: Figures, was_paused: bool) -> Figures:
    """Estimates the time spent on each kind of step, from the idle time and the latency of prefills."""
    if "scheduler_idle_seconds_total" not in series or "decode_steps" not in counters:
        return {}

    def grown(name: str) -> float:
        return series.get(name, 0) - rank.series.get(name, 0)

    prefills, decodes = (grown(_COUNTERS[name]) for name in ("total_prefill_steps", "decode_steps"))
    # The scheduler adds up its times only now and then, so their shares are truer than their sums.
    counted_s = grown("scheduler_stage_seconds_total")
    decode_s = 0.0
    if rank.series and not was_paused and counted_s > 0:
        busy_share = max(0, 1 - grown("scheduler_idle_seconds_total") / counted_s)
        # Each request of a batch counts that batch's time, and a long prompt counts all of its chunks.
        requests = max(1, grown("per_stage_req_latency_seconds_count:prefill_forward"))
        prefill_s = grown("per_stage_req_latency_seconds_sum:prefill_forward") * min(1, prefills / requests)
        if prefills and not decodes:
            prefill_s = busy_share * (now - rank.moved_at)
        rank.prefill_s += max(0, min(prefill_s, now - rank.moved_at))
        decode_s = busy_share * (now - rank.time) - prefill_s
    if rank.series and decodes > 0:
        # Steps that could not be timed are taken to be like the last ones that could.
        rank.step_s = decode_s / decodes if decode_s > 0 else rank.step_s
        rank.decode_s += rank.step_s * decodes
    return {
        "total_prefill_busy_us": round(rank.prefill_s * 1e6),
        "decode_busy_us": round(rank.decode_s * 1e6),
    }


def _transfer(rank: _Rank, series: Figures) -> Figures:
    """Where transfers are timed in a histogram, the mean of the newest stands for the latest one."""
    total_ms, count = (
        series.get(name, 0) - rank.series.get(name, 0)
        for name in ("kv_transfer_latency_ms_sum", "kv_transfer_latency_ms_count")
    )
    if rank.series and count > 0:
        rank.transfer_ms = total_ms / count
    return {} if isnan(rank.transfer_ms) else {"disagg_kv_transfer_latency_ms": rank.transfer_ms}
