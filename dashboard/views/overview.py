"""Shows the first tab, for the fleet or for one rank: findings, load, charts and the worst ranks."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from sglscope.common.times import Span
from sglscope.dashboard.charts.chart import Chart, combine
from sglscope.dashboard.charts.palette import MOST_LINES
from sglscope.dashboard.charts.series import chart_or_reason
from sglscope.dashboard.scope import Scope, facets_of
from sglscope.dashboard.selection import Rank
from sglscope.dashboard.views.compared import Compared, compared
from sglscope.dashboard.views.moved import Moved, what_moved
from sglscope.dashboard.views.verdict import Entry, Headline, Users, timeline
from sglscope.dashboard.views.view import View, by_reason
from sglscope.diagnosis.ranks import rank_states
from sglscope.insights.capacity import WINDOW_S, Capacity, capacity
from sglscope.insights.latency import Basis, basis
from sglscope.insights.trend import Trend, usage_trend
from sglscope.model.catalog import SERVER
from sglscope.model.records import LOG_SOURCE, CannotTell
from sglscope.model.samples import Floats, Sample
from sglscope.storage.findings import Incident, incidents_of

_HEADROOM_SERVERS, _HEADROOM_CACHE_S = 4, 30
_HOLD_S = 30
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
# `queues_waiting` is the main queue alone: `num_waiting_reqs` would count the stage queues twice.
_STAGES = {
    "prefill": {
        "Bootstrap": "disagg_prefill_bootstrap_queue_reqs",
        "Queue": "queues_waiting",
        "Prefilling": "num_running_reqs",
        "Sending KV": "disagg_prefill_inflight_queue_reqs",
    },
    "decode": {
        "Prealloc": "disagg_decode_prealloc_queue_reqs",
        "Receiving KV": "disagg_decode_transfer_queue_reqs",
        "Queue": "queues_waiting",
        "Decoding": "num_running_reqs",
        "Retracted": "disagg_decode_retracted_queue_reqs",
    },
}
_DETOUR = "disagg_decode_retracted_queue_reqs"
_OWN_QUEUES = {
    label.lower().replace("kv", "KV"): metric
    for stages in _STAGES.values()
    for label, metric in stages.items()
    if metric.startswith("disagg_")
}
PD_CHARTS = [
    Chart(
        "PD stage queues",
        tuple(_OWN_QUEUES.values()),
        "combined",
        tuple(_OWN_QUEUES),
        "in pipeline order",
        wide=True,
    ),
    Chart("KV transfer speed", ("disagg_kv_transfer_speed_gb_s",), note="per rank, latest transfer"),
    Chart("KV transfer latency", ("disagg_kv_transfer_latency_ms",), note="per rank, latest transfer"),
]


class RankRow(NamedTuple):
    """One rank's row in the table of ranks."""

    rank: Rank
    role: str | None
    state: str  # as rank_states has it, or "departed"
    rule: str | None
    figures: dict[str, float]
    trend: Trend | None


@dataclass(frozen=True)
class Totals:
    """The load of a set of ranks, added up. NaN is unknown."""

    ranks: int
    reporting: int
    running: float
    frozen: float  # those of `running` that silent ranks hold
    slots: float
    waiting: float
    longest_queue: float
    usage: float
    worst_usage: float
    demand: float
    capacity: float
    throughput: float
    estimated: bool

    @classmethod
    def of(cls, loads: Sample, silent_s: float) -> Self:
        def over_ranks(values: Floats, how: str = "sum") -> float:
            return float(combine(values, how))

        silent = loads["heartbeat_age_s"] >= silent_s
        measured = loads["gen_throughput"]
        throughput = np.where(np.isnan(measured), loads["est_throughput"], measured)
        # Capacity counts only where demand is known, or their ratio would be too low.
        capacity = np.where(np.isnan(loads["num_total_tokens"]), np.nan, loads["max_total_num_tokens"])
        return cls(
            ranks=len(silent),
            reporting=int((~np.isnan(loads["num_running_reqs"]) & ~silent).sum()),
            running=over_ranks(loads["num_running_reqs"]),
            frozen=over_ranks(loads["num_running_reqs"][silent]),
            slots=over_ranks(loads["max_running_requests"]),
            waiting=over_ranks(loads["num_waiting_reqs"]),
            longest_queue=over_ranks(loads["num_waiting_reqs"], "max"),
            usage=over_ranks(loads["token_usage"], "mean"),
            worst_usage=over_ranks(loads["token_usage"], "max"),
            demand=over_ranks(loads["num_total_tokens"]),
            capacity=over_ranks(capacity),
            throughput=over_ranks(throughput[~silent]),
            estimated=bool((np.isnan(measured) & ~np.isnan(throughput)).any()),
        )

    @property
    def demand_ratio(self) -> float:
        return self.demand / self.capacity if self.capacity > 0 else np.nan


