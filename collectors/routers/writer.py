"""Writes what is known of one router to the store, whether it was polled, scraped or read from a log."""

from collections import Counter
from collections.abc import Mapping
from math import nan
from typing import Any

import numpy as np
from msgspec.structs import replace

from sglscope.collectors.failures import PollError
from sglscope.collectors.loads.writer import Outages
from sglscope.model.catalog import ROUTER, SERVER
from sglscope.model.messages import Message
from sglscope.model.records import Routed, Routing
from sglscope.model.samples import Sample
from sglscope.model.sink import Sink
from sglscope.sglang.router_metrics import CLIENT_CLOSED, NO_WORKER, Response, RouterScrape


class RouterWriter:
    """Its responses go to the group that holds a server's, so that both are measured and judged alike."""

    def __init__(self, store: Sink, name: str, logs_outages: bool = False) -> None:
        self._store, self._name = store, name
        self._outages = Outages(store, name, logs_outages)
        self._routing = Routing(name)
        self._last: tuple[float, RouterScrape] | None = None

    def reply(self, now: float) -> None:
        self._outages.end(now)
        self._store.update_target(self._name, state="up", detail=None, failed_polls=0, last_reply=now)

    def failure(self, now: float, error: PollError) -> None:
        self._outages.note(now, error.detail)
        failed_polls = self._store.target(self._name).failed_polls + 1
        self._store.update_target(
            self._name, state=error.state, detail=error.detail, failed_polls=failed_polls
        )

    def workers(self, workers: Mapping[str, Routed], pools: Mapping[str, int]) -> None:
        self._put(workers=dict(workers), pools=dict(pools))

    def readiness(self, is_ready: bool | None) -> None:
        self._put(is_ready=is_ready)

    def scrape(self, now: float, scrape: RouterScrape) -> None:
        last, self._last = self._last, (now, scrape)
        counts, figures = Sample.unknown(SERVER, now), Sample.unknown(ROUTER, now)
        figures["router_queue_reqs"] = scrape.queued
        if last and (span_s := now - last[0]) > 0:
            before = RouterScrape() if scrape.has_restarted_since(last[1]) else last[1]
            responses, timed = scrape.responses_since(before), scrape.timed - before.timed
            for name, value in _outcomes(responses).items():
                counts[name] = value
            counts["scrape_span_s"] = round(span_s, 3)
            counts["requests_per_s"] = round(responses.total() / span_s, 3)
            counts["failures_per_s"] = (counts["new_failures"] / span_s).round(3)
            figures["router_wait_s"] = (
                round((scrape.waited_s - before.waited_s) / timed, 4) if timed > 0 else nan
            )
            figures["router_retries_per_s"] = round(max(0, scrape.retries - before.retries) / span_s, 3)
            figures["new_over_limit"] = sum(count for each, count in responses.items() if each.is_over_limit)
            figures["new_without_worker"] = sum(n for each, n in responses.items() if each.code == NO_WORKER)
        self._store.append(self._name, counts)
        self._store.append(self._name, figures)
        self._store.update_target(self._name, metrics_detail=None)

    def forget_counters(self) -> None:
        self._last = None

    def scrape_failure(self, now: float, detail: Message) -> None:
        for group in (SERVER, ROUTER):
            if (latest := self._store.latest(self._name, group)) and not np.isnan(latest.values).all():
                self._store.append(self._name, Sample.unknown(group, now))
        self._store.update_target(self._name, metrics_detail=detail)

    def depart(self, now: float, why: Message) -> None:
        self.scrape_failure(now, why)
        self._store.update_target(self._name, state="departed", detail=why, failed_polls=0)

    def _put(self, **changes: Any) -> None:
        self._routing = replace(self._routing, **changes)
        self._store.put_rows(Routing, self._name, [self._routing])


def _outcomes(responses: Counter[Response]) -> dict[str, float]:
    failures = Counter({response: count for response, count in responses.items() if response.is_failure})
    kinds, statuses = Counter[str](), Counter[int]()
    for response, count in failures.items():
        statuses[response.status] += count * (response.status not in (200, CLIENT_CLOSED))
        if response.status == CLIENT_CLOSED:
            kinds["new_abandoned"] += count
        elif response.is_over_limit or response.status in (200, 503):
            kinds["new_refusals"] += count
        elif response.status >= 500:
            kinds["new_server_errors"] += count
    return {
        "new_requests": responses.total(),
        "new_failures": failures.total(),
        **{name: kinds[name] for name in ("new_abandoned", "new_refusals", "new_server_errors")},
        "error_status": statuses.most_common(1)[0][0] if statuses.total() else nan,
    }
