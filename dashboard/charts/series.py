"""Declares the chart of any series, with the lines that it has in a window."""

import re
from collections.abc import Collection
from math import inf, nextafter

import numpy as np
from msgspec.structs import replace

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.palette import MOST_LINES
from sglscope.dashboard.scope import Scope
from sglscope.model.families import CustomChart, Labels
from sglscope.storage.names import kind_of, limits_of, unit_of
from sglscope.storage.queries import QUANTILES, answer, bucket_shares

_MOST_ROWS = 40


def series_chart(custom: CustomChart, scope: Scope, wide: bool = False) -> Chart:
    """With the lines that reach highest in the window. Raises InputError for an unknown series or label."""
    history, query = scope.history, custom.query
    if rank := scope.selection.rank:
        query = replace(query, where=(*query.where, ("dp_rank", (str(rank.dp_rank),))))
    family, unit = kind_of(history, query.series).family, unit_of(history, query)
    span = (scope.start, nextafter(scope.end, inf))
    empty = limits_of(history, query.series, scope.zone) or "Nothing in this window."
    if custom.heat:
        if family.kind != "histogram":
            raise InputError(f"{family.name} is a {family.kind}, and only a histogram has a heat map.")
        shares = bucket_shares(history, query, scope.names, *span)
        used = np.flatnonzero(np.nan_to_num(shares.values[0]).any(axis=0))
        bounds = (
            shares.keys[max(0, used[0] - 1) : used[-1] + 2][-_MOST_ROWS:]
            if len(used)
            else shares.keys[-1:] or (inf,)
        )
        labels = tuple("more" if each == inf else f"≤ {words.quantity(each, unit)}" for each in bounds)
        note = "each bucket's share"
        return Chart(
            custom.title,
            (family.name,),
            "buckets",
            labels[::-1],
            note,
            empty,
            wide=wide,
            query=query,
            lines=bounds[::-1],
            series_unit="ratio",
        )
    peaks = {
        (target, key, metric): float(np.fmax.reduce(series[metric][:, place], initial=-inf))
        for target, series in answer(history, query, scope.names, *span).items()
        for place, key in enumerate(series.keys)
        for metric in series.metrics
    }
    if len(peaks) > len(QUANTILES) and family.kind == "histogram":
        peaks = {line: peak for line, peak in peaks.items() if line[2] == "p90"}
    shown = set(sorted(peaks, key=lambda line: -peaks[line])[:MOST_LINES])
    lines = tuple(line for line in peaks if line in shown)
    labels = tuple(_label(*line, lines, len(scope.fleet) > 1) or family.name for line in lines)
    how = {"counter": "per second", "histogram": "over a minute"}.get(family.kind)
    how = "p90 over a minute" if {line[2] for line in lines} == {"p90"} else how
    remarks = [
        f"divided by {query.per}" if query.per else how,
        f"the highest {len(lines)} of {len(peaks):,}" * (len(peaks) > len(lines)),
    ]
    note = "; ".join(filter(None, remarks))
    return Chart(
        custom.title,
        (family.name,),
        "series",
        labels,
        note,
        empty,
        wide=wide,
        query=query,
        lines=lines,
        series_unit=unit,
    )


def chart_or_reason(custom: CustomChart, scope: Scope, wide: bool = False) -> Chart:
    """A chart that cannot be drawn is empty, and says why."""
    try:
        return series_chart(custom, scope, wide)
    except InputError as error:
        return Chart(
            custom.title, (custom.query.series,), "series", empty=str(error), wide=wide, series_unit="number"
        )


def _label(
    target: str, key: Labels, metric: str, lines: Collection[tuple[str, Labels, str]], has_targets: bool
) -> str:
    # A word such as "decode" speaks for itself, but a number or a truth value needs its label's name.
    parts = [
        f"{name.removeprefix('dp_')} {value or '–'}"
        if not re.match(r"(?!true|false)[a-zA-Z/]", value)
        else value
        for name, value in key
    ]
    return " · ".join([*[target] * has_targets, *parts, *[metric] * (len({line[2] for line in lines}) > 1)])
