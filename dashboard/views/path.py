"""Shows the path of a request through a deployment, with the rate, wait and failures of each stage."""

from collections.abc import Iterator, Sequence
from math import nan
from typing import NamedTuple

import numpy as np

from sglscope.dashboard.charts.chart import Chart, combine
from sglscope.dashboard.scope import Scope
from sglscope.measurement.recent import Rates, router_minute
from sglscope.model.catalog import ROUTER
from sglscope.model.deployments import Deployment
from sglscope.model.records import WORST_FIRST, Finding, Service, TargetInfo

# `queues_waiting` is the main queue alone: `num_waiting_reqs` would count the stage queues twice.
_QUEUES = {
    "prefill": {"bootstrap": "disagg_prefill_bootstrap_queue_reqs", "queued": "queues_waiting"},
    "transfer": {
        "sending KV": "disagg_prefill_inflight_queue_reqs",
        "receiving KV": "disagg_decode_transfer_queue_reqs",
    },
    "decode": {
        "prealloc": "disagg_decode_prealloc_queue_reqs",
        "queued": "queues_waiting",
        "retracted": "disagg_decode_retracted_queue_reqs",
    },
    "servers": {"queued": "num_waiting_reqs"},
}
_STAGE_QUEUES = {
    label: metric for queues in _QUEUES.values() for label, metric in queues.items() if "disagg" in metric
}
_TRANSFER_RULES = ("transfers-fail", "slow-transfer", "pd-stuck")
PD_CHARTS = [
    Chart(
        "PD stage queues",
        tuple(_STAGE_QUEUES.values()),
        "combined",
        tuple(_STAGE_QUEUES),
        "requests in each stage",
        wide=True,
    ),
    Chart("KV transfer speed", ("disagg_kv_transfer_speed_gb_s",), note="per rank, latest transfer"),
    Chart("KV transfer latency", ("disagg_kv_transfer_latency_ms",), note="per rank, latest transfer"),
]


class Stage(NamedTuple):
    """One stage in the last minute. NaN is unknown."""

    name: str
    members: int  # Its routers or servers. A transfer has none.
    requests_per_s: float
    wait_s: float
    failed: float
    queues: dict[str, float]  # Those that hold a request now.
    finding: Finding | None  # The worst that is about this stage.


class Path(NamedTuple):
    """The stages of one deployment. Prefill or decode servers that are in none have no verdict."""

    name: str
    verdict: Service | None
    stages: list[Stage]


def paths_of(scope: Scope) -> list[Path]:
    """The worst comes first."""
    pairs = sorted(scope.assessment.deployments, key=lambda pair: WORST_FIRST.index(pair[1].state))
    paths = [Path(each.name, verdict, list(_stages(scope, each))) for each, verdict in pairs]
    members = {name for each, _ in pairs for name in each.server_names}
    if others := tuple(info for info in scope.targets if info.role and info.name not in members):
        paths.append(Path("", None, list(_stages(scope, Deployment("", others)))))
    return paths


def _stages(scope: Scope, deployment: Deployment) -> Iterator[Stage]:
    names = set(deployment.subjects)
    troubles = [found for found in scope.findings if found.is_trouble and found.target in names]
    by_stage = {_stage_of(found, deployment): found for found in reversed(troubles)}
    if routers := [info for info in deployment.routers if info.state != "departed"]:
        yield _router_stage(scope, routers, by_stage.get("router"))
    roles = {info.role for info in deployment.servers} - {None}
    for name in ("prefill", "transfer", "decode") if roles else ("servers",):
        if name in ("transfer", "servers") or name in roles or routers:
            own = [info.name for info in deployment.present if name in ("transfer", "servers", info.role)]
            yield _server_stage(scope, name, own, by_stage.get(name))


def _stage_of(found: Finding, deployment: Deployment) -> str:
    if found.rule == "no-replica":
        return str(found.evidence.get("role") or "servers")
    if found.target == deployment.name:
        return "router"
    return "transfer" if found.rule in _TRANSFER_RULES else found.side or "servers"


def _router_stage(scope: Scope, routers: Sequence[TargetInfo], finding: Finding | None) -> Stage:
    minute = router_minute(scope.history, [info.name for info in routers], scope.end)
    samples = filter(None, (scope.history.latest(info.name, ROUTER, scope.at) for info in routers))
    queued = float(combine(np.array([nan, *(each["router_queue_reqs"].item() for each in samples)]), "sum"))
    requests, failed, window_s = (minute.get(name, nan) for name in ("requests", "failed", "window_s"))
    # The router does not time its queue, so the wait is its length over the rate of answers.
    wait_s = queued * window_s / (requests - failed) if requests > failed else nan
    queues = {"queued": queued} if queued > 0 else {}
    return Stage(
        "router", len(routers), requests / window_s, wait_s if queued else 0, failed, queues, finding
    )


def _server_stage(scope: Scope, name: str, servers: Sequence[str], finding: Finding | None) -> Stage:
    chosen, loads = set(servers), scope.latest()
    rows = [row for row in scope.assessment.services if row.target in chosen]
    columns = np.array([rank.target in chosen for rank in scope.ranks], bool)
    depths = {label: float(np.nansum(loads[metric][columns])) for label, metric in _QUEUES[name].items()}
    queues = {label: depth for label, depth in depths.items() if depth > 0}
    if name != "transfer":
        rates = Rates.of_services(rows)
        wait_s = max((row.wait_s for row in rows if row.wait_s is not None), default=nan)
        failed = max(rates.failed - sum(row.failed_transfers or 0 for row in rows), 0)
        return Stage(name, len(servers), rates.requests_per_s, wait_s, failed, queues, finding)
    # Both sides count a failed transfer, so only one of them is taken.
    receivers = {info.name for info in scope.targets if info.role == "decode"}
    rows = [row for row in rows if row.target in receivers] or rows
    counts = [row.failed_transfers for row in rows if row.failed_transfers is not None]
    rate = Rates.of_services(rows).requests_per_s
    # The figure is that of the latest transfer, which may be long past.
    wait_s = float(combine(loads["disagg_kv_transfer_latency_ms"][columns], "max")) / 1000 if rate else nan
    return Stage(name, 0, rate, wait_s, sum(counts) if counts else nan, queues, finding)
