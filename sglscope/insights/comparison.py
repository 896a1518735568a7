"""Compares two runs: their settings, their load, what their users got, and whether a difference is noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import hypot, isnan, nan, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.insights.run import LIMITS, QUEUED_SHARE, Blocks, Run
from sglscope.model.catalog import LATENCIES, Unit
from sglscope.model.rates import histogram_quantile
from sglscope.model.records import Setting
from sglscope.model.samples import Floats

Side = Literal["A", "B"]
_Chosen = NDArray[np.bool_]
_Measure = Callable[[_Chosen], float]  # A figure, from some of a run's blocks.

_FEWEST_BLOCKS, _MOST_BLOCKS, _BLOCK_S = 4, 12, 5
# Student's t at 99%, by the number of blocks. It is strict because a comparison has several figures.
_T = dict(enumerate((5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11), _FEWEST_BLOCKS))
_LEAST_CHANGE, _MANY_FAILURES = 0.1, 0.05
_RATES, _RATE_MARGIN, _ASSUMED_REQUESTS = ("/s", "tokens/s"), 0.4, 30
_LEAST_DIFFERENCE: dict[Unit, float] = {"s": 0.002, "ratio": 0.01, "number": 0.5}
_HISTOGRAMS = {f"{prefix}_s": name for name, (prefix, _) in LATENCIES.items()}


class Figure(NamedTuple):
    """One figure of both runs. `better` is set if they differ in something that users feel."""

    name: str
    label: str
    unit: Unit
    a: float
    b: float
    differs: bool
    better: Side | None

    @property
    def values(self) -> tuple[str, str]:
        return words.quantity(self.a, self.unit), words.quantity(self.b, self.unit)

    @property
    def change(self) -> str:
        """B against A, in words."""
        if not self.differs:
            return "within noise"
        if not self.a or not self.b:
            return "higher" if self.b else "lower"
        factor = self.b / self.a
        if 0.5 < factor < 2:
            return f"{abs(factor - 1):.0%} {'higher' if factor > 1 else 'lower'}"
        return f"{float(f'{max(factor, 1 / factor):.2g}'):,g}× {'higher' if factor > 1 else 'lower'}"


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


_Ways = Iterator[tuple[str, str, Unit, list[_Measure]]]  # Each figure with the ways to it, the best first.


def _outcomes(blocks: Blocks) -> _Ways:
    requests, scraped, seconds = blocks.run.requests, blocks.scraped, blocks.seconds
    answered, failed = blocks.of_ended("requests"), blocks.of_ended("requests", "failed")
    ways = [_ratio(answered, seconds), _ratio(blocks.scraped_answers(), scraped())]
    yield "requests_per_s", "Answered requests", "/s", ways
    ways = [
        _ratio(scraped("new_output_tokens"), scraped()),
        _ratio(blocks.of_ended("output_tokens"), seconds),
        _ratio(blocks.grown("decode_generated_tokens"), seconds),
    ]
    yield "output_tokens_per_s", "Output tokens", "tokens/s", ways
    ways = [_ratio(scraped("new_failures"), scraped("new_requests")), _ratio(failed, answered + failed)]
    yield "failed_share", "Failed", "ratio", ways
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


def _load(blocks: Blocks) -> _Ways:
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


def _estimate(measure: _Measure, count: int) -> tuple[float, float]:
    """A figure, and the margin of its logarithm: by how much it varies as each block is left out in turn."""
    value = measure(np.ones(count, bool))
    without = np.array([measure(np.arange(count) != block) for block in range(count)])
    without = without[~np.isnan(without)]
    if not value > 0 or len(without) < 2:
        return value, 0 if value == 0 else nan
    return value, _T[count] * sqrt(count - 1) * float(without.std()) / value


@dataclass(frozen=True)
class Comparison:
    """Run B against run A."""

    a: Run
    b: Run

    def __post_init__(self) -> None:
        for side, run in self.runs.items():
            if run.busy is None:
                raise InputError(f"{side} ({run.name}) has no traffic, so there is nothing to compare.")

    @property
    def runs(self) -> dict[Side, Run]:
        return {"A": self.a, "B": self.b}

    @cached_property
    def outcomes(self) -> list[Figure]:
        figures = list(self._figures(_outcomes))
        if any(each.unit == "s" for each in figures):  # The queue only stands in for latencies.
            figures = [each for each in figures if each.name != "waiting_mean"]
        # A server with room to spare answers as many as are sent, which is no merit.
        bound = [run.limit[0] for run in self.runs.values()]
        counts_rates = all(bound) or (any(bound) and not self.load_differs)
        return [each._replace(better=_better(each, counts_rates)) for each in figures]

    @cached_property
    def load(self) -> list[Figure]:
        return list(self._figures(_load))

    @cached_property
    def load_differs(self) -> list[Figure]:
        """A client holds either its rate or its number of requests at once, and the server sets the other."""
        amounts = [each for each in self.load if each.name in ("arrivals_per_s", "in_flight_mean")]
        same_way = all(each.differs for each in amounts) and len({each.a < each.b for each in amounts}) == 1
        return amounts[:1] * same_way + [each for each in self.load if each.differs and each not in amounts]

    @cached_property
    def settings(self) -> dict[str, tuple[Setting, Setting]]:
        """Those that are known of both and differ."""
        a, b = map(_settings, self.runs.values())
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}

    @property
    def verdict(self) -> Literal["A", "B", "alike", "mixed", "unknown"]:
        # A larger batch slows each token, which matters less if the whole answer still comes sooner.
        won = [each for each in self.outcomes if each.better]
        winners = {
            each.better for each in [each for each in won if each.name != "itl_mean_s"] or won if each.better
        }
        return (
            "mixed"
            if len(winners) > 1
            else winners.pop()
            if winners
            else "alike"
            if self.outcomes
            else "unknown"
        )

    @property
    def headline(self) -> str:
        if (verdict := self.verdict) in ("A", "B"):
            return f"{verdict} ({(self.a if verdict == 'A' else self.b).name}) served its users better."
        return {
            "alike": "The two are alike: what their users got differs by no more than noise.",
            "mixed": "Neither is better in every way.",
            "unknown": "The two sources have no figure in common.",
        }[verdict]

    @property
    def remarks(self) -> list[str]:
        changes = [f"{name} {_shown(a)} → {_shown(b)}" for name, (a, b) in self.settings.items()]
        if changes:
            said = [f"From A to B: {', '.join(changes)}."]
        elif unseen := [
            side for side, run in self.runs.items() if not any(each[:2] == "--" for each in _settings(run))
        ]:
            said = [f"The settings of {words.listed(unseen, 'and')} were not seen."]
        else:
            said = ["No setting that sglscope keeps differs."]
        if self.load_differs:
            how = [f"{each.label.lower()} {each.change}" for each in self.load_differs]
            said.append(
                f"The load differed, so this may not be the servers' doing: B had {words.listed(how, 'and')}."
            )
        return said + [f"{side} {_bound(run)}." for side, run in self.runs.items() if not isnan(run.limit[1])]

    def as_dict(self) -> dict[str, Any]:
        """What `sglscope compare --json` prints."""

        def record(figure: Figure) -> dict[str, Any]:
            values = {"a": round(figure.a, 6), "b": round(figure.b, 6)}
            return {
                "name": figure.name,
                **values,
                "within_noise": not figure.differs,
                "better": figure.better,
            }

        return {
            "verdict": self.verdict,
            "text": " ".join([self.headline, *self.remarks]),
            **{side.lower(): _run_record(run) for side, run in self.runs.items()},
            "settings": [{"name": name, "a": a, "b": b} for name, (a, b) in self.settings.items()],
            "figures": list(map(record, self.outcomes)),
            "load": list(map(record, self.load)),
            "load_differs": bool(self.load_differs),
        }

    @cached_property
    def _blocks(self) -> list[Blocks]:
        lengths = (run.busy.end - run.busy.start for run in self.runs.values() if run.busy)
        counts = (min(max(int(seconds // _BLOCK_S), _FEWEST_BLOCKS), _MOST_BLOCKS) for seconds in lengths)
        return list(map(Blocks, self.runs.values(), counts))

    @cached_property
    def _widest_rate_margin(self) -> float:
        """A rate that varies within a run, as in a burst, is no less known for that."""
        counts = (
            each.run.requests.total() or np.nansum(each.scraped("new_requests")) for each in self._blocks
        )
        return max(_RATE_MARGIN, 3 * sqrt(sum(1 / (count or _ASSUMED_REQUESTS) for count in counts)))

    def _figures(self, ways_of: Callable[[Blocks], _Ways]) -> Iterator[Figure]:
        """Each is taken the same way in both runs."""
        estimate_a, estimate_b = (partial(_estimate, count=len(each.seconds)) for each in self._blocks)
        for (name, label, unit, ways_a), (*_, ways_b) in zip(*map(ways_of, self._blocks), strict=True):
            for (a, margin_a), (b, margin_b) in zip(
                map(estimate_a, ways_a), map(estimate_b, ways_b), strict=True
            ):
                if not isnan(a + b):
                    margin = hypot(margin_a, margin_b)
                    margin = min(margin, self._widest_rate_margin) if unit in _RATES else margin
                    yield Figure(name, label, unit, a, b, _differ(a, b, margin, unit), None)
                    break


def _differ(a: float, b: float, margin: float, unit: Unit) -> bool:
    if abs(a - b) <= _LEAST_DIFFERENCE.get(unit, 0):
        return False
    if unit == "ratio" and max(a, b) >= max(_MANY_FAILURES, 2 * min(a, b)):
        return True  # Failures come in bursts, which would pass for noise.
    if not a or not b:
        return margin < 2  # Something that happened in one block alone has a far wider margin.
    return bool(abs(np.log(b / a)) > max(margin, np.log1p(_LEAST_CHANGE))) and not isnan(margin)


def _better(figure: Figure, counts_rates: bool) -> Side | None:
    is_rate = figure.unit in _RATES
    if not figure.differs or (is_rate and not counts_rates):
        return None
    return "B" if (figure.b > figure.a) == is_rate else "A"


def _settings(run: Run) -> dict[str, Setting]:
    """Where a run's servers disagree, all of their values."""
    busy = run.busy or run.span
    middle = (busy.start + busy.end) / 2
    infos = [info for info in run.history.targets(middle) if info.name in run.targets]
    values: dict[str, dict[Setting, None]] = {}
    for info in infos:
        # The pool's size is an outcome, which varies with the memory that was free.
        flags = {
            f"--{name.replace('_', '-')}": value
            for name, value in info.settings.items()
            if name != "max_total_num_tokens"
        }
        known = {name: value for name, value in (("release", info.version), ("model", info.model)) if value}
        for name, value in (flags | known).items():
            values.setdefault(name, {})[value] = None
    found = {
        name: next(iter(own)) if len(own) == 1 else " or ".join(sorted(map(_shown, own)))
        for name, own in values.items()
    }
    return found | {"servers": len(infos)}


def _shown(value: Setting) -> str:
    return (
        {None: "unset", True: "on", False: "off"}[value]
        if value is None or isinstance(value, bool)
        else str(value)
    )


def _bound(run: Run) -> str:
    limit, share = run.limit
    if limit:
        return f"was bound by {LIMITS[limit]}: requests waited {share:.0%} of the time"
    return "hit no limit" if share < QUEUED_SHARE else f"had requests waiting {share:.0%} of the time"


def _run_record(run: Run) -> dict[str, Any]:
    start, end = run.busy or run.span
    return {
        "name": run.name,
        "targets": list(run.targets),
        "from": words.iso(start),
        "to": words.iso(end),
        "limit": run.limit[0],
    }
