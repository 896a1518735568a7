"""Measures blocks of unequal length, and how many requests in each stayed within a limit on their latency."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import nan
from typing import NamedTuple, get_args

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.blocks import Blocks, Count, Samples, Traffic, known_sum
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import HISTOGRAM_OF, PERCENTILES, SERVER
from sglscope.model.samples import Floats
from sglscope.storage.history import History

_COUNT_OF = {"ttft": "new_first_tokens", "itl": "new_later_tokens", "e2e": "new_requests"}
_RATE_OF = {"ttft": "requests_per_s", "itl": "output_tokens_per_s", "e2e": "requests_per_s"}
_BEHIND_MEANS = (
    ("new_first_tokens",),
    ("new_first_tokens", "ttft_mean_s"),
    ("new_later_tokens",),
    ("new_later_tokens", "itl_mean_s"),
)
_COVERED_SHARE = 0.8
_WINDOW_S = 60
_SAME_S = 0.1  # Times that are this near are of one scrape.
_LOG_ODDS = [np.log(percentile / (100 - percentile)) for percentile in PERCENTILES]


class Attainment(NamedTuple):
    """Each block's requests, or for `itl` its tokens, and how many of them were within the limit."""

    total: Floats
    met: Floats
    least: Floats  # These two differ if the limit lies inside a bucket of a histogram.
    most: Floats
    estimated: Floats  # How many of the total were neither counted nor recorded.


class Periods(Blocks):
    """Blocks between given edges, the first and the last of which are those of the traffic's range."""

    def __init__(self, traffic: Traffic, edges: Floats) -> None:
        super().__init__(traffic, traffic.span, 1)
        self.edges, self.seconds = edges, np.diff(edges)

    def sums(self) -> dict[str, Floats]:
        """The counts behind a Measurement's totals and service figures, for `AddedUp`."""
        found = {name: self.count(name) for name in get_args(Count)} | {"watched": self.watched}
        return found | {" * ".join(factors): self.scraped(*factors) for factors in _BEHIND_MEANS}

    def attainment(self, subject: str, limit_s: float) -> Attainment:
        """Each block takes the best way that covers it."""
        expected = self.count("answered") if subject == "e2e" else self.scraped(_COUNT_OF[subject])
        found = np.full((len(Attainment._fields), len(self.seconds)), nan)
        for way in self._ways(subject, limit_s):
            is_lacking = ~(found[0] > 0) | (found[0] < _COVERED_SHARE * expected - 1)
            found = np.where(is_lacking & ~(way.total <= found[0]) & ~np.isnan(way.total), way, found)
            if (np.nan_to_num(found[0]) >= _COVERED_SHARE * expected - 1).all():
                break
        if (expired := self.expired(_RATE_OF[subject], subject, limit_s)) is not None:
            found = known_sum(np.array([found, _estimate(self.expired_count(_RATE_OF[subject]), expired)]))
        return Attainment(*found)

    def expired_count(self, rate: str, targets: list[str] | None = None) -> Floats:
        """The count of a rate in the time of which memory has only the minutes left."""
        counts = self.expired(rate, targets=targets)
        return self.seconds * nan if counts is None else counts

    def expired(
        self, rate: str, subject: str | None = None, limit_s: float = 0, targets: list[str] | None = None
    ) -> Floats | None:
        """As `expired_count`, or the part of it whose latency was within a limit. None if nothing expired."""
        history, (start, end), parts = self.traffic.history, self.traffic.span, []
        names = [rate, *(f"{subject}_p{percentile}" for percentile in PERCENTILES if subject)]
        for target in self.traffic.answering if targets is None else targets:
            if start >= (until := min(end, history.raw_start(target, SERVER) - 60)):
                continue
            if len(
                minutes := history.minutes(target, SERVER, [f"{name}_mean" for name in names], start, until)
            ):
                rates, *percentiles = minutes.values[:, :, 0]
                shares = _share_within(limit_s, *percentiles) if subject else 1
                parts.append(self._binned(minutes.times, 60 * rates * shares))
        return known_sum(parts) if parts else None

    def _ways(self, subject: str, limit_s: float) -> Iterator[Attainment]:
        if subject != "itl":  # A record has only the mean time per token.
            yield self._from_records(subject, limit_s)
        yield self._from_histograms(subject, limit_s)
        yield self._from_percentiles(subject, limit_s)
        if subject == "ttft":
            estimates = self.traffic.estimated_first_tokens
            weights, is_met = estimates["weight"], estimates["ttft_s"] <= limit_s
            yield _estimate(self.of_estimates(weights), self.of_estimates(weights * is_met))
        elif subject == "itl":

            def met(samples: Samples) -> Floats:
                tokens, mean_s = samples.series.values[:, :, 0]
                return np.asarray(tokens * (mean_s <= limit_s) * samples.weights)

            names = ("new_later_tokens", "itl_mean_s")
            yield _estimate(self.scraped(names[0]), self._added(names, met, self.traffic.answering))

    def _from_records(self, subject: str, limit_s: float) -> Attainment:
        requests = self.traffic.requests
        latencies = requests[f"{subject}_s"]
        weights = requests["weight"] * (requests["outcome"] == "ok") * ~np.isnan(latencies)
        total, met = self.of_requests(weights), self.of_requests(weights * (latencies <= limit_s))
        return Attainment(total, met, met, met, 0 * total)

    def _from_histograms(self, subject: str, limit_s: float) -> Attainment:
        names = (HISTOGRAM_OF[subject],)

        def of_server(target: str) -> Floats:
            samples = self.traffic.samples(target, names)
            (buckets,), bounds = samples.series.values, np.array(samples.series.keys)
            exists = ~np.isnan(buckets).all(axis=0)
            if not exists.any():
                return unknown
            buckets, bounds = buckets[:, exists], bounds[exists]
            above = min(int(bounds.searchsorted(limit_s * (1 - 1e-9))), len(bounds) - 1)
            lower = bounds[above - 1] if above else 0
            part = (limit_s - lower) / (bounds[above] - lower)
            most = buckets[:, above]
            least = most if part > 1 - 1e-6 else buckets[:, above - 1] if above else 0 * most
            total, weights = buckets[:, -1], samples.weights
            if subject == "e2e":
                weights = weights * self._answered_share(target, samples, total)
            amounts = np.array([total, least + min(part, 1) * (most - least), least, most]) * weights
            return np.array([self._added(names, partial(_given, each), [target]) for each in amounts])

        unknown = np.full((4, len(self.seconds)), nan)
        total, met, least, most = known_sum(np.array([unknown, *map(of_server, self.traffic.answering)]))
        return Attainment(total, met, least, most, 0 * total)

    def _answered_share(self, target: str, samples: Samples, ended: Floats) -> Floats:
        """SGLang's histogram also has the requests that were aborted, such as after a failed KV transfer."""
        counts = self.traffic.samples(target, ("new_requests", "new_failures")).series
        sums = np.pad(np.nansum(counts.values, axis=2).cumsum(axis=1), ((0, 0), (1, 0)))
        edges = counts.times.searchsorted(np.append(samples.starts[:1], samples.series.times) + _SAME_S)
        first, last = edges[:-1], edges[1:]
        requests, failed = sums[:, last] - sums[:, first]
        # In a sum of many scrapes, the failures may belong to quite other requests than the slow ones.
        is_told = (failed > 0) & (last - first == 1)
        return np.where(is_told, ((requests - failed) / np.fmax(ended, 1e-9)).clip(0, 1), 1)

    def _from_percentiles(self, subject: str, limit_s: float) -> Attainment:
        """A Prometheus of collectors has no histograms, and an older recording thinned them away."""
        names = (_COUNT_OF[subject], *(f"{subject}_p{percentile}" for percentile in PERCENTILES))

        def amounts(only_met: bool, samples: Samples) -> Floats:
            count, *percentiles = samples.series.values[:, :, 0]
            shares = _share_within(limit_s, *percentiles)
            # Percentiles are of the last minute, so they stand for a part of all of its requests.
            times, sums = samples.series.times, np.nancumsum(count * samples.weights)
            in_minute = sums - np.interp(times - _WINDOW_S, times, sums, left=0)
            weights = in_minute * ((times - samples.starts) / _WINDOW_S).clip(max=1)
            return np.asarray(weights * (shares if only_met else 1 + 0 * shares))

        servers = self.traffic.answering
        return _estimate(*(self._added(names, partial(amounts, each), servers) for each in (False, True)))


