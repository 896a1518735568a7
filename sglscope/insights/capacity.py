"""Predicts the rate of requests that a server could sustain, from the traffic that it has had."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil, inf, isnan, nan, sqrt
from numbers import Real
from typing import Literal

import numpy as np
from msgspec import Struct

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.insights.throughput import Latency, RankModel
from sglscope.measurement.blocks import Blocks
from sglscope.measurement.limits import LIMITS
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import HISTOGRAM_OF, LOADS
from sglscope.model.rates import histogram_quantile, increase, ratio
from sglscope.model.records import INDIRECT_SOURCES, TargetInfo
from sglscope.model.samples import Floats
from sglscope.sglang.releases import has_dp_attention, pipeline_stages
from sglscope.storage.history import History

WINDOW_S = 600  # Of a live server's traffic.
Objectives = Sequence[tuple[str, float, float]]  # The subject, the share that may miss it, and the limit.

_BLOCKS = 10
_FEWEST_REQUESTS, _FEWEST_STEPS = 30, 100
_SUSTAINED_S, _PRESENT_S, _LIVES = 30, 60, 10
_MODEL_ERROR, _SIGMAS = 0.1, 2
_WIDEST_RANGE = 2
_SATURATED_SHARE = 0.75  # Of the time, with a queue.
_FURTHEST_FACTOR = 10  # Steps of a much larger batch need not cost what those that were seen suggest.
_DECODE = (
    "decode_steps",
    "decode_batch_sum",
    "decode_busy_us",
    "decode_batch_squared_sum",
    "decode_batch_time_sum",
)
_PREFILL = ("total_prefill_busy_us", "total_prefill_uncached_tokens", "total_prefill_steps")
_NEEDS = {
    "polls": "polls of /v1/loads, from SGLang 1.0 or later",
    "requests": "--enable-metrics or request records, for the size of requests",
    "traffic": f"at least {_FEWEST_REQUESTS} requests",
    "output": "a server that generates tokens; for embeddings and rewards, load it until requests queue",
    "mode": "a server without PD, speculation, pipeline stages or DP attention, which the model leaves out",
    "load": "more load, since too little was seen of larger batches",
    "latencies": "--enable-metrics or request records, for the objectives",
}


class Capacity(Struct, frozen=True):
    """One server's rates, in requests a second. If `needs` is set, the prediction is withheld."""

    name: str
    limit: Literal["slots", "kv-memory", "compute", "unknown"] = "unknown"
    requests_per_s: float | None = None
    sustainable_requests_per_s: float | None = None
    low: float | None = None
    high: float | None = None
    needs: str | None = None
    seen_requests_per_s: float | None = None  # The highest rate that it was seen to keep up.
    saturation_requests_per_s: float | None = None  # What it could finish, whatever the objectives.

    @property
    def load(self) -> float | None:
        """The present rate as a share of the sustainable one."""
        if self.requests_per_s is None or self.sustainable_requests_per_s is None:
            return None
        return (
            self.requests_per_s / self.sustainable_requests_per_s if self.sustainable_requests_per_s else inf
        )

    def replicas(self, rate: float) -> tuple[int, int] | None:
        """The fewest and the most servers like this one that the rate needs."""
        low, high = self.low or self.seen_requests_per_s, self.high or self.seen_requests_per_s
        return (ceil(rate / high), ceil(rate / low)) if low and high and self.high != 0 else None

    def replica_fields(self, rate: float | None) -> dict[str, int | None]:
        """`replicas` is enough even at the low end of the range."""
        fewest, most = (rate and self.replicas(rate)) or (None, None)
        return {"replicas": most, "fewest_replicas": None if self.needs else fewest}

    @property
    def in_words(self) -> str:
        rate = "an unknown number of" if self.requests_per_s is None else words.number(self.requests_per_s)
        said = f"{self.name} answers {rate} requests a second."
        if self.needs:
            seen = f" The most that it was seen to sustain is {words.number(self.seen_requests_per_s)}."
            return f"{said}{seen if self.seen_requests_per_s else ''} A prediction needs {self.needs}."
        ends = f"{LIMITS[self.limit]} would run out"
        if self.sustainable_requests_per_s == self.saturation_requests_per_s:
            return f"{said} It could sustain {self.span}, and then {ends}."
        within = f"It could sustain {self.span} within" if self.high else "At no rate would it meet"
        return (
            f"{said} {within} the objectives; {ends} at about {words.number(self.saturation_requests_per_s)}."
        )

    @property
    def span(self) -> str:
        return f"{words.number(self.low)} to {words.number(self.high)}"


def check_rate(rate: float | None) -> None:
    if rate is not None and not (isinstance(rate, Real) and 0 < rate < 1e9):
        raise InputError(f"{rate!r} is not a rate. Give a number of requests a second above zero.")


