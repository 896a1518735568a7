"""Finds the series that moved most in a range of time, against the time before it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import inf, nextafter
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from sglscope.common.times import Span
from sglscope.model.catalog import BUILT_IN, KV, LATENCIES, SERVER, Group, Metric
from sglscope.model.exporters import EXPORTER_LABEL, EXPORTER_UP, is_exported
from sglscope.model.families import Family, Labels
from sglscope.model.hardware import SENSORS
from sglscope.model.rates import increase
from sglscope.model.samples import NO_KEY, Floats, Series
from sglscope.sglang.series import unit_of
from sglscope.storage.history import History, Steps, fill, validity_s

MOST_CHANGES = 6

Measure = Literal["median", "p80", "p20"]

_LEAST_BEFORE_S, _USUAL_BEFORE_S = 10, 300
_LEAST_STEPS, _USUAL_STEPS = 3, 120
_LEAST_SHARE = 0.25  # A move is at least this share of the larger of its two levels.
_LEAST_SPREADS = 3  # A move is also this many times the noise before the range.
_SAME_WIGGLE = 0.95
_CACHE_WEIGHT, _EXPORTED_WEIGHT = 0.7, 0.5
_MOST_EXPORTED, _EXPORTED_S = 3, 900
# With these, an exporter describes its own process and not its machine.
_OWN_FIGURES = ("go_", "process_", "promhttp_", "python_", "node_scrape_collector_")
# The outer quantiles catch a move that fills only a part of the range, and count for less.
_MEASURES: dict[Measure, tuple[float, float]] = {"median": (0.5, 1), "p80": (0.8, 0.7), "p20": (0.2, 0.7)}
# Any move from zero is large in proportion, so each unit has a size below which a move is of no interest.
_SMALLEST = {"requests": 2, "tokens": 64, "ratio": 0.05, "s": 0.005, "ms": 1, "tokens/s": 5, "/s": 0.05}
_SMALLEST_BY_NAME = {"heartbeat_age_s": 5}
_UNCHARTED = {"max_running_requests", "recent_cache_hit_rate", "queues_grammar", "queues_paused"}
_UNCHARTED |= {"mamba_usage", "is_cuda_graph", "paused", "up"}
_LEFT_OUT = {"kv_available_tokens", "kv_evictable_tokens"}  # They only mirror the used tokens.
_LEFT_OUT |= {f"{prefix}_p99" for prefix, _ in LATENCIES.values()}  # One request can move these.
# Related metrics move together, so only the first of each family that moved strongly is shown.
_FAMILIES: tuple[tuple[str, ...], ...] = (
    ("token_usage", "num_used_tokens", "kv_used_tokens"),
    ("num_waiting_reqs", "num_total_tokens", "in_flight_reqs"),
    ("gen_throughput", "output_tokens_per_s", "est_throughput"),
    ("failures_per_s", "errors_per_s", "aborts_per_s"),
    ("token_hit_rate", "recent_cache_hit_rate"),
    ("spec_accept_rate", "spec_accept_length"),
    ("kv_evicted_per_s", "kv_stored_per_s"),
    ("kv_thrash_share", "kv_restored_share"),
    ("ttft_p90", "ttft_p50", "queue_time_p90", "queue_time_p50"),
    ("itl_p90", "itl_p50"),
    ("e2e_p90", "e2e_p50"),
)
_FAMILY_OF = {name: family for family in _FAMILIES for name in family}


class Change(Struct, frozen=True):
    """One series that moved."""

    metric: str
    target: str
    dp_rank: int | None
    before: float
    during: float
    unit: str
    measure: Measure
    score: float  # From 0 to 1: the move's share of the larger level, less what noise could explain.
    others: int  # On how many further ranks or servers the metric moved the same way, at least half as far.
    values: tuple[float, ...]  # A value for each step, of the time before and then of the range.
    labels: str = ""  # For a series of another exporter, the labels that tell it from the rest of its family.


class Changes(NamedTuple):
    """What moved. `before` is the time that it was compared with, and None if there is too little of it."""

    before: Span | None
    rows: list[Change]
    split: int = 0  # How many of each row's values are of the time before.


def changes(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    dp_rank: int | None = None,
) -> Changes:
    """The time before is as long as the range, and at least five minutes, as far as there is data.

    With `dp_rank`, the series of other ranks are left out, and those of the whole server stay.
    """
    interval_s, end = history.origin.interval_s, min(end, history.now())
    before = Span(max(history.start(), start - max(end - start, _USUAL_BEFORE_S)), start)
    if start - before.start < max(_LEAST_BEFORE_S, _LEAST_STEPS * interval_s):
        return Changes(None, [])
    shorter_s = min(end - start, start - before.start)
    step_s = min((end - before.start) / _USUAL_STEPS, shorter_s / (3 * _LEAST_STEPS))
    steps = Steps.covering(before.start, end, max(interval_s, step_s))
    split = int(start // steps.seconds) - steps.first
    names = [info.name for info in history.targets(end) if targets is None or info.name in targets]
    moved: list[Change] = []
    is_comparable = False
    for metric, columns, values in _read(history, names, dp_rank, steps):
        is_comparable |= bool((_known(values[:split]) >= _LEAST_STEPS).any())
        moved += _moves(metric, columns, values, split)
    if not is_comparable:
        return Changes(None, [])
    of_machines = _distinct(list(_exported_moves(history, names, steps, split, end)), split)
    rows = _distinct(moved, split) + of_machines[:_MOST_EXPORTED]
    return Changes(before, sorted(rows, key=lambda change: -change.score), split)


_Column = tuple[str, int | None, str]  # A target, a rank and labels.


def _exported_moves(
    history: History, names: list[str], steps: Steps, split: int, end: float
) -> Iterator[Change]:
    """The moves of other exporters' series. They are many, so only the time near the start is read."""
    edges, valid_s = steps.edges, validity_s(history, SERVER)
    near_s = max(_EXPORTED_S, 2 * _LEAST_STEPS * steps.seconds)
    first, last = max(edges[0], edges[split] - near_s), min(end, edges[split] + near_s)
    if not history.families.read(EXPORTER_UP, names, first - valid_s, nextafter(last, inf)):
        return
    found: dict[Family, list[tuple[list[_Column], Floats]]] = defaultdict(list)
    for target, family, series in history.families.each(names, first - valid_s, nextafter(last, inf)):
        if family.kind == "histogram" or not is_exported(series.keys) or family.name.startswith(_OWN_FIGURES):
            continue
        if family.kind == "counter":
            rates = increase(series.values[:, :-1], series.values[:, 1:]) / np.diff(series.times)[:, None]
            series = Series(series.metrics, series.times[1:], series.keys, rates)
        values = np.full((1, len(steps), len(series.keys)), np.nan)
        fill(values, series, series.keys, edges, valid_s)
        found[family].append(([(target, None, each) for each in _told_apart(series.keys)], values[0]))
    for family, parts in found.items():
        columns = [column for of_target, _ in parts for column in of_target]
        metric = Metric(family.name, unit_of(family), family.help)
        yield from _moves(
            metric, columns, np.hstack([values for _, values in parts]), split, is_exported=True
        )


