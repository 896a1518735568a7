"""The one seam: views, rules and notebooks read a History, and never know where its data came from."""

from collections.abc import Sequence
from math import inf
from typing import Protocol, TypeVar

from msgspec import Struct

from sglscope.collectors.series.catalog import Group
from sglscope.collectors.series.records import Event, Row, TargetInfo
from sglscope.collectors.series.samples import Sample, Series
from sglscope.collectors.thresholds import DEFAULTS

LONGEST_SCRAPE_INTERVAL_S = 60.0

RowT = TypeVar("RowT", bound=Row)


class Origin(Struct, frozen=True):
    """Where the data comes from."""

    interval_s: float = 1.0
    live: bool = True
    simulated: bool = False
    title: str | None = None  # a file's name
    note: str | None = None
    silent_s: float = DEFAULTS.silent_s  # from this age of its heartbeat on, a rank's figures are stale
    starting_s: float = DEFAULTS.starting_s  # up to this age, one that has done no work yet is starting
    problems: tuple[str, ...] = ()  # of sglscope's own, such as a full disk


class History(Protocol):
    """Read-only data over time. Times are Unix seconds; a range includes its start and not its end.

    Each series only grows at its end, so the last time that a reader saw is its cursor for what is new.
    """

    @property
    def origin(self) -> Origin: ...

    def now(self) -> float:
        """The clock for live data; the end of the data otherwise."""

    def start(self) -> float:
        """When the oldest data is from."""

    def targets(self) -> list[TargetInfo]: ...

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        """The last sample up to `at`, unless it is too old to stand for that time."""

    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        """Raw samples of metrics that share a group."""

    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        """Finished minutes of charted metrics, in columns such as `token_usage_max`."""

    def raw_start(self, target: str, group: Group) -> float:
        """When the oldest raw sample is from; infinity if there is none."""

    def events(self, start: float = -inf, end: float = inf) -> list[Event]: ...

    def table(self, row_type: type[RowT], target: str | None = None) -> list[RowT]: ...


def validity_s(history: History, group: Group) -> float:
    """How long a sample stands for. Collectors mark the gaps they know of; this covers the rest."""
    shortest = LONGEST_SCRAPE_INTERVAL_S + 15 if group.needs == "--enable-metrics" else 15.0
    return max(shortest, 2.5 * max(group.period_s or 0, history.origin.interval_s))
