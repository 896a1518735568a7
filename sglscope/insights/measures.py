"""Lists the figures that runs are compared by, and the ways to take each from what a source has."""

from collections.abc import Callable, Iterator
from math import nan, sqrt

import numpy as np
from numpy.typing import NDArray

from sglscope.insights.run import Blocks
from sglscope.model.catalog import LATENCIES, Unit
from sglscope.model.rates import histogram_quantile
from sglscope.model.samples import Floats

_Chosen = NDArray[np.bool_]
_Measure = Callable[[_Chosen], float]  # A figure, from some of a run's blocks.

FEWEST_BLOCKS, MOST_BLOCKS = 4, 12
# Student's t at 99%, by the number of blocks. It is strict because a comparison has several figures.
_T = dict(enumerate((5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11), FEWEST_BLOCKS))
_HISTOGRAMS = {f"{prefix}_s": name for name, (prefix, _) in LATENCIES.items()}


def _ratio(part: Floats, whole: Floats) -> _Measure:
    return lambda chosen: float(part[chosen].sum() / total) if (total := whole[chosen].sum()) > 0 else nan


def _of_records(blocks: Blocks, field: str, percentile: int) -> _Measure:
    served = blocks.run.requests.where(blocks.run.requests["outcome"] == "ok")
    places = blocks.place_of(served["time"])
    return lambda chosen: served.where(chosen[places]).percentile(field, percentile)


def _of_histogram(blocks: Blocks, field: str, percentile: int) -> _Measure:
    bounds, counts = blocks.buckets(_HISTOGRAMS[field])
    return lambda chosen: histogram_quantile(percentile / 100, bounds, counts[:, chosen].sum(axis=1))


def _while_arriving(arrivals: Floats, seconds: Floats) -> _Measure:
    """The time in which a queue only drains is no part of the load."""
    return _ratio(arrivals, seconds * (np.cumsum(arrivals[::-1])[::-1] > arrivals.sum() / 100))


Ways = Iterator[tuple[str, str, Unit, list[_Measure]]]  # Each figure with the ways to it, the best first.


def _given_up(blocks: Blocks) -> Floats:
    """The unfinished requests, but for those that may still have been running when the data ends."""
    requests = blocks.run.requests
    had_time = requests["time"] + np.fmax.reduce(requests["e2e_s"], initial=0) < blocks.run.history.now()
    return blocks.of_requests(requests["requests"] * (requests["outcome"] == "unfinished") * had_time)


def outcomes(blocks: Blocks) -> Ways:
    requests, scraped, seconds = blocks.run.requests, blocks.scraped, blocks.seconds
    answered, failed = blocks.of_ended("requests"), blocks.of_ended("requests", "failed")
    failed = np.nan_to_num(failed) + _given_up(blocks)
    ways = [_ratio(answered, seconds), _ratio(blocks.scraped_answers(), scraped())]
    yield "requests_per_s", "Answered requests", "/s", ways
    ways = [
        _ratio(scraped("new_output_tokens"), scraped()),
        _ratio(blocks.of_ended("output_tokens"), seconds),
        _ratio(blocks.grown("decode_generated_tokens"), seconds),
    ]
    yield "output_tokens_per_s", "Output tokens", "tokens/s", ways
    ways = [_ratio(failed, answered + failed), _ratio(scraped("new_failures"), scraped("new_requests"))]
    yield "failed_share", "Failed or given up", "ratio", ways
    for field, label in (("ttft_s", "First token"), ("e2e_s", "Whole answer")):
        for percentile in (50, 90):
            ways = [way(blocks, field, percentile) for way in (_of_records, _of_histogram)]
            yield f"{field[:-2]}_p{percentile}_s", f"{label}, p{percentile}", "s", ways
    later_s = np.nan_to_num(requests["e2e_s"] - requests["ttft_s"])
    later = (blocks.of_requests(each * (later_s > 0)) for each in (later_s, requests["output_tokens"] - 1))
    ways = [_ratio(scraped("new_later_tokens", "itl_mean_s"), scraped("new_later_tokens")), _ratio(*later)]
    yield "itl_mean_s", "Between tokens, mean", "s", ways
    yield (
        "waiting_mean",
        "Waiting requests, mean",
        "number",
        [_ratio(blocks.level("num_waiting_reqs"), seconds)],
    )


def load(blocks: Blocks) -> Ways:
    requests, scraped, seconds = blocks.run.requests, blocks.scraped, blocks.seconds
    arrivals, logged = blocks.grown("total_received_reqs"), blocks.of_requests(requests["requests"])
    ways = [
        _while_arriving(logged, seconds),
        _while_arriving(arrivals, seconds),
        _ratio(scraped("new_requests"), scraped()),
    ]
    yield "arrivals_per_s", "Arriving requests", "/s", ways
    ways = [
        _ratio(blocks.level("num_running_reqs") + blocks.level("num_waiting_reqs"), seconds),
        _ratio(blocks.of_requests(requests["e2e_s"] * requests["weight"]), seconds),
    ]
    yield "in_flight_mean", "Requests at once, mean", "number", ways
    answered = blocks.of_requests(requests["requests"] * (requests["outcome"] == "ok"))
    for name, label in (("prompt_tokens", "Prompt tokens"), ("output_tokens", "Output tokens")):
        ways = [
            _ratio(blocks.of_requests(requests[name]), answered),
            _ratio(scraped(f"new_{name}"), blocks.scraped_answers()),
        ]
        yield f"{name}_mean", f"{label} per request", "number", ways


def estimate(measure: _Measure, count: int) -> tuple[float, float]:
    """A figure, and the margin of its logarithm: by how much it varies as each block is left out in turn."""
    value = measure(np.ones(count, bool))
    without = np.array([measure(np.arange(count) != block) for block in range(count)])
    without = without[~np.isnan(without)]
    if not value > 0 or len(without) < 2:
        return value, 0 if value == 0 else nan
    return value, _T[count] * sqrt(count - 1) * float(without.std()) / value
