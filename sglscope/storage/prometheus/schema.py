"""Names the series and labels under which metrics and records are exported to Prometheus."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sglscope.model.catalog import HISTOGRAMS, Group, Metric
from sglscope.model.records import Caller, CannotTell, KvSharing, KvStream, Row, Service, Visibility
from sglscope.model.samples import Floats

PREFIX = "sglscope_"
PEAK_WINDOW_S = 15.0


# For each of our units: the base unit of Prometheus, and how many of ours make one of those.
_BASE_UNITS = {
    "s": ("seconds", 1.0),
    "ms": ("seconds", 1e3),
    "µs": ("seconds", 1e6),
    "GB": ("bytes", 2.0**-30),
    "GB/s": ("bytes_per_second", 2.0**-30),
    "tokens/s": ("tokens_per_second", 1.0),
    "/s": ("per_second", 1.0),
}
_UNIT_AT_END = re.compile(r"((_tokens)?_per_s|_gb_s|_gb|_ms|_us|_s)$")


@dataclass(frozen=True, slots=True)
class MetricSeries:
    """A metric under Prometheus's conventions: in a base unit, which ends its name, before any `_total`."""

    metric: Metric
    name: str
    peak_name: str | None  # Set if it is charted, and sampled more often than Prometheus scrapes.
    per_base_unit: float

    def to_base_unit(self, values: Floats) -> Floats:
        return values / self.per_base_unit

    def from_base_unit(self, values: Floats) -> Floats:
        if self.per_base_unit == 1:
            return values
        return np.round(values * self.per_base_unit, 0 if self.metric.integer else 9)


def _export(metric: Metric, group: Group) -> MetricSeries:
    name = metric.name.removeprefix("total_").removesuffix("_total")
    unit, per_base_unit = _BASE_UNITS.get(metric.unit, (None, 1.0))
    if unit:
        name = f"{_UNIT_AT_END.sub('', name)}_{unit}"
    if metric.kind == "counter":
        name += "_total"
    has_peak = metric.charted and (group.period_s or 1) <= 1
    return MetricSeries(metric, PREFIX + name, f"{PREFIX}peak_{name}" if has_peak else None, per_base_unit)


@lru_cache(maxsize=256)
def exported(group: Group) -> dict[str, MetricSeries]:
    """The series of each metric. Histograms have none, since SGLang exports those itself."""
    return {} if group is HISTOGRAMS else {metric.name: _export(metric, group) for metric in group.metrics}


Fields = dict[str, Any]

USER_LABEL = "label_"  # The prefix of the labels that the user gave a target.


class Gauge(NamedTuple):
    """The name and the help text of a series."""

    name: str
    help: str


def _gauge(name: str, help: str) -> Gauge:
    return Gauge(PREFIX + name, help)


def _codes(subject: str) -> Gauge:
    return _gauge(f"{subject}_codes_info", "The messages of the series of that name, as codes with values")


@dataclass(frozen=True, eq=False)
class RecordSeries:
    """How a record is exported: its text as labels of an `_info` series, and its numbers as gauges."""

    keys: tuple[str, ...]  # The fields that tell rows apart. Every series has them as labels.
    figures: Mapping[str, Gauge] = field(default_factory=dict)  # By field.
    info: Gauge | None = None  # Its value is always 1.
    words: tuple[str, ...] = ()  # The other fields that `info` has as labels.
    codes: Gauge | None = None  # Always 1. Its label `codes` has the messages among the labels as data.

    @property
    def names(self) -> list[str]:
        return [gauge.name for gauge in (self.info, *self.figures.values(), self.codes) if gauge]


COLLECTOR = RecordSeries(
    ("simulated",),
    {"now": _gauge("collector_timestamp_seconds", "The collector's clock at this scrape")},
)
GROUPS = RecordSeries(
    ("declaration",), info=_gauge("group_info", "Declares a group of metrics that is not built in")
)
PROBLEMS = RecordSeries(("problem",), info=_gauge("problem_info", "A problem of the collector's own"))

TARGETS = RecordSeries(
    ("target",),
    {
        "last_reply": _gauge("target_last_reply_timestamp_seconds", "When a poll last succeeded"),
        "failed_polls": _gauge("target_failed_polls", "Polls that have failed in a row"),
    },
    _gauge("target_info", "A server, a node, a router or a deployment, with its state and its labels"),
    (
        *("url", "state", "detail", "version", "source", "model", "role", "settings", "dp_ranks"),
        *("info_detail", "metrics_detail", "kv_detail", "flags", "possible_flags"),
        *("kind", "found_by", "deployment"),
    ),
    _codes("target"),
)

ACTIVE_FINDINGS = RecordSeries(
    ("target", "rule", "severity"), info=_gauge("finding_active", "1 while a finding is in force")
)
# The value is the time at which it was last seen, so one query tells when each finding ended.
FINDINGS = RecordSeries(
    (
        "target",
        "rule",
        "since",
        "severity",
        "dp_ranks",
        "message",
        "remedy",
        "category",
        "deployment",
        "side",
    ),
    {"seen": _gauge("finding_seen_timestamp_seconds", "When a finding was last in force")},
)
FINDING_FACTS = RecordSeries(
    ("target", "rule", "since"), {}, _gauge("finding_facts_info", "Evidence that is no number"), ("facts",)
)
FINDING_EVIDENCE = RecordSeries(
    ("target", "rule", "since", "name"), {"number": _gauge("finding_evidence", "A finding's named numbers")}
)
EVENTS = RecordSeries(
    ("target", "kind", "time", "message", "dp_ranks"),
    {"at": _gauge("event_timestamp_seconds", "A note, or a recent restart, gap, recovery or clear")},
    codes=_codes("event"),
)

