"""Reviews a period: availability, objectives, traffic, incidents and cost, for each deployment."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property
from itertools import groupby
from math import ceil, inf, isnan, nan
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.insights.capacity import Capacity, capacity
from sglscope.insights.hours import Columns, Goal, Hours, hours_of, in_pieces, periods_of, traffic_columns
from sglscope.insights.requests import Totals, by_client
from sglscope.measurement.blocks import known_sum
from sglscope.measurement.loads import Bools
from sglscope.measurement.measurement import Measurement
from sglscope.measurement.periods import AddedUp
from sglscope.model.catalog import LOADS
from sglscope.model.deploys import Deploy, deploys_in
from sglscope.model.incidents import Incident, incidents_of
from sglscope.model.pairs import answering
from sglscope.model.rates import ratio
from sglscope.model.samples import Floats
from sglscope.storage.findings import worst_findings
from sglscope.storage.history import History

Period = Literal["hour", "day", "week"]
LONG_S = 6 * 3600  # From this length on, a range is reviewed without being asked.
MOST_CLIENTS = 100

_HOUR_S, _DAY_S = 3600, 86_400
_PERIODS: dict[Period, tuple[float, str]] = {
    "hour": (_HOUR_S, "hourly"),
    "day": (_DAY_S, "daily"),
    "week": (7 * _DAY_S, "weekly"),
}
_LONG_TO_READ_S = 2 * _DAY_S
_MOST_MEASURED = 100  # Of the incidents, the most severe and longest.
_COUNTED_WITHIN_S = 10  # A request shows in the scrape after its end.
_USUAL_S = 600
_MOST_TRIED = 2  # Servers, for a prediction of capacity.
_WAITING = ("stuck_requests", "stuck", "queued")
# Without an objective, a latency hurts if it is so many times the usual, as it does for the rules.
_SLOW_FACTORS = {"ttft": 5, "itl": 3}
_BASES = ("queues", "records", "server", "router")  # The least exact comes first.


@dataclass(frozen=True)
class Terms:
    """What a user asks of a review."""

    by: Period | None = None  # By default it is by the hour up to two days, and by the day after that.
    price: float | None = None  # Of an accelerator for an hour.
    accelerators: int | None = None  # Of a server whose settings are unknown.
    objectives: tuple[tuple[str, float, float], ...] = ()  # By default, those of the History.

    @classmethod
    def of(
        cls,
        by: object = None,
        price: object = None,
        accelerators: object = None,
        objectives: Sequence[tuple[str, float, float]] = (),
    ) -> "Terms":
        """From what a user passes."""
        if not (
            price is None
            or (isinstance(price, Real) and not isinstance(price, bool) and 0 <= float(price) < 1e9)
        ):
            raise InputError(
                f"{str(price)[:40]!r} is not a price. Give the cost of an accelerator-hour, such as 2.50."
            )
        if not (accelerators is None or (type(accelerators) is int and 0 < accelerators <= 1_000_000)):
            raise InputError(
                f"{str(accelerators)[:40]!r} is not a number of accelerators. Give one such as 8."
            )
        period = None if by is None else _period(by)
        return cls(period, None if price is None else float(price), accelerators, tuple(objectives))

    @property
    def asks_for_review(self) -> bool:
        return (self.by, self.price, self.accelerators) != (None, None, None)


def _period(typed: object) -> Period:
    text = str(typed).strip().lower()
    try:
        seconds = words.parse_duration(typed if isinstance(typed, timedelta) else "1" * text.isalpha() + text)
    except InputError:
        seconds = nan
    for period, (length_s, adjective) in _PERIODS.items():
        if seconds == length_s or text == adjective:
            return period
    raise InputError(f"A review cannot be by {str(typed)[:40]!r}. Choose hour, day or week, or 1h, 1d or 1w.")


class Outcome(NamedTuple):
    """How one objective fared. `budget_left` is 1 if nothing missed it, and negative once it is broken."""

    goal: Goal
    met_share: float
    budget_left: float
    least: float  # The share lies between these two, as far as the buckets of a histogram tell.
    most: float
    is_estimate: bool

    @property
    def is_kept(self) -> bool | None:
        return None if isnan(self.budget_left) else self.budget_left >= 0


class Figures(NamedTuple):
    """What happened in one period. NaN is unknown."""

    span: Span
    watched_s: float
    down_s: float  # The time for which no replica was up.
    availability: float
    requests: float  # Those that were counted. It includes the failed, and not the lost.
    failed: float
    lost: float  # An estimate of those that nothing could count, since it was down.
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float
    replica_hours: float
    accelerator_hours: float
    idle_accelerator_hours: float
    idle_share: float
    peak_requests_per_s: float  # In its busiest hour.
    replicas_needed: float
    cost: float
    cost_per_million_tokens: float
    cost_per_million_output_tokens: float
    objectives: tuple[Outcome, ...]


class RankedIncident(NamedTuple):
    """An incident, with the requests that failed, were lost or were slow during it."""

    incident: Incident
    span: Span
    hurt: float
    failed: float  # This includes the lost.


class Review:
    """The review of a range. `only` narrows it to the deployments that have one of those servers."""

    def __init__(
        self,
        history: History,
        span: Span,
        terms: Terms | None = None,
        zone: tzinfo = UTC,
        only: Collection[str] | None = None,
    ) -> None:
        self.history, self.span, self.terms, self.zone = history, span, terms or Terms(), zone
        self.by: Period = self.terms.by or ("hour" if span.end - span.start <= 2 * _DAY_S else "day")
        self.goals = [Goal(*each) for each in self.terms.objectives or history.origin.objectives]
        self.edges = _hour_edges(span, zone)
        chosen = None if only is None else frozenset(only)
        found = (
            hours_of(history, self.edges, self.goals, self.terms.accelerators, chosen)
            if len(self.edges) > 1
            else {}
        )
        self.deployments = [DeploymentReview(self, name, hours) for name, hours in found.items()]

    def check_has_data(self) -> None:
        if not self.deployments:
            covered = Span(self.history.start(), self.history.now()).in_words(self.zone)
            raise InputError(
                f"Nothing was watched from {self.span.in_words(self.zone)}, so there is nothing to review. "
                f"The data, with its gaps, covers {covered}."
            )

    @cached_property
    def total(self) -> Figures:
        needed = sum(each.total.replicas_needed for each in self.deployments)
        return self.together(self.deployments)._replace(replicas_needed=needed)

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        """Each objective, over all of its deployments."""
        if self.goals and self.deployments:
            return self.together(self.deployments).objectives
        return tuple(Outcome(goal, nan, nan, nan, nan, False) for goal in self.goals)

    def together(self, deployments: Sequence["DeploymentReview"]) -> Figures:
        """Everything is added up except their time."""
        parts = [each.hours.columns for each in deployments]
        columns = {name: known_sum([part[name] for part in parts]) for name in parts[0]}
        columns |= {name: np.fmax.reduce([part[name] for part in parts]) for name in ("watched_s", "down_s")}
        return self.figures(columns, slice(0, len(self.edges) - 1))

    def measurement(self, targets: Sequence[str]) -> Measurement:
        """Of some whole deployments. For a long range, it takes the counts that have been read already."""
        parts = [each.hours.sums for each in self.deployments if not set(targets).isdisjoint(each.servers)]
        if parts and self.span.end - self.span.start > _LONG_TO_READ_S:
            return AddedUp(self.history, self.span, targets, parts)
        return Measurement(self.history, self.span, targets)

    @cached_property
    def periods(self) -> list[slice]:
        """The hours of each period. Days and weeks are those of the zone, and a week begins on Monday."""

        def period_of(hour: int) -> object:
            day = datetime.fromtimestamp(self.edges[hour], self.zone).date()
            return {"hour": hour, "day": day, "week": day.isocalendar()[:2]}[self.by]

        groups = (list(hours) for _, hours in groupby(range(len(self.edges) - 1), period_of))
        return [slice(hours[0], hours[-1] + 1) for hours in groups]

    @cached_property
    def incidents(self) -> list[Incident]:
        return incidents_of(found for found in worst_findings(self.history, *self.span) if found.is_trouble)

    def span_of(self, hours: slice) -> Span:
        return Span(float(self.edges[hours.start]), float(self.edges[hours.stop]))

    def figures(self, columns: Columns, hours: slice, of_replica: Capacity | None = None) -> Figures:
        sums = {name: float(known_sum(values[hours])) for name, values in columns.items()}
        span, price = self.span_of(hours), self.terms.price
        requests = sums["answered"] + np.nan_to_num(sums["failed"])
        bad = sums["failed"] + np.nan_to_num(sums["lost"])
        availability = _ratio(sums["answered"], sums["answered"] + bad)
        accelerator_hours, idle_hours = (
            nan if sums["unsized_s"] > 0 else sums[name] / _HOUR_S for name in ("accelerator_s", "idle_s")
        )
        cost, peak = nan if price is None else accelerator_hours * price, _peak_rate(columns, hours)[1]
        needed = of_replica.replicas(peak) if of_replica and peak >= 0 else None
        return Figures(
            span,
            float(np.nan_to_num(sums["watched_s"])),
            sums["down_s"],
            availability,
            requests,
            sums["failed"],
            sums["lost"],
            sums["prompt_tokens"],
            sums["cached_tokens"],
            sums["output_tokens"],
            sums["replica_s"] / _HOUR_S,
            accelerator_hours,
            idle_hours,
            _ratio(sums["idle_replica_s"], sums["replica_s"])
            if isnan(idle_hours)
            else _ratio(idle_hours, accelerator_hours),
            peak,
            needed[1] if needed else 0 if peak == 0 else nan,
            cost,
            _ratio(1e6 * cost, sums["prompt_tokens"] + sums["output_tokens"]),
            _ratio(1e6 * cost, sums["output_tokens"]),
            tuple(_outcome(goal, sums, availability) for goal in self.goals),
        )


class DeploymentReview:
    """One deployment's part of a review."""

    def __init__(self, review: Review, name: str, hours: Hours) -> None:
        self._review, self._history, self.name, self.hours = review, review.history, name, hours
        self.servers = list(hours.servers)
        self._subjects = {*hours.deployment.subjects, *self.servers}

    @cached_property
    def total(self) -> Figures:
        return self._figures(slice(0, len(self._review.edges) - 1))

    @cached_property
    def periods(self) -> list[Figures]:
        return list(map(self._figures, self._review.periods))

    @property
    def basis(self) -> str | None:
        return min(self.hours.bases, key=_BASES.index, default=None)

    @property
    def has_expired(self) -> bool:
        """Whether some of its counts come from the summaries of minutes."""
        return not np.isnan(self.hours.columns["expired"]).all()

    @cached_property
    def busiest_hour(self) -> int:
        return _peak_rate(self.hours.columns, slice(0, len(self._review.edges) - 1))[0]

    @property
    def replicas_then(self) -> float:
        """How many it had in its busiest hour."""
        columns, hour = self.hours.columns, self.busiest_hour
        return _ratio(columns["replica_s"][hour], columns["watched_s"][hour])

    @cached_property
    def capacity(self) -> Capacity:
        """What one replica can sustain: a prediction, or else the most that one was seen to serve well."""
        review, history, columns = self._review, self._history, self.hours.columns
        rates = _rates(columns, slice(None)) / ratio(columns["replica_s"], columns["watched_s"])
        rates = np.where(self._is_calm, np.nan_to_num(rates), 0)
        # An hour near the busiest is the likeliest to have the same flags and the same kind of requests.
        nearness = np.where(np.abs(np.arange(len(rates)) - self.busiest_hour) <= 24, 1, 0.5)
        kept_from = min(history.detail_start(name, LOADS) for name in self.servers)
        worth = rates * nearness * (review.edges[1:] > kept_from)
        hour = int(worth.argmax()) if worth.any() else self.busiest_hour
        infos = sorted(self.hours.servers.values(), key=lambda info: info.state != "up")
        needs, seen = "an hour without incidents, whose samples have not been thinned", float(rates.max())
        for info in infos[:_MOST_TRIED] if review.edges[hour + 1] > kept_from else ():
            found = capacity(history, info.name, review.span_of(slice(hour, hour + 1)), review.goals)
            if found.low and not info.role:
                return found
            needs = found.needs or needs
            # One side of a PD pair serves requests only together with the other.
            seen = seen if info.role else max(seen, found.seen_requests_per_s or 0)
        return Capacity(self.name, needs=needs, seen_requests_per_s=seen or None)

    @cached_property
    def incidents(self) -> list[RankedIncident]:
        """Those that hurt the most requests come first."""
        start, end = self._review.span
        spans = [
            (each, Span(max(each.since, start), min(each.until or inf, end))) for each in self._own_incidents
        ]
        spans.sort(key=lambda pair: (pair[0].worst.severity != "critical", pair[1].start - pair[1].end))
        ranked = [
            RankedIncident(*pair, *(self._hurt(*pair) if place < _MOST_MEASURED else (nan, nan)))
            for place, pair in enumerate(spans)
        ]
        return sorted(ranked, key=lambda each: inf if isnan(each.hurt) else -each.hurt)

    @cached_property
    def deploys(self) -> list[Deploy]:
        start, end = self._review.span
        events = (each for each in self._history.events(start, end + 1e-6) if each.target in self._subjects)
        return [each for each in deploys_in(events) if each.is_notable]

    def clients(self, span: Span | None = None) -> tuple[dict[str, Totals], int]:
        """The largest clients, and how many there are. None is listed unless some record names its client."""
        start, end = span or self._review.span
        requests = self._history.requests(start, end).of_targets(answering(list(self.hours.servers.values())))
        return by_client(requests, MOST_CLIENTS) if requests["client"].any() else ({}, 0)

    @property
    def _is_calm(self) -> Bools:
        """For each hour, whether it is away from any incident, and met the objectives for latency."""
        edges, columns = self._review.edges, self.hours.columns
        is_calm = np.ones(len(edges) - 1, bool)
        for each in self._own_incidents:
            is_calm &= (edges[1:] < each.since - _USUAL_S) | (edges[:-1] > (each.until or inf) + _USUAL_S)
        for goal in (each for each in self._review.goals if each.subject != "errors"):
            is_calm &= ~(columns[f"{goal.name} met"] < (1 - goal.share) * columns[f"{goal.name} total"])
        return is_calm

    @cached_property
    def _own_incidents(self) -> list[Incident]:
        return [each for each in self._review.incidents if not self._subjects.isdisjoint(each.targets)]

    def _figures(self, hours: slice) -> Figures:
        has_traffic = np.nansum(self.hours.columns["answered"]) > 0
        return self._review.figures(self.hours.columns, hours, self.capacity if has_traffic else None)

    def _hurt(self, incident: Incident, span: Span) -> tuple[float, float]:
        review, servers = self._review, [name for name in incident.targets if name in self.hours.servers]
        # Only the whole deployment has the counts of its router, and the other side of a PD pair.
        is_whole = len(servers) < len(incident.targets) or any(
            self.hours.servers[name].role for name in servers
        )
        names = self.hours.deployment.measured if is_whole else servers
        end = min(review.span.end, span.end + _COUNTED_WITHIN_S)
        if len(edges := _hour_edges(Span(span.start, end), review.zone)) < 2:
            return nan, nan
        goals = self._limits_of_harm(incident, names)
        pieces = [
            traffic_columns(periods_of(self._history, self.hours.deployment, edges, each, names), goals)
            for each in in_pieces(self._history, edges, goals)
        ]
        sums = {name: float(known_sum(np.concatenate([each[name] for each in pieces]))) for name in pieces[0]}
        lost = sum(
            loss.requests
            for loss in self.hours.losses
            if loss.target in incident.targets or is_whole
            if loss.span.start < end and loss.span.end > span.start
        )
        failed = float(known_sum(np.array([sums["failed"], lost or nan])))
        late = [(1 - _outcome(goal, sums, nan).met_share) * sums["answered"] for goal in goals]
        # Requests that have yet to end are in no count, but the findings have seen them wait.
        waiting = (each.evidence.get(name, nan) for each in incident.findings for name in _WAITING)
        ended = known_sum(np.array([failed, np.fmax.reduce([nan, *late])]))
        return float(np.fmax.reduce([ended, *waiting])), failed

    def _limits_of_harm(self, incident: Incident, names: Sequence[str]) -> list[Goal]:
        goals = [goal for goal in self._review.goals if goal.subject != "errors"]
        before = Measurement(self._history, Span(incident.since - _USUAL_S, incident.since), names, False)
        for subject, factor in _SLOW_FACTORS.items():
            if subject not in {goal.subject for goal in goals}:
                usual_s = before.figure(f"{subject}_mean_s")
                goals += [Goal(subject, 0.5, factor * usual_s)] * (usual_s > 0)
        return goals


