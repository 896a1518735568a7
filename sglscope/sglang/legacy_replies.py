"""Builds the replies that older releases gave, from a reply of today's `/v1/loads`."""

import time
from collections.abc import Collection
from typing import Any

import numpy as np

from sglscope.model.samples import aggregate
from sglscope.sglang.json_body import decode_json
from sglscope.sglang.loads import Loads

# Each section of a rank, by its name in `include`.
_SECTIONS = {
    "memory": "memory",
    "spec": "speculative",
    "lora": "lora",
    "disagg": "disaggregation",
    "queues": "queues",
}


def as_get_load(loads: Loads) -> list[dict[str, float]] | None:
    """`/get_load` as 0.5.11 gave it; None if the figures are not all there."""
    names = ("num_running_reqs", "num_waiting_reqs", "num_total_tokens", "num_used_tokens")
    figures = np.array([loads[name] for name in names])
    if np.isnan(figures).any():
        return None
    return [
        {
            "dp_rank": rank,
            "num_reqs": running + waiting,
            "num_waiting_reqs": waiting,
            "num_tokens": total,
            "num_pending_tokens": total - used,
            "ts_tic": time.perf_counter(),
        }
        for rank, (running, waiting, total, used) in zip(
            loads.ranks, figures.T.astype(int).tolist(), strict=True
        )
    ]


def with_aggregate(loads: Loads, include: Collection[str], dp_rank: int | None) -> dict[str, Any] | None:
    """`/v1/loads` as the server sent it, plus the fields that 0.5.12 had; None if it sent no JSON."""
    if loads.body is None:
        return None
    reply: dict[str, Any] = decode_json(loads.body)
    left_out = [] if "all" in include else [key for name, key in _SECTIONS.items() if name not in include]
    reply["loads"] = [
        {key: value for key, value in load.items() if key not in left_out}
        | {"num_total_reqs": load["num_running_reqs"] + (load.get("num_waiting_reqs") or 0)}
        for load in reply["loads"]
        if dp_rank in (None, load.get("dp_rank") or 0)
    ]
    columns = [column for column, rank in enumerate(loads.ranks) if dp_rank in (None, rank)]
    chosen = Loads(loads.route, tuple(loads.ranks[column] for column in columns), loads.values[:, columns])
    # Old clients expect numbers here, and SGLang gave 0 where there was nothing to add up.
    totals = {name: value or 0 for name, value in aggregate(chosen).items()}
    return reply | {"dp_rank_count": len(columns), "aggregate": totals}