class Queue(NamedTuple):
    """One stage that requests pass through on a prefill or decode server."""

    label: str
    requests: float
    is_detour: bool  # it does not follow from the stage before


class Side(NamedTuple):
    """The prefill servers or the decode servers, with their stages."""

    role: str
    servers: list[str]
    stages: list[Queue]


def sides_of(scope: Scope) -> list[Side]:
    sides = []
    for role, stages in _STAGES.items():
        if servers := [target.name for target in scope.targets if target.role == role]:
            own = np.isin([rank.target for rank in scope.ranks], servers)
            queues = [
                Queue(label, float(combine(scope.latest()[name][own], "sum")), name == _DETOUR)
                for label, name in stages.items()
            ]
            # A prefill server reports no running requests while it computes, so its 0 is no figure.
            queues = [
                q._replace(requests=np.nan) if (q.label, q.requests) == ("Prefilling", 0) else q
                for q in queues
            ]
            sides.append(Side(role, servers, queues))
    return sides


class Overview(View):
    """The tab that shows the findings and the load of the fleet."""

    key, title = "overview", "Overview"

    def charts(self) -> list[Chart]:
        charts = list(_LOAD_CHARTS)
        if len(self.scope.ranks) > MOST_LINES:
            charts.append(_HEAT_MAPS.get(self.scope.selection.heat, _HEAT_MAPS["token_usage"]))
        scope = self.scope
        own = [
            self.cached(each, partial(chart_or_reason, each, scope)) for each in scope.history.origin.charts
        ]
        return charts + (PD_CHARTS if self.sides else []) + own

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.scope.latest(), self.scope.history.origin.silent_s)

    @cached_property
    def sides(self) -> list[Side]:
        return sides_of(self.scope)

    @cached_property
    def incidents(self) -> list[Incident]:
        return incidents_of(self.scope.findings)

    @cached_property
    def users(self) -> Users:
        return Users.of(self.scope)

    @property
    def headline(self) -> Headline | None:
        past, end = [] if self.scope.moving else self.scope.past_findings, self.scope.end
        ended = [found.target for found in past if found.impact and end - _HOLD_S < (found.until or 0) <= end]
        return self.users.headline(self.incidents, ended)

    @property
    def first_token(self) -> tuple[float, Basis | None]:
        """The p90 of the slowest server, and what it rests on."""

        def slowest() -> tuple[float, Basis | None]:
            scope, waits = self.scope, self.scope.latest(SERVER)["ttft_p90"]
            if np.isnan(waits).all():
                lately = scope.history.requests(scope.end - 60, scope.end)
                own = (lately.of_targets([name]) for name in set(lately["target"]) & set(scope.names))
                return float(np.fmax.reduce([np.nan, *(each.percentile("ttft_s", 90) for each in own)])), None
            name, wait_s = scope.names[int(np.nanargmax(waits))], float(np.nanmax(waits))
            return wait_s, basis(scope.history, name, "time_to_first_token_seconds", wait_s, scope.end)

        return self.cached("ttft", slowest)

    @property
    def headroom(self) -> Capacity | None:
        """That of the server with the least to spare, of the few that are busiest."""

        def tightest() -> Capacity | None:
            scope = self.scope
            span = Span(max(scope.end - WINDOW_S, scope.history.start()), scope.end)
            busiest = list(dict.fromkeys(scope.ranks[place].target for place in self.worst))[
                :_HEADROOM_SERVERS
            ]
            found = (capacity(scope.history, name, span) for name in busiest)
            return max(found, key=lambda each: (each.load or 0, not each.needs), default=None)

        return self.cached("headroom", tightest, _HEADROOM_CACHE_S)

    @property
    def why_no_latency(self) -> str:
        if not (unread := [target for target in self.scope.targets if target.metrics_detail]):
            return "no recent request"
        if unread[0].source == LOG_SOURCE:
            return "no recent record" if self.scope.requests else "not in a log"
        return "needs --enable-metrics" if unread[0].lacks_metrics else "/metrics is not read"

    @property
    def notices(self) -> list[tuple[str, str]]:
        """The details of the servers' states, unless a finding already reports them."""
        told = {finding.target for finding in self.scope.findings if finding.rule == "unreachable"}
        present = [target for target in self.scope.targets if target.state != "departed"]
        return by_reason({target.name: target.detail for target in present if target.name not in told})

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
            name: self.cached(("trend", name), partial(usage_trend, history, name, scope.at))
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
        return self.scope.selection.group or ("role" if self.sides else "")

    @property
    def facets(self) -> list[str]:
        return self.cached(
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
