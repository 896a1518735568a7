"""Packs a range of a History into a zip of Parquet tables, and unpacks it. See docs/formats.md."""

import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any, Self
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.model.catalog import BUILT_IN
from sglscope.model.messages import from_words, in_words
from sglscope.model.records import TABLES, WHOLE_FLEET, Event, Finding, Row, TargetInfo
from sglscope.model.samples import Series
from sglscope.storage import formats, tables
from sglscope.storage.family_tables import FamilyRow, families_from_table, families_to_table
from sglscope.storage.findings import active_findings, worst_moment
from sglscope.storage.formats import DamageError, Manifest, SizeLimit, as_damage
from sglscope.storage.history import History
from sglscope.storage.memory import Store
from sglscope.storage.requests import thinned
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.tables import Layout, RecordT, layouts_of, records_from_table, records_to_table

_PAST_MOMENTS = 16  # At how many times in its range a snapshot holds the targets and the tables.
_RECORD_TYPES: dict[str, Any] = {formats.TARGETS_TABLE: TargetInfo, **TABLES}
_MANIFEST = "manifest.json"
_SLICE_S = 900  # of raw samples that are read at once
_PACKED_BYTES = formats.SNAPSHOT_BYTES // 2  # leaves room for base64 and the page
_STILL_NOW_S = 2.0  # a live clock has always moved on a little since the caller read it


@dataclass(frozen=True)
class Excerpt:
    """A History's records for a range of time, as they stood at its end."""

    start: float
    end: float  # excluded
    now: float
    targets: list[TargetInfo]
    events: list[Event]
    rows: dict[type[Row], list[Row]]

    @classmethod
    def of(cls, history: History, start: float, end: float, targets: Collection[str] | None) -> Self:
        present = history.now()
        now = end
        if end >= present:
            now = max(present, round(present, 6))  # as a sample of this moment was rounded
            end = tables.just_after(now)
        at = None if now >= present - (_STILL_NOW_S if history.origin.live else 0) else now
        infos = [info for info in history.targets(at) if targets is None or info.name in targets]
        names = {info.name for info in infos}
        rows = {
            kind: [row for row in history.table(kind, at=at) if row.target in names]
            for kind in TABLES.values()
        }
        if at is not None:
            rows[Finding] = [
                replace(f, until=None, ending=None) for f in active_findings(history, at) if f.target in names
            ]
        events = [event for event in history.events() if event.target in names or event.target == WHOLE_FLEET]
        return cls(start, end, now, infos, _events_for(events, start, end, now), rows)


class _PastState(msgspec.Struct):
    """One target's rows of one table, as they stood from `time` on."""

    time: float
    table: str
    target: str
    rows: list[dict[str, Any]]


def pack(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    note: str | None = None,
    redactor: Redactor | None = None,
) -> bytes:
    """An `end` at or after the History's `now()` takes everything up to and including that moment."""
    excerpt = Excerpt.of(history, start, end, targets)
    shown: Callable[[str], str] = redactor.target if redactor else str
    if note:
        if len(note) > formats.NOTE_CHARS:
            raise InputError(f"The note is longer than the limit of {formats.NOTE_CHARS:,} characters.")
        note = formats.encodable(redactor.text(note) if redactor else note)

    def records(record_type: type[RecordT], rows: list[RecordT]) -> pa.Table:
        return records_to_table(record_type, [*map(redactor.record, rows)] if redactor else rows)

    packed = {
        formats.TARGETS_TABLE: records(TargetInfo, excerpt.targets),
        formats.EVENTS_TABLE: records(Event, excerpt.events),
        formats.PAST_TABLE: records_to_table(_PastState, list(_past_states(history, excerpt, redactor))),
        **{formats.named_table(name): records(row, excerpt.rows[row]) for name, row in TABLES.items()},
    }
    requests = history.requests(excerpt.start, excerpt.end).of_targets(
        [info.name for info in excerpt.targets]
    )
    requests = thinned(requests, limits.SNAPSHOT_REQUESTS)
    packed[formats.REQUESTS_TABLE] = tables.requests_to_table(
        redactor.requests(requests) if redactor else requests
    )
    packed[formats.FAMILIES_TABLE] = families_to_table(_families(history, excerpt, redactor))
    inflated = sum(table.nbytes for table in packed.values())
    for layout in layouts_of(history.catalog):
        slices = []
        for table in _slices(history, excerpt, layout, shown):
            slices.append(table)
            inflated += table.nbytes + len(table) * formats.VALUE_BYTES
            _refuse_past(inflated, formats.INFLATED_BYTES, "in memory")
        if slices:
            packed[layout.name] = formats.to_deltas(pa.concat_tables(slices), layout.metrics)

    manifest = msgspec.structs.replace(
        Manifest.of("snapshot", history),
        end=float(excerpt.now),
        note=note,
        redacted=redactor is not None,
        charts=tuple(map(redactor.chart, history.origin.charts)) if redactor else history.origin.charts,
        tables=tuple(name for name, table in packed.items() if len(table)),
    )
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr(ZipInfo(_MANIFEST), msgspec.json.encode(manifest))
        for name in manifest.tables:
            archive.writestr(ZipInfo(f"{name}.parquet"), formats.encode_parquet_tightly(packed[name]))
    _refuse_past(buffer.tell(), _PACKED_BYTES, "in the file")
    return buffer.getvalue()


