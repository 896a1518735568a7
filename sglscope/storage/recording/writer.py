"""Writes a recording's folder: it appends files, merges small ones and deletes old ones.

A file is whole before it gets its name, and a merged file's name says which files it replaces. So a crash
at any point leaves a folder that reads correctly.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from sglscope.common.errors import InputError
from sglscope.common.files import UNFINISHED, write_atomically
from sglscope.model.records import TABLES
from sglscope.storage import formats
from sglscope.storage.formats import DamageError
from sglscope.storage.recording.reader import Part, list_parts

MERGE_COUNT = 10
MERGED_VALUES = 4_000_000  # bounds the memory that merging or reading one file takes
_LIMIT_SHARE = 1 / 20  # files expire whole, so none may hold more of either limit than this

_LOCK_NAME = "sglscope-recording.lock"
_STATE_TABLES = (formats.TARGETS_TABLE, *map(formats.named_table, TABLES))


class FolderWriter:
    """Writes the files of a recording, and holds a lock on its folder."""

    def __init__(
        self, folder: Path, max_bytes: int, max_age_s: float, on_damage: Callable[[Part, DamageError], None]
    ) -> None:
        self._folder, self._max_bytes, self._max_age_s = folder, max_bytes, max_age_s
        self._on_damage = on_damage
        self._sizes: dict[str, dict[Part, int]] = {}  # each table's files, in the order of writing
        self._lock = _lock(folder)
        try:
            numbers = [
                f"{kind}/{path.name}" for kind in ("minutes", "samples") for path in folder.glob(f"{kind}/*")
            ]
            for table in (
                *numbers,
                formats.EVENTS_TABLE,
                formats.REQUESTS_TABLE,
                formats.FAMILIES_TABLE,
                *_STATE_TABLES,
            ):
                self._list_files(table)
        except OSError:
            self.close()
            raise

    def holds_lock(self) -> bool:
        """False once someone has moved or deleted the folder."""
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), (self._folder / _LOCK_NAME).stat())
        except OSError:
            return False

    def close(self) -> None:
        self._lock.close()

    def append(self, table: str, rows: pa.Table, start: float, end: float) -> None:
        parts = self._sizes.setdefault(table, {})
        number = next(reversed(parts)).last + 1 if parts else 0
        (self._folder / table).mkdir(parents=True, exist_ok=True)
        self._write(table, Part.named(self._folder / table, number, number, start, end), rows)

    def append_state(self, table: str, rows: pa.Table, now: float) -> None:
        """Stamp the rows with a time that is later than that of the state before, whatever the clock does."""
        time = max([now, *(part.end + 1e-6 for part in list(self._sizes[table])[-1:])])
        self.append(table, rows.add_column(0, "time", formats.time_column([time] * len(rows))), time, time)

    def merge(self, table: str, order: Sequence[str] = ()) -> None:
        """While the newest files are ten of a size, make them one."""
        try:
            while (
                rows := self._merged(table, parts := list(self._sizes[table])[-MERGE_COUNT:], order)
            ) is not None:
                start, end = min(part.start for part in parts), max(part.end for part in parts)
                merged = Part.named(self._folder / table, parts[0].first, parts[-1].last, start, end)
                self._write(table, merged, rows)
                self._delete(table, parts)
        except FileNotFoundError:
            self._list_files(table)

    def expire(self, now: float) -> None:
        """Delete the oldest files until both limits hold. The last state of a table stays."""
        total = sum(sum(sizes.values()) for sizes in self._sizes.values())
        candidates = [
            (part.end, table, part)
            for table, sizes in self._sizes.items()
            for part in list(sizes)[: -1 if table in _STATE_TABLES else None]
        ]
        for end, table, part in sorted(candidates):
            if total <= self._max_bytes and end >= now - self._max_age_s:
                break
            total -= self._sizes[table][part]
            self._delete(table, [part])

    def _merged(self, table: str, parts: list[Part], order: Sequence[str]) -> pa.Table | None:
        if (
            len(parts) < MERGE_COUNT
            or len({part.writes for part in parts}) > 1
            or parts[-1].end - parts[0].start > self._max_age_s * _LIMIT_SHARE
            or sum(self._sizes[table][part] for part in parts) > self._max_bytes * _LIMIT_SHARE
        ):
            return None
        part = parts[0]
        try:
            values = 0
            for part in parts:
                values += formats.count_values(part.data())
            if values > MERGED_VALUES:
                return None
            tables = []
            for part in parts:
                tables.append(part.read())
                # An empty state has no row, and the file's name shows its time only while it is the last.
                if (
                    table in _STATE_TABLES[1:]
                    and part != parts[-1]
                    and part.end not in formats.times_in(tables[-1])
                ):
                    tables.append(pa.table({"time": formats.time_column([part.end])}))
            with formats.as_damage():
                rows = pa.concat_tables(tables, promote_options="permissive")
                return rows.sort_by([(column, "ascending") for column in order]) if order else rows
        except DamageError as error:
            self._on_damage(part, error)
            return None

    def _write(self, table: str, part: Part, rows: pa.Table) -> None:
        data = formats.encode_parquet(rows)
        write_atomically(part.path, data)
        self._sizes[table][part] = len(data)

    def _delete(self, table: str, parts: Iterable[Part]) -> None:
        for part in parts:
            part.path.unlink(missing_ok=True)
            del self._sizes[table][part]

    def _list_files(self, table: str) -> None:
        """List a table's files, and clear away what a crash left of a write or a merge."""
        folder = self._folder / table
        current, replaced = list_parts(folder)
        unfinished = [path for path in folder.glob(".*") if UNFINISHED.fullmatch(path.name)]
        for path in [*unfinished, *(part.path for part in replaced)]:
            path.unlink(missing_ok=True)
        self._sizes[table] = {part: part.path.lstat().st_size for part in current}


def _lock(folder: Path) -> BinaryIO:
    """Lock the folder. The system releases the lock when the process ends, even after a crash."""
    try:
        import fcntl
    except ImportError:
        raise InputError("Recording needs Linux or macOS.") from None
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / _LOCK_NAME).open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise InputError(
                f"Another sglscope records to {folder}; stop it, or choose another folder."
            ) from None
        raise
    return file
