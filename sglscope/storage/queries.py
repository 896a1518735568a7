"""Answers a Query in the way that its series' type asks for: as it is, as a rate, or as quantiles."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from math import nan

import numpy as np

from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean, mistyped
from sglscope.model.catalog import PERCENTILES, SERVER
from sglscope.model.exporters import is_exported
from sglscope.model.families import BOUND, VALUE, Labels, Query
from sglscope.model.rates import histogram_quantiles, increase, ratio
from sglscope.model.samples import Floats, Series, with_keys
from sglscope.sglang.series import RANK_LABEL, with_rank, without_double_counts
from sglscope.storage.history import History, validity_s
from sglscope.storage.names import KnownSeries, kind_of

QUANTILES = tuple(f"p{each}" for each in PERCENTILES)
QUANTILE_WINDOW_S = 60


def labels_of(
    history: History, name: str, targets: Collection[str], start: float, end: float
) -> dict[str, list[str]]:
    """The values of each label that a series can be split or filtered by."""
    kind = kind_of(history, name)
    if kind.is_built_in:  # Its keys are known without reading it.
        group, end = history.catalog.group_of[name], min(end, history.now())
        keys = {key for target in targets for key in history.keys(target, group, start, end)}
        pairs = {(str(group.key), str(key)) for key in keys if group.key}
    else:
        found = history.families.read(kind.family.name, targets, start, end)
        pairs = {pair for series in found.values() for key in series.keys for pair in key}
    labels: dict[str, list[str]] = {}
    for label, value in sorted(
        pairs, key=lambda pair: (pair[0], len(pair[1]) * pair[1].isdecimal(), pair[1])
    ):
        if label != BOUND or kind.family.kind != "histogram":
            labels.setdefault(label, []).append(value)
    return labels


def answer(
    history: History, query: Query, targets: Collection[str], start: float, end: float
) -> dict[str, Series]:
    """For each target, a Series whose keys are labels. Its metric is VALUE, or a histogram's QUANTILES."""
    kind = kind_of(history, query.series)
    if kind.family.kind == "histogram":
        if query.per:
            raise InputError(f"{kind.family.name} is a histogram, and cannot be divided.")
        found = buckets(history, query, targets, start, end, QUANTILE_WINDOW_S)
        return {target: _quantiles(series) for target, series in found.items()}
    found = dict(_lines(history, kind, query, targets, start, end))
    if query.per is None:
        return found
    if (other := kind_of(history, query.per)).family.kind == "histogram":
        raise InputError(f"{other.family.name} is a histogram, and nothing can be divided by it.")
    # The divisor is not filtered, so that a part can be set against its whole.
    shared = {label for series in found.values() for key in series.keys for label, _ in key}
    wholes = dict(
        _lines(
            history, other, Query(query.per, tuple(shared)), targets, start - _valid_s(history), end, False
        )
    )
    return {
        target: _divided(found[target], wholes[target], _valid_s(history))
        for target in found
        if target in wholes
    }


def buckets(
    history: History, query: Query, targets: Collection[str], start: float, end: float, window_s: float
) -> dict[str, Series]:
    """The observations up to each bound in the `window_s` before each scrape, or since the scrape before."""
    kind = kind_of(history, query.series)
    found = {}
    for target, series in _lines(history, kind, query, targets, start - window_s, end):
        totals = np.nancumsum(series[VALUE], axis=0)
        firsts = series.times.searchsorted(series.times - window_s, side="right").clip(
            max=np.arange(len(series))
        )
        counts = totals - np.vstack([np.zeros_like(totals[:1]), totals])[firsts]
        counts[np.isnan(series[VALUE]).all(axis=1)] = nan
        found[target] = _from(Series((VALUE,), series.times, series.keys, counts[None]), start)
    return {target: series for target, series in found.items() if len(series)}


