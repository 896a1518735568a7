"""A server under steady traffic, whose counters follow from what it is told to do in each second."""

from collections import Counter
from dataclasses import dataclass, field, replace

from sglscope.model.records import Service
from sglscope.storage.findings import findings_between
from tests.diagnosis.scripts import START, rank, script, watch

HEALTHY_S = 600
BOUNDS = (0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 1, 2, 4, 10, 20, float("inf"))


@dataclass(frozen=True)
class Second:
    """What happens in one second. `loads` and `gauges` are more fields of /v1/loads and /metrics."""

    requests: int = 4
    status: int = 200
    running: int = 16
    waiting: int = 0
    in_flight: int | None = None
    step_s: float = 0.025
    accept_length: float = 1
    prefill_share: float = 0.1
    ttft_s: float = 0.3
    frozen: bool = False
    loads: dict = field(default_factory=dict)
    gauges: dict = field(default_factory=dict)
    counts: dict = field(default_factory=dict)  # More increments of counters in /metrics.


def traffic(second_at, seconds, healthy=Second(), healthy_s=HEALTHY_S, metrics=True, **settings):
    """The exchanges of `healthy_s` healthy seconds, and then of `second_at(t)` with t counted from there."""
    totals, loads, scrapes = Counter(), [], []
    for t in range(healthy_s + seconds + 1):
        now = healthy if t < healthy_s else second_at(t - healthy_s)
        _advance(totals, now)
        loads.append(loads[-1] if now.frozen and loads else _loads(t, totals, now))
        gauges = {'http_requests_active{endpoint="/generate"}': _in_flight(now), **now.gauges}
        lines = (f"sglang:{name} {value}" for name, value in totals.items() if isinstance(name, str))
        scrapes.append("\n".join([*lines, *(f"sglang:{name} {value}" for name, value in gauges.items())]))
    metrics_at = (lambda t: scrapes[int(t)]) if metrics else None
    return script(lambda t: [loads[int(t)]], healthy_s + seconds, metrics_at=metrics_at, **settings)


def incident(second, seconds=60, healthy=Second(), watched=None, **settings):
    """`second` is a function of the time, or the fields that differ from the healthy ones."""
    second_at = second if callable(second) else lambda _: replace(healthy, **second)
    return watch(traffic(second_at, seconds, healthy, **settings), **watched or {})


def the_finding(store, within_s=30):
    """The one finding of an incident, which must have come in time."""
    (found,) = findings_between(store)
    assert next(e.time for e in store.events() if e.finding) - START - HEALTHY_S <= within_s
    return found


def service(store):
    (row,) = store.table(Service, "a")
    return row


def _in_flight(now):
    return now.running + now.waiting if now.in_flight is None else now.in_flight


def _advance(totals, now):
    totals.update(now.counts)
    totals[f'http_responses_total{{endpoint="/generate",status_code="{now.status}"}}'] += now.requests
    if now.frozen or not now.running:
        return
    steps = (1 - now.prefill_share) / now.step_s
    tokens = steps * now.running * now.accept_length
    work = (
        steps,
        steps * now.running,
        1e6 * (1 - now.prefill_share),
        tokens,
        1000 * now.requests,
        1e6 * now.prefill_share,
    )
    totals.update(dict(enumerate(work)))
    finished = now.requests * (now.status == 200)
    totals.update(
        num_requests_total=finished,
        generation_tokens_total=tokens + finished,
        prompt_tokens_total=1000 * finished,
    )
    for name, count, seconds in (
        ("time_to_first_token", finished, now.ttft_s),
        ("inter_token_latency", tokens, now.running / tokens),
    ):
        totals.update({f"{name}_seconds_count": count, f"{name}_seconds_sum": count * seconds})
        totals.update(
            {f'{name}_seconds_bucket{{le="{bound}"}}': count * (seconds <= bound) for bound in BOUNDS}
        )


def _loads(t, totals, now):
    steps, batch_sum, decode_us, tokens, prefilled, prefill_us = (totals[place] for place in range(6))
    counters = {"total_prefill_uncached_tokens": prefilled, "total_prefill_busy_us": prefill_us}
    counters["decode_moments"] = [steps, batch_sum, decode_us, 0, 0, tokens]
    return rank(t, now.running, now.waiting, **{"max_running_requests": 48, **counters, **now.loads})
