"""Reads the part of a History that a viewer has chosen to look at."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, cached_property, lru_cache
from itertools import chain, starmap
from math import inf, nextafter

import numpy as np

from sglscope.common import limits, words
from sglscope.dashboard.selection import WORST, Rank, Selection, clipped_window
from sglscope.diagnosis.assessment import Assessment, assess
from sglscope.model.catalog import LOADS, Group
from sglscope.model.deployments import Deployment, covered
from sglscope.model.records import WHOLE_FLEET, Event, Finding, RowT, Severity, TargetInfo
from sglscope.model.requests import Requests
from sglscope.model.samples import NO_KEY, Sample
from sglscope.storage.findings import Moment, active_findings, findings_between, worst_moment
from sglscope.storage.history import MOST_STEPS, History, Steps

_MOST_DEPARTED = 256
_SPECK_STEPS = 24


def facets_of(target: TargetInfo) -> dict[str, str]:
    """What servers can be filtered and grouped by."""
    facets = {"model": target.model, "role": target.role, "release": target.version}
    facets["deployment"] = target.deployment
    return target.labels | {name: value for name, value in facets.items() if value} | {"server": target.name}


class Scope:
    """The part of a History that a Selection picks, as it is at one moment."""

    def __init__(self, history: History, selection: Selection) -> None:
        self.history, self.selection = history, selection
        self.now = history.now()
        self.at = selection.end  # None means the latest
        self.end = self.now if selection.end is None else selection.end
        self.start = self.end - selection.window
        self.zone = selection.zone
        self.dp_rank = selection.rank.dp_rank if selection.rank else None
        self.ranks_of = cache(self._ranks_of)
        self._latest: dict[Group, Sample] = {}

    @property
    def moving(self) -> bool:
        return self.history.origin.live and self.at is None

    @cached_property
    def worst(self) -> Moment | None:
        """The window's worst moment. A live window has none, since finding it at every update is too slow."""
        if self.moving:
            return None
        return worst_moment(self.history, self.start, self.end, self.subjects, self.dp_rank)

    @property
    def was_worse(self) -> bool:
        return self.worst is not None and self.worst.time < self.end

    @cached_property
    def worse(self) -> "Scope | None":
        """This scope cut off at its worst moment, if the viewer is looking at that and not at the end."""
        if self.selection.at != WORST or not self.worst or not self.was_worse:
            return None
        time = self.worst.time
        return Scope(
            self.history, replace(self.selection, end=time, window=clipped_window(time - self.start), at="")
        )

    @cached_property
    def busy_period(self) -> "Scope | None":
        """The unbroken data around the worst moment, if it would be a mere speck in an idle window."""
        if not self.worse:
            return None
        step_s = Steps.covering(self.start, self.end, self.history.origin.interval_s).seconds
        middle = int(self.worse.end // step_s)
        near = Steps(step_s, middle - _SPECK_STEPS, middle + _SPECK_STEPS, self.end)
        running = self.history.fleet_series(("num_running_reqs",), near, self.ranks_by_target).values[0]
        idle = np.flatnonzero(np.isnan(running).all(axis=1))
        before, after = idle[idle < _SPECK_STEPS], idle[idle > _SPECK_STEPS]
        if not (len(before) and len(after)) or after[0] - before[-1] > _SPECK_STEPS:
            return None
        start = max(float(near.edges[before[-1] + 1]), self.start, self.history.start())
        end = min(float(near.edges[after[0]]), self.end)
        # A young live page shows no time before its data anyway.
        if end - start > (self.end - max(self.start, self.history.start())) * _SPECK_STEPS / MOST_STEPS:
            return None
        return Scope(
            self.history, replace(self.selection, end=end, window=clipped_window(end - start), at="")
        )

    @cached_property
    def yesterday(self) -> "Scope | None":
        """The same hours of the day before, if there are data of them."""
        end = (datetime.fromtimestamp(self.end, self.zone) - timedelta(days=1)).timestamp()
        if self.selection.window > 86_400 or end <= self.history.start():
            return None
        return Scope(self.history, replace(self.selection, end=end, at=""))

    @cached_property
    def is_of_minutes(self) -> bool:
        """Whether the raw samples at the window's end have expired, leaving only that minute's summary."""
        return self.at is not None and any(
            not self.history.latest(name, LOADS, self.at) and self.history.minute_at(name, LOADS, self.at)
            for name in self.names
        )

    def lately(self, seconds: float) -> float:
        """The time `seconds` before the end, but within the window, as a snapshot has no earlier data."""
        return max(self.end - seconds, self.start, self.history.start())

    def clock(self, time: float | None) -> str:
        """A time in the viewer's zone, with its date unless that is the date of the window's end."""
        return words.clock(time, self.end, self.zone)

    def clock_and_zone(self, time: float) -> str:
        return f"{self.clock(time)} {words.zone_at(time, self.zone)}"

    @cached_property
    def fleet(self) -> list[TargetInfo]:
        """All servers, but only the latest departed ones, since a month of old pods would crowd the page."""
        fleet = self.history.targets(self.at)
        gone = sorted(
            (each for each in fleet if each.state == "departed"), key=lambda each: each.last_reply or 0
        )
        too_old = {each.name for each in gone[:-_MOST_DEPARTED]}
        return [each for each in fleet if each.name not in too_old] if too_old else fleet

    @cached_property
    def targets(self) -> list[TargetInfo]:
        if self.selection.rank:
            return [target for target in self.fleet if target.name == self.selection.rank.target]
        if not self.selection.only:
            return self.fleet
        facet, _, value = self.selection.only.partition(":")
        return [target for target in self.fleet if facets_of(target).get(facet) == value]

    @cached_property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]

    @cached_property
    def deployments(self) -> list[Deployment]:
        """Those that are in view as a whole."""
        return [] if self.selection.rank else covered(self.history.deployments(self.at), self.names)

    @cached_property
    def subjects(self) -> list[str]:
        """The servers in view, and the deployments and routers above them."""
        return list(
            dict.fromkeys([*self.names, *(name for each in self.deployments for name in each.subjects)])
        )

    @cached_property
    def ranks_by_target(self) -> dict[str, tuple[int, ...]]:
        if rank := self.selection.rank:
            return {name: (rank.dp_rank,) for name in self.names if rank.dp_rank in self.ranks_of(name)}
        return {name: ranks for name in self.names if (ranks := self.ranks_of(name))}

    @cached_property
    def ranks(self) -> list[Rank]:
        return list(chain.from_iterable(starmap(_named_ranks, self.ranks_by_target.items())))

    @cached_property
    def findings(self) -> list[Finding]:
        active = active_findings(self.history, self.at)
        return [finding for finding in active if self.covers(finding.target, finding.dp_ranks)]

    @cached_property
    def assessment(self) -> Assessment:
        return assess(self.history, self.at, self.targets, self.findings, self.deployments)

    @cached_property
    def severities(self) -> dict[Rank, Severity]:
        """The worst finding that names each rank."""
        named = [finding for finding in reversed(self.findings) if finding.is_serious]
        return {Rank(found.target, dp_rank): found.severity for found in named for dp_rank in found.dp_ranks}

    @cached_property
    def events(self) -> list[Event]:
        in_window = self.history.events(self.start, nextafter(self.end, np.inf))
        return [
            event
            for event in in_window
            if event.target == WHOLE_FLEET or self.covers(event.target, event.dp_ranks)
        ]

    @cached_property
    def past_findings(self) -> list[Finding]:
        """All that overlap the window, ended or not, as they were known at its end."""
        in_window = findings_between(self.history, self.start, self.end, known_at=self.at or inf)
        return [finding for finding in in_window if self.covers(finding.target, finding.dp_ranks)]

    @cached_property
    def requests(self) -> Requests:
        """Those of the chosen servers or rank, before the Requests tab narrows them."""
        found = self.history.requests(self.start, nextafter(self.end, np.inf))
        if rank := self.selection.rank:
            found = found.where(found["dp_rank"] == rank.dp_rank)
        return found if self.targets is self.fleet else found.of_targets(self.names)

    def _ranks_of(self, name: str) -> tuple[int, ...]:
        end = min(self.end, self._left.get(name, inf))
        return self.history.keys(name, LOADS, self.start, end) if end >= self.start else ()

    @cached_property
    def _left(self) -> dict[str, float]:
        """A time just after each departed server's last reply."""
        return {
            each.name: each.last_reply + 1
            for each in self.fleet
            if each.state == "departed" and each.last_reply
        }

    @cached_property
    def _named(self) -> frozenset[str]:
        return frozenset(self.subjects)

    def covers(self, target: str, dp_ranks: tuple[int, ...]) -> bool:
        """Whether any of these ranks is in view. With no ranks given, whether the target is."""
        rank = self.selection.rank
        return target in self._named and (rank is None or not dp_ranks or rank.dp_rank in dp_ranks)

    def keys_for(self, group: Group) -> dict[str, tuple[int, ...]]:
        return self.ranks_by_target if group.key == "dp_rank" else dict.fromkeys(self.names, NO_KEY)

    def latest(self, group: Group = LOADS) -> Sample:
        """The group's latest values, a column for each of `ranks`, or for each target if it has no key."""
        if group not in self._latest:
            self._latest[group] = self.history.fleet_sample(group, self.at, self.keys_for(group))
        return self._latest[group]

    def knows(self, metric: str, group: Group = LOADS) -> bool:
        return not np.isnan(self.latest(group)[metric]).all()

    def table(self, row_type: type[RowT], target: str | None = None) -> list[RowT]:
        """The rows of the chosen servers, or of one of them, as they stood at the end of the window."""
        if target or self.targets is self.fleet:
            return self.history.table(row_type, target, self.at)
        return [row for name in self.subjects for row in self.history.table(row_type, name, self.at)]

    def grouped(self, facet: str) -> dict[str, list[TargetInfo]]:
        groups = defaultdict(list)
        for target in self.targets:
            groups[facets_of(target).get(facet, "")].append(target)
        return dict(sorted(groups.items()))

    def label(self, rank: Rank) -> str:
        return f"rank {rank.dp_rank}" if len(self.fleet) == 1 else f"{rank.target} · {rank.dp_rank}"


@lru_cache(maxsize=limits.TARGETS)
def _named_ranks(target: str, dp_ranks: tuple[int, ...]) -> tuple[Rank, ...]:
    return tuple(Rank(target, dp_rank) for dp_rank in dp_ranks)
