"""Defines the families of a server's `/metrics`, and how a user asks for any series or chart."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from sglscope.common.errors import InputError

Labels = tuple[tuple[str, str], ...]  # Names and values, in order of name.
VALUE = "value"  # The one metric of a Series whose keys are the labels of a family's series.
BOUND = "le"


class Family(Struct, frozen=True):
    """All the series of one name. A histogram's series are its buckets."""

    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str = ""


class Query(Struct, frozen=True):
    """A metric of the catalog or a family, and how its series are chosen and added up."""

    series: str
    by: tuple[str, ...] | None = None  # The labels that lines are split by, besides their target.
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Each label with the values that it may have.
    per: str | None = None  # A second series, to divide by.

    @classmethod
    def of(
        cls,
        series: str,
        by: str | Sequence[str] | None = None,
        where: Mapping[str, object] | None = None,
        per: str | None = None,
    ) -> "Query":
        """From what a user passes."""

        def texts(value: object) -> list[str]:
            values = value if isinstance(value, list | tuple | set) else [value]
            return [str(each).lower() if isinstance(each, bool) else str(each) for each in values]

        if not isinstance(where, Mapping | None):
            raise InputError('where takes labels with their values, as in {"mode": "decode"}.')
        fields = {"series": series, "per": per, "by": None if by is None else texts(by)}
        try:
            chosen = [(str(name), texts(value)) for name, value in (where or {}).items()]
            return msgspec.convert(fields | {"where": chosen}, cls)
        except msgspec.ValidationError:
            raise InputError('A series is given by its name, such as "sglang:num_queue_reqs".') from None


class CustomChart(Struct, frozen=True):
    """A chart that a user adds to the Overview."""

    title: str
    query: Query
    heat: bool = False  # Whether a histogram is a heat map, and not quantiles.
