"""Finds the SGLang servers and the routers that a Prometheus scrapes, and reads their scrapes back."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from math import ceil, floor, isfinite
from statistics import median
from typing import TypeVar

import msgspec

from sglscope.common import limits
from sglscope.sglang import router_metrics
from sglscope.sglang.series import (
    PATH_LABEL,
    SERVER_MARKERS,
    WORKER_LABEL,
    is_first_stage,
    name_pattern,
    without_prefix,
)
from sglscope.storage.prometheus.api import Api, PrometheusError
from sglscope.storage.prometheus.follower import USUAL_SCRAPE_S
from sglscope.storage.prometheus.nodes import Nodes, TargetLabels

_MARKERS = (*SERVER_MARKERS, router_metrics.MARKER)
_MARKER = "|".join(_MARKERS)
# Without an `up` series, these labels tell servers apart. The first of them makes the best name.
_IDENTIFYING_LABELS = (WORKER_LABEL, "pod", "instance", "job", "namespace", "cluster")
_SERVERS_PER_QUERY, _NAMING_SERVERS = 32, 4
_MOST_EARLIER_RANKS = 8192
_SERIES_PER_RANK, _POINTS_PER_QUERY = 300, 300_000

T = TypeVar("T")


@dataclass(slots=True)
class ServerScrape:
    """What Prometheus had of one server at one step. `series` has names without their prefix."""

    scraped_at: float | None = None
    up: bool | None = None
    series: list[tuple[str, bytes, float]] = field(default_factory=list)


class ScrapedServers:
    """The SGLang servers in one Prometheus. The user's labels choose servers, and not single series."""

    def __init__(self, api: Api, names: Collection[str]) -> None:
        """`names` are the series to read, without their prefix."""
        self._api, self._names = api, "|".join([name_pattern(names), *router_metrics.SERIES_NAMES])
        self.names: dict[TargetLabels, str] = {}  # A later node has the name of its server.
        self.routers: set[TargetLabels] = set()
        self._nodes = Nodes()
        self._ranks: Counter[TargetLabels] = Counter()
        self._label_names: list[tuple[str, ...]] = []  # The sets of label names in use, longest first.
        self._ports: set[str] = set()  # The values of the targets' `endpoint` label.

    def discover(self, start: float, end: float, look_back_s: float = 0) -> None:
        """Add the servers of this range. One that was down throughout is found by its earlier series."""
        working = self._new_series(start, end)
        if len(instances := {labels.get("instance") for labels in working}) > limits.SCRAPED_SERVERS:
            raise self._too_many(len(instances))
        earlier = self._new_series(start - look_back_s, start)[:_MOST_EARLIER_RANKS] if look_back_s else []
        instances |= {labels.get("instance") for labels in earlier}
        by_instance: dict[str | None, list[TargetLabels]] = defaultdict(list)
        for some in _batched(sorted(filter(None, instances))):
            for up in self._api.label_sets(f"up{{{_any_of('instance', some)}}}", start, end):
                by_instance[up.get("instance")].append(frozenset(up.items() - {("__name__", "up")}))

        def scraped_as(labels: dict[str, str]) -> TargetLabels | None:
            fitting = (target for target in by_instance[labels.get("instance")] if target <= labels.items())
            target = max(fitting, key=len, default=None)
            return target and target | {pair for pair in labels.items() if pair[0] == WORKER_LABEL}

        ranks = Counter(scraped_as(labels) or _guessed_target(labels) for labels in working)
        ranks |= Counter(filter(None, map(scraped_as, earlier)))
        if len(ranks) + len(self.names) > limits.SCRAPED_SERVERS:
            raise self._too_many(len(ranks) + len(self.names))
        self._ranks += ranks
        self.names |= _named(sorted(ranks, key=sorted), set(self.names.values()))
        for labels in (*working, *earlier):
            target = scraped_as(labels) or _guessed_target(labels)
            if labels["__name__"] == router_metrics.MARKER and target in ranks:
                self.routers.add(target)
            elif target in ranks:
                self._nodes.add(target, labels)
        self.names |= {node: self.names[first] for node, first in self._nodes.pair().items()}
        every = {tuple(sorted(name for name, _ in target)) for target in self.names}
        self._label_names = sorted(every, key=len, reverse=True)
        endpoints = {dict(target).get(PATH_LABEL, "/") for target in self.names}
        self._ports = {endpoint for endpoint in endpoints if not endpoint.startswith("/")}

    def forget(self, target: TargetLabels) -> None:
        for each in (target, *self._nodes.forget(target)):
            del self.names[each], self._ranks[each]
        self.routers.discard(target)

    def span(self, start: float, end: float) -> tuple[float, float] | None:
        """The approximate times of the first and the last scrape in this range."""
        step_s, times = ceil((end - start) / 1000), []
        for batch in self._batches():
            query = f"max({_scrape_times(batch)})"
            results = self._api.range(query, floor(start / step_s) * step_s, end, step_s)
            times += [time for result in results for _, time in result.values]
            times += [result.value[1] for result in self._api.instant(query, end)]
        if not (times := [time for time in times if start <= time <= end]):
            return None
        return max(start, min(times) - step_s), min(end, max(times) + step_s)

    def scrape_interval_s(self, at: float) -> float:
        """The longest scrape interval of any server."""
        pauses = [
            median(later[0] - earlier[0] for earlier, later in pairwise(result.values))
            for batch in self._batches()
            for name in ("up", _MARKER)
            for result in self._api.instant(f"{_select(name, batch)}[1h]", at)
            if len(result.values) > 1 and self._target_of(result.metric) is not None
        ]
        return max(1, round(max(pauses, default=USUAL_SCRAPE_S)))

    def read(
        self, first: int, last: int, step_s: float
    ) -> Iterator[tuple[float, dict[TargetLabels, ServerScrape]]]:
        """The time and the readings of each step. Steps count from 1970, and are fetched in batches."""
        count = max(1, _POINTS_PER_QUERY // (_SERIES_PER_RANK * max(1, self._ranks.total())))
        for begin in range(first, last + 1, count):
            steps = range(begin, min(begin + count, last + 1))
            readings: dict[int, dict[TargetLabels, ServerScrape]] = {
                step: defaultdict(ServerScrape) for step in steps
            }
            for batch in self._batches():
                self._fetch(batch, steps, step_s, readings)
            for step, (node, server) in product(steps, self._nodes.first_of.items()):
                readings[step][server].series += readings[step].pop(node, ServerScrape()).series
            yield from ((step * step_s, readings[step]) for step in steps)

    def series_names(self, start: float, end: float) -> set[str]:
        """The names of SGLang's series, as the first few servers have them."""
        servers = [target for target in self.names if target not in self.routers][:_NAMING_SERVERS]
        selectors = [_select(name_pattern(), servers)] if servers else []
        return {each["__name__"] for one in selectors for each in self._api.label_sets(one, start, end)}

    def samples(
        self, name: str, start: float, end: float, step_s: float | None
    ) -> Iterator[tuple[str, bytes, list[tuple[float, float]]]]:
        """Each series of one name, with its server and its labels: at steps, or else as it was scraped."""
        for batch in self._batches():
            selector = _select(name, batch)
            if step_s:
                results = self._api.range(selector, start // step_s * step_s, end, step_s)
            else:
                results = self._api.instant(f"{selector}[{ceil(end - start) + 1}s]", end)
            for result in results:
                if (target := self._target_of(result.metric)) is not None and target in batch:
                    yield self.names[target], _as_exported(result.metric, target), result.values

    def _fetch(
        self,
        batch: Sequence[TargetLabels],
        steps: range,
        step_s: float,
        into: dict[int, dict[TargetLabels, ServerScrape]],
    ) -> None:
        def ask(
            query: str,
        ) -> Iterator[tuple[TargetLabels, dict[str, str], list[tuple[ServerScrape, float]]]]:
            for result in self._api.range(query, steps[0] * step_s, steps[-1] * step_s, step_s):
                if (target := self._target_of(result.metric)) is not None and target in batch:
                    points = ((round(time / step_s), value) for time, value in result.values)
                    known = [
                        (into[at][target], value) for at, value in points if at in into and isfinite(value)
                    ]
                    yield target, result.metric, known

        # A step repeats the latest scrape, so only that scrape's own time makes rates come out right.
        for _, _, points in ask(_scrape_times(batch)):
            for reading, time in points:
                reading.scraped_at = max(time, reading.scraped_at or time)
        for _, _, points in ask(_select("up", batch)):
            for reading, up in points:
                reading.up = up > 0
        for target, labels, points in ask(_select(self._names, batch)):
            name, text = without_prefix(labels.get("__name__", "")), _as_exported(labels, target)
            for reading, value in points:
                reading.series.append((name, text, value))

    def _new_series(self, start: float, end: float) -> list[dict[str, str]]:
        """A node with only later pipeline stages holds nothing but copies, and so is no server."""
        found = self._api.label_sets(self._api.select(*_MARKERS), start, end)
        return [each for each in found if is_first_stage(each) and self._target_of(each) is None]

    def _batches(self) -> list[list[TargetLabels]]:
        return _batched(list(self.names))

    def _target_of(self, labels: Mapping[str, str]) -> TargetLabels | None:
        targets = (frozenset((name, labels.get(name, "")) for name in names) for names in self._label_names)
        if found := next((target for target in targets if target in self.names), None):
            return found
        # With honorLabels, SGLang's own `endpoint` takes the place of the Prometheus Operator's.
        if labels.get(PATH_LABEL, "").startswith("/"):
            return next(
                filter(None, (self._target_of({**labels, PATH_LABEL: each}) for each in self._ports)), None
            )
        return None

    def _too_many(self, count: int) -> PrometheusError:
        return PrometheusError(
            f"Prometheus at {self._api.url} has {count:,} SGLang servers, and at most "
            f"{limits.SCRAPED_SERVERS:,} are read. Choose some by a label, as in --prometheus-label job=NAME."
        )


def _batched(items: list[T]) -> list[list[T]]:
    return [items[first : first + _SERVERS_PER_QUERY] for first in range(0, len(items), _SERVERS_PER_QUERY)]


def _guessed_target(labels: Mapping[str, str]) -> TargetLabels:
    return frozenset((name, labels[name]) for name in _IDENTIFYING_LABELS if name in labels)


def _named(targets: Sequence[TargetLabels], taken: set[str]) -> dict[TargetLabels, str]:
    """Each is named for its pod or its instance. Where that is not enough, the labels that differ follow."""
    alike: dict[str, list[TargetLabels]] = defaultdict(list)
    for target in targets:
        labels = dict(target)
        name = next((labels[name] for name in _IDENTIFYING_LABELS if name in labels), "sglang")
        alike[name[: limits.TEXT_CHARS]].append(target)
    names = {}
    for short, group in alike.items():
        for target in group:
            differing = [value for _, value in sorted(target - frozenset.intersection(*group))]
            name = wanted = "/".join([short, *differing])[: limits.TEXT_CHARS]
            copy = 1
            while name in taken:
                name = f"{wanted}/{(copy := copy + 1)}"
            taken.add(name)
            names[target] = name
    return names


def _select(names: str, batch: Sequence[TargetLabels]) -> str:
    matchers = [f"__name__=~{_quoted(names)}"]
    for label in _IDENTIFYING_LABELS:
        matchers.append(_any_of(label, {dict(target).get(label) for target in batch}))
    return f"{{{','.join(filter(None, matchers))}}}"


def _any_of(label: str, values: Collection[str | None]) -> str:
    """A matcher for these values, or none if a server is not known by this label."""
    if None in values:
        return ""
    escaped = (re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", value or "") for value in values)
    return f"{label}=~{_quoted('|'.join(sorted(escaped)))}"


def _scrape_times(batch: Sequence[TargetLabels]) -> str:
    return f"timestamp({_select('up', batch)}) or timestamp({_select(_MARKER, batch)})"


def _as_exported(labels: Mapping[str, str], target: TargetLabels) -> bytes:
    """The labels as the server wrote them. Prometheus renames one that clashes with a label of the target."""
    original = {name.removeprefix("exported_"): value for name, value in sorted(labels.items() - target)}
    pairs = (f"{name}={_quoted(value)}" for name, value in original.items() if _is_plain(name))
    return f"{{{','.join(pairs)}}}".encode()


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name != "__name__"


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
