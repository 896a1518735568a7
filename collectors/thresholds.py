"""When each rule fires. The `[thresholds]` table of the config sets these by name."""

from msgspec import Struct


class Thresholds(Struct, frozen=True, forbid_unknown_fields=True):
    failed_polls: int = 3
    silent_s: float = 10
