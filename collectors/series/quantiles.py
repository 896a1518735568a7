"""Quantiles of cumulative histograms."""

import numpy as np

from sglscope.collectors.series.samples import Floats


def histogram_quantile(quantile: float, bounds: Floats, counts: Floats) -> float:
    """Prometheus's function of that name: linear within a bucket, and the last finite bound beyond it.

    `bounds` ascend and end in infinity. A bucket whose count is NaN does not exist.
    """
    exists = ~np.isnan(counts)
    bounds, counts = bounds[exists], np.maximum.accumulate(counts[exists])
    if len(bounds) < 2 or not np.isposinf(bounds[-1]) or counts[-1] <= 0:
        return np.nan
    wanted = quantile * counts[-1]
    bucket = int(np.searchsorted(counts, wanted))
    if bucket == len(bounds) - 1:
        return float(bounds[-2])
    if bucket == 0 and bounds[0] <= 0:
        return float(bounds[0])
    if counts[bucket] == 0:  # the quantile 0, in an empty bucket
        return np.nan
    lower, below = (bounds[bucket - 1], counts[bucket - 1]) if bucket else (0.0, 0.0)
    return float(lower + (bounds[bucket] - lower) * (wanted - below) / (counts[bucket] - below))
