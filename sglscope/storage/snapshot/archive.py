"""Packs a range of a History into a zip of Parquet tables. See docs/formats.md."""

import dataclasses
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf
from zipfile import ZipFile, ZipInfo

import msgspec
import numpy as np
import pyarrow as pa

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.common.times import Span
from sglscope.model.messages import in_words
from sglscope.model.records import TABLES, Event, TargetInfo
from sglscope.model.requests import LONGEST_REQUEST_S
from sglscope.model.samples import Series, with_keys
from sglscope.storage import formats, tables
from sglscope.storage.detail import KEPT_WHOLE, merged
from sglscope.storage.family_tables import FamilyRow, families_to_table
from sglscope.storage.formats import Manifest
from sglscope.storage.history import History
from sglscope.storage.notes import NOTE
from sglscope.storage.requests import thinned
from sglscope.storage.snapshot.excerpt import Excerpt, PastState, past_states
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.thinning import Thinning
from sglscope.storage.tables import RecordT, SampleTable, records_to_table, sample_tables

MANIFEST = "manifest.json"
_LATE_S = 30
_SLICE_S = 900  # of raw samples that are read at once
PACKED_BYTES = formats.SNAPSHOT_BYTES // 2  # leaves room for base64 and the page


def pack(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    note: str | None = None,
    redactor: Redactor | None = None,
    rank: int | None = None,
) -> bytes:
    """An `end` at or after the History's `now()` takes everything up to and including that moment.

    With a `rank`, the figures of the targets' other ranks are left out.
    """
    excerpt = Excerpt.of(history, start, end, targets, rank)
    thinning = Thinning.of(history, Span(excerpt.start, excerpt.end), excerpt.names, excerpt.events)
    return _pack(history, dataclasses.replace(excerpt, thinning=thinning), note, redactor)


def pack_update(history: History, since: float | None) -> bytes:
    """For a reader that follows the History: at first all of it, and then what came after `since`."""
    excerpt = Excerpt.of(history, history.start() if since is None else since, inf, None)
    if since is None:
        return _pack(history, excerpt, most_requests=limits.REQUESTS)
    # Notes can be put in the past, and a request is known by its arrival but told of at its end.
    events = [each for each in history.events() if each.time >= since - _LATE_S or each.kind == NOTE]
    lately = history.requests(since - LONGEST_REQUEST_S).single()
    requests = lately.where((lately.ends >= since - _LATE_S) | np.isnan(lately["e2e_s"]))
    return _pack(history, dataclasses.replace(excerpt, events=events, requests=requests), is_update=True)


def _pack(
    history: History,
    excerpt: Excerpt,
    note: str | None = None,
    redactor: Redactor | None = None,
    most_requests: int = limits.SNAPSHOT_REQUESTS,
    is_update: bool = False,
) -> bytes:
    """An update has no past states and no minutes, and is packed quickly rather than tightly."""
    shown: Callable[[str], str] = redactor.target if redactor else str
    past = [] if is_update else list(past_states(history, excerpt))
    if redactor:
        states: list[Sequence[msgspec.Struct]] = [
            excerpt.targets,
            *excerpt.rows.values(),
            *(rows for *_, rows in past),
        ]
        redactor.learn([record for rows in states for record in rows], excerpt.requests)
    # The families come first, since the values of their labels are names to look for too.
    families = families_to_table(_families(history, excerpt, redactor))
    if note:
        if len(note) > formats.NOTE_CHARS:
            raise InputError(f"The note is longer than the limit of {formats.NOTE_CHARS:,} characters.")
        note = formats.encodable(redactor.text(note) if redactor else note)

    def records(record_type: type[RecordT], rows: list[RecordT]) -> pa.Table:
        return records_to_table(record_type, [*map(redactor.record, rows)] if redactor else rows)

    packed = {
        formats.TARGETS_TABLE: records(TargetInfo, excerpt.targets),
        formats.EVENTS_TABLE: records(Event, excerpt.events),
        formats.PAST_TABLE: records_to_table(
            PastState,
            [
                PastState(
                    at,
                    table,
                    shown(name),
                    [in_words(redactor.record(row) if redactor else row) for row in rows],
                )
                for at, table, name, rows in past
            ],
        ),
        **{formats.named_table(name): records(row, excerpt.rows[row]) for name, row in TABLES.items()},
    }
    requests = thinned(excerpt.requests, most_requests)
    packed[formats.REQUESTS_TABLE] = tables.requests_to_table(
        redactor.requests(requests) if redactor else requests
    )
    packed[formats.FAMILIES_TABLE] = families
    inflated = sum(table.nbytes for table in packed.values())
    for layout in sample_tables(history.catalog):
        slices = []
        for table in () if is_update and layout.per_minute else _slices(history, excerpt, layout, shown):
            slices.append(table)
            inflated += table.nbytes + len(table) * formats.VALUE_BYTES
            _refuse_past(inflated, formats.INFLATED_BYTES, "in memory")
        if slices:
            whole = pa.concat_tables(slices)
            packed[layout.name] = whole if is_update else formats.to_deltas(whole, layout.metrics)

    thinned_before = max(history.thinned_before, excerpt.thinning.before if excerpt.thinning else -inf)
    manifest = msgspec.structs.replace(
        Manifest.of("snapshot", history),
        end=float(excerpt.now),
        note=note,
        redacted=redactor is not None or history.origin.redacted,
        thinned_before=thinned_before if thinned_before > excerpt.start else None,
        rank=history.origin.rank if excerpt.rank is None else excerpt.rank,
        problems=tuple(map(redactor.text if redactor else formats.encodable, history.origin.problems)),
        charts=tuple(map(redactor.chart, history.origin.charts)) if redactor else history.origin.charts,
        groups=tuple(map(redactor.group, history.catalog.added)) if redactor else history.catalog.added,
        tables=tuple(name for name, table in packed.items() if len(table)),
    )
    buffer, encode = io.BytesIO(), formats.encode_parquet if is_update else formats.encode_parquet_tightly
    with ZipFile(buffer, "w") as archive:
        archive.writestr(ZipInfo(MANIFEST), msgspec.json.encode(manifest))
        for name in manifest.tables:
            archive.writestr(ZipInfo(f"{name}.parquet"), encode(packed[name]))
    _refuse_past(buffer.tell(), PACKED_BYTES, "in the file")
    return buffer.getvalue()


