"""Declares every metric once. Decoders, the store, charts, frames, files and docs/metrics.md follow it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from sglscope.common.errors import InputError

_Whole = Literal["requests", "tokens", "blocks", "count", "µs"]
Unit = Literal[_Whole, "ratio", "number", "s", "ms", "GB", "GB/s", "tokens/s", "/s"]
_WHOLE_UNITS = get_args(_Whole)


@dataclass(frozen=True, slots=True)
class Metric:
    """One figure that is sampled over time."""

    name: str
    unit: Unit
    help: str
    kind: Literal["gauge", "counter"] = "gauge"
    charted: bool = False  # Whether it is also kept per minute, for the long windows.
    scraped: bool = False  # Whether it is the series of this name in SGLang's /metrics.

    @property
    def integer(self) -> bool:
        return self.unit in _WHOLE_UNITS

    @property
    def combine(self) -> Literal["sum", "mean", "max"]:
        """How ranks make up a server's or a fleet's figure."""
        if self.unit in ("s", "ms"):
            return "max"
        return "mean" if self.unit in ("ratio", "number", "GB/s") else "sum"


@dataclass(frozen=True, eq=False)  # It is hashed by identity, which is quick enough to do for every sample.
class Group:
    """Metrics that are sampled together, and so share their times."""

    name: Annotated[str, Meta(pattern=r"^\w{1,64}\Z")]  # It becomes the name of a folder.
    key: str | None  # What tells a target's series apart; None if it has one of each.
    period_s: float | None  # None stands for the polling interval.
    metrics: Annotated[tuple[Metric, ...], Meta(min_length=1)]
    needs: str | None = None
    is_scraped: bool = False  # Whether it comes from /metrics, and so at the interval of the scrapes.

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(metric.name for metric in self.metrics)

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each metric's row in a sample of the group."""
        return {name: row for row, name in enumerate(self.names)}

    @cached_property
    def charted(self) -> tuple[str, ...]:
        return tuple(metric.name for metric in self.metrics if metric.charted)

    @cached_property
    def minute_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_{statistic}" for statistic in ("min", "mean", "max") for name in self.charted)


class Catalog:
    """The groups and metrics that a History can hold, by name. It never changes once it is made."""

    def __init__(self, *groups: Group) -> None:
        self.groups = {group.name: group for group in groups}
        self.metrics = {metric.name: metric for group in groups for metric in group.metrics}
        self.group_of = {name: group for group in groups for name in group.names}
        if len(self.metrics) < sum(len(group.metrics) for group in groups):
            raise InputError("Two metrics have the same name.")

    def including(self, *groups: Group) -> "Catalog":
        new = {group.name: group for group in groups if group.name not in self.groups}
        return Catalog(*self.groups.values(), *new.values()) if new else self

    @property
    def added(self) -> tuple[Group, ...]:
        """The groups that are not built in, whose declarations have to be stored along with their data."""
        return tuple(group for name, group in self.groups.items() if name not in BUILT_IN.groups)


def _gauges(*rows: tuple[str, Unit, str], **options: Any) -> tuple[Metric, ...]:
    return tuple(Metric(*row, **options) for row in rows)


_charted, _counters = partial(_gauges, charted=True), partial(_gauges, kind="counter")

# Each latency histogram of SGLang: the prefix of its quantiles here, and what it measures.
LATENCIES = {
    "time_to_first_token_seconds": ("ttft", "Time to first token"),
    "inter_token_latency_seconds": ("itl", "Inter-token latency"),
    "e2e_request_latency_seconds": ("e2e", "End-to-end latency"),
    "queue_time_seconds": ("queue_time", "Queue time"),
}
HISTOGRAM_OF = {prefix: name for name, (prefix, _) in LATENCIES.items()}
PERCENTILES = (50, 90, 99)

# Each multiple of a cache's capacity for which a saving is estimated, and the counter that holds it.
SAVINGS = {1.5: "kv_saved_at_1_5x_tokens", 2.0: "kv_saved_at_2x_tokens", 4.0: "kv_saved_at_4x_tokens"}