KV_TIERS = RecordSeries(
    ("target", "dp_rank", "tier"),
    {
        "blocks": _gauge("kv_tier_blocks", "Cached blocks in one tier"),
        "tokens": _gauge("kv_tier_tokens", "Cached tokens in one tier"),
        "stored_per_s": _gauge("kv_tier_stored_tokens_per_second", "Tokens stored in one tier"),
        "evicted_per_s": _gauge("kv_tier_evicted_tokens_per_second", "Tokens evicted from one tier"),
    },
)

TABLES: dict[type[Row], RecordSeries] = {
    Service: RecordSeries(
        ("target", "kind"),
        {
            "window_s": _gauge("service_window_seconds", "The time that the service's counts cover"),
            "requests": _gauge("service_requests", "Requests that ended in that window"),
            "failed": _gauge("service_failed_requests", "Those that did not get their whole answer"),
            "in_flight": _gauge("service_in_flight_requests", "Requests that are open"),
            "ttft_p90_s": _gauge("service_ttft_p90_seconds", "Time to first token, p90 in that window"),
            "first_tokens": _gauge("service_first_tokens", "How many requests that percentile rests on"),
            "output_tokens_per_s": _gauge("service_output_tokens_per_second", "Output in that window"),
            "wait_s": _gauge("service_wait_seconds", "Estimated queue time on the worst rank"),
            "stream_errors": _gauge("service_stream_errors", "Failed requests that had already sent 200"),
            "failed_transfers": _gauge("service_failed_transfers", "Requests whose KV transfer failed"),
            "serving": _gauge("service_serving_replicas", "A deployment's replicas that take requests"),
            "replicas": _gauge("service_replicas", "All of a deployment's replicas"),
        },
        _gauge("service_info", "Whether the users of a server or a deployment are fine"),
        ("state", "detail"),
        _codes("service"),
    ),
    CannotTell: RecordSeries(
        ("target", "rule"),
        {"wait_s": _gauge("cannot_tell_wait_seconds", "How long a rule must watch before it can tell")},
        _gauge("cannot_tell_info", "A rule that lacks its data"),
        ("needs",),
    ),
    KvStream: RecordSeries(
        ("target", "dp_rank"),
        {"capacity_tokens": _gauge("kv_capacity_tokens", "The capacity that the savings multiply")},
        _gauge("kv_stream_info", "How far a rank's KV figures can be trusted"),
        ("state", "detail", "last_error", "restarts"),
        _codes("kv_stream"),
    ),
    KvSharing: RecordSeries(
        ("target",),
        {
            "kv_duplicate_ratio": _gauge("kv_duplicate_ratio", "Share of a server's cache that is copies"),
            "shared_share": _gauge("kv_peer_shared_ratio", "Share of a server's cache that a peer holds too"),
            "peer_duplicate_ratio": _gauge("kv_peer_duplicate_ratio", "Share of copies among all its peers"),
        },
        _gauge("kv_sharing_info", "The peers, in this collector, that a server's cache is compared with"),
        ("accuracy", "duplicate_accuracy", "detail", "peer_ranks", "peer_targets", "is_wasteful"),
        _codes("kv_sharing"),
    ),
    Caller: RecordSeries(
        ("target", "route", "caller", "seen_in", "own"),
        {
            # This is a gauge, because it falls when a log names the caller of calls that were unattributed.
            "calls": _gauge("legacy_calls", "One client's calls of a legacy route"),
            "calls_before": _gauge("legacy_earlier_calls", "Those made before the collector started"),
            "first_seen": _gauge("legacy_first_call_timestamp_seconds", "The first of them"),
            "last_seen": _gauge("legacy_last_call_timestamp_seconds", "The latest of them"),
            "per_minute": _gauge("legacy_caller_calls_per_min", "Their rate"),
            "period_s": _gauge("legacy_call_period_seconds", "Their period, if they are regular"),
        },
        _gauge("legacy_caller_info", "A client of a legacy route, and what it should call instead"),
        ("state", "replacement", "removed_in", "migration", "name", "user_agent", "fallback"),
    ),
    Visibility: RecordSeries(
        ("target",),
        {
            "counted_since": _gauge("legacy_counted_timestamp_seconds", "Since when calls are counted"),
            "logged_since": _gauge("legacy_logged_timestamp_seconds", "Since when callers can be named"),
        },
        _gauge("legacy_sight_info", "Why a server's log shows no callers"),
        ("log_detail",),
        _codes("legacy_sight"),
    ),
}

ALL: tuple[RecordSeries, ...] = (COLLECTOR, PROBLEMS, TARGETS, FINDINGS, EVENTS, KV_TIERS, *TABLES.values())
ALL += (GROUPS, FINDING_FACTS, FINDING_EVIDENCE)
