"""Defines the manifest, limits and Parquet encodings of snapshots and recordings. See docs/formats.md."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.model.catalog import BUILT_IN, Group
from sglscope.model.families import CustomChart
from sglscope.model.records import TABLES
from sglscope.model.samples import Floats
from sglscope.storage.history import SILENT_S, History, Origin
from sglscope.storage.memory import Store

VERSION = 1

NOTE_CHARS = 10_000
MANIFEST_BYTES = MIB
SNAPSHOT_BYTES = 256 * MIB  # Of the HTML file.
INFLATED_BYTES = 1024 * MIB  # Of all of a snapshot's tables, or of one file of a recording.
RECORD_ROWS = 1_000_000  # In one file of events, targets or a named table.

EVENTS_TABLE = "events"
TARGETS_TABLE = "targets"
PAST_TABLE = "past"
REQUESTS_TABLE = "requests"
FAMILIES_TABLE = "families"
# In a recording, each time in these tables has a whole state of the table.
STATE_TABLES = (TARGETS_TABLE, *(f"tables/{name}" for name in TABLES))

LONGEST_FLUSH_S = 60  # One round of writes to a recording takes less than this.

FileKind = Literal["snapshot", "recording"]
TIME = pa.timestamp("us", "UTC")
VALUE_BYTES = 8
_DELTA = "DELTA_BINARY_PACKED"
_TRIAL_ROWS = 32_768
_DECIMALS = range(7)


class DamageError(InputError):
    """Part of a file cannot be read. The code that catches this names the file."""


_Objective = tuple[
    Literal["errors", "ttft", "itl", "e2e"],
    Annotated[float, msgspec.Meta(ge=0, le=1)],
    Annotated[float, msgspec.Meta(ge=0)],
]


class _Heading(msgspec.Struct, frozen=True):
    """The part of the manifest that no version will change."""

    format: str
    version: int


class Manifest(_Heading, frozen=True, omit_defaults=True):
    """Describes a snapshot or a recording: its format, its timing and its added metrics."""

    interval_s: Annotated[float, msgspec.Meta(gt=0)]
    simulated: bool
    silent_s: Annotated[float, msgspec.Meta(gt=0)] = SILENT_S
    starting_s: Annotated[float, msgspec.Meta(ge=0)] = 300  # The format's default, not the config's.
    groups: tuple[Group, ...] = ()  # Those of the catalog that are not built in.
    charts: tuple[CustomChart, ...] = ()
    objectives: tuple[_Objective, ...] = ()
    end: float | None = None  # Only a snapshot has this field and the following ones.
    note: str | None = None
    redacted: bool = False
    thinned_before: float | None = None
    rank: int | None = None  # If it holds only this rank of its server.
    problems: tuple[str, ...] = ()  # Those of its source, such as a damaged file.
    tables: tuple[str, ...] = ()  # They are listed so that a lost table is not taken for an empty one.

    @classmethod
    def of(cls, kind: FileKind, history: History) -> Self:
        origin = history.origin
        timing = (origin.silent_s, origin.starting_s)
        heading = cls(format_name(kind), VERSION, origin.interval_s, origin.simulated, *timing)
        return msgspec.structs.replace(
            heading, groups=history.catalog.added, charts=origin.charts, objectives=origin.objectives
        )

    def empty_store(self, title: str) -> Store:
        """A store for the file's data, in which nothing expires."""
        origin = Origin(
            self.interval_s,
            live=False,
            simulated=self.simulated,
            title=title,
            note=self.note,
            silent_s=self.silent_s,
            starting_s=self.starting_s,
            charts=self.charts,
            objectives=self.objectives,
            problems=self.problems,
            redacted=self.redacted,
            rank=self.rank,
        )
        return Store(origin, inf, inf, catalog=BUILT_IN.including(*self.groups))


def format_name(kind: FileKind) -> str:
    return f"sglscope-{kind}"


def named_table(name: str) -> str:
    return f"tables/{name}"


