"""Defines the arrays in which numbers enter and leave a History. NaN is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import isnan, nan
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sglscope.model.catalog import Group

Floats = NDArray[np.float64]
Key = Any  # a rank, a bucket's upper bound or a route, as `Group.key` says
NO_KEY = (0,)  # the keys of a group that has one series per target
_AGGREGATED: tuple[str, ...] = (
    "num_running_reqs",
    "num_waiting_reqs",
    "num_used_tokens",
    "num_total_tokens",
    "token_usage",
    "gen_throughput",
    "utilization",
)


@dataclass(slots=True)  # A frozen one takes three times as long to make, and every poll makes several.
class Sample:
    """A whole group at one time: a row per metric, a column per key."""

    group: Group
    time: float
    keys: tuple[Key, ...]
    values: Floats

    @classmethod
    def unknown(cls, group: Group, time: float, keys: Sequence[Key] = NO_KEY) -> Self:
        """A sample to fill in. Stored as it is, it marks a gap."""
        return cls(group, time, tuple(keys), np.full((len(group.rows), len(keys)), np.nan))

    def __getitem__(self, metric: str) -> Floats:
        row: Floats = self.values[self.group.rows[metric]]
        return row

    def __setitem__(self, metric: str, values: ArrayLike) -> None:
        self.values[self.group.rows[metric]] = values


@dataclass(frozen=True, slots=True)
class Series:
    """Some metrics of one group over time: `values[metric, time, key]`."""

    metrics: tuple[str, ...]
    times: Floats
    keys: tuple[Key, ...]
    values: Floats

    def __getitem__(self, metric: str) -> Floats:
        by_time_and_key: Floats = self.values[self.metrics.index(metric)]
        return by_time_and_key

    def __len__(self) -> int:
        return len(self.times)


def join(metrics: tuple[str, ...], parts: Sequence[Series]) -> Series:
    """Put consecutive parts end to end. A key is unknown in the parts that lack it."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return Series(metrics, np.empty(0), (), np.empty((len(metrics), 0, 0)))
    if len(parts) == 1:
        return parts[0]
    keys = tuple(sorted({key for keys in {part.keys for part in parts} for key in keys}))
    times = np.concatenate([part.times for part in parts])
    return Series(metrics, times, keys, np.concatenate([with_keys(part, keys) for part in parts], axis=1))


def with_keys(series: Series | Sample, keys: tuple[Key, ...]) -> Floats:
    """The values, with exactly these keys along the last axis."""
    if series.keys == keys:
        return series.values
    place = {key: index for index, key in enumerate(series.keys)}
    wanted = [index for index, key in enumerate(keys) if key in place]
    values = np.full((*series.values.shape[:-1], len(keys)), np.nan)
    values[..., wanted] = series.values[..., [place[keys[index]] for index in wanted]]
    return values


class ByMetric(Protocol):
    """Gives each rank's value of a metric."""

    def __getitem__(self, metric: str, /) -> Floats: ...


def aggregate(loads: ByMetric) -> dict[str, float | None]:
    """The `aggregate` that SGLang sent up to 0.5.12, by its formulas."""
    started = [size != 0 for size in loads["max_total_num_tokens"].tolist()]
    count = sum(started)
    running, waiting, used, total, usage, throughput, utilization = (
        sum(compress(loads[name].tolist(), started)) if count else nan for name in _AGGREGATED
    )

    def whole(value: float) -> int | None:
        return None if isnan(value) else int(value)

    def mean(value: float, decimals: int) -> float | None:
        return None if isnan(value) else round(value / count, decimals)

    return {
        "total_running_reqs": whole(running),
        "total_waiting_reqs": whole(waiting),
        "total_reqs": whole(running + waiting),
        "total_used_tokens": whole(used),
        "total_tokens": whole(total),
        "avg_token_usage": mean(usage, 4),
        "avg_throughput": mean(throughput, 2),
        "avg_utilization": mean(utilization, 4),
    }