# A metric of this group is read from /v1/loads under its name, if we do not compute it ourselves.
_LOADS = (
    *_charted(
        ("num_running_reqs", "requests", "Requests in the running batch"),
        ("num_waiting_reqs", "requests", "Requests that wait, PD stage queues included"),
        ("token_usage", "ratio", "Share of the KV pool that requests hold"),
        ("num_used_tokens", "tokens", "KV tokens that requests hold, without the reusable cache"),
        ("num_total_tokens", "tokens", "Demand: used tokens plus those of waiting requests"),
        ("max_total_num_tokens", "tokens", "Capacity of the KV pool; 0 while the rank starts"),
        ("gen_throughput", "tokens/s", "Generated tokens, as the server measures them"),
        ("heartbeat_age_s", "s", "Time since the rank's own timestamp last changed"),
        ("est_throughput", "tokens/s", "Generated tokens, estimated from the decode counters"),
        ("est_step_time_ms", "ms", "Mean decode step, estimated from the decode counters"),
        ("est_prefill_share", "ratio", "Prefill's share of busy time, estimated from the counters"),
        ("est_ttft_s", "s", "Mean time to a first token, estimated from the queue where /metrics is lacking"),
        ("spec_accept_length", "number", "Tokens accepted per speculative step, lifetime mean"),
        ("spec_accept_rate", "ratio", "Share of draft tokens accepted"),
        ("lora_slots_used", "count", "LoRA adapter slots in use"),
        ("disagg_prefill_bootstrap_queue_reqs", "requests", "PD prefill: waiting for the decode side"),
        ("disagg_prefill_inflight_queue_reqs", "requests", "PD prefill: sending their KV"),
        ("disagg_decode_prealloc_queue_reqs", "requests", "PD decode: waiting for KV memory"),
        ("disagg_decode_transfer_queue_reqs", "requests", "PD decode: receiving their KV"),
        ("disagg_decode_retracted_queue_reqs", "requests", "PD decode: retracted, waiting to resume"),
        ("disagg_kv_transfer_speed_gb_s", "GB/s", "Speed of the latest KV transfer"),
        ("disagg_kv_transfer_latency_ms", "ms", "Latency of the latest KV transfer"),
    ),
    *_gauges(
        ("max_running_requests", "requests", "Cap on running requests"),
        ("utilization", "ratio", "The larger of running / cap and usage / 0.9"),
        ("cache_hit_rate", "ratio", "Prefix-cache hit rate of the latest prefill batch"),
        ("recent_cache_hit_rate", "ratio", "Prefix-cache hit rate over 15 s"),
        ("num_waiting_uncached_tokens", "tokens", "Waiting prompt tokens that still need compute"),
        ("num_active_tokens", "tokens", "Total tokens without those whose KV has yet to arrive"),
        ("num_prealloc_ready_tokens", "tokens", "PD decode: tokens of requests ready for KV slots"),
        ("num_unreceived_reqs", "requests", "Accepted by the frontend, not yet seen by the scheduler"),
        ("num_unreceived_uncached_tokens", "tokens", "Uncached tokens of those requests"),
        ("num_waiting_prefetch_tokens", "tokens", "Tokens queued for a prefetch from storage"),
        ("gpu_cache_eviction_age_s", "s", "How long the last evicted page had gone unused"),
        ("memory_weight_gb", "GB", "Memory for weights"),
        ("memory_kv_cache_gb", "GB", "Memory for the KV pool"),
        ("memory_graph_gb", "GB", "Memory for captured graphs"),
        ("memory_token_capacity", "tokens", "Tokens that fit in the KV pool"),
        ("lora_slots_total", "count", "LoRA adapter slots"),
        ("lora_utilization", "ratio", "Share of LoRA slots in use"),
        ("queues_waiting", "requests", "The main queue alone"),
        ("queues_grammar", "requests", "Waiting for a grammar to compile"),
        ("queues_paused", "requests", "Paused requests"),
        ("queues_retracted", "requests", "Size of the latest retraction"),
        ("queues_prealloc_ready", "requests", "PD decode: ready for KV slots"),
        ("disagg_decode_host_pool_blocked", "count", "PD decode: 1 while the host pool is full"),
        ("disagg_decode_host_staged_landed_reqs", "requests", "PD decode: KV landed in host memory"),
    ),
    *_counters(
        ("total_prefill_uncached_tokens", "tokens", "Prompt tokens computed"),
        ("total_prefill_busy_us", "µs", "Time spent in prefill"),
        ("total_prefill_steps", "count", "Prefill batches"),
        (
            "total_received_reqs",
            "requests",
            "Requests received; with several ranks, those that name one",
        ),
        ("est_admitted_reqs", "requests", "Requests that have left the queue, counted or estimated"),
        ("total_received_tokens", "tokens", "Prompt tokens received"),
        ("total_prefetch_tokens", "tokens", "Tokens prefetched from storage"),
        ("total_prefetch_busy_us", "µs", "Time spent prefetching"),
        ("total_prefetch_reqs", "requests", "Requests prefetched for"),
        ("total_storage_prefetch_hit_tokens", "tokens", "Tokens found in storage"),
        ("total_storage_prefetch_unfulfilled_tokens", "tokens", "Tokens not prefetched, for any reason"),
        ("total_backuped_tokens", "tokens", "Tokens written to storage"),
        ("total_backup_dropped_tokens", "tokens", "Tokens whose write to storage was dropped"),
        ("decode_steps", "count", "Decode steps (`decode_moments[0]`)"),
        ("decode_batch_sum", "count", "Sum of decode batch sizes (`decode_moments[1]`)"),
        ("decode_busy_us", "µs", "Time spent in decode (`decode_moments[2]`)"),
        ("decode_batch_squared_sum", "count", "Sum of squared batch sizes (`decode_moments[3]`)"),
        ("decode_batch_time_sum", "µs", "Sum of batch size × step time (`decode_moments[4]`)"),
        ("decode_generated_tokens", "tokens", "Generated tokens (`decode_moments[5]`)"),
    ),
)
_KV = (
    *_charted(
        ("kv_gpu_tokens", "tokens", "Cached tokens on the GPU"),
        ("kv_host_tokens", "tokens", "Cached tokens in host memory"),
        ("kv_storage_tokens", "tokens", "Cached tokens in storage"),
        ("kv_stored_per_s", "tokens/s", "Tokens stored in the GPU's cache"),
        ("kv_evicted_per_s", "tokens/s", "Tokens evicted from the GPU's cache"),
        ("kv_thrash_share", "ratio", "Share of the last minute's stores that were evicted shortly before"),
        ("kv_restored_share", "ratio", "Share of the last minute's stores that had been evicted before"),
        ("kv_shared_share", "ratio", "Share of the GPU's cache that another rank of the model also holds"),
        ("kv_eviction_age_s", "s", "Mean time from store to eviction, of the last minute's evictions"),
    ),
    *_gauges(
        ("kv_gpu_blocks", "blocks", "Cached blocks on the GPU"),
        ("kv_exact", "count", "1 while every event since an empty cache has been seen"),
        (
            "kv_sampled_one_in",
            "number",
            "1 while every block is tracked; n while one in n is, to save memory",
        ),
    ),
    *_counters(
        ("kv_clears", "count", "Times that the cache was emptied"),
        ("kv_lost_batches", "count", "Event batches that were missed and could not be replayed"),
        ("kv_decode_errors", "count", "Messages and events that could not be read"),
        ("kv_computed_tokens", "tokens", "Tokens stored on the GPU that no tier held"),
        ("kv_restored_tokens", "tokens", "Computed tokens that had been evicted before: prefill paid twice"),
    ),
    *(
        Metric(name, "tokens", f"Computed tokens that {factor:g}× the capacity would have kept", "counter")
        for factor, name in SAVINGS.items()
    ),
)
_POOL = (
    *_charted(
        ("kv_used_tokens", "tokens", "Part of the pool that requests hold"),
        ("kv_evictable_tokens", "tokens", "Part of the pool that is reusable cache"),
        ("kv_available_tokens", "tokens", "Part of the pool that is free"),
        scraped=True,
    ),
    *_charted(("retractions_per_s", "/s", "Requests put back in the queue for want of memory")),
    *_gauges(
        ("mamba_usage", "ratio", "Share of a hybrid model's state pool that requests hold"),
        ("streaming_session_held_tokens", "tokens", "KV tokens that open streaming sessions hold"),
        scraped=True,
    ),
    *_gauges(("is_cuda_graph", "count", "1 if most of the latest decode steps ran in a CUDA graph")),
    *_counters(
        ("num_retracted_requests_total", "requests", "Retracted requests"),
        ("num_transfer_failed_reqs_total", "requests", "PD: requests whose KV transfer failed"),
        ("scheduler_iterations_total", "count", "Turns of the scheduler's loop, with or without work"),
        scraped=True,
    ),
)
_SERVER = (
    *(
        Metric(f"{prefix}_p{percentile}", "s", f"{title}, p{percentile} over a minute", charted=True)
        for prefix, title in LATENCIES.values()
        for percentile in PERCENTILES
    ),
    *_charted(
        ("requests_per_s", "/s", "Finished requests"),
        ("errors_per_s", "/s", "Replies with a 5xx status"),
        ("aborts_per_s", "/s", "Aborted requests"),
        ("prompt_tokens_per_s", "tokens/s", "Prompt tokens of finished requests"),
        ("token_hit_rate", "ratio", "Cached tokens / prompt tokens, over a minute"),
        ("output_tokens_per_s", "tokens/s", "Output tokens that were sent to clients"),
        ("failures_per_s", "/s", "Requests that did not get their whole answer, for any reason"),
        ("in_flight_reqs", "requests", "Generation requests that are open over HTTP"),
    ),
    *_gauges(
        ("scrape_span_s", "s", "Time since the scrape before, which the `new_` counts cover"),
        ("new_requests", "requests", "Generation requests that ended, well or not"),
        ("new_failures", "requests", "Those that did not get their whole answer"),
        ("new_server_errors", "requests", "Those answered with a 5xx status other than 503"),
        ("new_refusals", "requests", "Those answered with 503, or cut off after a 200"),
        ("new_abandoned", "requests", "Those whose client went away"),
        (
            "new_stream_errors",
            "requests",
            "Streams that sent 200 and then an error, apart from failed transfers",
        ),
        ("new_failed_transfers", "requests", "PD: requests whose KV transfer failed"),
        ("new_output_tokens", "tokens", "Output tokens that were sent to clients"),
        ("new_prompt_tokens", "tokens", "Prompt tokens of finished requests; from a log, of prefill batches"),
        ("new_cached_tokens", "tokens", "Those of them that were found in the cache"),
        ("longest_queue_reqs", "requests", "Only from a log: the longest queue in any line since then"),
        ("new_first_tokens", "count", "First tokens that were sent"),
        ("new_later_tokens", "count", "Later tokens whose latency was measured"),
        ("ttft_mean_s", "s", "Mean time to those first tokens"),
        ("itl_mean_s", "s", "Mean latency of those later tokens"),
        ("error_status", "count", "The commonest HTTP status of the new failures"),
        ("paused", "count", "1 after /pause_generation, 2 after /release_memory_occupation, else 0"),
    ),
)
_HISTOGRAMS = (
    *(
        Metric(name, "count", f"{title}: observations up to `le` since the scrape before")
        for name, (_, title) in LATENCIES.items()
    ),
)
_ROUTER = (
    *_charted(
        ("router_queue_reqs", "requests", "Requests that wait for the router to admit them; smg only"),
        ("router_wait_s", "s", "Mean time until the router sent a response's headers"),
        ("router_retries_per_s", "/s", "Attempts that the router repeated"),
    ),
    *_gauges(
        (
            "new_over_limit",
            "requests",
            "Refusals at the router's own admission limit, since the scrape before",
        ),
        ("new_without_worker", "requests", "Refusals for want of a worker, since the scrape before"),
    ),
)
_ROUTES = (*_charted(("legacy_calls_per_min", "number", "Calls of a legacy route in the last minute")),)
_HEALTH = (
    *_gauges(
        ("up", "count", "1 if the poll got a reply that could be read"),
        ("poll_duration_s", "s", "How long the poll took"),
        ("poll_lateness_s", "s", "How long after its due time the poll was sent"),
    ),
)
LOADS = Group("loads", "dp_rank", None, _LOADS)
KV = Group("kv", "dp_rank", 1, _KV, "--kv-events-config")
POOL = Group("pool", "dp_rank", 10, _POOL, "--enable-metrics", is_scraped=True)
SERVER = Group("server", None, 10, _SERVER, "--enable-metrics", is_scraped=True)
HISTOGRAMS = Group("histograms", "le", 10, _HISTOGRAMS, "--enable-metrics", is_scraped=True)
ROUTER = Group("router", None, 5, _ROUTER, "a router's /metrics", is_scraped=True)
ROUTES = Group("routes", "route", 5, _ROUTES)
HEALTH = Group("health", None, None, _HEALTH)
BUILT_IN = Catalog(LOADS, KV, POOL, SERVER, HISTOGRAMS, ROUTER, ROUTES, HEALTH)
