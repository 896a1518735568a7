"""Turns samples and records into Arrow tables, and back."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import inf, nextafter, prod
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import inspect
from numpy.typing import NDArray

from sglscope.model.catalog import Catalog, Group
from sglscope.model.messages import Text, from_words, in_words
from sglscope.model.requests import TEXTS, Request, Requests
from sglscope.model.samples import NO_KEY, Floats, Key, Series, with_keys
from sglscope.storage import formats
from sglscope.storage.formats import TIME, DamageError, SizeLimit, as_damage, encodable, times_in
from sglscope.storage.history import History
from sglscope.storage.memory import Store
from sglscope.storage.upgrades import upgrade_record, upgrade_requests

_KEY_TYPES = {"dp_rank": pa.int64(), "le": pa.float64()}  # Any other key is text.
_NO_KEYS_YET = (None,)  # A gap before the first reply still needs a row.
RecordT = TypeVar("RecordT", bound=msgspec.Struct)


@dataclass(frozen=True, slots=True)
class SampleTable:
    """One table of numbers: a group's raw samples, or its minutes."""

    group: Group
    per_minute: bool = False

    @property
    def name(self) -> str:
        return f"{'minutes' if self.per_minute else 'samples'}/{self.group.name}"

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.group.minute_names if self.per_minute else self.group.names

    @property
    def index(self) -> tuple[str, ...]:
        """The columns that tell rows apart."""
        return ("time", "target", self.group.key) if self.group.key else ("time", "target")

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.index, *self.metrics)

    def is_integer(self, column: str) -> bool:
        name, _, statistic = column.rpartition("_") if self.per_minute else (column, "", "")
        return self.group.metrics[self.group.rows[name]].integer and statistic != "mean"

    def times_and_keys(self, history: History, target: str, start: float = -inf, end: float = inf) -> Series:
        """The times and keys in a range. Only one metric is read."""
        return self._read(history, target, self.metrics[:1], start, end)

    def runs(self, history: History, target: str, start: float, end: float) -> Iterator[Series]:
        """The range in runs of samples, each with only the keys that existed then.

        A History pads a range with all of its keys. Stored like that, a rank that did not exist at some time
        would look like one that failed to report.
        """
        if not self.metrics:
            return
        series = self._read(history, target, self.metrics, start, end)
        known = np.asarray(~np.isnan(series.values).all(axis=0))
        for rows in steady_rows(known):
            run = Series(series.metrics, series.times[rows], series.keys, series.values[:, rows])
            if not known[rows.start].all():
                keys = self.times_and_keys(history, target, run.times[0], just_after(run.times[-1])).keys
                run = Series(run.metrics, run.times, keys, with_keys(run, keys))
            yield run

    def load(self, store: Store, target: str, run: Series) -> None:
        """Add the rows that are later than the store's."""
        timeline = store.timeline(target, self.group)
        if span := (timeline.minutes if self.per_minute else timeline.raw).span():
            run = between(run, just_after(span[1]), inf)
        if self.per_minute:
            timeline.minutes.extend(run)
        else:
            timeline.extend(run)

    def _read(
        self, history: History, target: str, metrics: Sequence[str], start: float, end: float
    ) -> Series:
        if self.per_minute:
            return history.minutes(target, self.group, metrics, start, end)
        return history.series(target, metrics, start, end)


def sample_tables(catalog: Catalog) -> list[SampleTable]:
    """The tables of minutes, and then those of raw samples."""
    groups = catalog.groups.values()
    return [
        *(SampleTable(group, per_minute=True) for group in groups if group.charted),
        *map(SampleTable, groups),
    ]


def just_after(time: float) -> float:
    return nextafter(time, inf)


def between(series: Series, start: float, end: float) -> Series:
    rows = slice(*series.times.searchsorted((start, end)))
    return Series(series.metrics, series.times[rows], series.keys, series.values[:, rows])


def steady_rows(flags: NDArray[np.bool_]) -> list[slice]:
    """The stretches of equal rows."""
    changes = np.flatnonzero((flags[1:] != flags[:-1]).any(axis=1)) + 1
    edges = [0, *changes.tolist(), len(flags)]
    return [slice(first, last) for first, last in pairwise(edges) if first < last]


@cache
def schema_of(layout: SampleTable) -> pa.Schema:
    fields = {"time": TIME, "target": pa.string()}
    if key := layout.group.key:
        fields[key] = _KEY_TYPES.get(key, pa.string())
    fields |= {name: pa.int64() if layout.is_integer(name) else pa.float64() for name in layout.metrics}
    return pa.schema(fields)