def bucket_shares(
    history: History, query: Query, targets: Collection[str], start: float, end: float
) -> Series:
    """The share of each scrape's new observations in each bucket of all targets, by its bound."""
    found = buckets(history, Query(query.series, (), query.where), targets, start, end, window_s=0)
    parts = [(series.times, *by_bound(series)[()]) for series in found.values()]
    bounds = sorted({bound for _, edges, _ in parts for bound in edges.tolist()})
    # Servers are scraped at different moments, so their counts are gathered in steps of one scrape.
    step_s = max((float(np.median(np.diff(times))) for times, *_ in parts if len(times) > 1), default=1)
    steps = np.unique(np.concatenate([np.empty(0), *(times // step_s for times, *_ in parts)]))
    counts = np.zeros((len(steps), len(bounds)))
    for times, edges, cumulative in parts:
        places = np.ix_(steps.searchsorted(times // step_s), np.searchsorted(bounds, edges))
        np.add.at(counts, places, np.nan_to_num(np.diff(cumulative, prepend=0)))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    return Series((VALUE,), steps * step_s, tuple(bounds), shares[None])


def _valid_s(history: History) -> float:
    return validity_s(history, SERVER)


def _raw(
    history: History, kind: KnownSeries, targets: Collection[str], start: float, end: float
) -> dict[str, Series]:
    name = kind.family.name
    if not kind.is_built_in:
        return history.families.read(name, targets, start, end)
    label, found = history.catalog.group_of[name].key, {}
    for target in targets:
        if len(series := history.series(target, (name,), start, end)):
            keys = tuple(((label, str(key)),) if label else () for key in series.keys)
            found[target] = Series((VALUE,), series.times, keys, series.values)
    return found


def _lines(
    history: History,
    kind: KnownSeries,
    query: Query,
    targets: Collection[str],
    start: float,
    end: float,
    checks: bool = True,
) -> Iterator[tuple[str, Series]]:
    """A gauge as it is, a counter per second, and a histogram's buckets by their growth."""
    is_gauge = kind.family.kind == "gauge"
    raw = _raw(history, kind, targets, start - (0 if is_gauge else _valid_s(history)), end)
    if checks and raw:
        _check_labels(history, kind.family.name, query, _values_by_label(raw))
    for target, series in raw.items():
        keys = _chosen(series.keys, query, target, is_gauge)
        if not keys:
            continue
        values = with_keys(series, keys)[0]
        if not is_gauge:
            values = _growth(series.times, values, kind, _valid_s(history), is_exported(keys))
        by = query.by if query.by is not None else (RANK_LABEL, *_varying(keys) * is_gauge)
        kept = {*by, *[BOUND] * (kind.family.kind == "histogram")}
        groups = [tuple(pair for pair in key if pair[0] in kept) for key in keys]
        if len(found := _from(_grouped(series.times, groups, values, kind.adds_up), start)):
            yield target, found


def _values_by_label(raw: dict[str, Series]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for label, value in {pair for series in raw.values() for key in series.keys for pair in key}:
        values[label].add(value)
    return values


def _check_labels(history: History, name: str, query: Query, seen: dict[str, set[str]]) -> None:
    for label in (*(query.by or ()), *(label for label, _ in query.where)):
        if label not in (*seen, "target", RANK_LABEL):
            labels = sorted({*seen, "target"})
            hint = did_you_mean(label, labels) or f" It has {words.listed(labels, 'and')}."
            raise InputError(f"{name} has no label {label[:100]!r}.{hint}")
    for label, wanted in query.where:
        known = {info.name for info in history.targets()} if label == "target" else seen.get(label, set())
        # A value that is absent may only not have occurred yet, as with a status of 503.
        for value in wanted:
            if meant := mistyped(value, known):
                raise InputError(f"{name} has no {label} {value[:100]!r}. Did you mean {meant}?")


def unmatched(history: History, query: Query, targets: Collection[str], start: float, end: float) -> str:
    """Says in words which values of `where` no series has, if any."""
    seen = labels_of(history, query.series, targets, start, end) if query.where else {}
    seen = {RANK_LABEL: ["0"], **seen, "target": [info.name for info in history.targets()]}
    return " ".join(
        f"No series of {query.series} has the {label} {value[:100]!r} in this range. "
        f"There is {words.some_of(seen[label], 10)}."
        for label, wanted in query.where
        for value in wanted
        if label in seen and value not in seen[label]
    )


def _chosen(keys: tuple[Labels, ...], query: Query, target: str, is_gauge: bool) -> tuple[Labels, ...]:
    keys = tuple(
        key
        for key in keys
        if all({"target": target, **with_rank(key)}.get(label, "") in values for label, values in query.where)
    )
    return without_double_counts(keys, query.by or ()) if is_gauge else keys


def _varying(keys: tuple[Labels, ...]) -> list[str]:
    return [label for label, _ in set().union(*keys) - set(keys[0]).intersection(*keys)]


def _growth(times: Floats, values: Floats, kind: KnownSeries, valid_s: float, is_exported: bool) -> Floats:
    # A Prometheus client exports a series only from its first event on, so until then it stood at 0.
    # An exporter's series is also missing while that exporter fails.
    before = values[:-1] if kind.is_built_in or is_exported else np.nan_to_num(values[:-1])
    seconds = np.diff(times)[:, None]
    grown = increase(before, values[1:]) / (seconds if kind.family.kind == "counter" else 1)
    return np.vstack([values[:1] * nan, np.where(seconds <= valid_s, grown, nan)])


def _grouped(times: Floats, groups: list[Labels], values: Floats, adds_up: bool) -> Series:
    keys = tuple(sorted(set(groups), key=_natural))
    places = {key: place for place, key in enumerate(keys)}
    order = np.argsort([places[each] for each in groups], kind="stable")
    firsts = np.searchsorted([places[groups[each]] for each in order], np.arange(len(keys)))
    sums = np.add.reduceat(np.nan_to_num(values[:, order]), firsts, axis=1)
    counts = np.add.reduceat(~np.isnan(values[:, order]), firsts, axis=1, dtype=float)
    return Series((VALUE,), times, keys, ratio(sums, counts.clip(max=1) if adds_up else counts)[None])


def _natural(key: Labels) -> list[tuple[str, int, str]]:
    return [(label, len(value) * value.isdecimal(), value) for label, value in key]


def _from(series: Series, start: float) -> Series:
    first = series.times.searchsorted(start)
    return Series(series.metrics, series.times[first:], series.keys, series.values[:, first:])


def by_bound(series: Series) -> dict[Labels, tuple[Floats, Floats]]:
    """For each histogram in a Series of buckets, its bounds in order and a time × bound array."""
    places: dict[Labels, list[tuple[float, int]]] = {}
    for place, key in enumerate(series.keys):
        others = tuple(pair for pair in key if pair[0] != BOUND)
        places.setdefault(others, []).append((float(dict(key).get(BOUND, "inf")), place))
    ordered = {key: np.array(sorted(pairs)) for key, pairs in places.items()}
    return {key: (pairs[:, 0], series[VALUE][:, pairs[:, 1].astype(int)]) for key, pairs in ordered.items()}


def _quantiles(series: Series) -> Series:
    histograms = by_bound(series)
    shares = [percentile / 100 for percentile in PERCENTILES]
    values = np.stack([histogram_quantiles(shares, *each) for each in histograms.values()], axis=-1)
    return Series(QUANTILES, series.times, tuple(histograms), values)


def _divided(part: Series, whole: Series, valid_s: float) -> Series:
    """Divide each value by the latest value of the divisor."""
    rows = whole.times.searchsorted(part.times, side="right") - 1
    is_fresh = (rows >= 0) & (part.times - whole.times[rows] <= valid_s)
    columns = [
        next((place for place, labels in enumerate(whole.keys) if set(labels) <= set(key)), -1)
        for key in part.keys
    ]
    divisors = np.column_stack([whole[VALUE], whole.times * nan])[rows][:, columns]
    return Series(
        part.metrics,
        part.times,
        part.keys,
        ratio(part[VALUE], np.where(is_fresh[:, None], divisors, nan))[None],
    )