def _families(history: History, excerpt: Excerpt, redactor: Redactor | None) -> Iterator[FamilyRow]:
    """Past the limit, only every so many scrapes. Counters lose no count by that."""
    rows = list(history.families.each([info.name for info in excerpt.targets], excerpt.start, excerpt.end))
    every = 1 + sum(series.values.size for *_, series in rows) // limits.SNAPSHOT_FAMILY_VALUES
    for target, family, series in rows:
        keys = tuple(map(redactor.labels, series.keys)) if redactor else series.keys
        shown = redactor.target(target) if redactor else target
        yield shown, family, Series(series.metrics, series.times[::every], keys, series.values[:, ::every])


def _past_states(history: History, excerpt: Excerpt, redactor: Redactor | None) -> Iterator[_PastState]:
    before: dict[tuple[str, str], list[Any]] = {}
    names = [info.name for info in excerpt.targets]
    times = (
        np.linspace(max(excerpt.start, history.start()), excerpt.now, _PAST_MOMENTS, False).round(6).tolist()
    )
    # The file opens on its worst moment, so the tables have to be those of that very time.
    if (worst := worst_moment(history, excerpt.start, excerpt.now, names)) and worst.time < excerpt.now:
        times = sorted({*times, round(worst.time, 6)})
    for at in times:
        state: dict[tuple[str, str], list[Any]] = {
            (formats.TARGETS_TABLE, i.name): [i] for i in history.targets(at)
        }
        for table, row_type in TABLES.items():
            for row in history.table(row_type, at=at):
                state.setdefault((table, row.target), []).append(row)
        for table, name in product(_RECORD_TYPES, names):
            if (rows := state.get((table, name), [])) != before.get((table, name), []):
                shown = map(redactor.record, rows) if redactor else rows
                yield _PastState(
                    at, table, redactor.target(name) if redactor else name, [*map(in_words, shown)]
                )
        before = state


def _refuse_past(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise InputError(
            f"This snapshot's data would take more than the limit of {limit // MIB} MiB {where}. "
            "Choose a shorter time or fewer servers."
        )


def _slices(
    history: History, excerpt: Excerpt, layout: Layout, shown: Callable[[str], str]
) -> Iterator[pa.Table]:
    """Read samples in pieces, so that other threads can run and too long a range is refused early."""
    raw_starts = {info.name: history.raw_start(info.name, layout.group) for info in excerpt.targets}

    def table(name: str, start: float, end: float) -> pa.Table:
        runs = layout.runs(history, name, start, end)
        return tables.samples_to_table(layout, ((shown(name), run) for run in runs))

    if layout.per_minute:
        for name, raw_start in raw_starts.items():
            # A minute that runs past the end is left out where raw samples can stand in for it.
            end = excerpt.end - 59.999999 if raw_start < excerpt.end else excerpt.end
            yield table(name, excerpt.start - 59.999999, end)
        return
    start = max(excerpt.start, min(raw_starts.values(), default=inf))
    while start < excerpt.end:
        for name in raw_starts:
            yield table(name, start, min(start + _SLICE_S, excerpt.end))
        start += _SLICE_S


def unpack(data: bytes, title: str) -> Store:
    """`title` names the file, on the page and in errors."""
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            return _Unpacker(archive, title).store()
    except DamageError as error:
        raise InputError(f"{title} is damaged: {error}.") from None
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError):
        raise InputError(f"{title} is damaged: its data was cut short or changed.") from None


