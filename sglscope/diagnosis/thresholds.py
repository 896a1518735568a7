"""When each rule fires. The `[thresholds]` table of the config sets these by name; see docs/runbook.md."""

from typing import Annotated

from msgspec import Meta, Struct

from sglscope.storage.history import SILENT_S, STARTING_S

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Hold = Annotated[float, Meta(ge=0, le=86_400)]
Share = Annotated[float, Meta(gt=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]


class Thresholds(Struct, frozen=True, forbid_unknown_fields=True):
    clear_s: Hold = 10
    recovered_s: Hold = 3
    steady_share: Share = 0.8
    long_queue_reqs: Count = 3

    failed_polls: Count = 3
    missing_replies: Count = 3
    silent_s: Seconds = SILENT_S
    silent_critical_s: Seconds = 30
    starting_s: Hold = STARTING_S

    pd_stuck_s: Seconds = 30
    no_progress_s: Seconds = 30

    imbalance_s: Seconds = 20
    room_share: Share = 0.8

    kv_exhausted_s: Seconds = 15
    kv_exhausted_share: Share = 0.6
    kv_full_usage: Share = 0.9
    kv_free_reqs: Amount = 2
    retractions: Count = 3
    retractions_s: Seconds = 60

    slots_full_s: Seconds = 20
    slots_full_share: Share = 0.95

    backlog_s: Seconds = 60
    backlog_wait_s: Seconds = 5
    queue_full_s: Seconds = 20
    queue_full_share: Share = 0.95

    leak_s: Seconds = 60
    leak_usage: Share = 0.05

    cold_share: Share = 0.5
    cold_s: Seconds = 20
    cold_baseline_s: Seconds = 900
    cold_min_baseline_s: Seconds = 300
    cold_min_hit_rate: Share = 0.1
    cold_min_tokens_per_s: Amount = 100

    thrash_share: Share = 0.2
    thrash_s: Seconds = 20

    kv_loss_s: Seconds = 120
    legacy_recent_s: Seconds = 600


DEFAULTS = Thresholds()