def samples_to_table(layout: SampleTable, runs: Iterable[tuple[str, Series]]) -> pa.Table:
    """Each key's rows stay together, since neighbours that are alike pack well."""
    schema = schema_of(layout)
    times, targets, keys, values = [], [], [], []
    for target, run in runs:
        run_keys: tuple[Key, ...] = run.keys or _NO_KEYS_YET
        times.append(np.tile(run.times, len(run_keys)))
        targets.append(pa.repeat(encodable(target), len(times[-1])))
        if key := layout.group.key:
            places = np.arange(len(run_keys)).repeat(len(run))
            keys.append(pa.array(run_keys, schema.field(key).type).take(places))
        values.append(with_keys(run, run_keys).transpose(0, 2, 1).reshape(len(run.metrics), -1))
    if not times:
        return schema.empty_table()
    columns = [formats.time_column(np.concatenate(times)), pa.concat_arrays(targets)]
    if keys:
        columns.append(pa.concat_arrays(keys))
    for row, name in enumerate(layout.metrics):
        columns.append(_column(np.concatenate([part[row] for part in values]), layout.is_integer(name)))
    return pa.table(columns, schema=schema)


def _column(values: Floats, integer: bool) -> pa.Array:
    if not integer:
        return pa.array(values, mask=np.isnan(values))
    fits = np.abs(values) < 2.0**63
    return pa.array(np.rint(np.where(fits, values, 0)).astype(np.int64), mask=~fits)


def samples_from_table(
    layout: SampleTable, table: pa.Table, size_limit: SizeLimit, metrics: tuple[str, ...] | None = None
) -> Iterator[tuple[str, Series]]:
    """Each target's runs in order of time. Rows may come in any order; an absent column is unknown."""
    metrics = metrics or layout.metrics
    with as_damage():
        every_time = times_in(table)
        keys, every_place = _keys_in(layout, table)
        present = set(table.column_names)
        size_limit.spend_values(len(table) * len(set(metrics) - present))
        every_value = np.empty((len(metrics), len(table)))
        for row, name in enumerate(metrics):
            every_value[row] = table[name].to_numpy() if name in present else np.nan
        for target, rows in formats.rows_by_value(table["target"]).items():
            if shape := _block_shape(every_time[rows], every_place[rows], rows):
                block = every_value[:, rows[0] : rows[-1] + 1].reshape(len(metrics), *shape)
                run_keys = tuple(keys[place] for place in every_place[rows[:: shape[1]]])
                yield (
                    target,
                    Series(metrics, every_time[rows[: shape[1]]], run_keys, block.transpose(0, 2, 1)),
                )
                continue
            times, at_time = np.unique(every_time[rows], return_inverse=True)
            places, at_key = np.unique(every_place[rows], return_inverse=True)
            size = (len(metrics), len(times), len(places))
            SizeLimit().spend_values(prod(size))
            values, exists = np.full(size, np.nan), np.zeros(size[1:], dtype=bool)
            values[:, at_time, at_key] = every_value[:, rows]
            exists[at_time, at_key] = places[at_key] >= 0
            for run in steady_rows(exists):
                has_key = exists[run.start]
                run_keys = tuple(keys[place] for place in places[has_key])
                yield target, Series(metrics, times[run], run_keys, values[:, run][:, :, has_key])


def _block_shape(times: Floats, places: NDArray[np.intp], rows: NDArray[np.intp]) -> tuple[int, int] | None:
    """The number of keys and of times, if the rows are adjacent and every key has the same times.

    sglscope writes them that way, and such a block is read several times as fast as rows in any order.
    """
    count = int(np.count_nonzero(places == places[0]))
    if len(rows) % count or rows[-1] - rows[0] + 1 != len(rows) or places[0] < 0:
        return None
    by_key, keys = times.reshape(-1, count), places.reshape(-1, count)
    is_alike = (by_key == by_key[0]).all() and (keys == keys[:, :1]).all()
    is_ordered = (np.diff(by_key[0]) > 0).all() and (np.diff(keys[:, 0]) > 0).all()
    return (len(keys), count) if is_alike and is_ordered else None


