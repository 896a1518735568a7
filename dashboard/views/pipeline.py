"""Shows the stages that requests pass through on prefill and decode servers."""

from typing import NamedTuple

import numpy as np

from sglscope.dashboard.charts.chart import Chart, combine
from sglscope.dashboard.scope import Scope

# `queues_waiting` is the main queue alone: `num_waiting_reqs` would count the stage queues twice.
_STAGES = {
    "prefill": {
        "Bootstrap": "disagg_prefill_bootstrap_queue_reqs",
        "Queue": "queues_waiting",
        "Prefilling": "num_running_reqs",
        "Sending KV": "disagg_prefill_inflight_queue_reqs",
    },
    "decode": {
        "Prealloc": "disagg_decode_prealloc_queue_reqs",
        "Receiving KV": "disagg_decode_transfer_queue_reqs",
        "Queue": "queues_waiting",
        "Decoding": "num_running_reqs",
        "Retracted": "disagg_decode_retracted_queue_reqs",
    },
}
_DETOUR = "disagg_decode_retracted_queue_reqs"
_STAGE_QUEUES = {
    label.lower().replace("kv", "KV"): metric
    for stages in _STAGES.values()
    for label, metric in stages.items()
    if metric.startswith("disagg_")
}
PD_CHARTS = [
    Chart(
        "PD stage queues",
        tuple(_STAGE_QUEUES.values()),
        "combined",
        tuple(_STAGE_QUEUES),
        "in pipeline order",
        wide=True,
    ),
    Chart("KV transfer speed", ("disagg_kv_transfer_speed_gb_s",), note="per rank, latest transfer"),
    Chart("KV transfer latency", ("disagg_kv_transfer_latency_ms",), note="per rank, latest transfer"),
]


class Stage(NamedTuple):
    """One stage that requests pass through on a prefill or decode server."""

    label: str
    requests: float
    is_detour: bool  # it does not follow from the stage before


class Side(NamedTuple):
    """The prefill servers or the decode servers, with their stages."""

    role: str
    servers: list[str]
    stages: list[Stage]


def sides_of(scope: Scope) -> list[Side]:
    sides = []
    for role, stages in _STAGES.items():
        if servers := [target.name for target in scope.targets if target.role == role]:
            on_side = np.isin([rank.target for rank in scope.ranks], servers)
            queues = [
                Stage(label, float(combine(scope.latest()[name][on_side], "sum")), name == _DETOUR)
                for label, name in stages.items()
            ]
            # A prefill server reports no running requests while it computes, so its 0 is no figure.
            queues = [
                q._replace(requests=np.nan) if (q.label, q.requests) == ("Prefilling", 0) else q
                for q in queues
            ]
            sides.append(Side(role, servers, queues))
    return sides