class AddedUp(Measurement):
    """A long range whose counts have been added up piece by piece, and so need not be read again."""

    def __init__(
        self, history: History, span: Span, targets: Sequence[str], parts: Sequence[dict[str, Floats]]
    ) -> None:
        """`parts` has the `Periods.sums` of each deployment, over the same periods."""
        super().__init__(history, span, targets)
        sums = {name: known_sum([part[name] for part in parts]) for name in parts[0]}
        sums["watched"] = np.fmax.reduce([part["watched"] for part in parts])
        self.whole = _Sums(self, {name: known_sum(each)[None] for name, each in sums.items()})


class _Sums(Blocks):
    def __init__(self, traffic: Traffic, sums: dict[str, Floats]) -> None:
        super().__init__(traffic, traffic.span, 1)
        self._sums, self.watched = sums, sums["watched"]

    def _count(self, name: Count) -> Floats:
        return self._sums[name]

    def _scraped(self, *factors: str, targets: Sequence[str] | None = None) -> Floats:
        is_known = targets is None and factors in _BEHIND_MEANS
        return self._sums[" * ".join(factors)] if is_known else super()._scraped(*factors, targets=targets)


def _given(amounts: Floats, _: Samples) -> Floats:
    return amounts


def _estimate(total: Floats, met: Floats) -> Attainment:
    return Attainment(total, met, met, met, total)


def _share_within(limit_s: float, *percentiles: Floats) -> Floats:
    """The odds of a latency within the limit are taken to follow a power law between two percentiles."""
    median, middle, high = np.log(np.maximum(percentiles, 1e-6))
    is_low = np.log(limit_s) < middle
    slopes = np.where(
        is_low,
        (_LOG_ODDS[1] - _LOG_ODDS[0]) / np.maximum(middle - median, 1e-6),
        (_LOG_ODDS[2] - _LOG_ODDS[1]) / np.maximum(high - middle, 1e-6),
    )
    return np.asarray(1 / (1 + np.exp(-(_LOG_ODDS[1] + slopes * (np.log(limit_s) - middle)).clip(-30, 30))))