class _Unpacker:
    def __init__(self, archive: ZipFile, title: str) -> None:
        self._archive, self._title = archive, title
        self._size_limit = SizeLimit()
        text = self._member(_MANIFEST, formats.MANIFEST_BYTES)
        self._manifest = formats.decode_manifest(text, "snapshot", title)

    def store(self) -> Store:
        manifest = self._manifest
        if (end := manifest.end) is None:
            raise DamageError("its manifest has no end time")
        catalog = BUILT_IN.including(*manifest.groups)
        store = Store(manifest.origin(self._title), inf, inf, clock=lambda: end, catalog=catalog)
        for info in self._records(formats.TARGETS_TABLE, TargetInfo):
            store.put_target(info)
        for event in self._records(formats.EVENTS_TABLE, Event):
            store.add_event(event)
        for name, row_type in TABLES.items():
            by_target: dict[str, list[Row]] = defaultdict(list)
            for row in self._records(formats.named_table(name), row_type):
                by_target[row.target].append(row)
            for target, rows in by_target.items():
                store.put_rows(row_type, target, rows)
        self._load_past(store)
        with self._table(formats.REQUESTS_TABLE) as table:
            if table:
                store.add_requests(tables.requests_from_table(table))
        with self._table(formats.FAMILIES_TABLE) as table:
            for target, family, series in families_from_table(table) if table else ():
                store.families.extend(target, family, series)
        for layout in layouts_of(store.catalog):
            with self._table(layout.name) as table:
                if table:
                    for target, run in tables.samples_from_table(
                        layout, formats.from_deltas(table), self._size_limit
                    ):
                        layout.load(store, target, run)
        return store

    def _load_past(self, store: Store) -> None:
        with self._table(formats.PAST_TABLE) as table, as_damage():
            for state in records_from_table(_PastState, table) if table else ():
                if record_type := _RECORD_TYPES.get(state.table):
                    rows = [msgspec.convert(from_words(row), record_type) for row in state.rows]
                    store.put_past(record_type, state.target, rows, state.time)
        if table is None:  # Version 0.1 stored only the end, which then has to stand for the whole range.
            for row_type, info in product(TABLES.values(), store.targets()):
                store.put_past(row_type, info.name, store.table(row_type, info.name), -inf)

    def _records(self, name: str, record_type: type[RecordT]) -> list[RecordT]:
        with self._table(name) as table:
            return records_from_table(record_type, table) if table else []

    @contextmanager
    def _table(self, name: str) -> Iterator[pa.Table | None]:
        """Damage that is found while the table is in use is reported under its name."""
        data = self._member(f"{name}.parquet", _PACKED_BYTES) if name in self._manifest.tables else None
        try:
            yield None if data is None else formats.decode_parquet(data, self._size_limit)
        except DamageError as error:
            raise DamageError(f"the table {name} cannot be read, as {error}") from None

    def _member(self, name: str, limit: int) -> bytes:
        if name not in self._archive.namelist():
            raise DamageError(f"{name} is missing")
        member = self._archive.getinfo(name)
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise DamageError(f"{name} is neither stored nor deflated")
        if member.file_size > limit:
            raise DamageError(f"{name} is larger than the limit of {limit // MIB} MiB")
        with self._archive.open(member) as file:
            return file.read(member.file_size)


def _events_for(events: list[Event], start: float, end: float, now: float) -> list[Event]:
    """Those in the range, and those outside it that begin or end a finding in it."""
    ends = {event.finding.identity: event.finding.until or inf for event in events if event.finding}
    kept = []
    for event in events:
        until = ends[event.finding.identity] if event.finding else None
        if start <= event.time < end or (until is not None and event.time < start <= until):
            kept.append(event)
        elif until is not None and event.time >= end and start <= until <= now:
            kept.append(replace(event, time=now))  # an end is noticed some time after it came
    return kept
