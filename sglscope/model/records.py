"""Defines the records in a History. Files store them by field name, so new fields need a default."""

from collections.abc import Callable, Hashable
from math import isfinite
from typing import Any, ClassVar, Literal, Self, TypeVar

from msgspec import Struct

from sglscope.model.messages import Message, Text, code_of, message
from sglscope.model.runs import ErrorCount, Failure, LogPlace, Stage

TargetState = Literal["up", "starting", "unreachable", "timeout", "unauthorized", "bad-reply", "departed"]
# exact: every event was seen and every block tracked. sampled: every event was seen, and the figure is scaled
# up from a sample of the blocks. partial: events are missing, whether or not the rest is sampled.
Accuracy = Literal["exact", "sampled", "partial"]
KvState = Literal["exact", "sampled", "partial", "not-connected", "off"]
Setting = str | int | float | bool | None
ServiceState = Literal["ok", "degraded", "failing", "idle", "paused", "starting", "unknown"]
# Several servers have the first of these states that any of them has.
WORST_FIRST: tuple[ServiceState, ...] = ("failing", "degraded", "unknown", "ok", "idle", "paused", "starting")
# A node is one that follows the first node of its server, and takes no requests itself.
TargetKind = Literal["server", "node", "router", "deployment"]
Routed = Literal["routed", "draining", "unhealthy", "breaker-open"]  # What a router does with a worker.
# cleared: the trouble went away. replaced: another finding took over. restarted: so did a new process.
# unseen: the server could no longer be judged.
Ending = Literal["cleared", "replaced", "restarted", "unseen"]
Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
HARMED_STATES: dict[Severity, ServiceState] = {"critical": "failing", "warning": "degraded"}
# outage: a server or a rank has stopped. harm: users are served badly. risk: something is wrong that does
# not reach users yet. deprecation: a client uses something that an upgrade removes.
Category = Literal["outage", "harm", "risk", "deprecation"]

# The values of `TargetInfo.source` other than a load route.
LOG_SOURCE, METRICS_SOURCE = INDIRECT_SOURCES = ("log", "/metrics")

WHOLE_FLEET = ""  # The target of a note that is about no one server.
OVERFLOW = "other addresses"  # The caller that stands for those past the limit.

# Below this share of a cache, the copies are about what a few common system prompts explain.
WASTEFUL_COPIES = 0.2
EVICTION_AGE_EDGES_S = (1, 3, 10, 30, 60, 180, 600, 1800, 3600)


class TargetInfo(Struct, frozen=True):
    """What is known at one time about a server, or about a router, a follower node or a deployment."""

    TRACKED_FIELDS: ClassVar[tuple[str, ...]] = (
        "state",
        "detail",
        "version",
        "source",
        "model",
        "role",
        "labels",
    )
    TRACKED_FIELDS += ("settings", "info_detail", "metrics_detail", "kv_detail", "flags", "possible_flags")
    TRACKED_FIELDS += ("kind", "deployment")

    name: str
    url: str
    labels: dict[str, str] = {}
    state: TargetState = "starting"
    detail: Text | None = message("not-polled")
    failed_polls: int = 0  # in a row
    last_reply: float | None = None
    version: str | None = None
    source: str | None = None
    model: str | None = None
    role: str | None = None
    settings: dict[str, Setting] = {}
    aggregate: dict[str, int | float | None] = {}
    info_detail: Text | None = None  # why /server_info is not read, and so on for the next two
    metrics_detail: Text | None = message("not-scraped")
    kv_detail: Text | None = message("no-server-info")
    bad_replies: dict[str, int] = {}  # by what was wrong with them
    flags: str | None = None  # Its launch flags, without any value that could be a secret.
    possible_flags: str | None = None  # Those that it either was given or chose by itself.
    kind: TargetKind = "server"
    found_by: str | None = None  # The `file_sd` file or the job of Prometheus that lists it.
    # A deployment that is one of several behind a router has here the name that this router has here.
    deployment: str | None = None

    @property
    def lacks_metrics(self) -> bool:
        """Whether the server is known to run without --enable-metrics."""
        enabled = self.settings.get("enable_metrics")
        return code_of(self.metrics_detail) == "metrics-off" if enabled is None else not enabled


def changed_settings(before: dict[str, Setting], after: dict[str, Setting]) -> Message | None:
    changes = [
        f"{name} {before[name]} → {value}".replace("None", "unset")
        for name, value in after.items()
        # The pool's size is an outcome, which varies with the memory that was free.
        if before.get(name, value) != value and name != "max_total_num_tokens"
    ]
    return message("settings-changed", changes=", ".join(changes)) if changes else None


class Row(Struct, frozen=True):
    """A row of a named table. A target's rows are replaced as a whole, and earlier ones are remembered."""

    # Every change of these fields is remembered. The other fields are remembered only at intervals.
    TRACKED_FIELDS: ClassVar[tuple[str, ...]] = ("target",)

    target: str


RowT = TypeVar("RowT", bound=Row)


