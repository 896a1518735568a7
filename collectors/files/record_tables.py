"""Records as Arrow tables, and back: a column per field, with JSON text for a field that nests."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
import pyarrow as pa
from msgspec import inspect

from sglscope.collectors.files import parquet
from sglscope.collectors.files.formats import RECORD_ROWS, DamageError, encodable

RecordT = TypeVar("RecordT", bound=msgspec.Struct)


class _Form(NamedTuple):
    type: pa.DataType
    write: Callable[[Any], Any]
    read: Callable[[Any], Any] = lambda value: value


def _as_json(value: object) -> str:
    return encodable(json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":")))


_TEXT = _Form(pa.string(), encodable)
_JSON = _Form(pa.string(), _as_json, json.loads)
_TIME = _Form(parquet.TIME, lambda seconds: round(seconds * 1e6))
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
        forms = [_form_of(kind) for kind in kinds if not isinstance(kind, inspect.NoneType)]
        form = _TIME if field.name == "time" else forms[0] if len(forms) == 1 else _JSON
        columns[field.name] = _Column(form, optional=len(forms) < len(kinds))
    return columns


def _form_of(kind: inspect.Type) -> _Form:
    if isinstance(kind, inspect.LiteralType) and all(isinstance(value, str) for value in kind.values):
        return _TEXT
    return _FORMS.get(type(kind), _JSON)


def to_table(record_type: type[RecordT], records: Sequence[RecordT]) -> pa.Table:
    arrays = {}
    for name, (form, _) in _columns_of(record_type).items():
        values = (getattr(record, name) for record in records)
        arrays[name] = pa.array([None if value is None else form.write(value) for value in values], form.type)
    return pa.table(arrays)


def from_table(record_type: type[RecordT], table: pa.Table) -> list[RecordT]:
    """A field that the table lacks gets its default."""
    if len(table) > RECORD_ROWS:
        raise DamageError(f"it has more than the limit of {RECORD_ROWS:,} rows")
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    with parquet.as_damage():
        for name, (form, optional) in _columns_of(record_type).items():
            if name not in table.column_names:
                continue
            values = parquet.times_in(table).tolist() if form is _TIME else table[name].to_pylist()
            for row, value in zip(rows, values, strict=True):
                if value is not None or optional:
                    row[name] = None if value is None else form.read(value)
        try:
            return [msgspec.convert(row, record_type) for row in rows]
        except msgspec.ValidationError as error:
            raise DamageError(f"a row does not fit ({error})") from None
