"""Divides a range of time into blocks, and adds up what some servers did in each."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from math import inf, isnan, nan, nextafter
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglscope.common.times import Span
from sglscope.measurement.transfers import unseen_by_router
from sglscope.model.catalog import HISTOGRAMS, SERVER
from sglscope.model.pairs import answering, prefilling
from sglscope.model.rates import increase
from sglscope.model.records import LOG_SOURCE, TargetInfo
from sglscope.model.requests import LONGEST_REQUEST_S, Requests
from sglscope.model.samples import Floats, Series
from sglscope.storage.history import History, validity_s

Basis = Literal["router", "server", "records", "queues"]
Count = Literal["answered", "failed", "prompt_tokens", "cached_tokens", "output_tokens"]

_OUTCOMES = ("new_requests", "new_failures", "new_stream_errors", "new_failed_transfers")
_TRANSFER_S = 300  # A transfer can fail this long after its client has left.
_SCRAPES_APART_S = 10
_LATE = 1.5  # A scrape that covers so many times more than the one before may have followed a restart.
_FEWEST_POLLS = 3
_LONG_S, _FEW_SERIES = 2 * 86_400, 4  # All the samples of a longer range would not fit in memory.
_MARGIN_S = 75  # A sample at the edge of a range may cover this much time outside it.


class Traffic:
    """The raw material of a measurement: some servers' samples and request records in a range."""

    def __init__(
        self,
        history: History,
        span: Span,
        targets: Sequence[str],
        reads_beyond: bool = True,
        infos: Sequence[TargetInfo] = (),
    ) -> None:
        """`targets` can include routers. Give a router only together with all the servers behind it.

        `reads_beyond` says whether a sample just after the range may be used for its last part.
        `infos` saves looking the targets up.
        """
        self.history, self.span, self.reads_beyond = history, span, reads_beyond
        self._names, self._infos = targets, {info.name: info for info in infos}
        most = _FEW_SERIES if span.end - span.start > _LONG_S else None
        self.samples = lru_cache(most)(partial(read_samples, history, span=span, reads_beyond=reads_beyond))

    @cached_property
    def requests(self) -> Requests:
        """The records of the requests that arrived in the range."""
        return self._records.between(self.span.start, inf)

    @cached_property
    def ended(self) -> Requests:
        """The records of the requests that ended in the range, whenever they arrived."""
        ends = self._records.ends
        return self._records.where((ends >= self.span.start) & (ends <= self.span.end))

    @cached_property
    def _subjects(self) -> list[TargetInfo]:
        history, end = self.history, self.span.end
        if self._infos.keys() >= set(self._names):
            return [self._infos[name] for name in self._names]
        if len(self._names) == 1:
            return [history.target_at(self._names[0], end) or TargetInfo(self._names[0], "")]
        known = {info.name: info for info in history.subjects(end)}
        return [known.get(name) or TargetInfo(name, "") for name in self._names]

    @cached_property
    def infos(self) -> list[TargetInfo]:
        return [info for info in self._subjects if info.kind == "server"]

    @cached_property
    def targets(self) -> list[str]:
        """The servers."""
        return [info.name for info in self.infos]

    @cached_property
    def routers(self) -> list[str]:
        """Those of the routers that counted something in the range."""
        routers = (info.name for info in self._subjects if info.kind == "router")
        return [name for name in routers if not isnan(self._counted(name))]

    def is_routed(self, target: str, times: Floats) -> NDArray[np.bool_]:
        """Whether a router counted a server's requests at each of these times."""
        is_routed = np.zeros(len(times), bool)
        for router in self._routers_of.get(target, ()):
            series, starts, _ = self.samples(router, ("new_requests",))
            places = series.times.searchsorted(times).clip(max=len(series) - 1)
            # A server may have been scraped since the router last was.
            is_covered = (times >= starts[places]) & (times <= series.times[places] + _SCRAPES_APART_S)
            is_routed |= is_covered & ~np.isnan(series.values[0, places, 0])
        return is_routed

    @cached_property
    def _routers_of(self) -> dict[str, list[str]]:
        if not self.routers:
            return {}
        # A router that serves several models is given only with the servers of all of them.
        return {
            server: [info.name for info in deployment.routers if info.name in self.routers]
            for deployment in self.history.deployments(self.span.end)
            for server in deployment.server_names
        }

    @cached_property
    def answering(self) -> Sequence[str]:
        return answering(self.infos) if len(self.targets) > 1 else self.targets

    @cached_property
    def prefilling(self) -> Sequence[str]:
        return prefilling(self.infos) if len(self.targets) > 1 else self.targets

    @cached_property
    def logged(self) -> frozenset[str]:
        """The servers that are known from their logs alone."""
        names = {info.name for info in self.history.targets() if info.source == LOG_SOURCE}
        return frozenset(names.intersection(self.targets))

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The servers whose requests are counted from their records, for want of their own counters."""
        return frozenset(
            name for name in set(self.ended["target"]) if name in self.logged or isnan(self._counted(name))
        )

    @property
    def counted_by(self) -> Basis:
        if self.logged - self.recorded:
            return "queues"
        return "router" if self.routers else "records" if self.recorded else "server"

    @cached_property
    def _records(self) -> Requests:
        """A server's records are left out if they cover only a few of its requests, such as slow ones."""
        start, end = self.span
        found = self.history.requests(start - LONGEST_REQUEST_S, nextafter(end, inf))
        names, places = found.numbered("target")
        totals = np.bincount(places, found["requests"] * (found.ends >= start), len(names))
        wanted = set(self.answering)
        pairs = zip(names, totals, strict=True)
        return found.of_targets(
            [name for name, total in pairs if name in wanted and not total < self._counted(name) / 2]
        )

    def _counted(self, target: str) -> float:
        counts = self.history.series(
            target, ("new_requests",), self.span.start, nextafter(self.span.end, inf)
        ).values
        return nan if np.isnan(counts).all() else float(np.nansum(counts))

    @cached_property
    def estimated_first_tokens(self) -> Requests:
        """A row for the requests that a rank admitted in one step, with their mean time to a first token."""
        parts = []
        for name in self.answering:
            series = self.samples(name, ("est_ttft_s", "est_admitted_reqs")).series
            ttft_s, admitted = series.values[0], np.diff(series.values[1], axis=0, prepend=nan).clip(min=0)
            times = np.broadcast_to(series.times[:, None], ttft_s.shape)
            known = (admitted > 0) & (times >= self.span.start) & (times <= self.span.end + 1e-6)
            # Where prefill could not be timed, a request that found no queue is taken to have waited no time.
            if (ttft_s[known] >= 0).any():
                parts.append(np.array([times[known], np.nan_to_num(ttft_s[known]), admitted[known]]))
        columns = np.concatenate([np.empty((3, 0)), *parts], axis=1)
        return Requests(dict(zip(("time", "ttft_s", "weight"), columns, strict=True)))


