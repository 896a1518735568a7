"""Writes each scrape of `/metrics` to the store, as rates and quantiles over recent time."""

import numpy as np

from sglscope.model import catalog
from sglscope.model.messages import Message, message
from sglscope.model.rates import TrailingWindow, histogram_quantile, ratio
from sglscope.model.records import Event
from sglscope.model.samples import Sample
from sglscope.model.sink import Sink
from sglscope.sglang.metrics import DECODE_PASSES, ITERATIONS, Scrape
from sglscope.sglang.outcomes import Outcomes
from sglscope.sglang.releases import counts_streams_at_their_end

WINDOW_S = 60.0
_ABSENT = {"gauge": np.nan, "counter": 0}  # SGLang exports a counter only from its first event on.
_RETRACTED = "num_retracted_requests_total"


class MetricsWriter:
    """Writes one target's scrapes."""

    def __init__(self, store: Sink, target: str) -> None:
        self._store, self._target = store, target
        self._retracted = TrailingWindow(0)
        self._passes = TrailingWindow(0)
        self._counts = TrailingWindow(0)
        self._tokens = TrailingWindow(WINDOW_S, together=True)
        self._histograms = {name: TrailingWindow(WINDOW_S, together=True) for name in catalog.LATENCIES}
        self._bounds: dict[str, list[float]] = {}
        self._scraped_at: float | None = None
        self._outcomes = Outcomes()

    def restart(self) -> None:
        for window in (self._retracted, self._passes, self._counts, self._tokens, *self._histograms.values()):
            window.restart()
        self._outcomes.restart()

    def scrape(self, now: float, scrape: Scrape) -> None:
        server = Sample.unknown(catalog.SERVER, now)
        for metric in _scraped(catalog.SERVER):
            server[metric.name] = scrape.totals.get(metric.name, _ABSENT[metric.kind])
        self._add_rates(server, scrape)
        loads = self._store.latest(self._target, catalog.LOADS, now)
        held = np.nansum(loads["num_running_reqs"] + loads["num_waiting_reqs"]) if loads else 0
        version = self._store.target(self._target).version
        # The counter of iterations came with 1.0, so it tells where the release is not known.
        sees_streams = counts_streams_at_their_end(version) if version else ITERATIONS in scrape.ranks
        self._outcomes.add(server, scrape, held, sees_streams)
        histograms = self._add_latencies(server, scrape)
        for sample in (server, histograms, self._pool(now, scrape, loads)):
            self._store.append(self._target, sample)
        self._store.update_target(self._target, metrics_detail=None)
        self._scraped_at = now

    def failure(self, now: float, detail: Message) -> None:
        for group in (catalog.SERVER, catalog.POOL):
            latest = self._store.latest(self._target, group)
            if latest and not np.isnan(latest.values).all():
                self._store.append(self._target, Sample.unknown(group, now, latest.keys))
        self._store.update_target(self._target, metrics_detail=detail)

    def _add_rates(self, server: Sample, scrape: Scrape) -> None:
        requests, aborts, prompt, cached = (
            scrape.totals.get(f"{name}_total", 0)
            for name in ("num_requests", "num_aborted_requests", "prompt_tokens", "cached_tokens")
        )
        errors = np.nan if scrape.routes is None else scrape.server_errors
        rates = self._counts.rate(server.time, [requests, aborts, errors, prompt]).round(3)
        names = ("requests_per_s", "aborts_per_s", "errors_per_s", "prompt_tokens_per_s")
        for name, rate in zip(names, rates, strict=True):
            server[name] = rate
        tokens, _ = self._tokens.add(server.time, [cached, prompt])
        server["token_hit_rate"] = ratio(tokens[:1], tokens[1:]).round(4)

    def _add_latencies(self, server: Sample, scrape: Scrape) -> Sample:
        every_bound = sorted({bound for buckets in scrape.histograms.values() for bound in buckets})
        histograms = Sample.unknown(catalog.HISTOGRAMS, server.time, every_bound)
        for name, buckets in scrape.histograms.items():
            bounds, window = sorted(buckets), self._histograms[name]
            if name not in self._bounds and self._scraped_at is not None:
                window.add(self._scraped_at, np.zeros(len(bounds)))
            self._bounds[name] = bounds
            counts, _ = window.add(server.time, [buckets[bound] for bound in bounds])
            histograms[name][np.searchsorted(every_bound, bounds)] = window.step
            prefix, _ = catalog.LATENCIES[name]
            for percentile in catalog.PERCENTILES:
                server[f"{prefix}_p{percentile}"] = histogram_quantile(
                    percentile / 100, np.array(bounds), counts
                )
        return histograms

    def _pool(self, now: float, scrape: Scrape, loads: Sample | None) -> Sample:
        scraped = {rank for by_rank in scrape.ranks.values() for rank in by_rank}
        # Ranks on other nodes are missing from a scrape that names ranks, and must stay unknown.
        ranks = sorted(scraped if "kv_used_tokens" in scrape.ranks or not loads else {*scraped, *loads.keys})
        pool = Sample.unknown(catalog.POOL, now, ranks)
        for metric in _scraped(catalog.POOL):
            pool[metric.name] = [
                scrape.ranks.get(metric.name, {}).get(rank, _ABSENT[metric.kind]) for rank in ranks
            ]
        passes = [[scrape.ranks.get(mode, {}).get(rank, 0) for rank in ranks] for mode in DECODE_PASSES]
        (in_graph, without), _ = self._passes.add(now, passes)
        pool["is_cuda_graph"] = ratio(in_graph, in_graph + without).round()
        pool["retractions_per_s"] = self._retracted.rate(now, pool[_RETRACTED]).round(3)
        retracted = {
            rank: count for rank, count in zip(ranks, self._retracted.step, strict=True) if count > 0
        }
        if retracted:
            what = message("retracted", requests=round(sum(retracted.values())))
            self._store.add_event(Event(now, self._target, "retraction", what, tuple(retracted)))
        return pool


def _scraped(group: catalog.Group) -> list[catalog.Metric]:
    return [metric for metric in group.metrics if metric.scraped]
