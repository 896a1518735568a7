"""The eight figures of SGLang's `KvMetrics`, which it sends only as a pickle and to no advertised address."""

import numpy as np

from sglscope.collectors.series.samples import Floats, Sample, Series

# The load metrics that a Series must hold.
KV_METRICS_INPUTS = (
    "num_running_reqs",
    "max_running_requests",
    "token_usage",
    "max_total_num_tokens",
    "queues_waiting",
    "cache_hit_rate",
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
