"""Turns the series of a Layout back into records."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from types import NoneType
from typing import TypeVar, get_args

import msgspec

from sglscope.collectors.prometheus.api import PrometheusError, Result
from sglscope.collectors.prometheus.layouts import Fields, Layout

T = TypeVar("T", bound=msgspec.Struct)

_JSON_LABELS = ("dp_ranks", "settings")


class Rows:
    def __init__(self, results: Iterable[Result]) -> None:
        self._by_name: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            self._by_name[result.metric.get("__name__", "")].append(result)

    def of(self, layout: Layout) -> list[Fields]:
        """Each row once, even if two collectors export it. The one that still polls the target counts."""
        rows: dict[tuple[str | None, ...], Fields] = {}
        for result in self._by_name[layout.info.name] if layout.info else ():
            key = tuple(map(result.metric.get, layout.keys))
            if key not in rows or rows[key].get("state") == "departed":
                rows[key] = fields_of(result.metric)
        for field, gauge in layout.figures.items():
            for result in self._by_name[gauge.name]:
                key = tuple(map(result.metric.get, layout.keys))
                if key not in rows:
                    rows[key] = fields_of(result.metric)
                rows[key][field] = max(result.value[1], rows[key].get(field, result.value[1]))
        return list(rows.values())


def fields_of(labels: dict[str, str]) -> Fields:
    try:
        return {
            **labels,
            **{name: msgspec.json.decode(labels[name]) for name in _JSON_LABELS if name in labels},
        }
    except msgspec.DecodeError:
        raise PrometheusError("Prometheus holds sglscope labels that were cut short or rewritten.") from None


def record(record_type: type[T], fields: Fields, **given: object) -> T:
    try:
        return msgspec.convert({**_blanks(record_type), **fields, **given}, record_type, strict=False)
    except msgspec.ValidationError as error:
        raise PrometheusError(
            f"Prometheus holds a {record_type.__name__} that cannot be read ({error}). "
            "Run the same release of sglscope here and in the collectors."
        ) from None


@cache
def _blanks(record_type: type[msgspec.Struct]) -> Fields:
    """Prometheus has no empty label, so a missing one stands for these."""
    optional = (f.name for f in msgspec.structs.fields(record_type) if NoneType in get_args(f.type))
    return {**dict.fromkeys(optional), "dp_ranks": (), "message": "", "remedy": ""}
