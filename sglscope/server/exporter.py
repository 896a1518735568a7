"""Exports a History's present state as Prometheus metrics. What is unknown has no series."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from math import isfinite
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.samples import Sample as Point

from sglscope.model.catalog import HEALTH, LOADS, Group
from sglscope.model.messages import in_words
from sglscope.model.notes import NOTE
from sglscope.model.records import Event, Finding, KvStream, Service, TargetInfo
from sglscope.model.samples import Floats, Sample, with_keys
from sglscope.storage.history import History
from sglscope.storage.prometheus import schema
from sglscope.storage.prometheus.history import PrometheusHistory
from sglscope.storage.prometheus.schema import Fields, MetricSeries, RecordSeries, exported

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_DEAD = ("departed", "unreachable")
_EVENT_KINDS = ("restart", "gap", "recovery", "clear", "deploy")
_EVENT_SHOWN_S = 300.0
_MOST_NOTES = 20
_WORDED: WeakKeyDictionary[History, dict[tuple[str, str, float], Finding]] = WeakKeyDictionary()
_PROCESS = ProcessCollector(registry=None)

Labels = dict[str, str]


def render(history: History) -> bytes:
    return generate_latest(_Collector(history))


class _Collector:
    def __init__(self, history: History) -> None:
        self._history, self._now = history, history.now()

    def collect(self) -> Iterator[Family]:
        yield from _PROCESS.collect()
        if isinstance(self._history, PrometheusHistory):
            return  # If Prometheus scraped its own data back, a dead shard's figures would never expire.
        targets = self._history.subjects()
        for group in filter(exported, self._history.catalog.groups.values()):
            yield from self._group(group, targets)
        for record_series, rows in self._records(targets).items():
            yield from _families(record_series, rows)

    def _group(self, group: Group, targets: list[TargetInfo]) -> Iterator[Family]:
        dead = ("departed",) if group is HEALTH else _DEAD
        alive = (target.name for target in targets if target.state not in dead)
        samples = {name: sample for name in alive if (sample := self._history.latest(name, group))}
        if not samples:
            return
        kinds = {target.name: {"kind": target.kind} for target in targets if target.kind != "server"}
        labels = [
            {"target": name, group.key: str(key)} if group.key else {"target": name, **kinds.get(name, {})}
            for name, sample in samples.items()
            for key in sample.keys
        ]
        metrics = list(exported(group).values())
        values = np.hstack([sample.values for sample in samples.values()])
        for series, row in zip(metrics, values, strict=True):
            yield from _family(series, series.name, series.metric.help, labels, row)
        if peaked := [series for series in metrics if series.peak_name]:
            names = [series.metric.name for series in peaked]
            peaks = np.hstack([self._peaks(name, sample, names) for name, sample in samples.items()])
            for series, row in zip(peaked, peaks, strict=True):
                text = f"{series.metric.help}; the highest of the last {schema.PEAK_WINDOW_S:g} s"
                yield from _family(series, str(series.peak_name), text, labels, row)

    def _peaks(self, target: str, latest: Sample, names: list[str]) -> Floats:
        recent = with_keys(self._history.series(target, names, self._now - schema.PEAK_WINDOW_S), latest.keys)
        highest = np.fmax.reduce(recent, axis=1, initial=-np.inf)
        return np.maximum(highest, [latest[name] for name in names])  # An unknown value has no peak.

    def _records(self, targets: list[TargetInfo]) -> dict[RecordSeries, list[Fields]]:
        history, origin = self._history, self._history.origin
        present = {target.name for target in targets if target.state != "departed"}
        alive = {target.name for target in targets if target.state not in _DEAD}
        servers = {target.name for target in targets if target.kind == "server"}
        streams = [stream for stream in history.table(KvStream) if stream.target in alive]
        events = history.events()
        findings = [finding for finding in history.table(Finding) if finding.target in present]
        latest_events = {
            (event.target, event.kind): {**in_words(event), "at": event.time}
            for event in events
            if event.kind in _EVENT_KINDS and event.time > self._now - _EVENT_SHOWN_S
        }
        # A note can be dated back, so its age does not tell whether Prometheus has seen it.
        notes = [{**in_words(event), "at": event.time} for event in events if event.kind == NOTE]
        return {
            schema.COLLECTOR: [{"simulated": origin.simulated, "now": self._now}],
            schema.GROUPS: [{"declaration": group} for group in history.catalog.added],
            schema.PROBLEMS: [{"problem": problem} for problem in origin.problems],
            schema.TARGETS: list(map(self._target_row, targets)),
            schema.ACTIVE_FINDINGS: list(map(in_words, findings)),
            **_finding_rows(history, findings, events),
            schema.EVENTS: [*latest_events.values(), *notes[-_MOST_NOTES:]],
            schema.KV_TIERS: [
                {"target": stream.target, "dp_rank": stream.dp_rank, "tier": name, **in_words(tier)}
                for stream in streams
                for name, tier in stream.tiers.items()
            ],
            **{
                record_series: [in_words(row) for row in history.table(row_type) if row.target in present]
                for row_type, record_series in schema.TABLES.items()
            },
            schema.TABLES[Service]: [
                in_words(row) | {"kind": "deployment" * (row.target not in servers)}
                for row in history.table(Service)
                if row.target in present
            ],
            schema.TABLES[KvStream]: list(map(in_words, streams)),
        }

    def _target_row(self, target: TargetInfo) -> Fields:
        loads = self._history.latest(target.name, LOADS)
        labels = {
            schema.USER_LABEL + re.sub(r"\W", "_", name, flags=re.ASCII): v
            for name, v in target.labels.items()
        }
        labels["kind"] = "" if target.kind == "server" else target.kind
        return {**in_words(target), **labels, "target": target.name, "dp_ranks": loads.keys if loads else ()}


def _finding_rows(
    history: History, findings: list[Finding], events: list[Event]
) -> dict[RecordSeries, list[Fields]]:
    """A number that changes is never in a label, where it would start a new series at every scrape."""
    # A finding is worded as in its latest event. That event can expire first, so the words are remembered.
    announced = {event.finding.identity: event.finding for event in events if event.finding}
    known = _WORDED.get(history, {}) | announced
    worded = _WORDED[history] = {each.identity: known.get(each.identity, each) for each in findings}
    rows: dict[RecordSeries, list[Fields]] = defaultdict(list)
    for finding in findings:
        fields, words = in_words(finding), worded[finding.identity]
        numbers = {name: value for name, value in finding.evidence.items() if type(value) in (int, float)}
        facts = {name: value for name, value in finding.evidence.items() if name not in numbers}
        if finding.evidence:
            rows[schema.FINDING_FACTS].append(fields | {"facts": facts})
        rows[schema.FINDING_EVIDENCE] += [fields | {"name": name, "number": n} for name, n in numbers.items()]
        rows[schema.FINDINGS].append(
            fields | {"message": words.message, "remedy": words.remedy, "seen": history.now()}
        )
    return rows


def _family(
    series: MetricSeries, name: str, text: str, labels: list[Labels], row: Floats
) -> Iterator[Family]:
    values = series.to_base_unit(row).tolist()
    yield from _known(name, text, series.metric.kind, zip(labels, values, strict=True))


def _families(record_series: RecordSeries, rows: list[Fields]) -> Iterator[Family]:
    by_key = {
        tuple(_labels(row, record_series.keys).items()): row for row in rows
    }  # A repeat fails the scrape.
    if record_series.info:
        fields = (*record_series.keys, *record_series.words)
        words = (
            _labels(row, [*fields, *(n for n in row if n.startswith(schema.USER_LABEL))])
            for row in by_key.values()
        )
        yield from _known(*record_series.info, "gauge", zip(words, repeat(1.0)))
    if record_series.codes:
        codes = (_labels(row, (*record_series.keys, "codes")) for row in by_key.values() if row["codes"])
        yield from _known(*record_series.codes, "gauge", zip(codes, repeat(1.0)))
    for field, gauge in record_series.figures.items():
        points = ((dict(key), row[field]) for key, row in by_key.items() if row[field] is not None)
        yield from _known(*gauge, "gauge", points)


def _known(name: str, text: str, kind: str, points: Iterable[tuple[Labels, float]]) -> Iterator[Family]:
    family = Family(name.removesuffix("_total"), text, kind)
    family.samples = [Point(name, labels, value) for labels, value in points if isfinite(value)]
    if family.samples:
        yield family


def _labels(row: Fields, fields: Sequence[str]) -> Labels:
    given = ((field, row[field]) for field in fields if row[field] not in (None, "", (), {}))
    return {
        name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for name, value in given
    }
