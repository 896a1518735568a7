"""Series as tidy Arrow tables, and back: a row per time, target and key, and a column per metric."""

from collections.abc import Iterable, Iterator
from functools import cache
from math import prod

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sglscope.collectors.files import parquet
from sglscope.collectors.files.formats import encodable
from sglscope.collectors.files.layouts import Layout, steady_rows
from sglscope.collectors.series.samples import NO_KEY, Floats, Key, Series, with_keys

_KEY_TYPES = {"dp_rank": pa.int64(), "le": pa.float64()}  # any other key is text
_NO_KEYS_YET = (None,)  # a gap before the first reply still needs a row


@cache
def schema_of(layout: Layout) -> pa.Schema:
    fields = {"time": parquet.TIME, "target": pa.string()}
    if key := layout.group.key:
        fields[key] = _KEY_TYPES.get(key, pa.string())
    fields |= {name: pa.int64() if layout.is_integer(name) else pa.float64() for name in layout.metrics}
    return pa.schema(fields)


def to_table(layout: Layout, runs: Iterable[tuple[str, Series]]) -> pa.Table:
    """Each key's rows stay together, since neighbours that are alike pack well."""
    schema = schema_of(layout)
    times, targets, keys, values = [], [], [], []
    for target, run in runs:
        own_keys: tuple[Key, ...] = run.keys or _NO_KEYS_YET
        times.append(np.tile(run.times, len(own_keys)))
        targets.append(pa.repeat(encodable(target), len(times[-1])))
        if key := layout.group.key:
            places = np.arange(len(own_keys)).repeat(len(run))
            keys.append(pa.array(own_keys, schema.field(key).type).take(places))
        values.append(with_keys(run, own_keys).transpose(0, 2, 1).reshape(len(run.metrics), -1))
    if not times:
        return schema.empty_table()
    columns = [parquet.time_column(np.concatenate(times)), pa.concat_arrays(targets)]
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


def from_table(layout: Layout, table: pa.Table, allowance: parquet.Allowance) -> Iterator[tuple[str, Series]]:
    """Each target's runs in order of time. Rows may come in any order; an absent column is unknown."""
    with parquet.as_damage():
        every_time = parquet.times_in(table)
        keys, every_place = _keys_in(layout, table)
        present = set(table.column_names)
        allowance.spend_values(len(table) * len(set(layout.metrics) - present))
        every_value = np.full((len(layout.metrics), len(table)), np.nan)
        for row, name in enumerate(layout.metrics):
            if name in present:
                every_value[row] = table[name].to_numpy()
        for target, rows in parquet.rows_by_value(table["target"]).items():
            times, at_time = np.unique(every_time[rows], return_inverse=True)
            places, at_key = np.unique(every_place[rows], return_inverse=True)
            shape = (len(layout.metrics), len(times), len(places))
            parquet.Allowance().spend_values(prod(shape))
            values, exists = np.full(shape, np.nan), np.zeros(shape[1:], dtype=bool)
            values[:, at_time, at_key] = every_value[:, rows]
            exists[at_time, at_key] = places[at_key] >= 0
            for run in steady_rows(exists):
                own = exists[run.start]
                own_keys = tuple(keys[place] for place in places[own])
                yield target, Series(layout.metrics, times[run], own_keys, values[:, run][:, :, own])


def _keys_in(layout: Layout, table: pa.Table) -> tuple[list[Key], NDArray[np.intp]]:
    """The keys in order, and each row's place among them; -1 where it has none."""
    if (name := layout.group.key) is None:
        return list(NO_KEY), np.zeros(len(table), dtype=int)
    coded = table[name].cast(schema_of(layout).field(name).type).combine_chunks().dictionary_encode()
    found = coded.dictionary.to_pylist()
    keys = sorted(found)
    place_of = {key: place for place, key in enumerate(keys)}
    places = np.array([*(place_of[key] for key in found), -1])
    return keys, places[coded.indices.fill_null(-1).to_numpy()]
