"""Holds what a viewer has chosen to look at, and reads that part of a History."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, tzinfo
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, starmap
from math import ceil, nextafter
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlencode

import numpy as np

from sglscope.common import limits, words
from sglscope.common.times import LATEST_TIME, Range, Span, parse_zone
from sglscope.model.catalog import LOADS, Group
from sglscope.model.records import WHOLE_FLEET, Event, Finding, RowT, Severity, TargetInfo
from sglscope.model.samples import NO_KEY, Sample
from sglscope.storage.findings import Moment, active_findings, findings_between, worst_moment
from sglscope.storage.history import History

SHORTEST_WINDOW_S = 5
_LONGEST_WINDOW_S = 400 * 86_400
WORST = "worst"


class Rank(NamedTuple):
    """One data-parallel rank of one server."""

    target: str
    dp_rank: int

    def __str__(self) -> str:
        return f"{self.target}/{self.dp_rank}"


@dataclass(frozen=True)
class Selection:
    """A viewer's choices, which the page's URL holds."""

    tab: str = "overview"
    window: float = 900
    end: float | None = None  # set while paused
    only: str = ""  # A filter such as "server:gpu-a"; see `facets_of`.
    rank: Rank | None = None
    group: str = ""  # the facet by which servers are grouped
    heat: str = "token_usage"
    upgrade_to: str = ""
    all_rows: bool = False
    tz: str = ""  # The zone in which times are typed and shown. Empty is UTC.
    at: str = ""  # WORST if the Overview tells of the window's worst moment, and not of its end.
    moved: bool = False  # Whether the window is compared with the time before it.

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self.tz) if self.tz else UTC

    def in_zone(self, zone: tzinfo) -> Self:
        return replace(self, tz=_zone_name(zone))

    @property
    def query(self) -> str:
        return self.query_beside(Selection())

    def query_beside(self, opening: "Selection") -> str:
        """The query that gives this selection on a page that would otherwise open with `opening`."""
        usual = Selection()
        chosen = {
            name: value
            for name in asdict(usual)
            if (value := getattr(self, name)) != getattr(usual, name) or value != getattr(opening, name)
        }
        return urlencode({name: _text(value) for name, value in chosen.items()}, safe=":/")

    def showing(self, asked: Range, history: History) -> Self:
        """A range that reaches the present of live data follows it. Any other shows its worst moment."""
        covered = Span(history.start(), history.now())
        start, end = asked.around(covered) if history.origin.live else asked.within(covered)
        # The picker shows whole seconds, so its idea of the end can be a little early.
        paused_at = None if end > covered.end - 1 else end
        length_s = round((paused_at or covered.end) - start, 3)
        window = _window(ceil(length_s) if start == covered.start else length_s)
        at = "" if history.origin.live and paused_at is None else WORST
        return replace(self, window=window, end=paused_at, at=at, moved=False)

    def chosen(self, query: str, history: History) -> Self:
        """As `changed`, with `from` and `to` as people type them. Those raise InputError if they are bad."""
        selection, given = self.changed(query, history.now()), dict(parse_qsl(query[:4096], True))
        if "from" not in given and "to" not in given:
            return selection
        start, end = (given.get(name, "").strip() or None for name in ("from", "to"))
        return selection.showing(Range(start, end, selection.zone), history)

    def changed(self, query: str, now: float) -> Self:
        """Apply a URL's query. Empty and unreadable values mean the default, so a broken link opens."""
        given = dict(parse_qsl(query[:4096], keep_blank_values=True))
        # A link that names an end means the state at that end, unless it says otherwise.
        changes: dict[str, Any] = {"at": "", "moved": False} if "end" in given else {}
        for name, usual in asdict(Selection()).items():
            if name in given:
                try:
                    changes[name] = _value(name, given[name], now) if given[name] else usual
                except ValueError:
                    changes[name] = usual
        selection = replace(self, **changes)
        try:
            start, end = _time(given["start"], now), selection.end or now
        except (KeyError, ValueError):
            return selection
        return replace(selection, end=max(start, end), window=_window(abs(end - start)))