def decode_manifest(data: bytes, kind: FileKind, title: str) -> Manifest:
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format != format_name(kind):
            raise DamageError(f"its manifest is not that of a {kind}")
        if heading.version > VERSION:
            raise InputError(
                f"{title} is a {kind} of format version {heading.version}, and this sglscope reads up to "
                f"version {VERSION}. Upgrade sglscope."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamageError(f"its manifest cannot be read ({error})") from None


def encodable(text: str) -> str:
    """Arguments and file names can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def microseconds(seconds: ArrayLike) -> NDArray[np.int64]:
    return np.asarray(np.rint(np.multiply(seconds, 1e6)), dtype=np.int64)


def time_column(seconds: ArrayLike) -> pa.Array:
    return pa.array(microseconds(seconds), TIME)


def times_in(table: pa.Table) -> Floats:
    seconds: Floats = table["time"].cast(TIME).cast(pa.int64()).to_numpy() / 1e6
    if np.isnan(seconds).any():
        raise DamageError("a row has no time")
    return seconds


def rows_by_value(column: pa.ChunkedArray) -> dict[str, NDArray[np.intp]]:
    """The row numbers of each value, in order of first appearance."""
    coded = column.combine_chunks().dictionary_encode()
    codes = coded.indices.to_numpy()
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())
    return {
        value: rows for value, rows in zip(coded.dictionary.to_pylist(), groups, strict=False) if len(rows)
    }


def encode_parquet(table: pa.Table) -> bytes:
    """Encode a table quickly, in encodings that every Parquet reader knows."""
    # Times and counters grow in small steps, so their differences pack far better than they do.
    return _write(table, {field.name: _DELTA for field in table.schema if field.type in (TIME, pa.int64())})


def encode_parquet_tightly(table: pa.Table) -> bytes:
    """Encode a table, giving each column of numbers the encoding that packs its first rows best."""
    if not len(table):
        return encode_parquet(table)
    numbers = [field.name for field in table.schema if field.type in (pa.int64(), pa.float64())]
    trial = table.select(numbers).slice(0, _TRIAL_ROWS)
    sizes = {}
    for encoding in (None, "PLAIN", "BYTE_STREAM_SPLIT") if numbers else ():
        data = _write(trial, dict.fromkeys(numbers, encoding) if encoding else {})
        group = pq.read_metadata(pa.BufferReader(data)).row_group(0)
        sizes[encoding] = [group.column(index).total_compressed_size for index in range(len(numbers))]
    best = {name: min(sizes, key=lambda tried: sizes[tried][index]) for index, name in enumerate(numbers)}
    chosen = {name: encoding for name, encoding in best.items() if encoding}
    return _write(table, chosen | {field.name: _DELTA for field in table.schema if field.type == TIME})


def _write(table: pa.Table, encodings: dict[str, str]) -> bytes:
    """Columns without an encoding get a dictionary."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=6,
        use_dictionary=[name for name in table.column_names if name not in encodings],
        column_encoding=encodings,
        write_statistics=["time"],
        write_page_checksum=True,
        store_schema=False,
    )
    return bytes(sink.getvalue())


@contextmanager
def as_damage() -> Iterator[None]:
    """Turn the errors that reading a bad table can raise into DamageError."""
    try:
        yield
    except (DamageError, FileNotFoundError):
        raise
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise DamageError("it was cut short or changed") from error


class SizeLimit:
    """How much more may be inflated. A few bytes of Parquet can stand for gigabytes."""

    def __init__(self) -> None:
        self._left = INFLATED_BYTES

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise DamageError(f"it inflates to more than the limit of {INFLATED_BYTES // MIB} MiB")

    def spend_values(self, count: int) -> None:
        self.spend(count * VALUE_BYTES)


def count_values(data: bytes) -> int:
    with as_damage():
        footer = pq.read_metadata(pa.BufferReader(data))
        groups = map(footer.row_group, range(footer.num_row_groups))
        return sum(_values_in(group, range(footer.num_columns)) for group in groups)


def _values_in(group: pq.RowGroupMetaData, columns: Iterable[int]) -> int:
    """A column of lists has more values than rows."""
    return sum(max(group.column(index).num_values, group.num_rows) for index in columns)


