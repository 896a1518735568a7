"""Shows the first tab, for the fleet or for one rank: findings, load, charts and the worst ranks."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.dashboard.absence import why_down
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.palette import MOST_LINES
from sglscope.dashboard.charts.series import chart_or_reason
from sglscope.dashboard.scope import facets_of
from sglscope.dashboard.selection import Rank
from sglscope.dashboard.views.compared import Compared, compared
from sglscope.dashboard.views.latency import precision_in
from sglscope.dashboard.views.moved import Moved, what_moved
from sglscope.dashboard.views.path import PD_CHARTS, Path, paths_of
from sglscope.dashboard.views.review import ReviewCard, review_card
from sglscope.dashboard.views.timeline import Entry, timeline
from sglscope.dashboard.views.totals import LoadTotals, ServerGroup, groups_of
from sglscope.dashboard.views.view import View, by_reason
from sglscope.diagnosis.ranks import rank_states
from sglscope.insights.capacity import WINDOW_S, Capacity, capacity
from sglscope.insights.trend import Trend, usage_trend
from sglscope.measurement.measurement import Measurement
from sglscope.measurement.precision import Precision
from sglscope.measurement.recent import MINUTE_S, Rates
from sglscope.model.catalog import SERVER
from sglscope.model.incidents import Incident, urgency
from sglscope.model.pairs import answering
from sglscope.model.records import LOG_SOURCE, CannotTell, Silence
from sglscope.notify.silences import silence_of

_HEADROOM_SERVERS, _HEADROOM_CACHE_S = 4, 30
_NO_REPLY = "No server has answered in this window."
TOTAL_VS_USED = Chart(
    "Total vs used tokens",
    ("num_used_tokens", "num_total_tokens", "max_total_num_tokens"),
    "gap",
    ("used", "total", "capacity"),
    note="per rank",
    empty="No token counts in this window. They come from /v1/loads, which older servers lack.",
)
_LOAD_CHARTS = [
    Chart("Running requests", ("num_running_reqs",), note="per rank", empty=_NO_REPLY),
    Chart("Waiting requests", ("num_waiting_reqs",), note="per rank", empty=_NO_REPLY),
    Chart(
        "Token usage",
        ("token_usage",),
        note="share of each rank's KV pool that requests hold",
        empty="No token usage in this window. It comes from /v1/loads, which older servers lack.",
    ),
    TOTAL_VS_USED,
]
HEAT_MAPS = {
    chart.metrics[0]: replace(chart, shape="heat", note="every rank; click one to focus on it", wide=True)
    for chart in _LOAD_CHARTS[1:3]
}


class RankRow(NamedTuple):
    """One rank's row in the table of ranks."""

    rank: Rank
    role: str | None
    state: str  # as rank_states has it, or "departed"
    rule: str | None
    figures: dict[str, float]
    trend: Trend | None


