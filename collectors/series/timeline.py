"""One target's samples of one group: raw for a short time, then as minimum, mean and maximum per minute."""

from dataclasses import replace
from functools import cache

import numpy as np

from sglscope.collectors.series.catalog import Group, names_in
from sglscope.collectors.series.samples import Sample, Series
from sglscope.collectors.series.track import Track

STATISTICS = ("min", "mean", "max")
_TICK = 1e-6  # times are kept to the microsecond, as files keep them


@cache
def minute_names(group: Group) -> tuple[str, ...]:
    return tuple(f"{name}_{statistic}" for statistic in STATISTICS for name in names_in(group, True))


class Timeline:
    def __init__(self, group: Group, raw_s: float, minutes_s: float, stagger: int = 0) -> None:
        """`stagger` shifts packing by so many rows, and the closing of each minute by so many seconds."""
        self.group, self._stagger = group, stagger
        self.raw = Track(names_in(group), stagger)
        self.minutes = Track(minute_names(group), stagger)
        self.latest: Sample | None = None
        self._raw_s, self._minutes_s = raw_s, minutes_s

    def append(self, sample: Sample) -> None:
        time = round(sample.time, 6)
        if self.latest is not None:
            time = max(time, round(self.latest.time + _TICK, 6))  # in order even if the clock steps back
            was_open, now_open = ((then - self._stagger) // 60 * 60 for then in (self.latest.time, time))
            if now_open != was_open:
                for minute in sorted({was_open, self.latest.time // 60 * 60} - {now_open}):
                    self._close_minute(minute)
                self.raw.drop_before(min(time - self._raw_s, now_open))
                self.minutes.drop_before(time - self._minutes_s)
        self.raw.append(time, sample.keys, sample.values)
        self.latest = replace(sample, time=time)

    def extend(self, series: Series) -> None:
        """Add raw rows that were read from a file."""
        if len(series):
            self.raw.extend(series)
            self.latest = Sample(
                self.group, float(series.times[-1]), series.keys, series.values[:, -1].copy()
            )

    def _close_minute(self, minute: float) -> None:
        charted = names_in(self.group, True)
        done = self.minutes.span()
        if not charted or (done and done[1] >= minute):
            return
        if not len(series := self.raw.read(charted, minute, minute + 60)):
            return
        counts = np.count_nonzero(~np.isnan(series.values), axis=1)
        means = np.nansum(series.values, axis=1) / np.where(counts, counts, np.nan)
        lowest, highest = np.fmin.reduce(series.values, axis=1), np.fmax.reduce(series.values, axis=1)
        # A mean needs no more digits than float32 has, and then packs to half the size.
        means = np.clip(means.astype(np.float32), lowest, highest)
        self.minutes.append(minute, series.keys, np.concatenate([lowest, means, highest]))
