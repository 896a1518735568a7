"""Holds the written migrations, for the changes that take more than a renaming."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sglscope.sglang import facts
from sglscope.sglang.releases import Release, format_release

# Only the bridge can tell who wants `aggregate`, and lists those callers under this name.
LOADS_WITH_AGGREGATE = "/v1/loads (aggregate)"


Kind = Literal["route", "field", "import", "module", "flag", "argument", "variable", "metric"]
# Why a use fails. gone: the release lacks it. refused: the release stops with an error. ignored: nothing
# reads it. ambiguous: it abbreviates several flags. value: the flag takes other values. newer: only later
# releases have it. unknown: no release has it.
Cause = Literal["gone", "refused", "ignored", "ambiguous", "value", "newer", "unknown"]

_FATES: dict[Cause, str] = {
    "gone": "gone from {}",
    "refused": "refused from {}",
    "ignored": "ignored from {}",
    "ambiguous": "ambiguous from {}",
    "value": "not accepted from {}",
    "newer": "only in later releases",
    "unknown": "in no release that sglscope knows",
}


@dataclass(frozen=True)
class Legacy:
    """Something of SGLang's that its users should stop using."""

    name: str
    kind: Kind
    replacement: str | None
    deprecated_in: Release | None
    """None if it was removed without notice."""
    removed_in: Release | None
    """The first release in which use fails; None while it still works."""
    migration: str
    fields: tuple[tuple[str, str], ...] = ()
    """Each old field, with the expression that gives its value from the replacement."""
    cause: Cause = "gone"

    @property
    def fate(self) -> str:
        return _FATES[self.cause].format(format_release(self.removed_in)) if self.removed_in else "deprecated"

    @property
    def stops_launch(self) -> bool:
        return self.kind == "flag" or self.cause == "refused"

    @property
    def removal(self) -> str | None:
        """The release that removed it, as text. None also where the older releases lack it too."""
        was_there = self.cause not in ("newer", "unknown")
        return format_release(self.removed_in) if self.removed_in and was_there else None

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


_WRITTEN = (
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

FLAG_MIGRATIONS = {
    "--enable-dp-attention": "Replace --dp-size N --enable-dp-attention with --attn-dp-size N. "
    "Do not keep --dp-size: it now counts whole replicas, each of which needs its own GPUs.",
    "--monokernel-backend": "Use --enable-amd-monokernel for amd, and --enable-nvidia-megakernel for msa.",
    "--grpc-mode": "It now needs --encoder-only. To serve generation over gRPC, use --grpc-port.",
}
# These launches pass the parser, and stop in a later check: the flag, the one that it needs, and from when.
NEEDED_BESIDE: dict[str, tuple[str, Release]] = {"--grpc-mode": ("--encoder-only", (1, 0, 1))}


def _other_routes() -> Iterator[Legacy]:
    """The retired routes that have no written migration."""
    for name, changes in facts.timelines("routes").items():
        *_, (since, last) = changes.items()
        if last.state != "ok" and all(name != legacy.name for legacy in _WRITTEN):
            warned = next(
                (release for release, found in changes.items() if found.state == "deprecated"), None
            )
            migration = f"Call {last.use} instead." if last.use else "SGLang names no replacement."
            yield Legacy(name, "route", last.use, warned, None if last.works else since, migration)


LEGACY = (*_WRITTEN, *_other_routes())

ROUTES: dict[str, Legacy] = {legacy.name: legacy for legacy in LEGACY if legacy.kind == "route"}

BRIDGED = {LOADS_WITH_AGGREGATE: next(legacy for legacy in LEGACY if legacy.name == "aggregate")}
