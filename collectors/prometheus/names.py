"""The catalog's metrics as Prometheus wants them: in base units, with the unit and `_total` at the end."""

import re
from dataclasses import dataclass

import numpy as np

from sglscope.collectors.series.catalog import GROUPS, HISTOGRAMS, METRICS, Metric
from sglscope.collectors.series.samples import Floats

PREFIX = "sglscope_"
PEAK_WINDOW_S = 15.0

# SGLang exports its histograms itself. Their quantiles are in another group.
EXPORTED_GROUPS = tuple(group for group in GROUPS.values() if group is not HISTOGRAMS)

# Each unit that is not a base unit by its own name: the base unit, and how many of ours make one.
_BASE_UNITS = {
    "s": ("seconds", 1.0),
    "ms": ("seconds", 1e3),
    "µs": ("seconds", 1e6),
    "GB": ("bytes", 2.0**-30),
    "GB/s": ("bytes_per_second", 2.0**-30),
    "tokens/s": ("tokens_per_second", 1.0),
    "/s": ("per_second", 1.0),
}
_UNIT_AT_END = re.compile(r"((_tokens)?_per_s|_gb_s|_gb|_ms|_us|_s)$")


@dataclass(frozen=True, slots=True)
class Exported:
    metric: Metric
    name: str
    peak_name: str | None  # if it is charted, and sampled more often than Prometheus scrapes
    per_base_unit: float

    def to_base_unit(self, values: Floats) -> Floats:
        return values / self.per_base_unit

    def from_base_unit(self, values: Floats) -> Floats:
        if self.per_base_unit == 1:
            return values
        return np.round(values * self.per_base_unit, 0 if self.metric.integer else 9)


def _export(metric: Metric) -> Exported:
    name = metric.name.removeprefix("total_").removesuffix("_total")
    unit, per_base_unit = _BASE_UNITS.get(metric.unit, (None, 1.0))
    if unit:
        name = f"{_UNIT_AT_END.sub('', name)}_{unit}"
    if metric.kind == "counter":
        name += "_total"
    has_peak = metric.charted and (metric.group.period_s or 1) <= 1
    return Exported(metric, PREFIX + name, f"{PREFIX}peak_{name}" if has_peak else None, per_base_unit)


EXPORTED = {name: _export(metric) for name, metric in METRICS.items() if metric.group in EXPORTED_GROUPS}