class Samples(NamedTuple):
    """A series in which each sample covers the time from its entry in `starts` until it was taken."""

    series: Series
    starts: Floats
    weights: Floats  # What the counts of each sample are multiplied by.

    def within(self, span: Span, from_first: bool) -> tuple[float, list[float]]:
        """The seconds of the span that a server's samples cover, and each metric's share of their counts."""
        times, counts = self.series.times, self.series.values.reshape(len(self.series.metrics), -1)
        lengths = times - self.starts
        seconds = np.minimum(times, span.end) - np.maximum(self.starts, -inf if from_first else span.start)
        is_in = (seconds > 0) & (counts[0] >= 0)
        if not is_in.any():
            return nan, [nan] * len(counts)
        shares = seconds[is_in] / lengths[is_in] * self.weights[is_in]
        return float(seconds[is_in].sum()), known_sum((counts[:, is_in] * shares).T).tolist()


def read_samples(
    history: History, target: str, metrics: tuple[str, ...], span: Span, reads_beyond: bool
) -> Samples:
    margin_s, group = _MARGIN_S + history.origin.interval_s, history.catalog.group_of[metrics[0]]
    edges = span.start - margin_s, span.end + (margin_s if reads_beyond else 1e-6)
    series = history.series(target, metrics, *edges)
    times = series.times
    starts, weights = np.concatenate([times[:1], times[:-1]]), np.ones(len(times))
    if group not in (SERVER, HISTOGRAMS):
        return Samples(series, starts, weights)
    spans = series if metrics[0] == "scrape_span_s" else history.series(target, ("scrape_span_s",), *edges)
    if len(spans) and len(times):
        spans_s = spans.values[0, :, 0]
        if not np.array_equal(spans.times, times):
            spans_s = spans_s[np.minimum(spans.times.searchsorted(times), len(spans) - 1)]
        if history.repeats_scrapes:  # Each sample then stands for the time since the one before.
            starts[0] -= np.fmax(spans_s[0], 0)
            starts = np.maximum(starts, times - np.fmax(validity_s(history, group), spans_s))
            weights = (times - starts) / spans_s
        else:
            starts = np.maximum(np.concatenate([[-inf], times[:-1]]), times - np.fmax(spans_s, 0))
        if group is SERVER:
            _add_unscraped_ends(history, target, times, spans_s, weights)
    return Samples(series, starts, weights)


