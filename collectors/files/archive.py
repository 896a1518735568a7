"""A snapshot's data: a zip of a manifest and Parquet tables. See docs/formats.md."""

import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from math import inf
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import msgspec
import pyarrow as pa

from sglscope.collectors.errors import InputError
from sglscope.collectors.files import formats, parquet, record_tables, sample_tables, steps
from sglscope.collectors.files.excerpts import Excerpt
from sglscope.collectors.files.formats import DamageError, Manifest
from sglscope.collectors.files.layouts import LAYOUTS, Layout
from sglscope.collectors.files.record_tables import RecordT
from sglscope.collectors.files.redaction import Redactor
from sglscope.collectors.limits import MIB
from sglscope.collectors.series.history import History
from sglscope.collectors.series.records import TABLES, Event, Row, TargetInfo
from sglscope.collectors.series.store import Store

_MANIFEST = "manifest.json"
_SLICE_S = 900  # of raw samples that are read at once
_PACKED_BYTES = formats.SNAPSHOT_BYTES // 2  # leaves room for base64 and the page


def pack(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    note: str | None = None,
    redact: bool = False,
) -> bytes:
    """An `end` at or after the History's `now()` takes everything up to and including that moment."""
    excerpt = Excerpt.of(history, start, end, targets)
    redactor = Redactor(history) if redact else None
    shown: Callable[[str], str] = redactor.target if redactor else str
    if note:
        if len(note) > formats.NOTE_CHARS:
            raise InputError(f"The note is longer than the limit of {formats.NOTE_CHARS:,} characters.")
        note = formats.encodable(redactor.text(note) if redactor else note)

    def records(record_type: type[RecordT], rows: list[RecordT]) -> pa.Table:
        return record_tables.to_table(record_type, [*map(redactor.record, rows)] if redactor else rows)

    tables = {
        formats.TARGETS_TABLE: records(TargetInfo, excerpt.targets),
        formats.EVENTS_TABLE: records(Event, excerpt.events),
        **{formats.named_table(name): records(row, excerpt.tables[row]) for name, row in TABLES.items()},
    }
    inflated = sum(table.nbytes for table in tables.values())
    for layout in LAYOUTS:
        slices = []
        for table in _slices(history, excerpt, layout, shown):
            slices.append(table)
            inflated += table.nbytes + len(table) * parquet.VALUE_BYTES
            _refuse_past(inflated, formats.INFLATED_BYTES, "in memory")
        if slices:
            tables[layout.name] = steps.recode(pa.concat_tables(slices), layout.metrics)

    manifest = msgspec.structs.replace(
        Manifest.of("snapshot", history.origin),
        end=float(excerpt.now),
        note=note,
        redacted=redact,
        tables=tuple(name for name, table in tables.items() if len(table)),
    )
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr(ZipInfo(_MANIFEST), msgspec.json.encode(manifest))
        for name in manifest.tables:
            archive.writestr(ZipInfo(f"{name}.parquet"), parquet.encode_tightly(tables[name]))
    _refuse_past(buffer.tell(), _PACKED_BYTES, "in the file")
    return buffer.getvalue()


def _refuse_past(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise InputError(
            f"This snapshot's data would take more than the limit of {limit // MIB} MiB {where}. "
            "Choose a shorter time or fewer servers."
        )


def _slices(
    history: History, excerpt: Excerpt, layout: Layout, shown: Callable[[str], str]
) -> Iterator[pa.Table]:
    """In pieces, so that other threads get their turn and a range that is too long is refused early."""
    raw_starts = {info.name: history.raw_start(info.name, layout.group) for info in excerpt.targets}

    def table(name: str, start: float, end: float) -> pa.Table:
        runs = layout.runs(history, name, start, end)
        return sample_tables.to_table(layout, ((shown(name), run) for run in runs))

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
        self._allowance = parquet.Allowance()
        text = self._member(_MANIFEST, formats.MANIFEST_BYTES)
        self._manifest = formats.decode_manifest(text, "snapshot", title)

    def store(self) -> Store:
        manifest = self._manifest
        if (end := manifest.end) is None:
            raise DamageError("its manifest has no end time")
        store = Store(manifest.origin(self._title), raw_s=inf, minutes_s=inf, clock=lambda: end)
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
        for layout in LAYOUTS:
            with self._table(layout.name) as table:
                if table:
                    for target, run in sample_tables.from_table(
                        layout, steps.restore(table), self._allowance
                    ):
                        layout.load(store, target, run)
        return store

    def _records(self, name: str, record_type: type[RecordT]) -> list[RecordT]:
        with self._table(name) as table:
            return record_tables.from_table(record_type, table) if table else []

    @contextmanager
    def _table(self, name: str) -> Iterator[pa.Table | None]:
        """Damage that is found while the table is in use is reported under its name."""
        data = self._member(f"{name}.parquet", _PACKED_BYTES) if name in self._manifest.tables else None
        try:
            yield None if data is None else parquet.decode(data, self._allowance)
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
