"""Callers as plain records, for JSON, CSV and frames."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from sglscope.collectors import words
from sglscope.collectors.legacy.verdict import worst_first
from sglscope.collectors.series.records import Caller

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def caller_record(row: Caller) -> dict[str, Any]:
    return asdict(row) | {"first_seen": words.iso(row.first_seen), "last_seen": words.iso(row.last_seen)}


def callers_json(rows: Iterable[Caller]) -> dict[str, list[dict[str, Any]]]:
    rows = worst_first(rows)
    return {
        "legacy": [caller_record(row) for row in rows if not row.own],
        "own_calls": [caller_record(row) for row in rows if row.own],
    }


def callers_csv(rows: Iterable[Caller]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Caller.__struct_fields__)
    writer.writerows(map(_inert, caller_record(row).values()) for row in worst_first(rows))
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run a User-Agent that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
