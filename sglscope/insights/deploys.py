"""Tells whether a server does better or worse than another, or than it did before, under a like load.

Traffic is cut into blocks of about ten seconds. A block is compared only with blocks of the other side that
had at least as much work. If it is still the slower one, the load is not the reason.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, nan, sqrt
from typing import Literal, NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.measurement.blocks import Blocks, Traffic
from sglscope.measurement.figures import FIGURES
from sglscope.measurement.loads import Bools, read_range
from sglscope.model.deploys import Outcome
from sglscope.model.rates import ratio
from sglscope.model.samples import Floats
from sglscope.storage.history import History

BLOCK_S = 10
Figure = Literal["itl_mean_s", "ttft_mean_s", "output_tokens_per_s", "failed_share"]
# Why there is no verdict: too little traffic on one side, no like load, too much noise, or a trade.
Doubt = Literal["little-before", "little-after", "unlike", "noisy", "mixed"]

_MOST_BLOCKS, _FEWEST_BLOCKS, _FEWEST_REFERENCES, _NEAREST = 180, 4, 2, 5
_WARM_UP_SHARE = 0.2  # Of a new process's traffic. Its caches are cold, and it may be compiling kernels.
_LIKE, _SIMILAR, _SAME_RATE, _HIGHER_LIMIT = 1.25, 1.6, 1.15, 1.05
_LEAST_CHANGE, _LEAST_BOUND = 1.15, 1.05
# Two launches can differ by chance, as in their host or their tuned kernels.
_LEAST_CHANGE_WITHOUT_CAUSE = 1.5
_MANY_FAILURES, _FEWEST_FAILURES = 0.05, 10
_LEAST_GROWTH = 0.3
# These are added to both sides of a ratio, since a difference below them is of no interest.
_SMALL: dict[str, float] = {"running": 1, "held": 1024, "prompt": 16, "prompt_rate": 50, "output": 8}
_SMALL |= {"output_rate": 5, "request_rate": 0.5, "most_running": 0, "most_held": 0}
_SMALL_S = {"itl_mean_s": 0.0005, "ttft_mean_s": 0.01}


@dataclass(frozen=True)
class Profile:
    """The load and the latencies of each block in which a server had work."""

    columns: dict[str, Floats]

    def __len__(self) -> int:
        return len(self.columns["running"])

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def where(self, rows: Bools | slice) -> "Profile":
        return Profile({name: values[rows] for name, values in self.columns.items()})

    @property
    def is_enough(self) -> bool:
        return len(self) >= _FEWEST_BLOCKS

    @property
    def warmed_up(self) -> "Profile":
        return self.where(slice(round(_WARM_UP_SHARE * len(self)), None))

    @staticmethod
    def joined(parts: Sequence["Profile"]) -> "Profile":
        return Profile({name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns})


def profile(history: History, target: str, span: Span) -> Profile:
    block_s = max(BLOCK_S, history.origin.interval_s)
    span = _until_last_scrape(history, target, span)
    traffic = Traffic(history, span, [target], reads_beyond=False)
    blocks = Blocks(traffic, span, int(np.clip((span.end - span.start) // block_s, 1, _MOST_BLOCKS)))
    answered, output = blocks.count("answered"), blocks.count("output_tokens")
    first_tokens = _first_known(
        blocks.scraped("new_first_tokens"),
        blocks.of_estimates(traffic.estimated_first_tokens["weight"]),
        answered,
    )
    # Only the computed part of a prompt counts, so that a cache that is still cold is not held against it.
    computed = _first_known(
        blocks.grown("total_prefill_uncached_tokens"),
        blocks.count("prompt_tokens") - np.nan_to_num(blocks.count("cached_tokens")),
    )
    output = _first_known(output, blocks.grown("decode_generated_tokens"))
    columns = _loads(blocks) | {
        "prompt": ratio(computed, first_tokens),
        "prompt_rate": computed / blocks.seconds,
        "request_rate": first_tokens / blocks.seconds,
        "output": ratio(output, first_tokens),
        "output_rate": output / blocks.seconds,
        "seconds": blocks.seconds,
        "answered": answered,
        "failed": blocks.count("failed"),
    }
    each_block = np.eye(len(blocks.seconds), dtype=bool)
    for name in _SMALL_S:
        for place, way in enumerate(FIGURES[name].ways(blocks)):
            columns[f"{name} {place}"] = np.array([way(chosen) for chosen in each_block])
    return Profile(columns).where((first_tokens >= 1) | (output >= 1) | (columns["failed"] >= 1))


def _until_last_scrape(history: History, target: str, span: Span) -> Span:
    """Polls go on after it, and their work would be divided among too few requests."""
    scrapes = history.series(target, ("new_first_tokens",), *span)
    times = scrapes.times[(scrapes.values[0] >= 0).any(axis=1)]
    return Span(span.start, float(times[-1])) if len(times) > 1 else span


def _first_known(*ways: Floats) -> Floats:
    return next((values for values in ways if np.nansum(values) > 0), ways[-1])


def _loads(blocks: Blocks) -> dict[str, Floats]:
    traffic, count = blocks.traffic, len(blocks.seconds)
    window = read_range(traffic.history, traffic.infos[0], *traffic.span)
    places, is_known = blocks.place_of(window.times), ~np.isnan(window.running).all(axis=1)

    def mean(of_samples: Floats) -> Floats:
        sums, samples = (
            np.bincount(places, each * is_known, count).astype(float) for each in (of_samples, 1)
        )
        return ratio(sums, samples)

    def most(of_ranks: Floats) -> Floats:
        peaks = np.full(count, nan)
        np.fmax.at(peaks, places, np.fmax.reduce(of_ranks, axis=1, initial=nan))
        return peaks

    running, held, queue = (np.nansum(each, axis=1) for each in (window.running, window.used, window.queue))
    return {
        "running": mean(running),
        "held": mean(held),
        "most_running": most(window.running),
        "most_held": most(window.used),
        # A large server always has a few requests on their way into the batch.
        "queued": mean((queue > 0.05 * running).astype(float)),
        "saturated": mean((window.queue > 0).all(axis=1).astype(float)),
    }


class Difference(NamedTuple):
    """One figure of both sides, as the medians of the blocks that could be compared."""

    figure: Figure
    before: float
    after: float
    outcome: Outcome


class Verdict(NamedTuple):
    """`differences` holds the figures that it rests on."""

    outcome: Outcome
    differences: Sequence[Difference] = ()
    doubt: Doubt | None = None


def judge(before: Profile, after: Profile, has_changed: bool) -> Verdict:
    """`has_changed` says whether the release or a flag is known to differ."""
    if not (before.is_enough and after.is_enough):
        return Verdict("unknown", doubt="little-before" if after.is_enough else "little-after")
    if failures := _failures(before, after):  # Losing the slow requests would improve every latency.
        return Verdict(failures.outcome, [failures])
    least = _LEAST_CHANGE if has_changed else _LEAST_CHANGE_WITHOUT_CAUSE
    found = {name: _compared(name, *sides, least) for name, sides in _figures(before, after).items()}
    if "output_tokens_per_s" in found and found.get("ttft_mean_s") is None:
        found.pop("ttft_mean_s", None)  # With a queue on both sides, only the clients decide its length.
    known = [each for each in found.values() if each]
    if decided := [each for each in known if each.outcome in ("worse", "better")]:
        is_mixed = len({each.outcome for each in decided}) > 1
        return Verdict("unknown", decided, "mixed") if is_mixed else Verdict(decided[0].outcome, decided)
    if not known or len(known) < len(found):
        return Verdict("unknown", known, "unlike")
    if all(each.outcome == "alike" for each in known):
        return Verdict("alike", known)
    return Verdict("unknown", known, "noisy")


def _failures(before: Profile, after: Profile) -> Difference | None:
    """The side that fails more must not have had more requests."""
    counts = [
        (np.nansum(side["failed"]), np.nansum(side["failed"] + side["answered"])) for side in (before, after)
    ]
    if not all(requests >= _FEWEST_FAILURES for _, requests in counts):
        return None
    shares = [float(failed / requests) for failed, requests in counts]
    rates = [
        requests / np.sum(side["seconds"])
        for (_, requests), side in zip(counts, (before, after), strict=True)
    ]
    bad = int(shares[1] > shares[0])
    is_lasting = np.mean((before, after)[bad]["failed"] >= 0.5) >= 0.5  # One burst is an incident.
    is_clear = shares[bad] >= max(shares[1 - bad] + _MANY_FAILURES, 2 * shares[1 - bad])
    if (
        is_lasting
        and is_clear
        and counts[bad][0] >= _FEWEST_FAILURES
        and rates[bad] <= _LIKE * rates[1 - bad]
    ):
        return Difference("failed_share", shares[0], shares[1], "worse" if bad else "better")
    return None


def _figures(before: Profile, after: Profile) -> dict[Figure, tuple[Profile, Profile]]:
    """The figures that both sides have, taken in the same way, each in the column `value`."""
    found: dict[Figure, tuple[Profile, Profile]] = {}

    def offer(figure: Figure, column: str, chosen: Sequence[Bools | bool] = (True, True)) -> None:
        old, new = (
            Profile(side.columns | {"value": side[column]}).where((side[column] > 0) & rows)
            for side, rows in zip((before, after), chosen, strict=True)
        )
        if old.is_enough and new.is_enough:
            found.setdefault(figure, (old, new))

    latencies: tuple[Figure, ...] = ("itl_mean_s", "ttft_mean_s")
    for figure in latencies:
        for column in (name for name in before.columns if name.startswith(figure)):
            offer(figure, column)
    # Only a server that always has a queue on every rank shows by its throughput what it can do.
    offer("output_tokens_per_s", "output_rate", [side["saturated"] > 0.95 for side in (before, after)])
    return found


class _Match(NamedTuple):
    """Some blocks of one side, each beside the nearest blocks of the other."""

    values: Floats
    references: Floats
    ratios: Floats  # The logarithm of how many times worse each block is, after any allowance for its load.

    @property
    def median(self) -> float:
        return exp(np.median(self.ratios))

    @property
    def bound(self) -> float:
        """A lower limit on the median at about 97% confidence, whatever the distribution."""
        count = len(self.ratios)
        return exp(np.sort(self.ratios)[max(0, int(count / 2 - sqrt(count)))])


def _compared(figure: Figure, before: Profile, after: Profile, least: float) -> Difference | None:
    """None if the two sides have no like load."""
    sides: tuple[tuple[Outcome, Profile, Profile], ...] = (
        ("worse", after, before),
        ("better", before, after),
    )
    for outcome, tested, other in sides:
        match = _match(figure, tested, other, one_sided=True)
        if match and match.median >= least and match.bound >= _LEAST_BOUND:
            medians = float(np.median(match.references)), float(np.median(match.values))
            old, new = medians if outcome == "worse" else medians[::-1]
            return Difference(figure, old, new, outcome)
    if (match := _match(figure, after, before, one_sided=False)) is None:
        return None
    is_alike = abs(log(match.median)) < log(_LEAST_CHANGE)
    old, new = float(np.median(match.references)), float(np.median(match.values))
    return Difference(figure, old, new, "alike" if is_alike else "unknown")


def _match(figure: Figure, tested: Profile, other: Profile, one_sided: bool) -> _Match | None:
    """With `one_sided`, a block of `other` may have had any amount of more work."""
    more = {name: _times_more(tested, other, name) for name in _SMALL}  # Each is tested × other.
    more["prefills"] = np.maximum(more["prompt_rate"], more["request_rate"])
    if figure == "output_tokens_per_s":
        names = ["prompt", "output"]
    else:
        names = ["running", "held", "prefills", *["prompt"] * (figure == "ttft_mean_s")]
    loads = np.array([more[name] for name in names])
    most, distances = loads.max(axis=0), np.abs(np.log(loads)).sum(axis=0)
    is_like = np.abs(np.log(loads)).max(axis=0) <= log(_SIMILAR)
    allowance = most.clip(min=1) if one_sided else np.ones_like(most)
    if figure == "output_tokens_per_s":
        usable = np.abs(np.log(loads)).max(axis=0) <= log(_LIKE)
    else:
        usable = most <= _LIKE if one_sided else is_like
    if figure == "ttft_mean_s":
        # The length of a queue tells only of the clients, unless it stands at a smaller batch than before.
        is_queued, was_queued = (side["queued"] >= 0.25 for side in (tested, other))
        has_lower_limit = (np.maximum(more["most_running"], more["most_held"]) <= 1 / _HIGHER_LIMIT) & (
            np.maximum(more["prompt"], more["prefills"]) <= _LIKE
        )
        usable = np.where(is_queued[:, None], has_lower_limit & one_sided, usable) & ~was_queued
        allowance = np.where(is_queued[:, None], 1, allowance)
    if figure == "itl_mean_s" and one_sided:
        # Under the same arrivals, a slower server holds a larger batch, for which it gets an allowance.
        is_fuller = (most > _LIKE) & (more["held"] <= _LIKE * more["running"])
        is_fuller &= (more["output_rate"] <= _SAME_RATE) & (more["prefills"] <= _LIKE)
        usable, allowance = (
            usable | is_fuller,
            np.where(is_fuller, 1 + _growth(other) * (most - 1), allowance),
        )
    rows = np.flatnonzero(usable.any(axis=1))
    if len(rows) < max(_FEWEST_BLOCKS, len(tested) / 4) or usable.any(axis=0).sum() < _FEWEST_REFERENCES:
        return None
    nearest = np.where(usable, distances, np.inf)[rows].argsort(axis=1)[:, :_NEAREST]
    is_used = np.take_along_axis(usable[rows], nearest, axis=1)
    references = np.where(is_used, other["value"][nearest], nan)
    small, values = _SMALL_S.get(figure, 0), tested["value"][rows]
    worse = (values[:, None] + small) / (references + small)
    worse = 1 / worse if figure == "output_tokens_per_s" else worse
    ratios = np.log(worse / np.take_along_axis(allowance[rows], nearest, axis=1))
    return _Match(values, np.nanmedian(references, axis=1), np.nanmedian(ratios, axis=1))


def _times_more(tested: Profile, other: Profile, name: str) -> Floats:
    """A figure that a source lacks, such as the prompts of a decode server, counts as equal."""
    small = _SMALL[name] or 1e-9
    return np.asarray(np.nan_to_num((tested[name][:, None] + small) / (other[name] + small), nan=1))


def _growth(side: Profile) -> float:
    """At most this share of a token's time grows in proportion to the batch."""
    known = side["running"] >= 1
    batches, times = np.log(side["running"][known]), np.log(side["value"][known])
    if len(batches) < _FEWEST_BLOCKS or batches.std() < 0.02:
        return 1
    (slope, _), spread = np.polyfit(batches, times, 1, cov=True)
    errors = 2 + 4.6 / (len(batches) - 2)  # This is at least Student's t at 97.5%.
    return float(np.clip(slope + errors * sqrt(spread[0, 0]), _LEAST_GROWTH, 1))
