"""Compares two runs: their settings, their load, what their users got, and whether a difference is noise."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property, partial
from math import hypot, isnan, log, nan, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Span
from sglscope.measurement.blocks import Blocks
from sglscope.measurement.figures import FIGURES, Way
from sglscope.measurement.limits import LIMITS
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import Unit
from sglscope.model.records import Setting, TargetInfo
from sglscope.sglang.setups import differences, setup_of, shown
from sglscope.storage.history import History

Side = Literal["A", "B"]

_OUTCOMES = (
    "requests_per_s",
    "output_tokens_per_s",
    "failed_share",
    "ttft_p50_s",
    "ttft_p90_s",
    "e2e_p50_s",
    "e2e_p90_s",
    "itl_mean_s",
    "waiting_mean",
)
_LOAD = ("arrivals_per_s", "in_flight_mean", "prompt_tokens_mean", "output_tokens_mean")
_BLOCK_S, _FEWEST_BLOCKS, _MOST_BLOCKS, _RARELY = 5, 4, 12, 0.05
# Student's t at 99%, by the number of blocks. It is strict because a comparison has several figures.
_T = dict(enumerate((5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11), _FEWEST_BLOCKS))
_LEAST_CHANGE, _MANY_FAILURES = 0.1, 0.05
_RATES, _RATE_MARGIN, _ASSUMED_REQUESTS = ("/s", "tokens/s"), 0.4, 30
_WIDEST_MARGIN = log(4)  # A difference of this factor counts, however noisy the runs are.
_ALIKE_FACTOR = 1.5  # Medians that are further apart are not alike, even if the runs are too short to tell.
_LEAST_DIFFERENCE: dict[Unit, float] = {"s": 0.002, "ratio": 0.01, "number": 0.5}


class Run(Measurement):
    """One side of a comparison."""

    name = ""

    @classmethod
    def of(cls, history: History, span: Span, target: str | None = None) -> "Run":
        """One server, or all."""
        names = [info.name for info in history.targets()]
        if target is not None and target not in names:
            raise InputError(f"No target is named {target!r}.{did_you_mean(str(target), names)}")
        return cls(history, span, names if target is None else [target])


def named_apart(runs: Iterable[Run], zone: tzinfo) -> tuple[Run, Run]:
    """Names two runs by the first thing that tells them apart."""
    a, b = runs
    ways: list[Callable[[Run], str]] = [
        lambda run: run.history.origin.title or words.some_of(run.targets),
        lambda run: words.some_of(run.targets),
        lambda run: " to ".join(words.clock(time, a.span.start, zone) for time in run.span),
    ]
    a.name, b.name = map(next((way for way in ways if way(a) != way(b)), ways[0]), (a, b))
    return a, b


class Difference(NamedTuple):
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
    def outcomes(self) -> list[Difference]:
        figures = list(self._figures(_OUTCOMES))
        if any(each.unit == "s" for each in figures):  # The queue only stands in for latencies.
            figures = [each for each in figures if each.name != "waiting_mean"]
        # Below its limit, a server's throughput only reflects the load that was sent.
        bound = [run.limit[0] for run in self.runs.values()]
        counts_rates = all(bound) or (any(bound) and not self.load_differs)
        return [each._replace(better=_better(each, counts_rates)) for each in figures]

    @cached_property
    def load(self) -> list[Difference]:
        return list(self._figures(_LOAD))

    @cached_property
    def load_differs(self) -> list[Difference]:
        """A client holds either its rate or its number of requests at once, and the server sets the other."""
        amounts = [each for each in self.load if each.name in ("arrivals_per_s", "in_flight_mean")]
        same_way = all(each.differs for each in amounts) and len({each.a < each.b for each in amounts}) == 1
        return amounts[:1] * same_way + [each for each in self.load if each.differs and each not in amounts]

    @cached_property
    def settings(self) -> dict[str, tuple[Setting, Setting]]:
        """Those that are known of both and differ."""
        of_a, of_b = map(_servers, self.runs.values())
        a, b = _settings(of_a), _settings(of_b)
        # A flag that only one launch names is known to be unset in the other.
        named = differences(of_a[0], of_b[0]) if of_a and of_b else {}
        found = {name: pair for name, pair in named.items() if name not in a or name not in b}
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]} | found

    @property
    def verdict(self) -> Literal["A", "B", "alike", "mixed", "unknown"]:
        won = [each for each in self.outcomes if each.better]
        # Latencies are those of the requests that were answered, so losing the slow ones improves them.
        failures = [each for each in won if each.unit == "ratio" and abs(each.a - each.b) >= _MANY_FAILURES]
        # A larger batch slows each token, which matters less if the whole answer still comes sooner.
        deciding = failures or [each for each in won if each.name != "itl_mean_s"] or won
        if winners := {each.better for each in deciding if each.better}:
            return "mixed" if len(winners) > 1 else winners.pop()
        medians = [sorted((each.a, each.b)) for each in self.outcomes if "_p50" in each.name]
        is_unclear = any(high > _ALIKE_FACTOR * low + _LEAST_DIFFERENCE["s"] for low, high in medians)
        return "unknown" if is_unclear or not self.outcomes else "alike"

    @property
    def headline(self) -> str:
        if (verdict := self.verdict) in ("A", "B"):
            return f"{verdict} ({(self.a if verdict == 'A' else self.b).name}) served its users better."
        return {
            "alike": "The two are alike: what their users got differs by no more than noise.",
            "mixed": "Neither is better in every way.",
            "unknown": "Cannot tell: the runs are too short or too uneven."
            if self.outcomes
            else "The two sources have no figure in common.",
        }[verdict]

    @property
    def remarks(self) -> list[str]:
        changes = [f"{name} {shown(a)} → {shown(b)}" for name, (a, b) in self.settings.items()]
        if changes:
            said = [f"From A to B: {', '.join(changes)}."]
        elif unseen := [
            side
            for side, run in self.runs.items()
            if not any(each[:2] == "--" for each in _settings(_servers(run)))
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

        def record(figure: Difference) -> dict[str, Any]:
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
        return [run.busy_blocks(count) for run, count in zip(self.runs.values(), counts, strict=True)]

    @cached_property
    def _widest_rate_margin(self) -> float:
        """A rate that varies within a run, as in a burst, is still measured exactly."""
        counts = (np.nan_to_num(run.total("answered")) for run in self.runs.values())
        return max(_RATE_MARGIN, 3 * sqrt(sum(1 / (count or _ASSUMED_REQUESTS) for count in counts)))

    def _figures(self, names: Iterable[str]) -> Iterator[Difference]:
        """Each is taken the same way in both runs."""
        estimate_a, estimate_b = (partial(_estimate, count=len(each.seconds)) for each in self._blocks)
        for name in names:
            label, unit, ways = FIGURES[name]
            for way_a, way_b in zip(*map(ways, self._blocks), strict=True):
                (a, margin_a), (b, margin_b) = estimate_a(way_a), estimate_b(way_b)
                if not isnan(a + b):
                    margin = hypot(margin_a, margin_b)
                    margin = min(margin, self._widest_rate_margin if unit in _RATES else _WIDEST_MARGIN)
                    yield Difference(name, label, unit, a, b, _differ(a, b, margin, unit), None)
                    break


def _estimate(way: Way, count: int) -> tuple[float, float]:
    """A figure, and the margin of its logarithm: by how much it varies as each block is left out in turn."""
    value = way(np.ones(count, bool))
    without = np.array([way(np.arange(count) != block) for block in range(count)])
    without = without[~np.isnan(without)]
    if not value > 0 or len(without) < 2:
        return value, 0 if value == 0 else nan
    return value, _T[count] * sqrt(count - 1) * float(without.std()) / value


def _differ(a: float, b: float, margin: float, unit: Unit) -> bool:
    if abs(a - b) <= _LEAST_DIFFERENCE.get(unit, 0):
        return False
    if unit == "ratio" and max(a, b) >= max(_MANY_FAILURES, 2 * min(a, b)):
        return True  # Failures come in bursts, which would pass for noise.
    if not a or not b:
        return margin < 2  # Something that happened in one block alone has a far wider margin.
    return bool(abs(np.log(b / a)) > max(margin, np.log1p(_LEAST_CHANGE))) and not isnan(margin)


def _better(figure: Difference, counts_rates: bool) -> Side | None:
    is_rate = figure.unit in _RATES
    if not figure.differs or (is_rate and not counts_rates):
        return None
    return "B" if (figure.b > figure.a) == is_rate else "A"


def _servers(run: Run) -> list[TargetInfo]:
    busy = run.busy or run.span
    return [info for info in run.history.targets((busy.start + busy.end) / 2) if info.name in run.targets]


def _settings(infos: list[TargetInfo]) -> dict[str, Setting]:
    """Where a run's servers disagree, all of their values."""
    values: dict[str, dict[Setting, None]] = {}
    for info in infos:
        for name, value in setup_of(info).items():
            values.setdefault(name, {})[value] = None
    found = {
        name: next(iter(seen)) if len(seen) == 1 else " or ".join(sorted(map(shown, seen)))
        for name, seen in values.items()
    }
    return found | {"servers": len(infos)}


def _bound(run: Run) -> str:
    limit, share = run.limit
    if limit:
        return f"was bound by {LIMITS[limit]}: requests waited {share:.0%} of the time"
    return "hit no limit" if share < _RARELY else f"had requests waiting {share:.0%} of the time"


def _run_record(run: Run) -> dict[str, Any]:
    start, end = run.busy or run.span
    return {
        "name": run.name,
        "targets": list(run.targets),
        "from": words.iso(start),
        "to": words.iso(end),
        "limit": run.limit[0],
    }