def _zone_name(zone: tzinfo) -> str:
    return "" if str(zone) == "UTC" else str(zone)


def _text(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, int | float) else str(value)


def _value(name: str, text: str, now: float) -> object:
    match name:
        case "window":
            return _window(words.parse_duration(text))
        case "end":
            return _time(text, now)
        case "rank":
            target, _, dp_rank = text.rpartition("/")
            return Rank(target, int(dp_rank))
        case "all_rows" | "moved":
            return text != "0"
        case "tz":
            return _zone_name(parse_zone(text))
        case "at":
            return WORST if text == WORST else ""
    return text


def _window(seconds: float) -> float:
    return min(max(seconds, SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)


def _time(text: str, now: float) -> float:
    if text == "now":
        return now
    if "T" in text:
        moment = datetime.fromisoformat(text)
        time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    else:
        time = float(text)
    if not 0 < time < LATEST_TIME:
        raise ValueError(text)
    return min(time, now)


def facets_of(target: TargetInfo) -> dict[str, str]:
    """What servers can be filtered and grouped by."""
    facets = {"model": target.model, "role": target.role, "release": target.version}
    return target.labels | {name: value for name, value in facets.items() if value} | {"server": target.name}


def opening_selection(history: History, asked: Range | None = None) -> Selection:
    """The range that was asked for; or else the last 15 minutes of live data, and the whole of a file."""
    asked = Range() if asked is None else asked
    selection = Selection().in_zone(asked.zone)
    return selection.showing(asked, history) if asked or not history.origin.live else selection


class Scope:
    """The part of a History that a Selection picks, as it is at one moment."""

    def __init__(self, history: History, selection: Selection) -> None:
        self.history, self.selection = history, selection
        self.now = history.now()
        self.at = selection.end  # None means the latest
        self.end = self.now if selection.end is None else selection.end
        self.start = self.end - selection.window
        self.zone = selection.zone
        self.ranks_of = cache(partial(history.keys, group=LOADS, start=self.start, end=self.end))
        self._latest: dict[Group, Sample] = {}

    @property
    def moving(self) -> bool:
        return self.history.origin.live and self.at is None

    @cached_property
    def worst(self) -> Moment | None:
        """A window that follows the present has none, since it would cost a search at every update."""
        return None if self.moving else worst_moment(self.history, self.start, self.end, self.names)

    @property
    def was_worse(self) -> bool:
        return self.worst is not None and self.worst.time < self.end

    @cached_property
    def worse(self) -> "Scope | None":
        """The window up to its worst moment, if that is what the viewer looks at and it is not the end."""
        if self.selection.at != WORST or not self.worst or not self.was_worse:
            return None
        time = self.worst.time
        return Scope(
            self.history, replace(self.selection, end=time, window=_window(time - self.start), at="")
        )

    def clock(self, time: float | None) -> str:
        """A time in the viewer's zone, with its date unless that is the date of the window's end."""
        return words.clock(time, self.end, self.zone)

    def clock_and_zone(self, time: float) -> str:
        return f"{self.clock(time)} {words.zone_at(time, self.zone)}"

    @cached_property
    def fleet(self) -> list[TargetInfo]:
        return self.history.targets(self.at)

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
    def severities(self) -> dict[Rank, Severity]:
        """The worst finding that names each rank."""
        named = [finding for finding in reversed(self.findings) if finding.severity != "info"]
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
        """All that overlap the window, ended or not."""
        in_window = findings_between(self.history, self.start, self.end)
        return [finding for finding in in_window if self.covers(finding.target, finding.dp_ranks)]

    @cached_property
    def _named(self) -> frozenset[str]:
        return frozenset(self.names)

    def covers(self, target: str, dp_ranks: tuple[int, ...]) -> bool:
        """Whether something about these ranks, or with none about the whole target, is in view."""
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
        return [row for name in self.names for row in self.history.table(row_type, name, self.at)]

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
