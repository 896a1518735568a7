"""Lists the figures of a measurement, and the ways to take each from what a source has."""

from collections.abc import Callable, Iterator
from functools import partial
from math import nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglscope.measurement.blocks import Blocks, Count
from sglscope.model.catalog import HISTOGRAM_OF, Unit
from sglscope.model.rates import histogram_quantile
from sglscope.model.samples import Floats
from sglscope.sglang.releases import pipeline_stages

Way = Callable[[NDArray[np.bool_]], float]  # Gives a figure from the blocks that are chosen.


class Figure(NamedTuple):
    """`ways` gives the ways to take it, the best first. A way that lacks its data gives NaN."""

    label: str
    unit: Unit
    ways: Callable[[Blocks], Iterator[Way]]


def _ratio(part: Floats, whole: Floats) -> Way:
    return lambda chosen: float(part[chosen].sum() / total) if (total := whole[chosen].sum()) > 0 else nan


def _requests_per_s(blocks: Blocks) -> Iterator[Way]:
    yield _ratio(blocks.count("answered"), blocks.watched)
    yield _ratio(blocks.grown("est_admitted_reqs"), blocks.seconds)


def _output_tokens_per_s(blocks: Blocks) -> Iterator[Way]:
    yield _ratio(blocks.count("output_tokens"), blocks.watched)
    first_tokens = np.nan_to_num(blocks.grown("est_admitted_reqs"))  # They come from prefill steps.
    yield _ratio(blocks.grown("decode_generated_tokens") + first_tokens, blocks.seconds)


def _failed_share(blocks: Blocks) -> Iterator[Way]:
    yield _ratio(blocks.count("failed"), blocks.count("answered") + blocks.count("failed"))


def _percentile(subject: str, percentile: int, blocks: Blocks) -> Iterator[Way]:
    """Records are exact, where a histogram only has buckets."""
    served = blocks.traffic.requests.where(blocks.traffic.requests["outcome"] == "ok")
    places = blocks.place_of(served["time"])
    yield lambda chosen: served.where(chosen[places]).percentile(f"{subject}_s", percentile)
    bounds, counts = blocks.buckets(HISTOGRAM_OF[subject])
    yield lambda chosen: histogram_quantile(percentile / 100, bounds, counts[:, chosen].sum(axis=1))
    if subject == "ttft":
        estimates = blocks.traffic.estimated_first_tokens
        steps = blocks.place_of(estimates["time"])
        # An estimate is a mean, but a request can arrive at any moment of the step that it has to wait for.
        token_s = _ratio(blocks.scraped("new_later_tokens", "itl_mean_s"), blocks.scraped("new_later_tokens"))
        yield (
            lambda chosen: (
                estimates.where(chosen[steps]).percentile("ttft_s", percentile)
                + (percentile / 100 - 0.5) * float(np.nan_to_num(token_s(chosen)))
            )
        )


def _ttft_mean(blocks: Blocks) -> Iterator[Way]:
    requests = blocks.traffic.requests
    weights = requests["weight"] * (requests["outcome"] == "ok") * ~np.isnan(requests["ttft_s"])
    yield _ratio(blocks.of_requests(requests["ttft_s"] * weights), blocks.of_requests(weights))
    yield _ratio(blocks.scraped("new_first_tokens", "ttft_mean_s"), blocks.scraped("new_first_tokens"))
    estimates = blocks.traffic.estimated_first_tokens
    yield _ratio(
        blocks.of_estimates(estimates["ttft_s"] * estimates["weight"]),
        blocks.of_estimates(estimates["weight"]),
    )


def _itl_mean(blocks: Blocks) -> Iterator[Way]:
    requests = blocks.traffic.requests
    later_s = np.nan_to_num(requests["e2e_s"] - requests["ttft_s"])
    yield _ratio(
        *(blocks.of_requests(each * (later_s > 0)) for each in (later_s, requests["output_tokens"] - 1))
    )
    yield _ratio(blocks.scraped("new_later_tokens", "itl_mean_s"), blocks.scraped("new_later_tokens"))
    # Under pipeline parallelism, a rank reports only the requests of one micro-batch as running.
    stages = max((pipeline_stages(info.settings) for info in blocks.traffic.infos), default=1)
    yield _ratio(stages * blocks.level("num_running_reqs"), blocks.grown("decode_generated_tokens"))


def _mean_of(gauge: str, blocks: Blocks) -> Iterator[Way]:
    yield _ratio(blocks.level(gauge), blocks.seconds)


def _arrivals_per_s(blocks: Blocks) -> Iterator[Way]:
    """The time in which a queue only drains is no part of the load."""
    recorded = blocks.of_requests(blocks.traffic.requests["requests"])
    for arrivals in (recorded, blocks.grown("total_received_reqs")):
        # Behind its own balancer, SGLang counts only those requests as received that name their rank.
        if arrivals is recorded or not arrivals.sum() < 0.8 * blocks.count("answered").sum():
            is_arriving = np.cumsum(arrivals[::-1])[::-1] > arrivals.sum() / 100
            yield _ratio(arrivals, blocks.seconds * is_arriving)
        else:  # Two runs are compared way by way, so none may be left out.
            yield lambda _: nan
    yield _ratio(blocks.count("answered") + np.nan_to_num(blocks.count("failed")), blocks.watched)


def _in_flight_mean(blocks: Blocks) -> Iterator[Way]:
    requests = blocks.traffic.requests
    yield _ratio(blocks.level("num_running_reqs") + blocks.level("num_waiting_reqs"), blocks.seconds)
    yield _ratio(blocks.of_requests(requests["e2e_s"] * requests["weight"]), blocks.seconds)


def _per_request(count: Count, blocks: Blocks) -> Iterator[Way]:
    yield _ratio(blocks.count(count), blocks.count("answered"))


FIGURES = {
    "requests_per_s": Figure("Answered requests", "/s", _requests_per_s),
    "output_tokens_per_s": Figure("Output tokens", "tokens/s", _output_tokens_per_s),
    "failed_share": Figure("Failed or given up", "ratio", _failed_share),
    "ttft_mean_s": Figure("First token, mean", "s", _ttft_mean),
    **{
        f"{subject}_p{percentile}_s": Figure(
            f"{label}, p{percentile}", "s", partial(_percentile, subject, percentile)
        )
        for subject, label in (("ttft", "First token"), ("e2e", "Whole answer"))
        for percentile in (50, 90, 99)
    },
    "itl_mean_s": Figure("Between tokens, mean", "s", _itl_mean),
    "waiting_mean": Figure("Waiting requests, mean", "number", partial(_mean_of, "num_waiting_reqs")),
    "running_mean": Figure("Running requests, mean", "number", partial(_mean_of, "num_running_reqs")),
    "arrivals_per_s": Figure("Arriving requests", "/s", _arrivals_per_s),
    "in_flight_mean": Figure("Requests at once, mean", "number", _in_flight_mean),
    "prompt_tokens_mean": Figure(
        "Prompt tokens per request", "number", partial(_per_request, "prompt_tokens")
    ),
    "output_tokens_mean": Figure(
        "Output tokens per request", "number", partial(_per_request, "output_tokens")
    ),
}
