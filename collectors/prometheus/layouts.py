"""How records lie in Prometheus: their words as labels of an `_info` series, their numbers as gauges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sglscope.collectors.prometheus.names import PREFIX
from sglscope.collectors.series.records import Caller, CannotTell, KvSharing, KvStream, Row, Sight

Fields = dict[str, Any]

USER_LABEL = "label_"  # in front of the names of a target's own labels


class Gauge(NamedTuple):
    name: str
    help: str


def _gauge(name: str, help: str) -> Gauge:
    return Gauge(PREFIX + name, help)


@dataclass(frozen=True, eq=False)
class Layout:
    keys: tuple[str, ...]  # the fields that tell rows apart; every series has them as labels
    figures: Mapping[str, Gauge] = field(default_factory=dict)  # by field
    info: Gauge | None = None  # always 1
    words: tuple[str, ...] = ()  # the further fields that `info` has as labels

    @property
    def names(self) -> list[str]:
        return [gauge.name for gauge in (self.info, *self.figures.values()) if gauge]


COLLECTOR = Layout(
    ("simulated",),
    {"now": _gauge("collector_timestamp_seconds", "The collector's clock at this scrape")},
)
PROBLEMS = Layout(("problem",), info=_gauge("problem_info", "A problem of the collector's own"))

TARGETS = Layout(
    ("target",),
    {
        "last_reply": _gauge("target_last_reply_timestamp_seconds", "When a poll last succeeded"),
        "failed_polls": _gauge("target_failed_polls", "Polls that have failed in a row"),
    },
    _gauge("target_info", "A server, its state and its labels"),
    (
        *("url", "state", "detail", "version", "source", "model", "role", "settings", "dp_ranks"),
        *("info_detail", "metrics_detail", "kv_detail"),
    ),
)

ACTIVE_FINDINGS = Layout(
    ("target", "rule", "severity"), info=_gauge("finding_active", "1 while a finding is in force")
)
# The value moves with the clock, so a single query of the past tells when each finding ended.
FINDINGS = Layout(
    ("target", "rule", "since", "severity", "dp_ranks", "message", "remedy", "wording"),
    {"seen": _gauge("finding_seen_timestamp_seconds", "When a finding was last in force; words as at onset")},
)
FINDING_FIGURES = Layout(
    ("target", "rule", "since", "position"),
    {"figure": _gauge("finding_figure", "The numbers that fill a finding's `wording` now")},
)
EVENTS = Layout(
    ("target", "kind", "time", "message", "dp_ranks"),
    {"at": _gauge("event_timestamp_seconds", "The latest restart, gap, recovery or cache clear, if recent")},
)

KV_TIERS = Layout(
    ("target", "dp_rank", "tier"),
    {
        "blocks": _gauge("kv_tier_blocks", "Cached blocks in one tier"),
        "tokens": _gauge("kv_tier_tokens", "Cached tokens in one tier"),
        "stored_per_s": _gauge("kv_tier_stored_tokens_per_second", "Tokens stored in one tier"),
        "evicted_per_s": _gauge("kv_tier_evicted_tokens_per_second", "Tokens evicted from one tier"),
    },
)

TABLES: dict[type[Row], Layout] = {
    CannotTell: Layout(
        ("target", "rule", "needs"), info=_gauge("cannot_tell_info", "A rule that lacks its data")
    ),
    KvStream: Layout(
        ("target", "dp_rank"),
        {"capacity_tokens": _gauge("kv_capacity_tokens", "The capacity that the savings multiply")},
        _gauge("kv_stream_info", "How far a rank's KV figures can be trusted"),
        ("state", "detail", "last_error", "restarts"),
    ),
    KvSharing: Layout(
        ("target",),
        {
            "kv_duplicate_ratio": _gauge("kv_duplicate_ratio", "Share of a server's cache that is copies"),
            "shared_share": _gauge("kv_peer_shared_ratio", "Share of a server's cache that a peer holds too"),
            "peer_duplicate_ratio": _gauge("kv_peer_duplicate_ratio", "Share of copies among all its peers"),
        },
        _gauge("kv_sharing_info", "The peers, in this collector, that a server's cache is compared with"),
        ("accuracy", "duplicate_accuracy", "detail", "peer_ranks", "peer_targets"),
    ),
    Caller: Layout(
        ("target", "route", "caller", "seen_in", "own"),
        {
            # No counter: it falls when a log names the caller of calls that had none.
            "calls": _gauge("legacy_calls", "One client's calls of a legacy route"),
            "calls_before": _gauge("legacy_earlier_calls", "Those made before the collector started"),
            "first_seen": _gauge("legacy_first_call_timestamp_seconds", "The first of them"),
            "last_seen": _gauge("legacy_last_call_timestamp_seconds", "The latest of them"),
            "per_minute": _gauge("legacy_caller_calls_per_min", "Their rate"),
            "period_s": _gauge("legacy_call_period_seconds", "Their period, if they are regular"),
        },
        _gauge("legacy_caller_info", "A client of a legacy route, and what it should call instead"),
        ("state", "replacement", "removed_in", "migration", "name", "user_agent"),
    ),
    Sight: Layout(
        ("target",),
        {
            "counted_since": _gauge("legacy_counted_timestamp_seconds", "Since when calls are counted"),
            "logged_since": _gauge("legacy_logged_timestamp_seconds", "Since when callers can be named"),
        },
        _gauge("legacy_sight_info", "Why a server's log shows no callers"),
        ("log_detail",),
    ),
}

ALL = (COLLECTOR, PROBLEMS, TARGETS, FINDINGS, FINDING_FIGURES, EVENTS, KV_TIERS, *TABLES.values())
