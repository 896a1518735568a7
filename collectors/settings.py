"""What to collect, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

from sglscope.collectors import limits
from sglscope.collectors.errors import InputError
from sglscope.collectors.protocol.deprecations import ROUTES, Legacy
from sglscope.collectors.targets import Target
from sglscope.collectors.thresholds import Thresholds


@dataclass(frozen=True)
class Settings:
    targets: tuple[Target, ...] = ()
    file_sd: tuple[Path, ...] = ()
    template: Target | None = None  # the options of the targets in those files; its name and URL are unused
    shard: tuple[int, int] | None = None  # this process's number, from 0, and how many there are
    discovery_interval_s: float = 5.0

    interval_s: float = 1.0
    timeout_s: float = 3.0
    metrics_interval_s: float = 10.0
    retention_s: float = 3600
    minute_retention_s: float = 86_400
    kv_memory_bytes: int = limits.KV_MEMORY_BYTES
    simulated: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)

    routes: Mapping[str, Legacy] = field(default_factory=lambda: ROUTES)
    caller_names: Mapping[str, str] = field(default_factory=dict)  # by address or CIDR range
    log_zone: tzinfo | None = None  # of log lines that name none; None is this machine's
    trusted_proxies: tuple[str, ...] = ()

    record: Path | None = None
    record_max_bytes: int = 2 << 30
    record_max_age_s: float = 7 * 86_400

    def __post_init__(self) -> None:
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            raise InputError("{}/{} is not a shard. Write I/N, with I from 0 to N-1.".format(*self.shard))