class Finding(Row, frozen=True):
    """Something that a rule found wrong. The table holds those that have not ended; events hold them all.

    `message` and `remedy` are what the rule's `describe` made of the other fields. They are kept so that a
    file can be read without the rule, and are only ever shown.
    """

    TRACKED_FIELDS = ("rule", "since", "severity", "dp_ranks")

    rule: str
    severity: Severity
    dp_ranks: tuple[int, ...]  # Empty if it is about the whole server.
    since: float
    message: str = ""
    remedy: str = ""
    until: float | None = None
    evidence: dict[str, Any] = {}
    impact: str | None = None  # What users got, in words; None if no harm to them was seen.
    ending: Ending | None = None  # Why it ended. The oldest files do not say.
    category: Category = "risk"
    incident: str = ""  # The id that it shares with the other findings of its incident.
    log: LogPlace | None = None  # The line of a log that it rests on.
    headline: str | None = None  # The beginning of `message`, if that is too long to stand for the finding.
    deployment: str = ""  # The one that its target is, or belongs to.
    side: str = ""  # The PD role of its target.
    held_until: float | None = None  # No message is sent before this time, since it may well end by itself.

    @property
    def is_serious(self) -> bool:
        return self.severity != "info"

    @property
    def is_trouble(self) -> bool:
        """Whether it is a warning or worse about how a server runs, which a deprecation is not."""
        return self.is_serious and self.category != "deprecation"

    @property
    def harm_state(self) -> ServiceState | None:
        """The state that it gives its server, if it is about what users get."""
        return HARMED_STATES.get(self.severity) if self.category in ("outage", "harm") else None

    @property
    def is_unfelt(self) -> bool:
        """Whether it is about a lost replica or router that the others of its deployment make up for."""
        is_loss = self.category == "outage" and self.severity == "warning" and not self.dp_ranks
        return is_loss and bool(self.deployment) and not self.impact

    @property
    def identity(self) -> tuple[str, str, float]:
        """What stays the same for as long as the finding lasts."""
        return self.target, self.rule, self.since

    def __hash__(self) -> int:
        return hash(self.identity)


# Gives a finding with its words made anew from its evidence, or None if no rule here can do that.
Describe = Callable[[Finding], Finding | None]


class Silence(Struct, frozen=True):
    """A time in which no message is sent about a rule, a server, or that rule on that server."""

    id: str
    since: float
    until: float
    reason: str
    target: str | None = None
    rule: str | None = None
    configured: bool = False  # Whether it comes from the config, and so is back after a restart.

    def holds(self, at: float) -> bool:
        return self.since <= at < self.until

    def overlaps(self, other: "Silence") -> bool:
        """Whether some finding would be covered by both."""
        pairs = ((self.target, other.target), (self.rule, other.rule))
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def covers(self, finding: Finding, at: float) -> bool:
        is_about = self.target in (None, finding.target, finding.deployment)
        return self.holds(at) and is_about and self.rule in (None, finding.rule)


class Event(Struct, frozen=True):
    """Something that happened to a target at one time, or a user's note."""

    time: float
    target: str
    kind: str  # docs/formats.md lists the kinds.
    message: Text
    dp_ranks: tuple[int, ...] = ()
    finding: Finding | None = None

    @property
    def identity(self) -> Hashable:
        """What is the same for an event in memory and for its copy in a file."""
        finding = self.finding and self.finding.identity
        return round(self.time, 6), self.target, self.kind, self.message, self.dp_ranks, finding

    @classmethod
    def about(cls, finding: Finding, time: float) -> Self:
        """The onset of a finding or a change in it; or its end, if it has one."""
        kind, prefix = ("finding", "") if finding.until is None else ("finding-end", "Ended: ")
        return cls(time, finding.target, kind, prefix + finding.message, finding.dp_ranks, finding)


class Service(Row, frozen=True):
    """What the users of a server or a deployment get. The counts are of the last `window_s` seconds."""

    TRACKED_FIELDS = ("state", "detail", "serving", "replicas")

    state: ServiceState = "unknown"
    detail: Text | None = None  # What the state cannot take into account, or why it is unknown.
    window_s: int | None = None
    requests: int | None = None
    failed: int | None = None
    in_flight: int | None = None
    ttft_p90_s: float | None = None
    first_tokens: int | None = None  # How many requests that percentile rests on.
    output_tokens_per_s: float | None = None
    wait_s: float | None = None  # How long the first in the worst queue has waited, by estimate.
    stream_errors: int | None = None  # Those of the failed that a router takes for answered.
    failed_transfers: int | None = None
    serving: int | None = None  # Of a deployment's replicas, those that take requests.
    replicas: int | None = None

    @classmethod
    def of(cls, target: str, state: ServiceState, detail: Text | None, figures: dict[str, float]) -> Self:
        """A figure that is NaN is unknown."""
        rounded = {
            name: round(value, 3) if name.endswith("_s") and name != "window_s" else round(value)
            for name, value in figures.items()
            if isfinite(value)
        }
        return cls(target, state, detail, **rounded)  # type: ignore[arg-type]


class Routing(Row, frozen=True):
    """What a router does with its workers."""

    TRACKED_FIELDS = ("workers", "pools", "is_ready")

    workers: dict[str, Routed] = {}  # By URL.
    pools: dict[str, int] = {}  # How many it lists of each PD role. Unified workers have the empty role.
    is_ready: bool | None = None