def capacity(
    history: History, target: str, span: Span, objectives: Objectives | None = None, as_live: bool = False
) -> Capacity:
    """Only the time since the last restart counts. The objectives default to the History's.

    The present of a file is its last traffic. With `as_live` it is the span's end, with nothing later.
    """
    starts = [each.time for each in history.events(*span) if (each.target, each.kind) == (target, "restart")]
    run = Measurement(history, Span(max([span.start, *starts]), span.end), [target], reads_beyond=not as_live)
    at_end = as_live or history.origin.live
    # A log or a recording often ends with the restart that followed its traffic.
    for end, start in zip(starts[::-1], [*starts[-2::-1], span.start], strict=False):
        run = run if run.busy or at_end else Measurement(history, Span(start, end), [target])
    objectives = [each for each in objectives or history.origin.objectives if each[0] in HISTOGRAM_OF]
    return _Server(run, objectives, at_end).capacity()


class _Server:
    """What one server's traffic shows."""

    def __init__(self, run: Measurement, objectives: Objectives, at_end: bool) -> None:
        self._run, self._objectives, self._at_end = run, objectives, at_end
        self._history, self._name, self._busy = run.history, run.targets[0], run.busy or run.span
        self._blocks = run.busy_blocks(_BLOCKS)
        self._middle = (self._busy.start + self._busy.end) / 2
        self._info = self._history.target_at(self._name, self._middle) or TargetInfo(self._name, "")

    def capacity(self) -> Capacity:
        present, seen = _rounded(self._present_rate()), _rounded(self._seen_rate())
        if not (lacking := self._lacking()):
            models, ranks = self._models(), len(self._sizes[0])
            saturation = ranks * models[0].saturation
            low, high = (ranks * each.saturation for each in models[1:])
            mean = self._sums["requests"] / (self._busy.end - self._busy.start)
            is_firm = high <= _WIDEST_RANGE * low and saturation <= _FURTHEST_FACTOR * max(mean, seen or 0)
            lacking = None if is_firm else "load"
        if lacking:
            limit, queued_share = self._run.limit
            if not (limit and seen and queued_share >= _SATURATED_SHARE) or self._objectives:
                return Capacity(
                    self._name, limit or "unknown", present, needs=_NEEDS[lacking], seen_requests_per_s=seen
                )
            # It had all the work that it could take, so this rate is measured.
            rate = saturation = low = high = seen
        elif self._latencies:
            limit = models[0].limit
            rate, low, high = (ranks * each.rate_within(self._latencies) for each in models)
        else:
            limit = models[0].limit
            rate = saturation = max(saturation, seen or 0)
        low, high = min(low, rate) * (1 - _MODEL_ERROR), max(high, rate) * (1 + _MODEL_ERROR)
        return Capacity(
            self._name,
            limit,
            present,
            _rounded(rate),
            _rounded(low),
            _rounded(high),
            None,
            seen,
            _rounded(saturation),
        )

    def _lacking(self) -> str | None:
        info, settings = self._info, self._info.settings
        is_parallel = has_dp_attention(settings) or pipeline_stages(settings) > 1
        if info.role or settings.get("speculative_algorithm") or is_parallel:
            return "mode"
        has_counters = not np.isnan(self._blocks.grown("total_prefill_steps")).all() and len(self._sizes[0])
        if info.source in INDIRECT_SOURCES or not has_counters:
            return "polls"
        if isnan(self._sums["requests"]):
            return "requests"
        if self._sums["requests"] < _FEWEST_REQUESTS:
            return "traffic"
        if not self._sums["output_tokens"] > 0:
            return "output"
        if not (
            self._moments[0].sum() >= _FEWEST_STEPS and self._blocks.grown("total_prefill_steps").sum() > 1
        ):
            return "load"
        return "latencies" if any(isnan(each.now_s) for each in self._latencies) else None

    @cached_property
    def _sums(self) -> dict[str, float]:
        sums = {name: self._run.total(name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")}
        return {"requests": self._run.total("answered"), **sums}

    @cached_property
    def _moments(self) -> Floats:
        return np.array([self._blocks.grown(name) for name in _DECODE])

    @cached_property
    def _sizes(self) -> tuple[Floats, Floats]:
        """The slots and the pool of each rank that has both."""
        if (sample := self._history.latest(self._name, LOADS, self._middle)) is None:
            return np.empty(0), np.empty(0)
        slots, pools = sample["max_running_requests"], sample["max_total_num_tokens"]
        return slots[slots * pools > 0], pools[slots * pools > 0]

    @cached_property
    def _latencies(self) -> list[Latency]:
        def now_s(subject: str, share: float) -> float:
            if subject != "itl" and self._run.requests:
                return self._run.requests.percentile(f"{subject}_s", 100 * (1 - share))
            bounds, counts = self._blocks.buckets(HISTOGRAM_OF[subject])
            return histogram_quantile(1 - share, bounds, counts.sum(axis=1))

        return [
            Latency(subject, share, limit_s, now_s(subject, share))
            for subject, share, limit_s in self._objectives
        ]

    def _models(self) -> tuple[RankModel, RankModel, RankModel]:
        """The likely one, and the slowest and the fastest that the traffic allows."""
        prompt, cached, output = (
            self._sums[name] / self._sums["requests"]
            for name in ("prompt_tokens", "cached_tokens", "output_tokens")
        )
        computed = max(1, prompt - np.nan_to_num(cached))
        steps, batches, busy_us = self._moments.sum(axis=1)[:3].tolist()
        batch, step_s = batches / steps, busy_us / steps / 1e6
        slope_s, slope_error_s = self._slope_s()
        # Requests that share a cached prefix hold it only once.
        used, running = (self._blocks.level(name).sum() for name in ("num_used_tokens", "num_running_reqs"))
        held = (
            float(np.clip(used / running - output / 2, computed, max(prompt, computed)))
            if running > 0
            else prompt
        )
        settings = self._info.settings
        chunk, (prefill_step_s, prefill_token_s) = settings.get("chunked_prefill_size"), self._prefill_s()
        # On an accelerator, a prefill is timed from its launch, and so includes the decode step ahead of it.
        if settings.get("device") != "cpu" and not settings.get("disable_overlap_schedule"):
            prefill_step_s = max(0, prefill_step_s - step_s)
        likely = RankModel(
            batch,
            step_s,
            0,
            prefill_step_s,
            prefill_token_s,
            computed_tokens=computed,
            later_tokens=max(output - 1, 0.01),
            held_tokens=held + output,
            chunk_tokens=chunk if isinstance(chunk, int) and chunk > 0 else inf,
            slots=float(self._sizes[0].mean()),
            pool_tokens=float(self._sizes[1].mean()) * self._run.admitted_share,
        )
        # No step gets quicker with a larger batch, or slower than in proportion to it.
        slopes = np.clip(slope_s + _SIGMAS * slope_error_s * np.array([0, 1, -1]), 0, step_s / batch).tolist()
        return (
            likely._replace(slope_s=slopes[0]),
            likely._replace(slope_s=slopes[1]),
            # SGLang may keep room for less than the whole of each answer.
            likely._replace(slope_s=slopes[2], held_tokens=held + output * 0.75),
        )

    def _slope_s(self) -> tuple[float, float]:
        """What a request adds to a decode step, and its standard error as each block is left out in turn."""
        totals = self._moments.sum(axis=1, keepdims=True)
        steps, batches, busy_us, squares, products = np.hstack([totals, totals - self._moments])
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = (products - batches * busy_us / steps) / (squares - batches**2 / steps) / 1e6
            is_varied = (squares / steps - (batches / steps) ** 2 > 0.01).all()
        return (float(slopes[0]), float(slopes[1:].std()) * sqrt(_BLOCKS - 1)) if is_varied else (0, 1e6)

    def _prefill_s(self) -> tuple[float, float]:
        """The time of a prefill step and of a token, which together give the time that was spent."""
        counters = self._history.series(self._name, _PREFILL, *self._busy).values
        busy_us, tokens, steps = np.nan_to_num(increase(counters[:, :-1], counters[:, 1:])).reshape(3, -1)
        step_us = np.linalg.lstsq(np.column_stack([steps, tokens]), busy_us)[0][0].clip(
            0, busy_us.sum() / steps.sum()
        )
        return float(step_us / 1e6), float((busy_us.sum() - step_us * steps.sum()) / tokens.sum() / 1e6)

    def _present_rate(self) -> float:
        span = self._run.span
        end = span.end if self._at_end else self._busy.end
        start = max(span.start if self._at_end else self._busy.start, end - _PRESENT_S)
        run = Measurement(self._history, Span(start, end), [self._name], self._run.reads_beyond)
        # Where requests come in waves that take longer than a minute, the last minute may have none.
        is_between_waves = run.total("answered") == 0 and run.total("output_tokens") > 0
        return (self._run if is_between_waves else run).figure("requests_per_s")

    def _seen_rate(self) -> float:
        """The best rate over a time that is long against a request's life, so that no burst passes for it."""
        rates = [nan]
        for period, around in self._run.busy_periods:
            run = Measurement(self._history, around, [self._name], self._run.reads_beyond)
            seconds, whole = period.end - period.start, Blocks(run, period, 1)
            if seconds < _SUSTAINED_S or not (answered := run.total("answered")) > 0:
                continue
            life_s = (whole.level("num_running_reqs") + whole.level("num_waiting_reqs")).item() / answered
            blocks = Blocks(
                run, period, int(np.clip(seconds // np.fmax(_SUSTAINED_S, _LIVES * life_s), 1, 10_000))
            )
            # A rate that came with a queue says nothing about the objectives.
            has_queue = blocks.level("num_waiting_reqs") >= blocks.seconds
            rates += ratio(blocks.count("answered"), blocks.watched)[
                ~(has_queue & bool(self._objectives))
            ].tolist()
        return float(np.fmax.reduce(rates))


def _rounded(rate: float) -> float | None:
    return None if isnan(rate) else float(f"{rate:.3g}")