def _add_unscraped_ends(
    history: History, target: str, times: Floats, spans_s: Floats, weights: Floats
) -> None:
    """A process takes its counters with it, so its last scrape also stands for its remaining seconds."""
    is_late = np.append(~(spans_s[1:] <= _LATE * spans_s[:-1]), False) & (spans_s > 0)
    if not is_late.any():
        return
    until = times[-1] + 1e-6 if spans_s[-1] > 0 else inf  # The restart can come after the range.
    events = [each for each in history.events(times[is_late.argmax()], until) if each.target == target]
    if not (restarts := [each.time - 1e-6 for each in events if each.kind == "restart"]):
        return
    scraped = np.flatnonzero(spans_s > 0)
    ends = np.append(times[scraped], inf)
    for place in set(ends.searchsorted(restarts).tolist()) - {0}:
        last = scraped[place - 1]
        gaps = [
            each.time for each in events if each.kind == "gap" and times[last] <= each.time <= ends[place]
        ]
        if gaps and is_late[last]:
            left_s = gaps[0] - history.origin.interval_s / 2 - times[last]
            pace = _pace_after(history, target, times[last], spans_s[last], left_s)
            weights[last] *= 1 + np.clip(pace * left_s / spans_s[last], 0, 1)


def _pace_after(history: History, target: str, at: float, before_s: float, after_s: float) -> float:
    """How busy a server was after a moment, relative to before it. One that was drained did no more work."""
    if after_s < _FEWEST_POLLS * history.origin.interval_s:
        return 1
    loads = history.series(target, ("num_running_reqs",), at - before_s, at + after_s)
    running = known_sum(loads.values[0].T)
    before, after = (running[side & (running >= 0)] for side in (loads.times <= at, loads.times > at))
    return float(after.mean() / before.mean()) if before.any() and len(after) else 1