def _told_apart(keys: Sequence[Labels]) -> list[str]:
    """DCGM gives each GPU several labels that all say the same, so `gpu` stands for them."""
    shared = set(keys[0]).intersection(*keys)
    own = [{name: value for name, value in key if (name, value) not in shared} for key in keys]
    own = [
        {name: each[name] for name in each if name in ("gpu", EXPORTER_LABEL)} if "gpu" in each else each
        for each in own
    ]
    return [", ".join(f"{name}={value}" for name, value in each.items()) for each in own]


def _read(
    history: History, names: list[str], dp_rank: int | None, steps: Steps
) -> Iterator[tuple[Metric, list[_Column], Floats]]:
    start, end = float(steps.edges[0]), min(float(steps.edges[-1]), history.now())
    for group in history.catalog.groups.values():
        if group.key not in (None, "dp_rank"):
            continue
        keys = {name: history.keys(name, group, start, end) if group.key else NO_KEY for name in names}
        if group.key and dp_rank is not None:
            keys = {name: (dp_rank,) for name, ranks in keys.items() if dp_rank in ranks}
        # Charted metrics are read apart, since only they can come from the minutes' summaries.
        for charted in (True, False):
            metrics = [
                each for each in group.metrics if each.charted == charted and _is_compared(each, group)
            ]
            if metrics and any(keys.values()):
                series = history.fleet_series(tuple(each.name for each in metrics), steps, keys)
                columns = [(name, key if group.key else None, "") for name, key in series.keys]
                yield from ((each, columns, part) for each, part in zip(metrics, series.values, strict=True))


def _is_compared(metric: Metric, group: Group) -> bool:
    if group.name not in BUILT_IN.groups:
        return metric.kind == "gauge"
    return (metric.charted or metric.name in _UNCHARTED) and metric.name not in _LEFT_OUT


