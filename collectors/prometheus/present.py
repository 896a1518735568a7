"""The whole fleet at one time, as Prometheus has it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from sglscope.collectors.prometheus import layouts
from sglscope.collectors.prometheus.api import Api
from sglscope.collectors.prometheus.layouts import USER_LABEL, Fields
from sglscope.collectors.prometheus.names import EXPORTED_GROUPS
from sglscope.collectors.prometheus.rows import Rows, fields_of, record
from sglscope.collectors.prometheus.values import samples_at
from sglscope.collectors.protocol.loads import FIELDS, Loads, aggregate
from sglscope.collectors.series.catalog import KV, LOADS, Group, rows_in
from sglscope.collectors.series.records import KvSharing, KvStream, Row, TargetInfo, Tier
from sglscope.collectors.series.samples import Sample, with_keys

INFO_SERIES = layouts.TARGETS.names[0]
CLOCK_SERIES = layouts.COLLECTOR.names[0]

_MISSED_FOR = "1h"  # after that, a target that no collector exports counts as departed
_NO_COLLECTOR = "Prometheus gets nothing from the collector of this server, so its state is unknown."
_DEPARTED = "No collector exports it any more."
_NO_KV_DETAIL = "Prometheus holds no eviction ages and no rank × rank map; a server's peers are its shard's."
_KV_FIGURES = ("clears", "lost_batches", "decode_errors", "sampled_one_in")  # in the catalog, after "kv_"


@dataclass(frozen=True)
class Present:
    time: float
    rows: Rows
    targets: dict[str, TargetInfo]
    samples: dict[Group, dict[str, Sample]]
    tables: dict[type[Row], dict[str, list[Row]]]
    problems: list[str]


def read_present(api: Api, time: float) -> Present:
    rows = Rows(api.instant(api.select(*(name for layout in layouts.ALL for name in layout.names)), time))
    samples = {group: samples_at(api, group, time) for group in EXPORTED_GROUPS}
    missing = _missing(api, time)
    targets = {}
    for row in [*missing, *rows.of(layouts.TARGETS)]:
        name, loads = row["target"], samples[LOADS].get(row["target"])
        # A rank that is known and silent has no series, and must still show.
        if ranks := tuple(sorted({*row.get("dp_ranks", ()), *(loads.keys if loads else ())})):
            values = with_keys(loads or Sample.unknown(LOADS, time, ranks), ranks)
            samples[LOADS][name] = Sample(LOADS, time, ranks, values)
        targets[name] = replace(_target(row), aggregate=_aggregate(loads) if loads else {})
    problems = [row["problem"] for row in rows.of(layouts.PROBLEMS)]
    if missing:
        collectors = sorted({row.get("instance", "a collector") for row in missing})
        problems.append(
            f"Prometheus gets nothing from {', '.join(collectors[:5])}, "
            f"so there is no data for {len(missing):,} of {len(targets):,} servers."
        )
    elif not rows.of(layouts.COLLECTOR):
        problems.append("Prometheus gets nothing from any collector.")
    return Present(time, rows, targets, samples, _tables(rows, samples[KV]), problems)


def departed(target: TargetInfo) -> TargetInfo:
    return replace(target, state="departed", detail=_DEPARTED, failed_polls=0, aggregate={})


def read_past_targets(api: Api, start: float, end: float) -> dict[str, TargetInfo]:
    label_sets = {
        labels.get("target"): labels for labels in api.label_sets(api.select(INFO_SERIES), start, end)
    }
    return {name: departed(_target(fields_of(labels))) for name, labels in label_sets.items() if name}


def _missing(api: Api, time: float) -> list[Fields]:
    """The targets that vanished along with their collector."""
    info = api.select(INFO_SERIES)
    query = (
        f"last_over_time({info}[{_MISSED_FOR}]) unless on (target) {info} "
        f"unless on (job, instance) {api.select(CLOCK_SERIES)}"
    )
    rows = [fields_of(result.metric) for result in api.instant(query, time)]
    left = {row["target"] for row in rows if row.get("state") == "departed"}
    # Of a target's several series, the one that knows most.
    fullest = {row["target"]: row for row in sorted(rows, key=lambda row: len(row.get("dp_ranks", ())))}
    unknown = {"state": "unreachable", "detail": _NO_COLLECTOR}
    return [row | unknown for name, row in fullest.items() if name not in left]


def _target(row: Fields) -> TargetInfo:
    labels = {
        name.removeprefix(USER_LABEL): text for name, text in row.items() if name.startswith(USER_LABEL)
    }
    kv_detail = row.get("kv_detail", _NO_KV_DETAIL)
    return record(TargetInfo, row, name=row["target"], labels=labels, kv_detail=kv_detail)


def _aggregate(sample: Sample) -> dict[str, int | float | None]:
    unknown = np.full(len(sample.keys), np.nan)
    values = np.array([sample[name] if name in rows_in(LOADS) else unknown for name in FIELDS])
    return aggregate(Loads("", sample.keys, values))


def _tables(rows: Rows, kv: Mapping[str, Sample]) -> dict[type[Row], dict[str, list[Row]]]:
    tiers: dict[tuple[str, str], dict[str, Tier]] = defaultdict(dict)
    for row in rows.of(layouts.KV_TIERS):
        tiers[row["target"], row["dp_rank"]][row["tier"]] = record(Tier, row)
    tables: dict[type[Row], dict[str, list[Row]]] = {}
    for row_type, layout in layouts.TABLES.items():
        table = tables[row_type] = {}
        for row in rows.of(layout):
            if row_type is KvStream:
                row |= _kv_figures(kv.get(row["target"]), int(row["dp_rank"]))
                row["tiers"] = tiers[row["target"], row["dp_rank"]]
            elif row_type is KvSharing:
                row["detail"] = f"{row.get('detail', '')} {_NO_KV_DETAIL}".strip()
            table.setdefault(row["target"], []).append(record(row_type, row))
    for streams in tables[KvStream].values():
        streams.sort(key=attrgetter("dp_rank"))  # as labels, 10 comes before 2
    return tables


def _kv_figures(sample: Sample | None, rank: int) -> Fields:
    if sample is None or rank not in sample.keys:
        return {}
    figures = {name: float(sample[f"kv_{name}"][sample.keys.index(rank)]) for name in _KV_FIGURES}
    return {name: int(figure) for name, figure in figures.items() if not isnan(figure)}