class Blocks:
    """Each array has a value for each block, and is NaN if nothing tells of it.

    The blocks may cover only the busy part of the range. What is counted at its idle ends then goes to the
    first and the last block, since a request is counted a little after it ends.
    """

    def __init__(self, traffic: Traffic, over: Span, count: int) -> None:
        self.traffic, self._over = traffic, over
        self.edges = np.linspace(*over, count + 1)
        self.seconds = np.diff(self.edges)
        self.count, self.scraped, self.buckets = (
            cache(self._count),
            cache(self._scraped),
            cache(self._buckets),
        )
        self.grown, self.level = cache(self._grown), cache(self._level)

    @cached_property
    def watched(self) -> Floats:
        """The seconds for which any server's requests were being counted."""
        traffic = self.traffic
        if traffic.recorded or traffic.logged:
            return self.seconds

        def seconds(samples: Samples) -> Floats:
            return np.asarray(self._lengths(samples) + 0 * samples.series.values[0, :, 0])

        each = [
            self._added(("scrape_span_s",), seconds, [name]) for name in traffic.targets + traffic.routers
        ]
        return np.asarray(np.fmax.reduce([self.seconds * nan, *each]))

    def place_of(self, times: Floats) -> NDArray[np.intp]:
        return np.asarray(self.edges[1:-1].searchsorted(times, side="right"))

    def of_requests(self, amounts: Floats) -> Floats:
        """The sums of an amount for each of the range's requests, by when they arrived."""
        return self._binned(self.traffic.requests["time"], amounts)

    def of_estimates(self, amounts: Floats) -> Floats:
        """The sums of an amount for each row of `estimated_first_tokens`."""
        return self._binned(self.traffic.estimated_first_tokens["time"], amounts)

    def _count(self, name: Count) -> Floats:
        """Each server is counted once, in the best way that it allows."""
        traffic = self.traffic
        # A decode server's request records have the prompts' lengths too.
        is_of_prompts = name in ("prompt_tokens", "cached_tokens") and not traffic.recorded
        counting = traffic.prefilling if is_of_prompts else traffic.answering
        if traffic.routers and name in ("answered", "failed"):
            return self._count_routed(name)
        scraped = [each for each in counting if each not in traffic.recorded]
        if name == "answered":
            failed = np.nan_to_num(self._scraped("new_failures", targets=scraped))
            from_samples = self._scraped("new_requests", targets=scraped) - failed
        else:
            from_samples = self._scraped(
                "new_failures" if name == "failed" else f"new_{name}", targets=scraped
            )
        return known_sum([from_samples, self._count_records(name)]) if traffic.recorded else from_samples

    def _count_routed(self, name: Count) -> Floats:
        """What the routers counted, with the failures that they cannot see. Servers stand in for a gap."""
        at_routers, in_gaps = (self._outcomes(name, names, False) for names in (self.traffic.routers, None))
        unseen = self._unseen_failures if name == "failed" else -self._unseen_failures
        return known_sum([at_routers + unseen, in_gaps]).clip(min=0)

    @cached_property
    def _unseen_failures(self) -> Floats:
        """The streams that a router counted as answered, although they ended with an error."""
        traffic = self.traffic
        errors, transfers, answered = (
            np.nan_to_num(self._outcomes(name, None, True)) for name in (*_OUTCOMES[2:], "answered")
        )
        passed, failed = (
            np.nan_to_num(self._outcomes(name, traffic.routers, False)) for name in ("answered", "failed")
        )
        start = traffic.span.start
        earlier = (
            traffic.history.series(each, _OUTCOMES[1:2], start - _TRANSFER_S, start)
            for each in traffic.routers
        )
        failed = failed.cumsum() + sum(np.nansum(each.values) for each in earlier)
        return np.asarray(errors + unseen_by_router(transfers, passed - errors - answered, failed))

    def _outcomes(self, name: str, targets: Sequence[str] | None, is_routed: bool) -> Floats:
        """A count of the scrapes at whose time a router did, or did not, count for these targets."""

        def amounts(target: str, samples: Samples) -> Floats:
            counts = dict(zip(_OUTCOMES, samples.series.values[:, :, 0], strict=True))
            counts["failed"] = failed = counts["new_failures"]
            if is_routed:  # The abort of a router's health check counts as a failure, and as no request.
                failed = np.fmax(counts["new_failed_transfers"], np.fmin(failed, counts["new_requests"]))
            counts["answered"] = counts["new_requests"] - np.nan_to_num(failed)
            is_wanted = self.traffic.is_routed(target, samples.series.times) == is_routed
            return np.where(is_wanted, counts[name] * samples.weights, nan)

        names = self.traffic.answering if targets is None else targets
        return known_sum(
            [self.seconds * nan, *(self._added(_OUTCOMES, partial(amounts, n), [n]) for n in names)]
        )

    def _count_records(self, name: Count) -> Floats:
        traffic, names = self.traffic, list(self.traffic.recorded)
        ended, arrived = traffic.ended.of_targets(names), traffic.requests.of_targets(names)
        if name == "answered":
            return self._binned(ended.ends, ended["requests"] * (ended["outcome"] == "ok"))
        if name != "failed":
            return self._binned(ended.ends, ended[name])
        # A request without an end was given up, unless it may still have been running when the data ends.
        had_time = arrived["time"] + np.fmax.reduce(arrived["e2e_s"], initial=0) < traffic.history.now()
        given_up = self._binned(
            arrived["time"], arrived["requests"] * (arrived["outcome"] == "unfinished") * had_time
        )
        failed = known_sum(
            [self._binned(ended.ends, ended["requests"] * (ended["outcome"] == "failed")), given_up]
        )
        # A request that is refused at the door leaves an access line, and no record.
        refused = self._scraped("new_failures", targets=names)
        return refused if refused.sum() > failed.sum() else failed

    def _binned(self, times: Floats, amounts: Floats) -> Floats:
        sums = np.bincount(self.place_of(times), np.nan_to_num(amounts), len(self.seconds))
        return sums.astype(float) if len(times) else self.seconds * nan

    def _grown(self, counter: str) -> Floats:
        """How much a counter of the ranks grew. A log's counters cover only some of its steps."""

        def growth(samples: Samples) -> Floats:
            (values,) = samples.series.values
            return np.append(nan, known_sum(increase(values[:-1], values[1:]).T))

        targets = self.traffic.answering if counter.endswith("_reqs") else None
        return self.seconds * nan if self.traffic.logged else self._added((counter,), growth, targets)

    def _scraped(self, *factors: str, targets: Sequence[str] | None = None) -> Floats:
        """The sum of a count of each scrape, or of a count times a mean."""

        def amounts(samples: Samples) -> Floats:
            count, *means = samples.series.values[:, :, 0]
            return np.asarray(count * np.nan_to_num(means).prod(axis=0) * samples.weights)

        return self._added(factors, amounts, self.traffic.answering if targets is None else targets)

    def _level(self, gauge: str) -> Floats:
        """A gauge of the ranks, times the seconds for which it held."""
        return self._added(
            (gauge,), lambda samples: known_sum(samples.series.values[0].T) * self._lengths(samples)
        )

    def _buckets(self, histogram: str) -> tuple[Floats, Floats]:
        """The bounds of a histogram's buckets, and their counts as a bucket × block array."""
        of_servers = [self._buckets_of(name, histogram) for name in self.traffic.answering]
        bounds = np.unique(np.concatenate([np.empty(0), *(own for own, _ in of_servers)]))
        # Where a server lacks a bound, its count is that of its next lower one.
        parts = [counts[own.searchsorted(bounds, side="right")] for own, counts in of_servers]
        return bounds, known_sum([np.full((len(bounds), len(self.seconds)), nan), *parts])

    def _buckets_of(self, target: str, histogram: str) -> tuple[Floats, Floats]:
        """One server's bounds. Its counts have a first row of NaN, for what lies below all of them."""
        series = self.traffic.samples(target, (histogram,)).series
        counts = np.fmax.accumulate(series.values[0], axis=1)

        def up_to(column: int, samples: Samples) -> Floats:
            return np.asarray(counts[:, column] * samples.weights)

        rows = (self._added((histogram,), partial(up_to, each), [target]) for each in range(len(series.keys)))
        return np.array(series.keys, float), np.array([self.seconds * nan, *rows])

    def _added(
        self,
        metrics: tuple[str, ...],
        amounts_of: Callable[[Samples], Floats],
        targets: Sequence[str] | None = None,
    ) -> Floats:
        """The amount of each sample is spread evenly over the time that it covers."""
        (start, end), over = self.traffic.span, self._over
        parts = [self.seconds * nan]
        for name in self.traffic.targets if targets is None else targets:
            samples = self.traffic.samples(name, metrics)
            if not len(samples.series) or np.isnan(amounts := amounts_of(samples)).all():
                continue
            sums = np.cumsum(np.concatenate([[0], np.where(np.isnan(amounts), 0, amounts)]))
            # Only the samples around an edge matter, and a month has a million others.
            near = samples.series.times.searchsorted([start, *self.edges, end])
            near = np.unique(np.clip([near - 1, near, near + 1], 0, len(amounts) - 1))
            times = np.column_stack([samples.starts[near], samples.series.times[near]]).ravel()
            sums = np.column_stack([sums[near], sums[near + 1]]).ravel()
            at_edges = np.interp(self.edges, self._clipped(times), sums)
            if start <= self.traffic.history.start():  # The first sample covers some earlier time.
                at_edges[0] = 0
            elif over.start > start:
                at_edges[0] = np.interp(start, times, sums)
            if over.end < end:
                at_edges[-1] = np.interp(end, times, sums)
            parts.append(np.diff(at_edges))
        return known_sum(parts)

    def _lengths(self, samples: Samples) -> Floats:
        return self._clipped(samples.series.times) - self._clipped(samples.starts)

    def _clipped(self, times: Floats) -> Floats:
        """Samples at the idle ends of the range are counted as part of the busy period."""
        (start, end), over = self.traffic.span, self._over
        return times.clip(over.start if over.start > start else -inf, over.end if over.end < end else inf)


def known_sum(parts: Sequence[Floats] | Floats) -> Floats:
    """The sum of the parts that are known, which is unknown only where all of them are."""
    is_unknown = np.isnan(parts)
    return np.where(is_unknown.all(axis=0), nan, np.where(is_unknown, 0, parts).sum(axis=0))
