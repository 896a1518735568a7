"""Chooses the rows that an old file of a recording keeps."""

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sglscope.model.catalog import BUILT_IN, HISTOGRAMS, Catalog
from sglscope.model.records import TABLES, Finding, TargetInfo
from sglscope.model.requests import Requests
from sglscope.storage import formats, tables
from sglscope.storage.detail import KEPT_WHOLE, Detail, summed
from sglscope.storage.formats import rows_by_value, times_in
from sglscope.storage.reader import Part, TableReader
from sglscope.storage.requests import thinned
from sglscope.storage.tables import SampleTable

_BITS = 10  # A rounded value keeps this many bits, and so is off by at most 0.1%.
_STATE_EVERY_S = 300
_REQUESTS_PER_HOUR, _FEWEST_REQUESTS = 2000, 100
_TRACKED_FIELDS = {formats.named_table(name): ("target", *row.TRACKED_FIELDS) for name, row in TABLES.items()}
_TRACKED_FIELDS[formats.TARGETS_TABLE] = ("name", *TargetInfo.TRACKED_FIELDS)
_NEVER_THINNED = (
    formats.EVENTS_TABLE,
    *(formats.named_table(name) for name, row in TABLES.items() if row is Finding),
)


class Thinner:
    """Thins the files of one recording, by the events that it holds."""

    def __init__(self, reader: TableReader, catalog: Catalog = BUILT_IN) -> None:
        self._reader, self._catalog = reader, catalog

    @staticmethod
    def thins(table: str) -> bool:
        return table not in _NEVER_THINNED

    def order(self, table: str) -> tuple[str, ...]:
        """The columns by which rows are sorted, so that neighbours are alike and pack well."""
        if group := self._catalog.groups.get(table.partition("/")[2]):
            return (*SampleTable(group).index[1:], "time")
        return ("name", "target", "time") if table == formats.FAMILIES_TABLE else ()

    def thin(self, table: str, part: Part, rows: pa.Table) -> pa.Table:
        """Minutes and counts lose no row. Their means and rates keep three digits, at a third of the size."""
        kind, _, name = table.partition("/")
        if table in _TRACKED_FIELDS:
            return rows.filter(self._notable_states(rows, _TRACKED_FIELDS[table]))
        if table == formats.REQUESTS_TABLE:
            return self._fewer_requests(part, rows)
        if table == formats.FAMILIES_TABLE:
            return rows.filter(self._is_detailed(rows))
        if (group := self._catalog.groups.get(name)) is None:
            return rows
        if group in KEPT_WHOLE:
            return _rounded(rows, [column for column in rows.column_names if column != "scrape_span_s"])
        if group is HISTOGRAMS:
            runs = tables.samples_from_table(layout := SampleTable(group), rows, formats.SizeLimit())
            sums = ((name, summed(run, self._detail.holds(run.times, name))) for name, run in runs)
            return tables.samples_to_table(layout, sums)
        if kind == "minutes":
            return _rounded(rows, [column for column in rows.column_names if column.endswith("_mean")])
        return rows.filter(self._is_detailed(rows) | self._lacks_minute(SampleTable(group, True), part, rows))

    @cached_property
    def _detail(self) -> Detail:
        return Detail(self._reader.events())

    def _is_detailed(self, rows: pa.Table) -> NDArray[np.bool_]:
        times, kept = times_in(rows), np.zeros(len(rows), bool)
        for target, places in rows_by_value(rows["target"]).items():
            kept[places] = self._detail.holds(times[places], target)
        return kept

    def _lacks_minute(self, minutes: SampleTable, part: Part, rows: pa.Table) -> NDArray[np.bool_]:
        """The samples that no minute summarises, such as the last before a stop. They have to be kept."""
        lacks = np.full(len(rows), bool(minutes.metrics))
        times, by_target = times_in(rows) // 60 * 60, rows_by_value(rows["target"])
        for table in self._reader.each(
            minutes.name,
            lambda each: self._reader.read(each, ("time", "target")),
            part.start - 60,
            part.end + 1,
        ):
            summed = times_in(table)
            for target, places in rows_by_value(table["target"]).items():
                if (wanted := by_target.get(target)) is not None:
                    lacks[wanted] &= ~np.isin(times[wanted], summed[places])
        return lacks

    def _notable_states(self, rows: pa.Table, tracked: tuple[str, ...]) -> NDArray[np.bool_]:
        """Keep each state in which a tracked field changed, and one more every few minutes."""
        times, states = np.unique(times_in(rows), return_inverse=True)
        columns = rows.select([name for name in dict.fromkeys(tracked) if name in rows.column_names])
        hashes = np.zeros(len(times), np.uint64)
        np.add.at(hashes, states, pd.util.hash_pandas_object(columns.to_pandas(), index=False).to_numpy())
        kept, steps = self._detail.holds(times), times // _STATE_EVERY_S
        kept[1:] |= (hashes[1:] != hashes[:-1]) | (steps[1:] != steps[:-1])
        kept[:1] = True
        return np.asarray(kept[states])

    def _fewer_requests(self, part: Part, rows: pa.Table) -> pa.Table:
        """The slow, the failed and a fair sample stay, with sums that keep the totals exact."""
        requests, kept = tables.requests_from_table(rows), self._is_detailed(rows)
        most = max(_FEWEST_REQUESTS, round(_REQUESTS_PER_HOUR * (part.end - part.start) / 3600))
        rest = thinned(Requests.joined([requests.where(~kept)]), most)
        return tables.requests_to_table(Requests.joined([requests.where(kept), rest]))


def _rounded(rows: pa.Table, columns: list[str]) -> pa.Table:
    for name in columns:
        if rows[name].type == pa.float64():
            fractions, exponents = np.frexp(rows[name].to_numpy())
            values = np.ldexp(np.rint(fractions * 2**_BITS), exponents - _BITS)
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, from_pandas=True))
    return rows
