"""A History as one viewer sees it at one moment: the chosen servers, their ranks and their latest figures."""

from collections import defaultdict
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, starmap
from math import ceil, nextafter

import numpy as np

from sglscope.collectors import limits
from sglscope.collectors.analysis.findings import active_findings, findings_between
from sglscope.collectors.series.catalog import LOADS, Group, names_in
from sglscope.collectors.series.history import History, RowT
from sglscope.collectors.series.records import Event, Finding, Severity, TargetInfo
from sglscope.collectors.series.samples import NO_KEY, Sample, with_keys
from sglscope.dashboard.choice import SHORTEST_WINDOW_S, Choice, Rank


def facets_of(target: TargetInfo) -> dict[str, str]:
    """What servers can be filtered and grouped by."""
    facets = {"model": target.model, "role": target.role, "release": target.version}
    return {
        **target.labels,
        **{name: value for name, value in facets.items() if value},
        "server": target.name,
    }


def opening_choice(history: History) -> Choice:
    """The last 15 minutes of live data, and the whole of a file."""
    if history.origin.live:
        return Choice()
    return Choice(window=max(ceil(history.now() - history.start()), SHORTEST_WINDOW_S))


class Scope:
    def __init__(self, history: History, choice: Choice) -> None:
        self.history, self.choice = history, choice
        self.now = history.now()
        self.at = choice.end  # None means the latest
        self.end = self.now if choice.end is None else choice.end
        self.start = self.end - choice.window
        self._sample = cache(partial(history.latest, at=self.at))
        self._latest: dict[Group, Sample] = {}

    @property
    def moving(self) -> bool:
        return self.history.origin.live and self.at is None

    @cached_property
    def fleet(self) -> list[TargetInfo]:
        return self.history.targets()

    @cached_property
    def targets(self) -> list[TargetInfo]:
        if self.choice.rank:
            return [target for target in self.fleet if target.name == self.choice.rank.target]
        if not self.choice.only:
            return self.fleet
        facet, _, value = self.choice.only.partition(":")
        return [target for target in self.fleet if facets_of(target).get(facet) == value]

    @cached_property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]

    @cached_property
    def ranks_by_target(self) -> dict[str, tuple[int, ...]]:
        if rank := self.choice.rank:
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
    def severities(self) -> dict[Rank, Severity]:
        """The worst finding that names each rank."""
        named = [finding for finding in reversed(self.findings) if finding.severity != "info"]
        return {Rank(found.target, dp_rank): found.severity for found in named for dp_rank in found.dp_ranks}

    @cached_property
    def events(self) -> list[Event]:
        in_window = self.history.events(self.start, nextafter(self.end, np.inf))
        return [event for event in in_window if self.covers(event.target, event.dp_ranks)]

    @cached_property
    def past_findings(self) -> list[Finding]:
        """All that overlap the window, ended or not."""
        in_window = findings_between(self.history, self.start, self.end)
        return [finding for finding in in_window if self.covers(finding.target, finding.dp_ranks)]

    @cached_property
    def _named(self) -> frozenset[str]:
        return frozenset(self.names)

    def covers(self, target: str, dp_ranks: tuple[int, ...]) -> bool:
        """Whether something about these ranks, or with none about the whole target, is in view."""
        rank = self.choice.rank
        return target in self._named and (rank is None or not dp_ranks or rank.dp_rank in dp_ranks)

    def ranks_of(self, target: str) -> tuple[int, ...]:
        if sample := self._sample(target, LOADS):
            return sample.keys
        # It is not there at the end of the window, but may have been earlier in it.
        minutes = self.history.minutes(target, LOADS, ["num_running_reqs_max"], self.start - 60, self.end)
        since = minutes.times[-1] if len(minutes) else self.start
        raw = self.history.series(target, ["num_running_reqs"], since, nextafter(self.end, np.inf))
        return tuple(sorted({*minutes.keys, *raw.keys}))

    def keys_for(self, group: Group) -> dict[str, tuple[int, ...]]:
        return self.ranks_by_target if group.key == "dp_rank" else dict.fromkeys(self.names, NO_KEY)

    def latest(self, group: Group = LOADS) -> Sample:
        """The group's latest values, a column for each of `ranks`, or for each target if it has no key."""
        if group not in self._latest:
            parts = [np.empty((len(names_in(group)), 0))]
            for name, keys in self.keys_for(group).items():
                sample = self._sample(name, group) or Sample.unknown(group, self.end, keys)
                parts.append(with_keys(sample, keys))
            self._latest[group] = Sample(group, self.end, (), np.concatenate(parts, axis=1))
        return self._latest[group]

    def knows(self, metric: str, group: Group = LOADS) -> bool:
        return not np.isnan(self.latest(group)[metric]).all()

    def table(self, row_type: type[RowT]) -> list[RowT]:
        if self.targets is self.fleet:
            return self.history.table(row_type)
        return [row for name in self.names for row in self.history.table(row_type, name)]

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
