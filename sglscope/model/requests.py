"""Defines the figures that are kept of single requests. No prompt or output has a place among them."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# A request is `running` while its end can still be expected, and `unfinished` after that.
Outcome = Literal["ok", "failed", "unfinished", "running"]
RECORD_FLAGS = "--log-requests --log-requests-level 0 --log-requests-format json --enable-metrics"
LONGEST_REQUEST_S = 3600  # How far back to look for a request that ends at some time.
TEXTS = ("target", "id", "client", "outcome")
AMOUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "retractions")


class Request(NamedTuple):
    """One request; or, if it has no id, the sum of several that were left out. NaN is unknown."""

    time: float  # When the server received it.
    target: str
    id: str
    client: str  # Empty if it is not known.
    outcome: Outcome
    dp_rank: float = nan
    queue_s: float = nan  # This and the next two count from `time`.
    ttft_s: float = nan
    e2e_s: float = nan
    prompt_tokens: float = nan
    cached_tokens: float = nan
    output_tokens: float = nan
    retractions: float = nan
    hit_limit: float = nan  # 1 if the answer ran to its token limit, and 0 if it ended by itself.
    requeued_s: float = nan  # How long it waited in the queue again, after its retractions.
    requests: float = 1  # How many requests the row adds to a total.
    weight: float = 1  # How many it stands for in a percentile; 0 if it is not part of the fair sample.


class Requests:
    """Requests as one array for each field of Request."""

    def __init__(self, columns: Mapping[str, NDArray[Any]]) -> None:
        self._columns = columns

    @classmethod
    def of(cls, rows: Sequence[Request] = ()) -> Self:
        columns = zip(*rows, strict=True) if rows else [()] * len(Request._fields)
        named = zip(Request._fields, columns, strict=True)
        return cls({name: np.array(values, object if name in TEXTS else float) for name, values in named})

    @classmethod
    def joined(cls, parts: Sequence["Requests"]) -> "Requests":
        """All of their rows, in order of time."""
        parts = [part for part in parts if len(part)] or [cls.of()]
        whole = cls({name: np.concatenate([part[name] for part in parts]) for name in Request._fields})
        return whole.where(whole["time"].argsort(kind="stable"))

    def __len__(self) -> int:
        return len(self["time"])

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self._columns[field]

    def where(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)({name: values[rows] for name, values in self._columns.items()})

    def replace(self, **columns: NDArray[Any]) -> Self:
        return type(self)({**self._columns, **columns})

    def between(self, start: float, end: float) -> Self:
        """They must be in order of time."""
        return self.where(slice(*self["time"].searchsorted([start, end])))

    def of_targets(self, names: Sequence[str]) -> Self:
        wanted = frozenset(names)
        return self.where(np.fromiter(map(wanted.__contains__, self["target"]), bool, len(self)))

    def renamed(self, field: str, names: Mapping[str, str]) -> Self:
        return self.replace(**{field: np.array([names.get(each, each) for each in self[field]], object)})

    @property
    def ends(self) -> NDArray[np.float64]:
        """When each ended, or else when it was received."""
        return np.asarray(self["time"] + np.nan_to_num(self["e2e_s"]))

    def single(self) -> Self:
        """Without the sums of those that were left out."""
        return self.where(self["id"] != "")

    def rows(self) -> list[Request]:
        return list(map(Request._make, zip(*(self[name].tolist() for name in Request._fields), strict=True)))

    def total(self, field: str = "requests") -> int:
        return round(float(np.nansum(self[field])))

    def percentile(self, field: str, percentile: float) -> float:
        known = (self["weight"] > 0) & ~np.isnan(self[field])
        if not known.any():
            return nan
        weights = self["weight"][known]
        return float(np.percentile(self[field][known], percentile, weights=weights, method="inverted_cdf"))

    def numbered(self, field: str) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct values of a text, and each row's place among them."""
        places = {value: place for place, value in enumerate(dict.fromkeys(self[field]))}
        return list(places), np.fromiter(map(places.__getitem__, self[field]), np.intp, len(self))