def decode_parquet(
    data: bytes | pa.NativeFile,
    size_limit: SizeLimit,
    columns: Collection[str] | None = None,
    rows: Sequence[int] | None = None,
    coded: Collection[str] = (),
) -> pa.Table:
    """Read a table: all of it, or those of `columns` that it has and the `rows` of these numbers.

    The text columns in `coded` stay dictionaries, which is all that `rows_by_value` needs.
    """
    with as_damage():
        source, reader = pa.BufferReader(data) if isinstance(data, bytes) else data, pq.ParquetReader()
        # ParquetFile would index all columns first, which takes longer than reading a few of them.
        reader.open(source)
        footer, paths = reader.metadata, reader.column_paths
        wanted = [index for index, path in enumerate(paths) if columns is None or path[0] in columns]
        for group in map(footer.row_group, range(footer.num_row_groups)):
            size_limit.spend(max(_values_in(group, wanted) * VALUE_BYTES, group.total_byte_size))
        texts = [index for index in wanted if footer.schema.column(index).physical_type == "BYTE_ARRAY"]
        reader = pq.ParquetReader()
        reader.open(
            source, metadata=footer, read_dictionary=texts, pre_buffer=False, page_checksum_verification=True
        )
        table = reader.read_all(wanted, use_threads=False)
        names = table.column_names
        table = table if rows is None else table.take(pa.array(rows, pa.int64()))
        return pa.table(
            [table[name] if name in coded else _as_strings(table[name], size_limit) for name in names], names
        )


def _as_strings(column: pa.ChunkedArray, size_limit: SizeLimit) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(column.type):
        return column
    for chunk in column.chunks:
        size_limit.spend(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)
    return column.cast(pa.string())


def to_deltas(table: pa.Table, metrics: Collection[str]) -> pa.Table:
    """Recode metric columns without loss, so that they pack better. One with no known value is left out.

    Most figures have few decimals and move little from one sample to the next, and some equal another.
    """
    columns = {name: table[name] for name in table.column_names if name not in metrics}
    seen: list[str] = []
    for name in metrics:
        column = table[name]
        if column.null_count == len(column):
            continue
        if twin := next((other for other in seen if table[other].equals(column)), None):
            columns[f"{name}={twin}"] = pa.nulls(len(column))
            continue
        seen.append(name)
        if scaled := _as_integers(column.drop_null().to_numpy()):
            decimals, integers = scaled
            known, steps = column.is_valid().to_numpy(), np.zeros(len(column), dtype=np.int64)
            steps[known] = np.diff(integers, prepend=0)
            columns[f"{name}@{decimals}"] = pa.array((steps << 1) ^ (steps >> 63), mask=~known)
        else:
            columns[name] = column
    return pa.table(columns)


def _as_integers(values: NDArray[np.float64 | np.int64]) -> tuple[int, NDArray[np.int64]] | None:
    if values.dtype == np.int64:
        return 0, values.astype(np.int64)
    if np.abs(values).max() < 2**53 / 10 ** _DECIMALS[-1]:
        for decimals in _DECIMALS:
            integers = np.rint(values * 10**decimals).astype(np.int64)
            if (integers / 10**decimals == values).all():
                return decimals, integers
    return None


def from_deltas(table: pa.Table) -> pa.Table:
    """Undo `to_deltas`, with every recoded column as float64."""
    columns: dict[str, pa.Array | pa.ChunkedArray] = {}
    with as_damage():
        for label, column in zip(table.column_names, table.columns, strict=True):
            if "=" in label:
                name, _, twin = label.partition("=")
                columns[name] = columns[twin]
            elif "@" in label:
                name, _, decimals = label.partition("@")
                folded = column.fill_null(0).to_numpy().astype(np.int64).view(np.uint64)
                integers = ((folded >> 1) ^ -(folded & 1)).view(np.int64).cumsum()
                values = integers / 10 ** _DECIMALS.index(int(decimals))
                columns[name] = pa.array(values, mask=column.is_null().to_numpy())
            else:
                columns[label] = column
        return pa.table(columns)
