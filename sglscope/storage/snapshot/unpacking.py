"""Opens the zip of Parquet tables that `archive.pack` made."""

import io
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import pyarrow as pa

from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.storage import formats
from sglscope.storage.family_tables import families_from_table
from sglscope.storage.formats import DamageError, Manifest, SizeLimit, as_damage
from sglscope.storage.memory import Store
from sglscope.storage.reader import Part, TableReader
from sglscope.storage.snapshot.archive import MANIFEST, PACKED_BYTES
from sglscope.storage.snapshot.excerpt import RECORD_TYPES, PastState
from sglscope.storage.tables import record_from_fields, records_from_table, sample_tables
from sglscope.storage.upgrades import fill_in_past_states


def unpack(data: bytes, title: str) -> Store:
    """Read all of a snapshot into memory. `title` names the file, on the page and in errors."""
    with _opened(data, title) as reader:
        reader.load_records(store := reader.manifest.empty_store(title), reader.end)
        store.thinned_before = reader.manifest.thinned_before or -inf
        store.add_requests(reader.requests())
        for rows in reader.each(
            formats.FAMILIES_TABLE, lambda part: list(families_from_table(reader.read(part)))
        ):
            for row in rows:
                store.families.extend(*row)
        for table in sample_tables(store.catalog):
            for target, run in reader.runs(table):
                table.load(store, target, run)
        if not list(reader.each(formats.PAST_TABLE, lambda part: _load_past(store, reader.read(part)))):
            fill_in_past_states(store)
        return store


def manifest_of(data: bytes, title: str) -> Manifest:
    with _opened(data, title) as reader:
        return reader.manifest


class _ZipReader(TableReader):
    """Presents each table of a snapshot as if it were the only file of that table in a recording."""

    def __init__(self, archive: ZipFile, title: str) -> None:
        super().__init__(self._refuse)
        self._archive, self._size_limit = archive, SizeLimit()
        self._last_read: tuple[Part, pa.Table] | None = None
        self.manifest = formats.decode_manifest(
            self._member(MANIFEST, formats.MANIFEST_BYTES), "snapshot", title
        )
        if self.manifest.end is None:
            raise DamageError("its manifest has no end time")
        self.end = self.manifest.end

    def parts(self, table: str, refresh: bool = False) -> list[Part]:
        end = float(formats.microseconds(self.end) / 1e6)
        return [Part(Path(table), 0, 0, end, end)] if table in self.manifest.tables else []

    def size_limit(self) -> SizeLimit:
        """All tables share one limit."""
        return self._size_limit

    def read(
        self,
        part: Part,
        columns: Collection[str] | None = None,
        rows: Sequence[int] | None = None,
        coded: Collection[str] = (),
    ) -> pa.Table:
        """Gives every column, since a recoded one can depend on another."""
        if self._last_read is None or self._last_read[0] != part:
            name = part.path.as_posix()
            table = formats.decode_parquet(self._member(f"{name}.parquet", PACKED_BYTES), self._size_limit)
            if name in formats.STATE_TABLES:
                table = table.append_column("time", formats.time_column([part.end] * len(table)))
            self._last_read = part, formats.from_deltas(table)
        return self._last_read[1] if rows is None else self._last_read[1].take(pa.array(rows, pa.int64()))

    @staticmethod
    def _refuse(part: Part, error: DamageError) -> None:
        raise DamageError(f"the table {part.path.as_posix()} cannot be read, as {error}")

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


@contextmanager
def _opened(data: bytes, title: str) -> Iterator[_ZipReader]:
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            yield _ZipReader(archive, title)
    except DamageError as error:
        raise InputError(f"{title} is damaged: {error}.") from None
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError):
        raise InputError(f"{title} is damaged: its data was cut short or changed.") from None


def _load_past(store: Store, table: pa.Table) -> None:
    with as_damage():
        for state in records_from_table(PastState, table):
            if record_type := RECORD_TYPES.get(state.table):
                rows = [record_from_fields(record_type, row) for row in state.rows]
                store.put_past(record_type, state.target, rows, state.time)