class Overview(View):
    """The tab that shows the findings and the load of the fleet."""

    key, title = "overview", "Overview"

    def charts(self) -> list[Chart]:
        charts = list(_LOAD_CHARTS)
        if len(self.scope.ranks) > MOST_LINES:
            charts.append(HEAT_MAPS.get(self.scope.selection.heat, HEAT_MAPS["token_usage"]))
        scope = self.scope
        custom = [
            self.cached(each, partial(chart_or_reason, each, scope)) for each in scope.history.origin.charts
        ]
        return charts + (PD_CHARTS if self.is_disaggregated else []) + custom

    @cached_property
    def totals(self) -> LoadTotals:
        return LoadTotals.of(self.scope.latest(), self.scope.history.origin.silent_s)

    @cached_property
    def paths(self) -> list[Path]:
        return paths_of(self.scope)

    @cached_property
    def is_disaggregated(self) -> bool:
        return any(target.role for target in self.scope.targets)

    @cached_property
    def cards(self) -> list[Incident]:
        """The parts of the open incidents. Each has a cause and a remedy of its own."""
        parts = (part for incident in self.scope.assessment.incidents for part in incident.parts)
        return sorted(parts, key=lambda part: urgency(part.worst))

    @cached_property
    def users(self) -> Rates:
        scope = self.scope
        if not any(info.source == LOG_SOURCE or info.lacks_metrics for info in scope.targets):
            counting = {*answering(scope.targets), *(each.name for each in scope.deployments)}
            return Rates.of_services([row for row in scope.assessment.verdicts if row.target in counting])
        # Such servers may be counted by their request records, which the recorded states leave out.
        span = Span(scope.lately(MINUTE_S), scope.end)
        return self.cached(
            "users", lambda: Rates.of(Measurement(scope.history, span, scope.subjects, reads_beyond=False))
        )

    def silence(self, incident: Incident) -> Silence | None:
        """The silence that covers all of it. Messages are sent now, so a paused page shows today's too."""
        history, scope = self.scope.history, self.scope
        silences = [
            silence_of(history, found, scope.now) or silence_of(history, found, scope.end)
            for found in incident.findings
        ]
        return silences[0] if all(silences) else None

    @property
    def first_token(self) -> tuple[float, Precision | None]:
        """The p90 of the slowest server, and what it rests on."""

        def slowest() -> tuple[float, Precision | None]:
            scope, waits = self.scope, self.scope.latest(SERVER)["ttft_p90"]
            if np.isnan(waits).all():
                minute = Span(scope.lately(60), scope.end)
                recorded = set(scope.history.requests(*minute)["target"]) & set(scope.names)
                names = {*recorded, *self._busiest()}
                p90s = [Measurement(scope.history, minute, [name]).figure("ttft_p90_s") for name in names]
                return float(np.fmax.reduce([np.nan, *p90s])), None
            name, wait_s = scope.names[int(np.nanargmax(waits))], float(np.nanmax(waits))
            return wait_s, precision_in(scope, name, "ttft", wait_s)

        return self.cached("ttft", slowest)

    @property
    def headroom(self) -> Capacity | None:
        """The capacity of the server that has the least to spare, among the few busiest that still run."""
        scope = self.scope
        stopped = frozenset(
            [target.name for target in scope.targets if why_down(target)]
            + [found.target for found in scope.findings if found.category == "outage"]
        )

        def tightest() -> Capacity | None:
            span = Span(scope.lately(WINDOW_S), scope.end)
            found = (capacity(scope.history, name, span, as_live=True) for name in self._busiest(stopped))
            return max(found, key=lambda each: (each.load or 0, not each.needs), default=None)

        return self.cached(("headroom", stopped), tightest, _HEADROOM_CACHE_S)

    def _busiest(self, without: Collection[str] = ()) -> list[str]:
        names = dict.fromkeys(self.scope.ranks[place].target for place in self.worst)
        return [name for name in names if name not in without][:_HEADROOM_SERVERS]

    @property
    def is_latency_estimated(self) -> bool:
        return not (self.scope.knows("ttft_p90", SERVER) or self.scope.requests)

    @property
    def why_no_latency(self) -> str:
        if self.absence:
            return "no reply"
        if not (
            unread := [each for each in self.scope.targets if each.metrics_detail and not why_down(each)]
        ):
            return "no recent request"
        if unread[0].source == LOG_SOURCE:
            return "no recent request"
        return "needs --enable-metrics" if unread[0].lacks_metrics else "/metrics is not read"

    @property
    def notices(self) -> list[tuple[str, str]]:
        """The details of the servers' states, unless a finding already reports them."""
        reported = {found.target for found in self.scope.findings if found.is_trouble and not found.dp_ranks}
        present = (target for target in self.scope.targets if target.state != "departed")
        return by_reason(
            {each.name: each.detail for each in present if not (each.failed_polls and each.name in reported)}
        )

    @property
    def undecided_rules(self) -> int:
        return len({row.rule for row in self.scope.table(CannotTell)})

    @property
    def rows(self) -> list[RankRow]:
        scope, history = self.scope, self.scope.history
        targets = {target.name: target for target in scope.targets}
        rules = {Rank(f.target, rank): f.rule for f in reversed(scope.findings) for rank in f.dp_ranks}
        places = self.some(self.worst)
        names = {scope.ranks[place].target for place in places}
        states = {name: rank_states(history, name, scope.at) for name in names}
        trends = {
            name: self.cached(("trend", name), partial(usage_trend, history, name, scope.at, scope.start))
            for name in names
        }
        rows = []
        for place in places:
            name, dp_rank = rank = scope.ranks[place]
            state = "departed" if targets[name].state == "departed" else states[name].get(dp_rank, "unknown")
            if not states[name] and not np.isnan(scope.latest()["num_running_reqs"][place]):
                state = "ok"  # Only the means of that minute are left.
            trend = trends[name].get(dp_rank)
            rows.append(RankRow(rank, targets[name].role, state, rules.get(rank), self.figures(place), trend))
        return rows

    @property
    def grouping(self) -> str:
        return self.scope.selection.group or ("role" if self.is_disaggregated else "")

    @property
    def facets(self) -> list[str]:
        return self.cached(
            "facets", lambda: sorted({f for target in self.scope.fleet for f in facets_of(target)})
        )

    @property
    def groups(self) -> list[ServerGroup]:
        return groups_of(self.scope, self.grouping)

    @property
    def review(self) -> ReviewCard | None:
        return review_card(self.scope, self.session)

    @property
    def moved(self) -> Moved | None:
        return what_moved(self.scope)

    @property
    def compared(self) -> Compared:
        return compared(self.scope)

    @property
    def wider(self) -> str:
        """The query of a window in which a second range can be chosen."""
        history = self.scope.history
        since = min(self.scope.start - 60, history.now() - 900) if history.origin.live else history.start()
        return f"end=&window={ceil(history.now() - since)}"

    @cached_property
    def timeline(self) -> list[Entry]:
        return timeline(self.scope)
