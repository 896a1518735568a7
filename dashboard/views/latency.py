"""Shows what users get: latencies, throughput and errors."""

from dataclasses import replace
from math import inf, isnan

import numpy as np

from sglscope.common.times import Span
from sglscope.dashboard.absence import why_down, why_lacking
from sglscope.dashboard.charts.chart import Chart, read_values
from sglscope.dashboard.charts.palette import COLOURS, NEUTRAL, SEVERITY_COLOURS
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.views.view import View, by_reason
from sglscope.measurement.measurement import Measurement, ServiceFigures
from sglscope.measurement.precision import Precision, precision
from sglscope.model.catalog import HISTOGRAM_OF, LATENCIES, PERCENTILES, SERVER
from sglscope.model.records import LOG_SOURCE, Service
from sglscope.storage.history import Steps

_NO_REQUEST = "No request has finished in this window."
_ESTIMATE = "per rank, estimated"
_LINE_COLOURS = (NEUTRAL, "#7c6be6", "#dd4fa0")
_RETRACTIONS = Chart("Retractions", ("retractions_per_s",), note="per rank and second")
_OUTPUT = Chart(
    "Output tokens per second",
    ("output_tokens_per_s",),
    "combined",
    ("output",),
    "sent to clients",
    _NO_REQUEST,
    marks_retractions=True,
)
_LOGGED_OUTPUT = replace(_OUTPUT, note="estimated from the decode throughput")
_FIRST_TOKEN = Chart(
    "Time to first token",
    ("est_ttft_s",),
    note="mean per rank, estimated from the queue",
    empty="No request was admitted in this window.",
)
_PER_TOKEN = Chart(
    "Time per output token",
    ("itl_mean_s",),
    "combined",
    ("mean",),
    "estimated from the batches",
    "No token was made in this window.",
)

_WHERE_REPORTED = [
    Chart("Decode step time", ("est_step_time_ms",), note=_ESTIMATE),
    Chart("Prefill share of busy time", ("est_prefill_share",), note=_ESTIMATE),
    Chart("Speculative accept length", ("spec_accept_length",), note="tokens per step, lifetime mean"),
    Chart("Speculative accept rate", ("spec_accept_rate",), note="per rank"),
    Chart("LoRA slots in use", ("lora_slots_used",), note="per rank"),
]
_HIT_RATE = Chart(
    "Prefix-cache hit rate",
    ("token_hit_rate", "prompt_tokens_per_s"),
    "weighted",
    ("cached / prompt tokens",),
    "over a minute",
    _NO_REQUEST,
)


def _requests_chart(failures: str, label: str, aborts: bool = True) -> Chart:
    colours = (COLOURS[0], SEVERITY_COLOURS["critical"], SEVERITY_COLOURS["warning"])
    metrics, labels = (
        ("requests_per_s", failures, "aborts_per_s"),
        ("finished" if aborts else "answered", label, "aborted"),
    )
    return Chart(
        "Requests", metrics[: 2 + aborts], "combined", labels[: 2 + aborts], "per second", colours=colours
    )


def throughput_chart(scope: Scope) -> Chart:
    measured = scope.knows("gen_throughput") or not scope.knows("est_throughput")
    return Chart(
        "Generated tokens per second",
        ("gen_throughput" if measured else "est_throughput",),
        note="per rank, without first tokens" if measured else _ESTIMATE,
        empty="No throughput in this window. It needs --enable-metrics, or a newer SGLang for an estimate.",
        marks_retractions=True,
    )


def precision_in(scope: Scope, target: str, prefix: str, value_s: float) -> Precision | None:
    """None in a window that is too short to hold the observations of a percentile's minute."""
    return (
        precision(scope.history, target, HISTOGRAM_OF[prefix], value_s, scope.end)
        if scope.selection.window >= 50
        else None
    )


class Latency(View):
    """The tab that shows latencies, throughput and errors."""

    key, title = "latency", "Latency"

    def charts(self) -> list[Chart]:
        scope = self.scope
        reported = self.cached("reported", self._lately_reported)
        if self.logged:
            requests = _requests_chart("failures_per_s", "failed", aborts=False)
            return [_FIRST_TOKEN, _PER_TOKEN, requests, _LOGGED_OUTPUT, _HIT_RATE, _RETRACTIONS, *reported]
        if not self.scraped:
            return [*[_FIRST_TOKEN] * scope.knows("est_admitted_reqs"), throughput_chart(scope), *reported]
        note = "over a minute" + (", of the worst server" if len(scope.names) > 1 else "")
        labels = tuple(f"p{percentile}" for percentile in PERCENTILES)
        latencies = []
        for prefix, title in LATENCIES.values():
            metrics = tuple(f"{prefix}_{label}" for label in labels)
            latencies.append(Chart(title, metrics, "combined", labels, note, _NO_REQUEST, _LINE_COLOURS))
        # Output tokens are counted along with the service state. Without it, the scheduler's rate has to do.
        output = _OUTPUT if scope.table(Service) else throughput_chart(scope)
        served = [_requests_chart("failures_per_s", "failed"), _HIT_RATE, output]
        return [*latencies, *served, _RETRACTIONS, *reported]

    def _lately_reported(self) -> list[Chart]:
        """The charts that had data in the last 15 minutes, so that a quiet moment does not hide them."""
        scope = self.scope
        lately = replace(Steps.covering(scope.lately(900), scope.end, finest_s=60), until=scope.end)
        past = read_values(scope.history, _WHERE_REPORTED, scope.ranks_by_target, scope.names, (), lately)
        return [
            chart
            for chart, values in zip(_WHERE_REPORTED, past, strict=True)
            if scope.knows(chart.metrics[0]) or not np.isnan(values).all()
        ]

    @property
    def logged(self) -> bool:
        return {target.source for target in self.scope.targets} == {LOG_SOURCE}

    @property
    def scraped(self) -> bool:
        history = self.scope.history
        return any(history.raw_start(name, SERVER) <= self.scope.end for name in self.scope.names) or any(
            target.metrics_detail is None for target in self.scope.targets
        )

    @property
    def notices(self) -> list[tuple[str, str]]:
        return by_reason(
            {
                each.name: why_lacking(each, each.metrics_detail)
                for each in self.scope.targets
                if each.state != "departed"
            }
        )

    @property
    def service(self) -> ServiceFigures:
        scope = self.scope
        span = Span(scope.lately(inf), scope.end)
        return self.cached("service", lambda: Measurement(scope.history, span, scope.names).service)

    @property
    def lacks_flag(self) -> bool:
        return not self.scraped and any(
            each.lacks_metrics and not why_down(each) for each in self.scope.targets
        )

    @property
    def rows(self) -> list[tuple[str, dict[str, float]]]:
        """Servers, slowest first."""
        waits = self.scope.latest(SERVER)["ttft_p99"].tolist()
        places = sorted(range(len(waits)), key=lambda place: 0 if isnan(waits[place]) else -waits[place])
        return [(self.scope.names[place], self.figures(place, SERVER)) for place in self.some(places)]

    def precision(self, target: str, prefix: str, value_s: float) -> Precision | None:
        return precision_in(self.scope, target, prefix, value_s)
