"""Measures the last minute. That is kept with each server's state, so a fleet's rates are quick to add."""

from collections.abc import Iterable, Sequence
from math import nan
from typing import NamedTuple, Self

from sglscope.common.times import Span
from sglscope.measurement.blocks import read_samples
from sglscope.measurement.measurement import Measurement
from sglscope.measurement.transfers import unseen_by_router
from sglscope.model.catalog import SERVER
from sglscope.model.deployments import Deployment
from sglscope.model.pairs import answering
from sglscope.model.records import Service
from sglscope.storage.history import History

MINUTE_S = 60
_SUMMED = (
    "requests",
    "failed",
    "in_flight",
    "first_tokens",
    "output_tokens_per_s",
    "stream_errors",
    "failed_transfers",
)
_COUNTS = (
    "scrape_span_s",
    "new_requests",
    "new_failures",
    "new_first_tokens",
    "new_output_tokens",
    "new_stream_errors",
    "new_failed_transfers",
)


def last_minute(history: History, target: str, scraped_at: float) -> dict[str, float]:
    """The counts of a Service. This runs at every scrape, so it reads the server's counters only once."""
    span = Span(scraped_at - MINUTE_S, scraped_at)
    samples = read_samples(history, target, _COUNTS, span, reads_beyond=False)
    seconds, counts = samples.within(span, from_first=span.start <= history.start())
    _, requests, failed, first_tokens, output_tokens, stream_errors, failed_transfers = counts
    return {
        "window_s": seconds,
        "requests": requests,
        "failed": failed,
        "first_tokens": first_tokens,
        "output_tokens_per_s": output_tokens / seconds if seconds else nan,
        "stream_errors": stream_errors,
        "failed_transfers": failed_transfers,
    }


def deployment_minute(
    history: History, deployment: Deployment, services: Sequence[Service], now: float
) -> dict[str, float]:
    """The counts of a deployment's Service, from those of its servers and from its routers."""
    names = set(answering(deployment.servers))
    rows = [row for row in services if row.target in names]
    figures = {name: _total(getattr(row, name) for row in rows) for name in _SUMMED}
    figures |= {name: _most(getattr(row, name) for row in rows) for name in ("window_s", "ttft_p90_s")}
    figures["wait_s"] = _most(row.wait_s for row in services)
    routers = [] if deployment.shares_routers else [info.name for info in deployment.routers]
    if counted := router_minute(history, routers, now):
        unseen: float = sum(row.stream_errors or 0 for row in rows)
        surplus = counted["requests"] - counted["failed"] - unseen - (figures["requests"] - figures["failed"])
        unseen += float(unseen_by_router(figures["failed_transfers"], surplus, counted["failed"]))
        figures |= counted | {"failed": min(counted["requests"], counted["failed"] + unseen)}
    return figures


def router_minute(history: History, routers: Sequence[str], now: float) -> dict[str, float]:
    """The requests and the failures of some routers. It is empty if none of them has counts."""
    samples = {name: history.latest(name, SERVER, now) for name in routers}
    minutes = [last_minute(history, name, sample.time) for name, sample in samples.items() if sample]
    if not (minutes := [each for each in minutes if each["requests"] >= 0]):
        return {}
    sums = {name: sum(each[name] for each in minutes) for name in ("requests", "failed")}
    return sums | {"window_s": max(each["window_s"] for each in minutes)}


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


def _most(values: Iterable[float | None]) -> float:
    return max((value for value in values if value is not None), default=nan)
