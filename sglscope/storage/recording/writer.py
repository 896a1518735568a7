"""Writes a recording's folder: it appends files, merges small ones, and thins and deletes old ones.

A file is whole before it gets its name, and a merged or thinned file's name says which files it
replaces. So a crash at any point leaves a folder that reads correctly.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import floor, inf
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from sglscope.common.errors import InputError
from sglscope.common.files import UNFINISHED, write_atomically
from sglscope.storage import formats
from sglscope.storage.formats import EVENTS_TABLE, FAMILIES_TABLE, REQUESTS_TABLE, STATE_TABLES, DamageError
from sglscope.storage.reader import Part
from sglscope.storage.recording.folder import list_parts, new_part
from sglscope.storage.recording.thinning import Thinner

MERGE_COUNT = 10
MERGED_VALUES = 4_000_000  # This bounds the memory that merging or reading one file takes.
_LIMIT_SHARE = 1 / 20  # Files are deleted whole, so none may take up more of either limit than this.

_SMALL_BYTES = 32_768  # Most of so small a file is its footer.
_SETTLED_S = 900  # By this age, the findings that would keep a file's rows have been recorded.
_THINNING_S = 0.5  # The CPU time that one flush spends on thinning by age.

_CLOCK_TRUSTED_AFTER_S = 86_400  # See `_expiry`.

_LOCK_NAME = "sglscope-recording.lock"


class FolderWriter:
    """Writes the files of a recording, and holds a lock on its folder."""

    def __init__(
        self, folder: Path, max_bytes: int, max_age_s: float, on_damage: Callable[[Part, DamageError], None]
    ) -> None:
        self._folder, self._max_bytes, self._max_age_s = folder, max_bytes, max_age_s
        self._on_damage = on_damage
        self._sizes: dict[str, dict[Part, int]] = {}  # Each table's files, in the order of writing.
        self._damaged: set[Part] = set()
        self._lock = _lock(folder)
        try:
            samples = [
                f"{kind}/{path.name}" for kind in ("minutes", "samples") for path in folder.glob(f"{kind}/*")
            ]
            for table in (*samples, EVENTS_TABLE, REQUESTS_TABLE, FAMILIES_TABLE, *STATE_TABLES):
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
        self._write(
            table, new_part(self._folder / table, number, number, start, end), formats.encode_parquet(rows)
        )

    def append_states(self, table: str, states: Sequence[tuple[float, pa.Table]]) -> None:
        """Give each state a time of its own. A file from a run whose clock was ahead does not delay them."""
        before = [part.end for part in list(self._sizes[table])[-1:] if part.end < states[-1][0] + 1]
        stamps, pieces = before or [-inf], []
        for number, (at, rows) in enumerate(states, 1):
            stamps.append(max(floor(at * 1e6) / 1e6, stamps[-1] + 1e-6))
            pieces.append(rows.add_column(0, "time", formats.time_column([stamps[-1]] * len(rows))))
            if not len(rows) and number < len(states):
                pieces.append(_empty_state(stamps[-1]))
        self.append(table, _joined(pieces), stamps[1], stamps[-1])

    def merge(self, table: str, order: Sequence[str] = ()) -> None:
        """Merge the newest ten files for as long as they hold equally many writes."""
        try:
            while (
                rows := self._merged(table, parts := list(self._sizes[table])[-MERGE_COUNT:], order)
            ) is not None:
                self._replace(table, parts, formats.encode_parquet(rows))
        except FileNotFoundError:
            self._list_files(table)

    def thin(self, now: float, detail_s: float, thinner: Thinner) -> None:
        """Thin the oldest files while the folder is too large, and some of those older than `detail_s`."""
        deadline, expiry = time.thread_time() + _THINNING_S, self._expiry(now)
        for end, table, part in self._oldest_first(now):
            if not thinner.thins(table) or part.is_thin or part in self._damaged:
                continue
            is_due = end < now - detail_s and time.thread_time() < deadline
            if end >= now - _SETTLED_S or not (is_due or self._size > self._max_bytes):
                break
            try:
                if end >= expiry:
                    self._thin(table, part, thinner)
            except FileNotFoundError:
                self._list_files(table)

    def expire(self, now: float) -> None:
        """Delete the oldest files until both limits hold. The last state of a table stays."""
        total, expiry = self._size, self._expiry(now)
        for end, table, part in self._oldest_first(now):
            if total <= self._max_bytes and end >= expiry:
                break
            total -= self._sizes[table][part]
            self._delete(table, [part])

    def _oldest_first(self, now: float) -> list[tuple[float, str, Part]]:
        """The files that may be thinned or deleted, each with its end and its table.

        A table's last state is never listed. If that is dated in the future, nor is the current state.
        """
        files = []
        for table, sizes in self._sizes.items():
            parts = list(sizes)
            if table in STATE_TABLES:
                needed = [*parts[-1:], *[part for part in parts if part.start <= now][-1:]]
                parts = [part for part in parts if part not in needed]
            files += [(part.end, table, part) for part in parts]
        return sorted(files)

    def _expiry(self, now: float) -> float:
        """The time before which files are too old.

        A start with a clock that is weeks ahead looks like a start after weeks of rest. So a pause in the
        recording counts toward the age of its files only once a day has been recorded after it.
        """
        trusted_after_s, recorded_s, reached = min(_CLOCK_TRUSTED_AFTER_S, self._max_age_s), 0.0, now
        for part in reversed(self._sizes[formats.TARGETS_TABLE]):  # Every flush writes to this table.
            if recorded_s >= trusted_after_s:
                break
            if part.start < reached:
                pause_s = max(0.0, reached - part.end - formats.LONGEST_FLUSH_S)
                recorded_s, reached = recorded_s + reached - part.start - pause_s, part.start
        return reached + recorded_s - self._max_age_s

    def _can_share_file(self, table: str, parts: list[Part]) -> bool:
        """Files expire whole, so none may span too long. Nor may one span a step back of the clock."""
        for part, later in pairwise(parts):
            if table in STATE_TABLES and later.start <= part.end:
                return False
            if table.startswith("samples/") and later.end < part.start - formats.LONGEST_FLUSH_S:
                return False
        span_s = max(part.end for part in parts) - min(part.start for part in parts)
        return span_s <= self._max_age_s * _LIMIT_SHARE

    @property
    def _size(self) -> int:
        return sum(sum(sizes.values()) for sizes in self._sizes.values())

    def _thin(self, table: str, part: Part, thinner: Thinner) -> None:
        """Thin a file, and merge what is left into the thinned file before it if that has room."""
        parts, reading = [part], part
        try:
            with formats.as_damage():
                rows = thinner.thin(table, part, self._read(table, part))
                for reading in [each for each in self._sizes[table] if each.last < part.first][-1:]:
                    if (
                        reading.is_thin
                        and reading not in self._damaged
                        and self._fit(table, reading, part, rows)
                    ):
                        parts, rows = [reading, part], _joined([reading.read(), rows], thinner.order(table))
        except DamageError as error:
            self._damaged.add(reading)
            self._on_damage(reading, error)
            return
        self._replace(table, parts, formats.encode_parquet_tightly(rows), is_thin=True)

    def _fit(self, table: str, thin: Part, part: Part, rows: pa.Table) -> bool:
        return (
            self._can_share_file(table, [thin, part])
            and self._sizes[table][thin] <= max(self._max_bytes * _LIMIT_SHARE, _SMALL_BYTES)
            and formats.count_values(thin.data()) + rows.nbytes / formats.VALUE_BYTES <= MERGED_VALUES
        )

    @staticmethod
    def _read(table: str, part: Part) -> pa.Table:
        """Read a file for merging. If its last state is empty, only its name says so, so add a row."""
        rows = part.read()
        with formats.as_damage():
            if table in STATE_TABLES[1:] and part.end not in formats.times_in(rows):
                return _joined([rows, _empty_state(part.end)])
        return rows

    def _merged(self, table: str, parts: list[Part], order: Sequence[str]) -> pa.Table | None:
        if (
            len(parts) < MERGE_COUNT
            or len({part.writes for part in parts}) > 1
            or any(part.is_thin for part in parts)
            or not self._can_share_file(table, parts)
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
                tables.append(part.read() if part == parts[-1] else self._read(table, part))
            return _joined(tables, order)
        except DamageError as error:
            self._on_damage(part, error)
            return None

    def _replace(self, table: str, parts: list[Part], data: bytes, is_thin: bool = False) -> None:
        start, end = min(part.start for part in parts), max(part.end for part in parts)
        self._write(
            table, new_part(self._folder / table, parts[0].first, parts[-1].last, start, end, is_thin), data
        )
        self._delete(table, parts)
        self._sizes[table] = dict(sorted(self._sizes[table].items(), key=lambda item: item[0].first))

    def _write(self, table: str, part: Part, data: bytes) -> None:
        write_atomically(part.path, data)
        self._sizes[table][part] = len(data)

    def _delete(self, table: str, parts: Iterable[Part]) -> None:
        for part in parts:
            part.path.unlink(missing_ok=True)
            del self._sizes[table][part]

    def _list_files(self, table: str) -> None:
        """List a table's files, and clear away what a crash left of a write, a merge or a thinning."""
        folder = self._folder / table
        current, replaced = list_parts(folder)
        unfinished = [path for path in folder.glob(".*") if UNFINISHED.fullmatch(path.name)]
        for path in [*unfinished, *(part.path for part in replaced)]:
            path.unlink(missing_ok=True)
        self._sizes[table] = {part: part.path.lstat().st_size for part in current}


def _empty_state(at: float) -> pa.Table:
    return pa.table({"time": formats.time_column([at])})


def _joined(tables: Sequence[pa.Table], order: Sequence[str] = ()) -> pa.Table:
    with formats.as_damage():
        rows = pa.concat_tables(tables, promote_options="permissive")
        return rows.sort_by([(column, "ascending") for column in order]) if order else rows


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
