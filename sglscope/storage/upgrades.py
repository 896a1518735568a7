"""Fills in what files of earlier releases lack, as they are read. No other code knows a file's age."""

import re
from collections.abc import Collection
from itertools import product
from math import inf

import pyarrow as pa
from msgspec.structs import replace

from sglscope.model.messages import message
from sglscope.model.records import TABLES, Event
from sglscope.storage.memory import Store

# The first files counted only replies with a 5xx status, which are the failures that they know of.
_SUBSTITUTES = {f"failures_per_s{end}": f"errors_per_s{end}" for end in ("", "_min", "_mean", "_max")}
_RETRACTED = re.compile(r"(\d{1,18}) retracted")


def columns_needed(metrics: Collection[str]) -> list[str]:
    """The columns that `upgrade_samples` needs in order to give these metrics."""
    return [*metrics, *(_SUBSTITUTES[name] for name in metrics if name in _SUBSTITUTES)]


def upgrade_samples(table: pa.Table) -> pa.Table:
    names = set(table.column_names)
    for name, substitute in _SUBSTITUTES.items():
        if name not in names and substitute in names:
            table = table.append_column(name, table[substitute])
    return table


def upgrade_event(event: Event) -> Event:
    """The first files stored the number of retractions only as words."""
    is_uncoded = event.kind == "retraction" and isinstance(event.message, str)
    if is_uncoded and (found := _RETRACTED.fullmatch(str(event.message))):
        return replace(event, message=message("retracted", requests=int(found[1])))
    return event


def fill_in_past_states(store: Store) -> None:
    """The first snapshots have only the last state of each table, which has to stand for all their range."""
    for row_type, info in product(TABLES.values(), store.targets()):
        store.put_past(row_type, info.name, store.table(row_type, info.name), -inf)
