"""Reads the whole fleet at one time from Prometheus, and rebuilds findings and events from their series."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan
from operator import attrgetter

from msgspec.structs import replace

from sglscope.common import limits
from sglscope.model.catalog import BUILT_IN, KV, LOADS, Catalog, Group
from sglscope.model.messages import from_words, message
from sglscope.model.records import (
    WHOLE_FLEET,
    Describe,
    Event,
    Finding,
    KvSharing,
    KvStream,
    Row,
    TargetInfo,
    Tier,
)
from sglscope.model.samples import Sample, aggregate, with_keys
from sglscope.storage.prometheus import schema
from sglscope.storage.prometheus.api import Api, RowDecoder, fields_of, record
from sglscope.storage.prometheus.schema import Fields
from sglscope.storage.prometheus.values import samples_at

INFO_SERIES = schema.TARGETS.names[0]
CLOCK_SERIES = schema.COLLECTOR.names[0]

_MISSED_FOR = "1h"  # After that, a target that no collector exports counts as departed.
_KV_FIGURES = ("clears", "lost_batches", "decode_errors", "sampled_one_in")  # The catalog prefixes `kv_`.
_Key = tuple[str, str, float]


@dataclass(frozen=True)
class FleetState:
    """The whole fleet at one time."""

    time: float
    catalog: Catalog
    rows: RowDecoder
    targets: dict[str, TargetInfo]
    samples: dict[str, dict[str, Sample]]
    tables: dict[type[Row], dict[str, list[Row]]]
    problems: list[str]


def read_fleet_state(api: Api, describe: Describe, time: float) -> FleetState:
    rows = RowDecoder(
        api.instant(api.select(*(name for record_series in schema.ALL for name in record_series.names)), time)
    )
    catalog = BUILT_IN.including(*(record(Group, row["declaration"]) for row in rows.of(schema.GROUPS)))
    samples = {
        group.name: samples_at(api, group, time)
        for group in catalog.groups.values()
        if schema.exported(group)
    }
    missing = _missing(api, time)
    targets = {}
    for row in [*missing, *rows.of(schema.TARGETS)]:
        name, loads = row["target"], samples[LOADS.name].get(row["target"])
        # A silent rank has no series, but has to be shown all the same.
        if ranks := tuple(sorted({*row.get("dp_ranks", ()), *(loads.keys if loads else ())})):
            values = with_keys(loads or Sample.unknown(LOADS, time, ranks), ranks)
            samples[LOADS.name][name] = Sample(LOADS, time, ranks, values)
        targets[name] = replace(_target(row), aggregate=aggregate(loads) if loads else {})
    problems = [row["problem"] for row in rows.of(schema.PROBLEMS)]
    if missing:
        collectors = sorted({row.get("instance", "a collector") for row in missing})
        problems.append(
            f"Prometheus gets nothing from {', '.join(collectors[:5])}, "
            f"so there is no data for {len(missing):,} of {len(targets):,} servers."
        )
    elif not rows.of(schema.COLLECTOR):
        problems.append("Prometheus gets nothing from any collector.")
    tables = _tables(rows, samples[KV.name])
    for finding in findings_in(rows, describe):
        tables.setdefault(Finding, {}).setdefault(finding.target, []).append(replace(finding, until=None))
    return FleetState(time, catalog, rows, targets, samples, tables, problems)


def departed(target: TargetInfo) -> TargetInfo:
    return replace(target, state="departed", detail=message("not-exported"), failed_polls=0, aggregate={})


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
    # A target can have several series. Take the one that lists the most ranks.
    fullest = {row["target"]: row for row in sorted(rows, key=lambda row: len(row.get("dp_ranks", ())))}
    unknown = {"state": "unreachable", "detail": message("no-collector")}
    return [row | unknown for name, row in fullest.items() if name not in left]


def _target(row: Fields) -> TargetInfo:
    labels = {
        name.removeprefix(schema.USER_LABEL): text
        for name, text in row.items()
        if name.startswith(schema.USER_LABEL)
    }
    return record(
        TargetInfo, {"kv_detail": message("kv-not-exported")} | row, name=row["target"], labels=labels
    )


def _tables(rows: RowDecoder, kv: Mapping[str, Sample]) -> dict[type[Row], dict[str, list[Row]]]:
    tiers: dict[tuple[str, str], dict[str, Tier]] = defaultdict(dict)
    for row in rows.of(schema.KV_TIERS):
        tiers[row["target"], row["dp_rank"]][row["tier"]] = record(Tier, row)
    tables: dict[type[Row], dict[str, list[Row]]] = {}
    for row_type, record_series in schema.TABLES.items():
        table = tables[row_type] = {}
        for row in rows.of(record_series):
            if row_type is KvStream:
                row |= _kv_figures(kv.get(row["target"]), int(row["dp_rank"]))
                row["tiers"] = tiers[row["target"], row["dp_rank"]]
            elif row_type is KvSharing:
                row["detail"] = message("kv-not-exported").followed_by(from_words(row).get("detail"))
            table.setdefault(row["target"], []).append(record(row_type, row))
    for streams in tables[KvStream].values():
        streams.sort(key=attrgetter("dp_rank"))  # As labels, 10 sorts before 2.
    return tables


def _kv_figures(sample: Sample | None, rank: int) -> Fields:
    if sample is None or rank not in sample.keys:
        return {}
    figures = {name: float(sample[f"kv_{name}"][sample.keys.index(rank)]) for name in _KV_FIGURES}
    return {name: int(figure) for name, figure in figures.items() if not isnan(figure)}


class EventLog:
    """Findings and other events, as read back from their series."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self.events: list[Event] = []  # In order of time. The list is replaced, never changed.
        self._onsets: dict[_Key, Finding] = {}
        self._last_words: dict[_Key, Finding] = {}  # Their `until` is when they were last seen.
        self._others: dict[tuple[str, str, float, str], Event] = {}

    def add(self, rows: RowDecoder) -> list[Finding]:
        """Add the events in series of the past or the present, and return their findings."""
        for row in rows.of(schema.EVENTS):
            event = record(Event, {**row, "target": row.get("target") or WHOLE_FLEET})
            self._others[event.target, event.kind, event.time, str(event.message)] = event
        for row in sorted(rows.of(schema.FINDINGS), key=lambda row: row["seen"]):
            self._onsets.setdefault(_identity(row), record(Finding, row))
        found = findings_in(rows, self._describe)
        self._last_words |= {finding.identity: finding for finding in found}
        return found

    def publish(self, present: RowDecoder) -> None:
        """Bring `events` up to date. A finding that is not in the present has ended."""
        in_force = {finding.identity for finding in self.add(present)}
        events = list(self._others.values())
        for key, onset in self._onsets.items():
            events.append(Event.about(onset, onset.since))
            if key not in in_force:
                last = self._last_words[key]
                events.append(Event.about(last, max(last.since, last.until or 0)))
        events.sort(key=attrgetter("time"))
        for event in events[: -limits.EVENTS]:
            if event.finding is None:
                del self._others[event.target, event.kind, event.time, str(event.message)]
            elif event.kind == "finding-end":
                key = event.finding.identity
                del self._onsets[key], self._last_words[key]
        self.events = events[-limits.EVENTS :]


def findings_in(rows: RowDecoder, describe: Describe) -> list[Finding]:
    """The findings with their latest evidence. Each one's `until` is when it was last seen."""
    evidence = {_identity(row): row.get("facts", {}) for row in rows.of(schema.FINDING_FACTS)}
    for row in rows.of(schema.FINDING_EVIDENCE):
        evidence.get(_identity(row), {})[row["name"]] = row["number"]
    found = {}
    for row in sorted(rows.of(schema.FINDINGS), key=lambda row: row["seen"]):
        key = _identity(row)
        finding = record(Finding, row, until=row["seen"], evidence=evidence.get(key, {}))
        found[key] = describe(finding) or finding
    return list(found.values())


def _identity(row: Fields) -> _Key:
    return row["target"], row["rule"], float(row["since"])
