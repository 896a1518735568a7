"""Fills in what files of earlier releases lack, as they are read. No other code knows a file's age."""

import re
from collections.abc import Collection
from itertools import product
from math import inf
from typing import Any

import pyarrow as pa

from sglscope.model.messages import message
from sglscope.model.records import TABLES, Category, Event, Finding
from sglscope.storage.memory import Store

# The first files counted only replies with a 5xx status, which are the failures that they know of.
_SUBSTITUTES = {f"failures_per_s{end}": f"errors_per_s{end}" for end in ("", "_min", "_mean", "_max")}
# These are the rules of the releases whose findings had no category. The lists never change.
_OUTAGES = {"unreachable", "rank-missing", "rank-silent", "no-progress"}
_HARMS = {"pd-stuck", "cuda-graphs", "slow-steps", "prefill-starves-decode", "speculation-wasted"}
_HARMS |= {"slow-transfer", "imbalance", "mamba-full", "kv-exhausted", "slots-full", "adapters-full"}
_HARMS |= {"backlog", "requests-fail", "clients-give-up", "unexplained"}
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


def upgrade_requests(table: pa.Table) -> pa.Table:
    for name in ("hit_limit", "requeued_s"):
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table), pa.float64()))
    return table


def upgrade_record(record_type: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Complete the stored fields of a record, before the record is made of them."""
    if record_type is Finding and "category" not in fields:
        return fields | {"category": _category_of(fields)}
    if record_type is Event and isinstance(finding := fields.get("finding"), dict):
        return fields | {"finding": upgrade_record(Finding, finding)}
    # The first files stored the number of retractions only as words.
    is_retraction = record_type is Event and fields.get("kind") == "retraction"
    if is_retraction and (found := _RETRACTED.fullmatch(str(fields.get("message")))):
        return fields | {"message": message("retracted", requests=int(found[1]))}
    return fields


def fill_in_past_states(store: Store) -> None:
    """The first snapshots have only the last state of each table, which has to stand for all their range."""
    for row_type, info in product(TABLES.values(), store.subjects()):
        store.put_past(row_type, info.name, store.table(row_type, info.name), -inf)


def _category_of(finding: dict[str, Any]) -> Category:
    rule, evidence = finding.get("rule"), finding.get("evidence")
    if (
        rule == "unreachable"
        and isinstance(evidence, dict)
        and evidence.get("state") in ("unauthorized", "bad-reply")
    ):
        return "risk"  # Only sglscope was turned away.
    if rule == "legacy-caller":
        return "deprecation"
    return "outage" if rule in _OUTAGES else "harm" if rule in _HARMS else "risk"