class CannotTell(Row, frozen=True):
    """A rule that lacks an input. `wait_s` is set if all that it needs is to have watched for that long."""

    TRACKED_FIELDS = ("rule", "needs")

    rule: str
    needs: str
    wait_s: float | None = None


class Tier(Struct, frozen=True):
    """What one tier of a rank's cache holds, and how fast that changes."""

    blocks: int
    tokens: int
    stored_per_s: int | None = None  # tokens
    evicted_per_s: int | None = None


class KvStream(Row, frozen=True):
    """What one rank's KV events add up to. `state` marks all of the rank's KV figures; `detail` says why."""

    TRACKED_FIELDS = ("dp_rank", "state", "detail")

    dp_rank: int
    state: KvState
    detail: Text | None = None
    tiers: dict[str, Tier] = {}
    clears: int = 0
    lost_batches: int = 0
    decode_errors: int = 0
    last_error: str | None = None
    restarts: int = 0
    sampled_one_in: int = 1
    capacity_tokens: int | None = None  # what the savings multiply: the pool, or a larger tier behind it
    # Tokens evicted since watching began, by time since their store: up to each of EVICTION_AGE_EDGES_S,
    # and then older. Empty before the first eviction.
    eviction_ages: tuple[int, ...] = ()


class KvSharing(Row, frozen=True):
    """How much of a target's GPU cache is held twice. Its peers are all ranks of the same model and role.

    A ratio is None where there is nothing to compare, and `detail` then says why.
    """

    TRACKED_FIELDS = ("accuracy", "detail", "is_wasteful")

    accuracy: Accuracy | None = None  # of the figures that take in the peers
    detail: Text | None = None
    kv_duplicate_ratio: float | None = None  # 1 - distinct hashes / the sum of each rank's, in this target
    duplicate_accuracy: Accuracy | None = None  # of that ratio
    shared_share: float | None = None  # of this target's tokens, those that any other peer also holds
    peer_duplicate_ratio: float | None = None  # as kv_duplicate_ratio, over all the peers
    peer_ranks: int = 0  # this target's included
    peer_targets: int = 0
    is_wasteful: bool | None = None  # Whether routing has lately made many copies. Older files do not say.


class KvOverlap(Row, frozen=True):
    """One cell of the rank × rank map, which covers the first 32 peers of a model and has no diagonal."""

    dp_rank: int
    other_target: str
    other_dp_rank: int
    share: float  # of this rank's GPU tokens, those that the other also holds
    accuracy: Accuracy


class Caller(Row, frozen=True):
    """One client's calls of one legacy route."""

    TRACKED_FIELDS = ("route", "caller", "state")

    route: str
    caller: str | None  # None for calls that a counter or a warning shows and no access line explains
    calls: int
    state: Literal["deprecated", "broken"]
    replacement: str | None = None
    removed_in: str | None = None
    migration: str = ""
    seen_in: Literal["log", "counter", "bridge", "warning"] = "log"
    own: bool = False  # sglscope's
    name: str | None = None  # what the config calls the address
    user_agent: str | None = None
    calls_before: int = 0  # those of `calls` that were made before we started
    first_seen: float | None = None
    last_seen: float | None = None
    per_minute: float | None = None
    period_s: float | None = None  # if the calls are regular
    fallback: bool = False  # Whether each call followed a 404 from the replacement.


class Visibility(Row, frozen=True):
    """Since when a target's legacy calls can be seen. Without that, "no callers" means nothing."""

    TRACKED_FIELDS = ("counted_since", "logged_since", "log_detail")

    counted_since: float | None = None
    logged_since: float | None = None
    log_detail: Text | None = None  # why a log that was given shows nothing


class Run(Row, frozen=True):
    """What a server's log shows of its latest launch."""

    TRACKED_FIELDS = ("stage", "is_stopped", "failure", "no_output", "compiling", "breaks")

    stage: Stage | None = None  # None if the log does not show it.
    began: dict[str, float] = {}  # When each stage began.
    updated: float | None = None  # About when it last made progress, or last logged its failure.
    is_stopped: bool = False
    failure: Failure | None = None
    stall: Failure | None = None  # A sign that it hangs, with no batch after it.
    no_output: Failure | None = None  # A sign that its detokenizer hangs.
    compiling: Failure | None = None  # The first line about compiling kernels, with no batch after it.
    compiled: float | None = None  # The time of the last such line.
    # When the logs of earlier launches with the same settings broke off, and the launch after the last.
    breaks: tuple[float, ...] = ()
    last_break: LogPlace | None = None
    errors: tuple[ErrorCount, ...] = ()  # The most frequent, over all launches.


TABLES: dict[str, type[Row]] = {
    "findings": Finding,
    "service": Service,
    "cannot_tell": CannotTell,
    "kv_streams": KvStream,
    "kv_sharing": KvSharing,
    "kv_overlap": KvOverlap,
    "callers": Caller,
    "sight": Visibility,
    "runs": Run,
    "routing": Routing,
}
