"""Lists everything that SGLang has deprecated or removed, and what to use instead."""

from dataclasses import dataclass
from typing import Literal

from sglscope.collectors.protocol.releases import Release

# Only the bridge can tell who wants `aggregate`, and lists those callers under this name.
LOADS_WITH_AGGREGATE = "/v1/loads (aggregate)"


@dataclass(frozen=True)
class Legacy:
    """A route, a field of a reply, or an importable name that clients should stop using."""

    name: str
    kind: Literal["route", "field", "import"]
    replacement: str | None
    deprecated_in: Release | None
    """None if it was removed without notice."""
    removed_in: Release | None
    """The first release in which use fails; None while it still works."""
    migration: str
    fields: tuple[tuple[str, str], ...] = ()
    """Each old field, with the expression that gives its value from the replacement."""

    def breaks_in(self, release: Release) -> bool:
        return self.removed_in is not None and release >= self.removed_in


def _renamed(name: str, replacement: str, deprecated_in: Release) -> Legacy:
    migration = f"Call GET {replacement} instead. The reply is the same."
    return Legacy(name, "route", replacement, deprecated_in, None, migration)


def _weight_version(name: str, deprecated_in: Release) -> Legacy:
    # The route lasts until 0.5.21, but answers nothing except 404 from 0.5.8.
    migration = "Call GET /model_info instead, and read weight_version from its reply."
    return Legacy(name, "route", "/model_info", deprecated_in, (0, 5, 8), migration)


def _load_in_meta_info(field: str) -> Legacy:
    name = f"meta_info.{field}"
    migration = (
        f"Only 0.5.13 puts {field} in a generation's meta_info. "
        "Poll GET /v1/loads?include=core instead, and read it from the rank's entry in loads."
    )
    return Legacy(name, "field", "/v1/loads", None, (0, 5, 14), migration, ((name, f"loads[i].{field}"),))


def _load_message(direction: str) -> Legacy:
    migration = (
        f"Remove the import and poll GET /v1/loads. The message's successor, GetLoadsReq{direction}, "
        "is internal too, and is gone from 1.0.1."
    )
    return Legacy(f"GetLoadReq{direction}", "import", "/v1/loads", None, (0, 5, 11), migration)


LEGACY: tuple[Legacy, ...] = (
    Legacy(
        name="/get_load",
        kind="route",
        replacement="/v1/loads",
        deprecated_in=(0, 5, 8),
        removed_in=(0, 5, 21),
        migration="Call GET /v1/loads?include=core instead. The list of ranks is now under the key loads. "
        "num_reqs included the waiting requests; num_running_reqs does not. "
        "num_total_tokens needs 0.5.11 or later. "
        "If the caller is sglang-router, or smg before 1.2.0, replace it with smg 1.2.0 or later.",
        fields=(
            ("dp_rank", "loads[i].dp_rank (0 if absent)"),
            ("num_reqs", "loads[i].num_running_reqs + loads[i].num_waiting_reqs"),
            ("num_waiting_reqs", "loads[i].num_waiting_reqs"),
            ("num_tokens", "loads[i].num_total_tokens"),
            ("num_pending_tokens", "loads[i].num_total_tokens - loads[i].num_used_tokens"),
            ("ts_tic", "loads[i].timestamp (Unix time, not a monotonic clock; 0.5.16 or later)"),
        ),
    ),
    _renamed("/get_server_info", "/server_info", (0, 5, 6)),
    _renamed("/get_model_info", "/model_info", (0, 5, 6)),
    _weight_version("/get_weight_version", (0, 5, 6)),
    _weight_version("/weight_version", (0, 5, 8)),
    Legacy(
        name="/clear_hicache_storage_backend",
        kind="route",
        replacement="/hicache/storage-backend/clear",
        deprecated_in=(0, 5, 9),
        removed_in=(0, 5, 21),
        migration="Call POST /hicache/storage-backend/clear instead.",
    ),
    _renamed(
        "/get_remote_instance_transfer_engine_info", "/remote_instance_transfer_engine_info", (0, 5, 10)
    ),
    Legacy(
        name="/generate_from_file",
        kind="route",
        replacement=None,
        deprecated_in=None,
        removed_in=(0, 5, 8),
        migration="SGLang names no replacement. The route passed the uploaded JSON to a generation as "
        "input_embeds, with temperature 0 and max_new_tokens 512. Send those to POST /generate.",
    ),
    Legacy(
        name="aggregate",
        kind="field",
        replacement="loads",
        deprecated_in=None,
        removed_in=(0, 5, 13),
        migration="The reply of /v1/loads no longer has aggregate or dp_rank_count. Compute them from its "
        "loads list, which can be empty. The averages were unweighted means over ranks, and 0 with no ranks.",
        fields=(
            ("total_running_reqs", "sum(loads[i].num_running_reqs)"),
            ("total_waiting_reqs", "sum(loads[i].num_waiting_reqs)"),
            ("total_reqs", "sum(loads[i].num_running_reqs + loads[i].num_waiting_reqs)"),
            ("total_used_tokens", "sum(loads[i].num_used_tokens)"),
            ("total_tokens", "sum(loads[i].num_total_tokens)"),
            ("avg_token_usage", "mean(loads[i].token_usage)"),
            ("avg_throughput", "mean(loads[i].gen_throughput)"),
            ("avg_utilization", "mean(loads[i].utilization)"),
        ),
    ),
    _load_in_meta_info("num_running_reqs"),
    _load_in_meta_info("num_waiting_reqs"),
    Legacy(
        name="WatchLoadUpdateReq",
        kind="import",
        replacement=None,
        deprecated_in=None,
        removed_in=(0, 5, 14),
        migration="Remove the import and stop sending the message: from 0.5.13 each scheduler publishes "
        "its own load. If the importer is smg-grpc-servicer 0.5.3 to 0.5.6, upgrade it to 0.6.0 or later.",
    ),
    _load_message("Input"),
    _load_message("Output"),
)

ROUTES: dict[str, Legacy] = {legacy.name: legacy for legacy in LEGACY if legacy.kind == "route"}

BRIDGED = {LOADS_WITH_AGGREGATE: next(legacy for legacy in LEGACY if legacy.name == "aggregate")}