def _keys_in(layout: SampleTable, table: pa.Table) -> tuple[list[Key], NDArray[np.intp]]:
    """The keys in order, and each row's place among them; -1 where it has none."""
    if (name := layout.group.key) is None:
        return list(NO_KEY), np.zeros(len(table), dtype=int)
    coded = table[name].cast(schema_of(layout).field(name).type).combine_chunks().dictionary_encode()
    found = coded.dictionary.to_pylist()
    keys = sorted(found)
    place_of = {key: place for place, key in enumerate(keys)}
    places = np.array([*(place_of[key] for key in found), -1])
    return keys, places[coded.indices.fill_null(-1).to_numpy()]


class _Form(NamedTuple):
    type: pa.DataType
    write: Callable[[Any], Any]
    read: Callable[[Any], Any] = lambda value: value


def _as_json(value: object) -> str:
    return encodable(json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":")))


_TEXT = _Form(pa.string(), encodable)
_JSON = _Form(pa.string(), _as_json, json.loads)
_TIME = _Form(TIME, lambda seconds: round(seconds * 1e6))
_FORMS: dict[type, _Form] = {
    inspect.StrType: _TEXT,
    inspect.BoolType: _Form(pa.bool_(), bool),
    inspect.IntType: _Form(pa.int64(), lambda number: max(-(2**63), min(int(number), 2**63 - 1))),
    inspect.FloatType: _Form(pa.float64(), float),
}


class _Column(NamedTuple):
    form: _Form
    optional: bool


@cache
def _columns_of(record_type: type[msgspec.Struct]) -> dict[str, _Column]:
    columns = {}
    for field in msgspec.structs.fields(record_type):
        kind = inspect.type_info(field.type)
        kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
        if field.type in (Text, Text | None):
            columns[field.name], columns["codes"] = _Column(_TEXT, field.type != Text), _Column(_JSON, True)
            continue
        forms = [_form_of(kind) for kind in kinds if not isinstance(kind, inspect.NoneType)]
        form = _TIME if field.name == "time" else forms[0] if len(forms) == 1 else _JSON
        columns[field.name] = _Column(form, optional=len(forms) < len(kinds))
    return dict(sorted(columns.items(), key=lambda column: column[0] == "codes"))


def _form_of(kind: inspect.Type) -> _Form:
    if isinstance(kind, inspect.LiteralType) and all(isinstance(value, str) for value in kind.values):
        return _TEXT
    return _FORMS.get(type(kind), _JSON)


def records_to_table(record_type: type[RecordT], records: Sequence[RecordT]) -> pa.Table:
    arrays, rows = {}, list(map(in_words, records))
    for name, (form, _) in _columns_of(record_type).items():
        values = (row[name] for row in rows)
        arrays[name] = pa.array([None if value is None else form.write(value) for value in values], form.type)
    return pa.table(arrays)


def records_from_table(record_type: type[RecordT], table: pa.Table) -> list[RecordT]:
    """A field that the table lacks gets its default."""
    if len(table) > formats.RECORD_ROWS:
        raise DamageError(f"it has more than the limit of {formats.RECORD_ROWS:,} rows")
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    with as_damage():
        for name, (form, optional) in _columns_of(record_type).items():
            if name not in table.column_names:
                continue
            values = times_in(table).tolist() if form is _TIME else table[name].to_pylist()
            for row, value in zip(rows, values, strict=True):
                if value is not None or optional:
                    row[name] = None if value is None else form.read(value)
        try:
            return [record_from_fields(record_type, row) for row in rows]
        except msgspec.ValidationError as error:
            raise DamageError(f"a row does not fit ({error})") from None


def record_from_fields(record_type: type[RecordT], fields: dict[str, Any]) -> RecordT:
    return msgspec.convert(upgrade_record(record_type, from_words(fields)), record_type)


def requests_to_table(requests: Requests) -> pa.Table:
    columns = {
        name: pa.array(map(encodable, requests[name]), pa.string())
        if name in TEXTS
        else requests[name].round(6)
        for name in Request._fields
    }
    return pa.table(columns | {"time": formats.time_column(requests["time"])})


def requests_from_table(table: pa.Table) -> Requests:
    with as_damage():
        table = upgrade_requests(table)
        columns = {
            name: table[name].cast(pa.string()).fill_null("")
            if name in TEXTS
            else table[name].cast(pa.float64())
            for name in Request._fields[1:]
        }
        return Requests(
            {"time": times_in(table), **{name: each.to_numpy() for name, each in columns.items()}}
        )