def _families(history: History, excerpt: Excerpt, redactor: Redactor | None) -> Iterator[FamilyRow]:
    """Past the limit, only every so many scrapes. Counters lose no count by that."""
    spans = merged(span for name in excerpt.names for span in excerpt.spans(name))
    rows = [
        (target, family, _of_rank(series, excerpt.rank))
        for start, end in spans
        # A rate needs the scrape before.
        for target, family, series in history.families.each(excerpt.names, start - _LATE_S, end)
    ]
    every = 1 + sum(series.values.size for *_, series in rows) // limits.SNAPSHOT_FAMILY_VALUES
    rows = [row for row in rows if row[2].keys]
    labels = [tuple(map(redactor.labels, series.keys)) if redactor else series.keys for *_, series in rows]
    for (target, family, series), keys in zip(rows, labels, strict=True):
        kept = Series(series.metrics, series.times[::every], keys, series.values[:, ::every])
        yield (redactor.target(target), redactor.family(family), kept) if redactor else (target, family, kept)


def _of_rank(series: Series, rank: int | None) -> Series:
    """A family's series of that rank, and those of no rank."""
    if rank is None:
        return series
    keys = tuple(key for key in series.keys if dict(key).get("dp_rank", str(rank)) == str(rank))
    return Series(series.metrics, series.times, keys, with_keys(series, keys))


def _refuse_past(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise InputError(
            f"This snapshot's data would take more than the limit of {limit // MIB} MiB {where}. "
            "Choose a shorter time or fewer servers."
        )


def _slices(
    history: History, excerpt: Excerpt, layout: SampleTable, shown: Callable[[str], str]
) -> Iterator[pa.Table]:
    """Read samples in pieces, so that other threads can run and too long a range is refused early."""
    raw_starts = {name: history.raw_start(name, layout.group) for name in excerpt.names}

    def table(name: str, start: float, end: float) -> pa.Table:
        runs = layout.runs(history, name, start, end)
        if excerpt.rank is not None and layout.group.key == "dp_rank":
            keys = (excerpt.rank,)
            runs = (Series(run.metrics, run.times, keys, with_keys(run, keys)) for run in runs)
        return tables.samples_to_table(layout, ((shown(name), run) for run in runs))

    if layout.per_minute:
        for name in excerpt.names:
            # A minute that runs past the end is left out where raw samples can stand in for it.
            end = (
                excerpt.end - 59.999999
                if history.detail_start(name, layout.group) < excerpt.end
                else excerpt.end
            )
            yield table(name, excerpt.start - 59.999999, end)
        return
    pieces = []
    for name, raw_start in raw_starts.items():
        spans = [Span(excerpt.start, excerpt.end)] if layout.group in KEPT_WHOLE else excerpt.spans(name)
        for start, end in ((max(span.start, raw_start), span.end) for span in spans):
            step_s = _SLICE_S * (layout.group.period_s or 1)
            while start < end:
                pieces.append(
                    (start // step_s, name, start, start := min((start // step_s + 1) * step_s, end))
                )
    for _, name, start, end in sorted(pieces, key=lambda piece: piece[0]):  # A recording's files go by time.
        yield table(name, start, end)