def _outcome(goal: Goal, sums: dict[str, float], availability: float) -> Outcome:
    met = least = most = availability
    is_estimate = sums.get("lost", 0) >= 0.5
    if goal.subject != "errors":
        met, least, most, estimated = (
            _ratio(sums[f"{goal.name} {name}"], sums[f"{goal.name} total"])
            for name in ("met", "least", "most", "estimated")
        )
        is_estimate = estimated > 0.01
    # An objective that allows nothing has its whole budget until the first miss.
    budget_left = (
        1 - (1 - met) / goal.share if goal.share else met if isnan(met) else 1.0 if met >= 1 else -1.0
    )
    return Outcome(goal, met, budget_left, least, most, is_estimate)


def _peak_rate(columns: Columns, hours: slice) -> tuple[int, float]:
    """The busiest hour, and its requests a second."""
    rates = _rates(columns, hours)
    place = int(np.nan_to_num(rates, nan=-1).argmax())
    return hours.start + place, float(rates[place])


def _rates(columns: Columns, hours: slice) -> Floats:
    """The requests a second of each hour. One that was hardly watched has none."""
    watched_s = np.nan_to_num(columns["watched_s"][hours])
    unanswered = np.nan_to_num([columns["failed"][hours], columns["lost"][hours]]).sum(axis=0)
    rates = ratio(columns["answered"][hours] + unanswered, watched_s)
    return np.where(watched_s >= watched_s.max() / 4, rates, nan)


def _hour_edges(span: Span, zone: tzinfo) -> Floats:
    """The ends of the range, and each full hour of the zone between them."""
    offset = datetime.fromtimestamp(span.start, zone).utcoffset() or timedelta()
    shift_s = offset.total_seconds() % _HOUR_S
    hours = (
        np.arange(ceil((span.start + shift_s) / _HOUR_S), (span.end + shift_s) / _HOUR_S) * _HOUR_S - shift_s
    )
    return np.unique([span.start, *hours, max(span.start, span.end)])


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else nan
