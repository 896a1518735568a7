"""What is wrong, the fleet's load in five figures, four charts, and the ranks from worst to best."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sglscope.collectors.analysis.ranks import rank_states
from sglscope.collectors.analysis.trend import Trend, usage_trend
from sglscope.collectors.series.catalog import SERVER
from sglscope.collectors.series.records import CannotTell
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.palette import MOST_LINES
from sglscope.dashboard.charts.shapes import combine
from sglscope.dashboard.choice import Rank
from sglscope.dashboard.scope import facets_of
from sglscope.dashboard.views.pipeline import PD_CHARTS, Side, sides_of
from sglscope.dashboard.views.totals import Totals
from sglscope.dashboard.views.view import View, by_reason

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
_HEAT_MAPS = {
    chart.metrics[0]: replace(chart, shape="heat", note="every rank; click one to focus on it", wide=True)
    for chart in _LOAD_CHARTS[1:3]
}
_TOLD_IN_TIMELINE = ("restart", "clear", "gap", "recovery")


class RankRow(NamedTuple):
    rank: Rank
    role: str | None
    state: str  # as rank_states has it, or "departed"
    rule: str | None
    figures: dict[str, float]
    trend: Trend | None


class Entry(NamedTuple):
    """A line of the timeline."""

    time: float
    tone: str
    kind: str
    text: str
    until: float | None = None
    ongoing: bool = False
    remedy: str = ""


class Overview(View):
    key, title = "overview", "Overview"

    def charts(self) -> list[Chart]:
        charts = list(_LOAD_CHARTS)
        if len(self.scope.ranks) > MOST_LINES:
            charts.append(_HEAT_MAPS.get(self.scope.choice.heat, _HEAT_MAPS["token_usage"]))
        return charts + (PD_CHARTS if self.sides else [])

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.scope.latest(), self.scope.history.origin.silent_s)

    @cached_property
    def sides(self) -> list[Side]:
        return sides_of(self.scope)

    @property
    def first_token_p90(self) -> float:
        return self.recall("ttft", lambda: float(combine(self.scope.latest(SERVER)["ttft_p90"], "max")))

    @property
    def why_no_latency(self) -> str:
        if not (unread := [target for target in self.scope.targets if target.metrics_detail]):
            return "no recent request"
        return "needs --enable-metrics" if unread[0].lacks("--enable-metrics") else "/metrics is not read"

    @property
    def notices(self) -> list[tuple[str, str]]:
        """What the servers' states say that no finding does."""
        told = {finding.target for finding in self.scope.findings if finding.rule == "unreachable"}
        present = [target for target in self.scope.targets if target.state != "departed"]
        return by_reason({target.name: target.detail for target in present if target.name not in told})

    @property
    def untold_rules(self) -> int:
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
            name: self.recall(("trend", name), partial(usage_trend, history, name, scope.at))
            for name in names
        }
        rows = []
        for place in places:
            name, dp_rank = rank = scope.ranks[place]
            state = "departed" if targets[name].state == "departed" else states[name].get(dp_rank, "unknown")
            trend = trends[name].get(dp_rank)
            rows.append(RankRow(rank, targets[name].role, state, rules.get(rank), self.figures(place), trend))
        return rows

    @property
    def grouping(self) -> str:
        return self.scope.choice.group or ("role" if self.sides else "")

    @property
    def facets(self) -> list[str]:
        return self.recall(
            "facets", lambda: sorted({f for target in self.scope.fleet for f in facets_of(target)})
        )

    @property
    def groups(self) -> list[tuple[str, int, Totals]]:
        """Each value of the facet, with its number of servers and its totals."""
        loads = self.scope.latest()
        owners = np.array([rank.target for rank in self.scope.ranks], dtype=str)
        groups = []
        for value, targets in self.some(list(self.scope.grouped(self.grouping).items())):
            own = np.isin(owners, [target.name for target in targets])
            totals = Totals.of(
                replace(loads, values=loads.values[:, own]), self.scope.history.origin.silent_s
            )
            groups.append((value, len(targets), totals))
        return groups

    @cached_property
    def timeline(self) -> list[Entry]:
        scope = self.scope
        entries = [
            Entry(f.since, f.severity, f.rule, f.message, f.until, f.until is None, f.remedy)
            for f in scope.past_findings
        ] + [
            Entry(event.time, "neutral", event.kind, f"{event.target}: {event.message}")
            for event in scope.events
            if event.kind in _TOLD_IN_TIMELINE
        ]
        return sorted(entries, key=lambda entry: -entry.time)