def _moves(
    metric: Metric, columns: list[_Column], values: Floats, split: int, is_exported: bool = False
) -> Iterator[Change]:
    """The column that rose most, and the one that fell most. What is unknown on either side did not move."""
    usable = np.flatnonzero((_known(values[:split]) >= _LEAST_STEPS) & (_known(values[split:]) > 0))
    if not len(usable):
        return
    shares = [share for share, _ in _MEASURES.values()]
    before, during = (_quantiles(side[:, usable], shares) for side in (values[:split], values[split:]))
    p10, p25, p75, p90 = _quantiles(values[:split, usable], [0.1, 0.25, 0.75, 0.9])
    # Both are the standard deviation of normal noise. The median gets the one that an earlier burst, or an
    # onset that was noticed late, does not widen.
    inner, outer = (p75 - p25) / 1.35, (p90 - p10) / 2.56
    spread = np.array([inner if measure == "median" else outer for measure in _MEASURES])
    size, level = np.abs(during - before), np.maximum(np.abs(before), np.abs(during))
    smallest = _SMALLEST_BY_NAME.get(metric.name, _SMALLEST.get(metric.unit, 0))
    least_share, sensor = _LEAST_SHARE, SENSORS.get(metric.name) if is_exported else None
    if sensor:  # A temperature matters long before it has moved by a quarter.
        least_share, smallest = 0, abs(sensor.least) / sensor.scale
    is_move = (
        (size > 0) & (size >= smallest) & (size >= least_share * level) & (size >= _LEAST_SPREADS * spread)
    )
    weights = np.array([[weight] for _, weight in _MEASURES.values()])
    if metric in KV.metrics:  # The cache's figures follow any change of load, and would crowd that out.
        weights = weights * _CACHE_WEIGHT
    if is_exported and not sensor:  # Among the hundreds of a machine's series, some always move.
        weights = weights * _EXPORTED_WEIGHT
    with np.errstate(invalid="ignore", divide="ignore"):
        whole = size + smallest if sensor else level + smallest
        scores = weights * np.minimum(size / whole, 1) * size / (size + spread)
    for direction in (during > before, during < before):
        moved = np.where(is_move & direction, scores, 0)
        if moved.any():
            measure, place = np.unravel_index(moved.argmax(), moved.shape)
            alike = (moved > 0) & (size >= size[measure, place] / 2)
            target, dp_rank, labels = columns[usable[place]]
            yield Change(
                metric.name,
                target,
                dp_rank,
                before=float(before[measure, place]),
                during=float(during[measure, place]),
                unit=metric.unit,
                measure=list(_MEASURES)[measure],
                score=round(float(moved.max()), 3),
                others=int(alike.any(axis=0).sum()) - 1,
                values=tuple(values[:, usable[place]].tolist()),
                labels=labels,
            )


def _known(values: Floats) -> Floats:
    counts: Floats = np.isfinite(values).sum(axis=0)
    return counts


def _quantiles(values: Floats, shares: list[float]) -> Floats:
    """Of each column's known values. `nanquantile` would loop over the columns in Python."""
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=0)
    places = np.round(np.outer(shares, _known(values) - 1)).astype(int)
    return np.take_along_axis(ordered, places, axis=0)


def _distinct(moved: list[Change], split: int) -> list[Change]:
    families: dict[tuple[tuple[str, ...], bool], list[Change]] = {}
    for change in moved:
        family = _FAMILY_OF.get(change.metric, (change.metric,))
        families.setdefault((family, change.during > change.before), []).append(change)
    chosen = []
    for (family, _), members in families.items():
        best = max(change.score for change in members)
        close = {change.metric: change for change in members if change.score >= 0.7 * best}
        chosen.append(next(close[name] for name in family if name in close))
    kept: list[Change] = []
    for change in sorted(chosen, key=lambda change: -change.score):
        if len(kept) < MOST_CHANGES and not any(_are_twins(change, other, split) for other in kept):
            kept.append(change)
    return kept


def _are_twins(one: Change, other: Change, split: int) -> bool:
    """Whether two series correlate before and in the range. Across its start, any two jumps would."""
    pair = np.array([one.values, other.values])
    for side in (pair[:, :split], pair[:, split:]):
        known = side[:, np.isfinite(side).all(axis=0)]
        if known.shape[1] < 2 * _LEAST_STEPS or not np.ptp(known, axis=1).all():
            return False
        if abs(np.corrcoef(known)[0, 1]) < _SAME_WIGGLE:
            return False
    return True
