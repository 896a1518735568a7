"""Packs a range of a History into a zip of Parquet tables. See docs/formats.md."""

import dataclasses
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf
from typing import Any
from zipfile import ZipFile, ZipInfo

import msgspec
import numpy as np
import pyarrow as pa

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.common.times import Span
from sglscope.model.catalog import HISTOGRAMS
from sglscope.model.messages import in_words
from sglscope.model.notes import NOTE
from sglscope.model.records import TABLES, Event, TargetInfo
from sglscope.model.requests import LONGEST_REQUEST_S
from sglscope.model.samples import Series, with_keys
from sglscope.storage import formats, tables
from sglscope.storage.detail import KEPT_WHOLE, merged, summed
from sglscope.storage.family_tables import FamilyRow, families_to_table
from sglscope.storage.formats import Manifest
from sglscope.storage.history import History
from sglscope.storage.requests import thinned
from sglscope.storage.snapshot.excerpt import Excerpt, PastState, past_states
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.thinning import detail_that_fits
from sglscope.storage.tables import SampleTable, records_to_table, sample_tables

MANIFEST = "manifest.json"
_RECORD_TYPES: dict[str, Any] = {formats.TARGETS_TABLE: TargetInfo, formats.EVENTS_TABLE: Event}
_RECORD_TYPES |= {formats.named_table(name): row_type for name, row_type in TABLES.items()}
_LATE_S = 30
_SLICE_S = 900  # Raw samples are read in slices of this length.
PACKED_BYTES = formats.SNAPSHOT_BYTES // 2  # This leaves room for base64 and the page.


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
    if len(note or "") > formats.NOTE_CHARS:
        raise InputError(f"The note is longer than the limit of {formats.NOTE_CHARS:,} characters.")
    excerpt = Excerpt.of(history, start, end, targets, rank)
    detail = detail_that_fits(history, Span(excerpt.start, excerpt.end), excerpt.names, excerpt.events)
    return _pack(history, dataclasses.replace(excerpt, detail=detail), note, redactor)


def pack_update(history: History, since: float | None) -> bytes:
    """Pack what came after `since`, or everything, for a reader that follows the History."""
    excerpt = Excerpt.of(history, history.start() if since is None else since, inf, None)
    if since is None:
        return _pack(history, excerpt, most_requests=limits.REQUESTS)
    # Notes can be put in the past, and a request bears the time of its arrival but is logged at its end.
    events = [each for each in history.events() if each.time >= since - _LATE_S or each.kind == NOTE]
    events += history.store.note_removals() if history.store else []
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
    past = [] if is_update else list(past_states(history, excerpt))
    families, requests = _families(history, excerpt), thinned(excerpt.requests, most_requests)
    records: dict[str, Sequence[Any]] = {
        formats.TARGETS_TABLE: excerpt.targets,
        formats.EVENTS_TABLE: excerpt.events,
    }
    records |= {formats.named_table(name): excerpt.rows[row_type] for name, row_type in TABLES.items()}
    shown: Callable[[str], str] = str
    if redactor:
        # Every name has to be known before any text is searched, and labels hold names too.
        states = [*records.values(), *(rows for *_, rows in past)]
        redactor.learn([record for rows in states for record in rows], excerpt.requests)
        families, requests, shown = redactor.families(families), redactor.requests(requests), redactor.target
        records = {name: list(map(redactor.record, rows)) for name, rows in records.items()}
        past = [(at, table, shown(name), list(map(redactor.record, rows))) for at, table, name, rows in past]

    packed = {name: records_to_table(_RECORD_TYPES[name], rows) for name, rows in records.items()}
    packed[formats.PAST_TABLE] = records_to_table(
        PastState, [PastState(at, table, name, list(map(in_words, rows))) for at, table, name, rows in past]
    )
    packed[formats.REQUESTS_TABLE] = tables.requests_to_table(requests)
    packed[formats.FAMILIES_TABLE] = families_to_table(families)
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

    thinned_before = max(history.thinned_before, excerpt.thinned_before)
    manifest = msgspec.structs.replace(
        Manifest.of("snapshot", history),
        end=float(excerpt.now),
        note=note and formats.encodable(note),
        redacted=history.origin.redacted,
        thinned_before=thinned_before if thinned_before > excerpt.start else None,
        rank=history.origin.rank if excerpt.rank is None else excerpt.rank,
        problems=tuple(map(formats.encodable, history.origin.problems)),
        tables=tuple(name for name, table in packed.items() if len(table)),
    )
    manifest = redactor.manifest(manifest) if redactor else manifest
    buffer, encode = io.BytesIO(), formats.encode_parquet if is_update else formats.encode_parquet_tightly
    with ZipFile(buffer, "w") as archive:
        archive.writestr(ZipInfo(MANIFEST), msgspec.json.encode(manifest))
        for name in manifest.tables:
            archive.writestr(ZipInfo(f"{name}.parquet"), encode(packed[name]))
    _refuse_past(buffer.tell(), PACKED_BYTES, "in the file")
    return buffer.getvalue()


def _families(history: History, excerpt: Excerpt) -> list[FamilyRow]:
    """Over the limit, only every n-th scrape is kept. Counters lose no count by that."""
    spans = merged(span for name in excerpt.names for span in excerpt.spans(name))
    rows = [
        (target, family, _of_rank(series, excerpt.rank))
        for start, end in spans
        # A rate needs the scrape before.
        for target, family, series in history.families.each(excerpt.names, start - _LATE_S, end)
    ]
    every = 1 + sum(series.values.size for *_, series in rows) // limits.SNAPSHOT_FAMILY_VALUES
    return [
        (
            target,
            family,
            Series(series.metrics, series.times[::every], series.keys, series.values[:, ::every]),
        )
        for target, family, series in rows
        if series.keys
    ]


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
        if layout.group is HISTOGRAMS and (detail := excerpt.detail):
            runs = (summed(run, detail.holds(run.times, name)) for run in runs)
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
        is_whole = layout.group in KEPT_WHOLE or layout.group is HISTOGRAMS
        spans = [Span(excerpt.start, excerpt.end)] if is_whole else excerpt.spans(name)
        for start, end in ((max(span.start, raw_start), span.end) for span in spans):
            step_s = _SLICE_S * (layout.group.period_s or 1)
            while start < end:
                pieces.append(
                    (start // step_s, name, start, start := min((start // step_s + 1) * step_s, end))
                )
    for _, name, start, end in sorted(pieces, key=lambda piece: piece[0]):  # A recording's files go by time.
        yield table(name, start, end)
