"""Unpacks the zip of Parquet tables that `archive.pack` made."""

import io
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from math import inf
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import msgspec
import pyarrow as pa

from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.model.catalog import BUILT_IN
from sglscope.model.messages import from_words
from sglscope.model.records import TABLES, Event, Row, TargetInfo
from sglscope.storage import formats, tables
from sglscope.storage.family_tables import families_from_table
from sglscope.storage.formats import DamageError, SizeLimit, as_damage
from sglscope.storage.memory import Store
from sglscope.storage.snapshot.archive import MANIFEST, PACKED_BYTES
from sglscope.storage.snapshot.excerpt import RECORD_TYPES, PastState
from sglscope.storage.tables import RecordT, records_from_table, sample_tables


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
        text = self._member(MANIFEST, formats.MANIFEST_BYTES)
        self._manifest = formats.decode_manifest(text, "snapshot", title)

    def store(self) -> Store:
        manifest = self._manifest
        if (end := manifest.end) is None:
            raise DamageError("its manifest has no end time")
        catalog = BUILT_IN.including(*manifest.groups)
        store = Store(manifest.origin(self._title), inf, inf, clock=lambda: end, catalog=catalog)
        store.thinned_before = manifest.thinned_before or -inf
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
        for layout in sample_tables(store.catalog):
            with self._table(layout.name) as table:
                if table:
                    for target, run in tables.samples_from_table(
                        layout, formats.from_deltas(table), self._size_limit
                    ):
                        layout.load(store, target, run)
        return store

    def _load_past(self, store: Store) -> None:
        with self._table(formats.PAST_TABLE) as table, as_damage():
            for state in records_from_table(PastState, table) if table else ():
                if record_type := RECORD_TYPES.get(state.table):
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
        data = self._member(f"{name}.parquet", PACKED_BYTES) if name in self._manifest.tables else None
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
