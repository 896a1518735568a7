"""Measures the last minute. That is kept with each server's state, so a fleet's rates are quick to add."""

from collections.abc import Iterable, Sequence
from math import nan
from typing import NamedTuple, Self

from sglscope.common.times import Span
from sglscope.measurement.blocks import Blocks, Traffic
from sglscope.measurement.measurement import Measurement
from sglscope.model.records import Service
from sglscope.storage.history import History

MINUTE_S = 60


class _Scrapes(Traffic):
    """Without the request records, which take too long to search at every scrape."""

    logged = recorded = frozenset[str]()


def last_minute(history: History, target: str, scraped_at: float) -> dict[str, float]:
    """The counts of a Service."""
    span = Span(scraped_at - MINUTE_S, scraped_at)
    blocks = Blocks(_Scrapes(history, span, [target], reads_beyond=False), span, 1)
    window_s = blocks.watched.item()
    return {
        "window_s": window_s,
        "requests": blocks.scraped("new_requests").item(),
        "failed": blocks.count("failed").item(),
        "first_tokens": blocks.scraped("new_first_tokens").item(),
        "output_tokens_per_s": blocks.count("output_tokens").item() / window_s,
    }


class Rates(NamedTuple):
    """What some servers did together in the last minute. NaN is unknown."""

    requests_per_s: float  # Those that ended, well or not.
    failed: float
    tokens_per_s: float

    @classmethod
    def of(cls, minute: Measurement) -> Self:
        failed, watched_s = minute.total("failed"), minute.whole.watched.item() or nan
        requests = minute.total("answered") + (failed if failed > 0 else 0)
        return cls(requests / watched_s, failed, minute.total("output_tokens") / watched_s)

    @classmethod
    def of_services(cls, rows: Sequence[Service]) -> Self:
        rates = (row.requests / row.window_s for row in rows if row.window_s and row.requests is not None)
        tokens = (row.output_tokens_per_s for row in rows)
        return cls(_total(rates), _total(row.failed for row in rows), _total(tokens))


def _total(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) if known else nan
