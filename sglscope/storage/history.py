"""Defines the interface through which views, rules and notebooks read data, wherever it is kept."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, floor, inf, nextafter
from typing import TYPE_CHECKING, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from sglscope.model.catalog import LOADS, ROUTER, Catalog, Group
from sglscope.model.deployments import Deployment, deployments_of
from sglscope.model.families import CustomChart
from sglscope.model.records import Event, RowT, Silence, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import Floats, Key, Sample, Series, aggregate, with_keys
from sglscope.storage.detail import KEPT_WHOLE
from sglscope.storage.families import Families

if TYPE_CHECKING:
    from sglscope.storage.memory import Store

LONGEST_SCRAPE_INTERVAL_S = 60.0
SILENT_S, STARTING_S = 10, 1800.0
MOST_STEPS = 480
_FEW_STEPS = 3
_ROUND_STEPS = (0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 180, 300, 600)


FleetKeys = Mapping[str, tuple[Key, ...]]  # The ranks or other keys of each target.


class Origin(Struct, frozen=True):
    """Where the data comes from."""

    interval_s: float = 1.0
    live: bool = True
    simulated: bool = False
    title: str | None = None  # The name of a file.
    note: str | None = None
    silent_s: float = SILENT_S  # A rank's figures are stale once its heartbeat is this old.
    starting_s: float = STARTING_S  # Up to this age, a rank that has done no work counts as starting.
    problems: tuple[str, ...] = ()  # What is wrong with sglscope itself, such as a full disk.
    objectives: tuple[tuple[str, float, float], ...] = ()  # The objectives that the rules judge by.
    charts: tuple[CustomChart, ...] = ()
    rules: tuple[str, ...] = ()  # The ids of the rules that run.
    notifies: bool = False
    silences: tuple[Silence, ...] = ()  # The future and current ones, and those of the last day.
    redacted: bool = False
    rank: int | None = None  # Set if a snapshot holds only this rank of its server.


@dataclass(frozen=True, slots=True)
class Steps:
    """The steps `first` to `last`, counted from 1970 so that every read agrees on their edges."""

    seconds: float
    first: int
    last: int
    until: float = inf  # The last step holds nothing that is later than this.

    @classmethod
    def covering(cls, start: float, end: float, finest_s: float) -> Self:
        wanted = max(finest_s, (end - start) / MOST_STEPS)
        seconds = next((step for step in _ROUND_STEPS if step >= wanted), ceil(wanted / 600) * 600)
        return cls(seconds, floor(start / seconds), floor(end / seconds))

    def __len__(self) -> int:
        return self.last - self.first + 1

    @property
    def edges(self) -> Floats:
        return np.arange(self.first, self.last + 2, dtype=np.float64) * self.seconds


class History(ABC):
    """Read-only data over time. Times are Unix seconds; a range includes its start and not its end.

    Wherever a method takes `at`, it tells how things stood then, and never anything later; None means now.
    """

    @property
    @abstractmethod
    def catalog(self) -> Catalog: ...

    @property
    @abstractmethod
    def origin(self) -> Origin: ...

    @abstractmethod
    def now(self) -> float:
        """The clock for live data; the end of the data otherwise."""

    @abstractmethod
    def start(self) -> float:
        """The time of the oldest data."""

    @abstractmethod
    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None:
        """The last sample up to `at`, unless it is too old to stand for that time."""

    @abstractmethod
    def series(self, target: str, metrics: Sequence[str], start: float = -inf, end: float = inf) -> Series:
        """One target's raw samples of metrics that share a group."""

    @abstractmethod
    def minutes(
        self, target: str, group: Group, columns: Sequence[str], start: float = -inf, end: float = inf
    ) -> Series:
        """Finished minutes of charted metrics, in columns such as `token_usage_max`."""

    @abstractmethod
    def raw_start(self, target: str, group: Group) -> float:
        """The time of the oldest raw sample, or infinity if there is none."""

    @abstractmethod
    def events(self, start: float = -inf, end: float = inf) -> list[Event]: ...

    @abstractmethod
    def table(
        self, row_type: type[RowT], target: str | None = None, at: float | None = None
    ) -> list[RowT]: ...

    @abstractmethod
    def _stored_targets(self, at: float | None) -> list[TargetInfo]: ...

    @property
    def families(self) -> Families:
        """Everything in the targets' `/metrics`."""
        return Families()

    @property
    def store(self) -> "Store | None":
        """The store that takes its notes and silences, or None if it can take none."""
        return None

    @property
    def repeats_scrapes(self) -> bool:
        """Whether a scrape's counts can repeat or be skipped, as when Prometheus scrapes our exporter."""
        return False

    @property
    def thinned_before(self) -> float:
        """Before this time it has raw samples only around incidents, and minutes for the rest."""
        return -inf

    def detail_start(self, target: str, group: Group) -> float:
        """The time after which no raw sample has expired or been thinned out."""
        return max(self.raw_start(target, group), -inf if group in KEPT_WHOLE else self.thinned_before)

    def requests(self, start: float = -inf, end: float = inf) -> Requests:
        """The requests that were received in a range, in order of time. They come only from logs."""
        return Requests.of()

    def note_removals(self, start: float = -inf, end: float = inf) -> list[Event]:
        """The events that remove notes. `events` has neither them nor their notes."""
        return []

    def targets(self, at: float | None = None) -> list[TargetInfo]:
        """The servers."""
        return [info for info in self.subjects(at) if info.kind == "server"]

    def deployments(self, at: float | None = None) -> list[Deployment]:
        """Every server is in one of them. A lone server is a deployment of one."""
        # Reading each server's state from its samples takes long in a large fleet, and changes no grouping.
        return deployments_of(self._stored_targets(None if at is None or at >= self.now() else at))

    def subjects(self, at: float | None = None) -> list[TargetInfo]:
        """All that anything is recorded about: servers, follower nodes, routers and deployments."""
        if at is None or at >= self.now():
            return self._stored_targets(None)
        return [self._state_from_samples(info, at) for info in self._stored_targets(at)]

    def target_at(self, name: str, at: float) -> TargetInfo | None:
        """The same as picking one of `subjects(at)`, but much faster."""
        is_past = at < self.now()
        info = next(
            (each for each in self._stored_targets(at if is_past else None) if each.name == name), None
        )
        return self._state_from_samples(info, at) if info and is_past else info

    def keys(self, target: str, group: Group, start: float, end: float) -> tuple[Key, ...]:
        """A target's ranks or other keys at `end`. If it had none then, its last ones in the range."""
        if sample := self.latest(target, group, end):
            return sample.keys
        for first in dict.fromkeys((max(start, end - 3600), start)):  # A long range is slow to read.
            if len(minutes := self.minutes(target, group, group.minute_names[:1], first - 60, end)):
                break
        raw = self.series(target, group.names[:1], minutes.times[-1] if len(minutes) else start, end)
        return tuple(sorted({*minutes.keys, *raw.keys}))

    def minute_at(self, target: str, group: Group, at: float) -> Sample | None:
        """The means of the minute that holds `at`, if that is from before the raw samples."""
        means, minute = [f"{name}_mean" for name in group.charted], at // 60 * 60
        if not means or at >= self.detail_start(target, group):
            return None
        if not len(found := self.minutes(target, group, means, minute, minute + 1)):
            return None
        sample = Sample.unknown(group, minute, found.keys)
        sample.values[[group.rows[name] for name in group.charted]] = found.values[:, 0]
        return sample

    def fleet_sample(self, group: Group, at: float | None = None, keys: FleetKeys | None = None) -> Sample:
        """The latest values of the whole fleet, or of `keys`, with a column for each (target, key).

        Where only minutes are left of that time, they are the minute's means.
        """
        time = self.now() if at is None else at
        keys = self._fleet_keys(group, time, time) if keys is None else keys
        parts = [np.empty((len(group.names), 0))]
        for name, wanted in keys.items():
            sample = self.latest(name, group, at) or (at and self.minute_at(name, group, at))
            parts.append(with_keys(sample or Sample.unknown(group, time, wanted), wanted))
        return Sample(group, time, _columns(keys), np.concatenate(parts, axis=1))

    def fleet_series(self, metrics: tuple[str, ...], steps: Steps, keys: FleetKeys | None = None) -> Series:
        """Metrics of one group for the whole fleet, or for `keys`, as step × (target, key) arrays.

        Each step holds its peak, so that no spike is lost.
        """
        group, edges = self.catalog.group_of[metrics[0]], steps.edges
        start, end = float(edges[0]), min(float(edges[-1]), nextafter(steps.until, inf))
        keys = self._fleet_keys(group, start, min(end, self.now())) if keys is None else keys
        valid_s = validity_s(self, group)
        period_s = group.period_s or self.origin.interval_s
        is_live_tick = len(steps) <= _FEW_STEPS and steps.seconds < 60
        has_minutes = set(metrics) <= set(group.charted)
        maxima = [f"{name}_max" for name in metrics]
        grid = np.full((len(metrics), len(steps), sum(map(len, keys.values()))), np.nan)
        column = 0
        for target, wanted in keys.items():
            part = grid[:, :, column : column + len(wanted)]
            column += len(wanted)
            if is_live_tick:
                raw = self.series(target, metrics, start - 2 * period_s, end)
                if len(raw) and raw.times[0] < start:  # Then nothing older can matter.
                    fill(part, raw, wanted, edges, valid_s)
                    continue
            raw_from, merge = -inf, False
            if has_minutes and steps.seconds >= 60:
                is_cut = end < edges[-1] and self.detail_start(target, group) <= end // 60 * 60
                minutes = self.minutes(target, group, maxima, start, end // 60 * 60 if is_cut else end)
                fill(part, minutes, wanted, edges, valid_s=0)
                merge = True
                raw_from = minutes.times[-1] + 60 if len(minutes) else -inf
            elif has_minutes and start < (raw_start := self.detail_start(target, group)):
                minutes = self.minutes(target, group, maxima, start - 120, min(end, raw_start))
                # If no whole minute lies before the first raw sample, no raw sample has expired yet.
                if len(minutes) and minutes.times[0] + 60 <= raw_start:
                    expired = int(edges[:-1].searchsorted(raw_start))
                    fill(part[:, :expired], minutes, wanted, edges[: expired + 1], valid_s=60)
            raw = self.series(target, metrics, max(start - valid_s, raw_from), end)
            fill(part, raw, wanted, edges, valid_s, merge)
        return Series(metrics, edges[:-1], _columns(keys), grid)

    def _last_in_series(self, target: str, group: Group, at: float | None) -> Sample | None:
        oldest = (self.now() if at is None else at) - validity_s(self, group)
        series = self.series(target, group.names, oldest, inf if at is None else nextafter(at, inf))
        if not len(series):
            return None
        return Sample(group, float(series.times[-1]), series.keys, series.values[:, -1])

    def _fleet_keys(self, group: Group, start: float, end: float) -> FleetKeys:
        kind = "router" if group is ROUTER else "server"
        names = (info.name for info in self._stored_targets(end) if info.kind == kind)
        return {name: self.keys(name, group, start, end) for name in names}

    def _state_from_samples(self, info: TargetInfo, at: float) -> TargetInfo:
        """A target's record is not stored at every poll, so its state comes from samples and events."""
        info = replace(
            info, aggregate={}, last_reply=None if (info.last_reply or 0) > at else info.last_reply
        )
        if info.state == "departed" or (sample := self.latest(info.name, LOADS, at)) is None:
            return info
        if not np.isnan(sample["num_running_reqs"]).all():
            info = info if info.state == "up" else replace(info, state="up", detail=None, failed_polls=0)
            return replace(info, last_reply=sample.time, aggregate=aggregate(sample))
        earlier = (
            event for event in reversed(self.events(end=nextafter(at, inf))) if event.target == info.name
        )
        last = next((event for event in earlier if event.kind in ("gap", "recovery")), None)
        if last and last.kind == "gap" and not info.failed_polls:
            return replace(info, state="unreachable", detail=last.message, failed_polls=1)
        return info


def validity_s(history: History, group: Group) -> float:
    """How long a sample stays valid if no other follows. This reveals gaps that no collector marked."""
    shortest = LONGEST_SCRAPE_INTERVAL_S + 15 if group.is_scraped else 15.0
    return max(shortest, 2.5 * max(group.period_s or 0, history.origin.interval_s))


def fill(
    part: Floats, series: Series, keys: tuple[Key, ...], edges: Floats, valid_s: float, merge: bool = False
) -> None:
    """Write each step's peak into `part`. With `merge`, a higher value that is already there stays."""
    if not len(series):
        return
    values = with_keys(series, keys)
    places = series.times.searchsorted(edges)
    if len(edges) <= _FEW_STEPS + 1:  # For so few steps, a loop is faster than calls on whole arrays.
        for step, (first, last) in enumerate(pairwise(places.tolist())):
            if first < last:
                peak = values[:, first] if first + 1 == last else np.fmax.reduce(values[:, first:last], 1)
                part[:, step] = np.fmax(part[:, step], peak) if merge else peak
            elif first and edges[step] - series.times[first - 1] < valid_s:
                part[:, step] = values[:, first - 1]
        return
    firsts, lasts = places[:-1], places[1:]
    sampled = firsts < lasts
    if (
        valid_s
        and (held := ~sampled & (firsts > 0) & (edges[:-1] - series.times[firsts - 1] < valid_s)).any()
    ):
        part[:, held] = values[:, firsts[held] - 1]
    if not len(filled := np.flatnonzero(sampled)):
        return
    highest = _peaks(values, firsts[filled], lasts[filled])
    steps = slice(filled[0], filled[-1] + 1) if filled[-1] - filled[0] < len(filled) else filled
    part[:, steps] = np.fmax(part[:, steps], highest) if merge else highest


def _peaks(values: Floats, firsts: NDArray[np.intp], ends: NDArray[np.intp]) -> Floats:
    """The highest of `values[metric, time, key]` in each of these ranges of times."""
    if (most := int((ends - firsts).max())) > len(firsts):
        peaks = [
            np.fmax.reduce(values[:, first:end], axis=1) for first, end in zip(firsts, ends, strict=True)
        ]
        return np.stack(peaks, axis=1)
    # Take the first sample of every step, then the second, and so on. `reduceat` is several times slower.
    values = np.ascontiguousarray(values)  # Otherwise each `take` would make such a copy.
    highest = values.take(firsts, axis=1)
    for later in range(1, most):
        np.fmax(highest, values.take(np.minimum(firsts + later, ends - 1), axis=1), out=highest)
    return highest


def _columns(keys: FleetKeys) -> tuple[tuple[str, Key], ...]:
    return tuple([(target, key) for target, wanted in keys.items() for key in wanted])
