"""Turns the families of `/metrics` into an Arrow table, and back. A row is one family of one target."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgspec
import numpy as np
import pyarrow as pa

from sglscope.model.families import VALUE, Family, Labels
from sglscope.model.samples import Series
from sglscope.storage.formats import TIME, DamageError, as_damage, encodable, microseconds

FamilyRow = tuple[str, Family, Series]  # With its target first.

_TEXTS = ("target", "name", "kind", "help", "labels")
_SCHEMA = pa.schema(
    [
        ("time", TIME),
        *((name, pa.string()) for name in _TEXTS),
        *((name, pa.list_(pa.float64())) for name in ("times", "values")),
    ]
)
_decode_labels = msgspec.json.Decoder(list[dict[str, str]]).decode


def families_to_table(rows: Iterable[FamilyRow]) -> pa.Table:
    cells = [
        (
            int(microseconds(series.times[0])),
            *map(encodable, (target, family.name, family.kind, family.help)),
            msgspec.json.encode(list(map(dict, series.keys))).decode(),
            series.times,
            series[VALUE].T.ravel(),
        )
        for target, family, series in rows
    ]
    return (
        pa.table(list(map(list, zip(*cells, strict=True))), schema=_SCHEMA)
        if cells
        else _SCHEMA.empty_table()
    )


def families_in(table: pa.Table) -> list[Family]:
    with as_damage():
        return msgspec.convert(table.select(_TEXTS[1:4]).to_pylist(), list[Family])


def families_from_table(table: pa.Table) -> Iterator[FamilyRow]:
    with as_damage():
        texts = table.select(_TEXTS).to_pylist()
        for row, *lists in zip(texts, table["times"], table["values"], strict=True):
            times, values = (np.asarray(each.values, np.float64) for each in lists)
            keys = _keys_of(row["labels"])
            if not (np.diff(times) > 0).all() or not isinstance(row["target"], str):
                raise DamageError("a family's scrapes are out of order")
            series = Series((VALUE,), times, keys, values.reshape(len(keys), len(times)).T[None])
            yield row["target"], msgspec.convert(row, Family), series


@lru_cache(maxsize=256)
def _keys_of(labels: str) -> tuple[Labels, ...]:
    """A server's labels are much the same in every file."""
    return tuple(tuple(sorted(each.items())) for each in _decode_labels(labels))
