"""Measures the last minute. That is kept with each server's state, so a fleet's rates are quick to add."""

from collections.abc import Iterable, Sequence
from math import nan
from typing import NamedTuple, Self

from sglscope.common.times import Span
from sglscope.measurement.blocks import read_samples
from sglscope.measurement.measurement import Measurement
from sglscope.model.records import Service
from sglscope.storage.history import History

MINUTE_S = 60
_COUNTS = ("scrape_span_s", "new_requests", "new_failures", "new_first_tokens", "new_output_tokens")


def last_minute(history: History, target: str, scraped_at: float) -> dict[str, float]:
    """The counts of a Service. This runs at every scrape, so it reads the server's counters only once."""
    span = Span(scraped_at - MINUTE_S, scraped_at)
    samples = read_samples(history, target, _COUNTS, span, reads_beyond=False)
    seconds, counts = samples.within(span, from_first=span.start <= history.start())
    _, requests, failed, first_tokens, output_tokens = counts
    return {
        "window_s": seconds,
        "requests": requests,
        "failed": failed,
        "first_tokens": first_tokens,
        "output_tokens_per_s": output_tokens / seconds if seconds else nan,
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
