"""Knows how SGLang names the series of `/metrics`, and what their names and labels say about them."""

import re
from collections.abc import Collection, Mapping, Sequence

from sglscope.model.catalog import Unit
from sglscope.model.families import Family, Labels

METRICS_ROUTE = "/metrics"
PREFIXES = ("sglang:", "sglang_")  # Some collectors replace the colon with an underscore.
# Every release has this series, and no router does.
SERVER_MARKERS = tuple(f"{prefix}num_running_reqs" for prefix in PREFIXES)
RANK_LABEL, PATH_LABEL = "dp_rank", "endpoint"
# A router's /engine_metrics has the series of all its workers, which this label tells apart.
WORKER_LABEL = "worker_addr"
# SGLang chooses the values of these labels. Operators and clients choose those of all others.
FIXED_LABELS = frozenset(
    {"dp_rank", "le", "gt", "mode", "stage", "phase", "kind", "category", "component", "priority", "method"}
    | {"status_code", "engine_type", "is_streaming", "cache_type", "cache_source", "rank_state", "quantile"}
)

_PRIORITY_LABEL = "priority"
_PREFIX = "sglang[:_]"
_SHARE = re.compile(r"(usage|utilization|_rate|_ratio|occupancy)$")
_MEAN = re.compile(r"(_length|_ms|_seconds|_gb_s|_celsius|_hertz|_TEMP|_CLOCK|_UTIL|_ACTIVE)$")


def without_prefix(name: str) -> str:
    return name[len(PREFIXES[0]) :] if name.startswith(PREFIXES) else name


def spellings(bare_name: str) -> list[str]:
    """The full names that a user may mean by this one, the likeliest first."""
    return [f"{prefix}{bare_name}{end}" for end in ("", "_total") for prefix in (*PREFIXES, "")]


def name_pattern(bare_names: Collection[str] = (".+",)) -> str:
    """A regular expression for these series under either prefix. By default it matches all of SGLang's."""
    return f"{_PREFIX}({'|'.join(bare_names)})"


def unit_of(family: Family) -> Unit:
    """The unit in which a family is shown. SGLang declares none, so the name has to tell."""
    if family.kind == "counter":
        return "/s"
    if _is_share(family):
        return "ratio"
    return "s" if family.name.endswith("_seconds") else "ms" if family.name.endswith("_ms") else "number"


def adds_up(family: Family) -> bool:
    """Whether several series of a family are combined by their sum, and not by their mean."""
    return family.kind != "gauge" or not (_is_share(family) or _MEAN.search(family.name))


def is_first_stage(labels: Mapping[str, str]) -> bool:
    """Under pipeline parallelism, the later stages export only copies of the first stage's series."""
    return labels.get("pp_rank", "0") == "0"


def with_rank(labels: Labels) -> dict[str, str]:
    """A server without data parallelism names no rank, and counts as rank 0."""
    return {RANK_LABEL: "0", **dict(labels)}


def without_double_counts(keys: tuple[Labels, ...], split_by: Sequence[str]) -> tuple[Labels, ...]:
    """With priority scheduling, a gauge has a series for each priority and one more for their total."""
    totals = tuple(key for key in keys if (_PRIORITY_LABEL, "") in key)
    if len(totals) in (0, len(keys)):
        return keys
    return tuple(key for key in keys if key not in totals) if _PRIORITY_LABEL in split_by else totals


def _is_share(family: Family) -> bool:
    return family.kind == "gauge" and bool(_SHARE.search(family.name)) and "token_ratio" not in family.name
