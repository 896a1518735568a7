"""Shows each server, and what can and cannot be read from it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from sglscope.dashboard.absence import why_down
from sglscope.dashboard.views.view import View, by_reason
from sglscope.model.catalog import HEALTH
from sglscope.model.messages import Text
from sglscope.model.records import LOG_SOURCE, CannotTell, KvStream, Routing, TargetInfo, Visibility

_MAIN_SETTINGS = (
    *("dp_size", "tp_size", "load_balance_method"),
    *("max_total_num_tokens", "max_running_requests", "mem_fraction_static"),
)
_ROUTED = {
    "routed": "in use",
    "draining": "draining",
    "unhealthy": "unhealthy",
    "breaker-open": "behind an open circuit breaker",
}


class DataSource(NamedTuple):
    """One kind of data from a server, and whether it can be read."""

    name: str
    working: bool
    text: Text
    is_failing: bool = False


class ServerRow(NamedTuple):
    """One server's entry in the list of servers."""

    info: TargetInfo
    ranks: int
    sources: list[DataSource]
    main_settings: dict[str, object]


class ServersTab(View):
    """The tab that shows what can be read from each server."""

    key, title = "servers", "Servers"

    @property
    def rows(self) -> list[ServerRow]:
        order = sorted(self.scope.targets, key=lambda target: {"up": 1, "departed": 2}.get(target.state, 0))
        return [
            ServerRow(
                info,
                len(self.scope.ranks_of(info.name)),
                self._sources(info),
                {name: info.settings[name] for name in _MAIN_SETTINGS if info.settings.get(name) is not None},
            )
            for info in self.some(order, 12)
        ]

    @property
    def others(self) -> list[ServerRow]:
        """The routers in view, and the later nodes of servers."""
        scope = self.scope
        is_whole = scope.targets is scope.fleet
        return [
            ServerRow(info, 0, self._router_sources(info) if info.kind == "router" else [], {})
            for info in scope.history.subjects(scope.at)
            if info.kind in ("router", "node")
            and info.state != "departed"
            and (is_whole or info.name in scope.subjects)
        ]

    def _router_sources(self, info: TargetInfo) -> list[DataSource]:
        routing = next(iter(self.scope.table(Routing, info.name)), Routing(info.name))
        states = Counter(routing.workers.values())
        workers = (
            ", ".join(f"{count:,} {_ROUTED[state]}" for state, count in states.items()) or "None is known."
        )
        readiness = {True: "Ready", False: "Not ready", None: "Not read"}[routing.is_ready]
        return [
            DataSource("Workers", info.state == "up", info.detail or workers, bool(info.failed_polls)),
            DataSource("Readiness", bool(routing.is_ready), readiness, routing.is_ready is False),
            DataSource("Counts", not info.metrics_detail, info.metrics_detail or "Read"),
        ]

    @property
    def undecided(self) -> list[tuple[str, str, list[str]]]:
        """The rules that cannot tell, grouped by the servers concerned and by what the rules need."""
        needs: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
        for row in self.scope.table(CannotTell):
            needs[row.rule][row.target] = row.needs
        rules = defaultdict(list)
        for rule, by_target in needs.items():
            for pair in by_reason(by_target):
                rules[pair].append(rule)
        return [(*pair, ids) for pair, ids in rules.items()]

    def _sources(self, info: TargetInfo) -> list[DataSource]:
        health = self.scope.history.latest(info.name, HEALTH, self.scope.at)
        took = f", in {health['poll_duration_s'][0] * 1000:.0f} ms" if health and health["up"][0] == 1 else ""
        streams = self.scope.table(KvStream, info.name)
        disconnected = [row for row in streams if row.state == "not-connected"]
        doubts = (f"Rank {row.dp_rank}: {row.detail}" for row in (*disconnected, *streams) if row.detail)
        connected = len(streams) - len(disconnected)
        summary = f"Ranks connected: {connected} of {len(streams)}. {next(doubts, '')}".strip()
        visibility = next(iter(self.scope.table(Visibility, info.name)), Visibility(info.name))
        logged = visibility.logged_since is not None
        is_failing = info.state not in ("up", "starting", "departed")
        loads = DataSource("Loads", info.state == "up", info.detail or f"{info.source}{took}", is_failing)
        of_server = [
            DataSource(
                "Settings",
                bool(info.settings) and not info.info_detail,
                info.info_detail or ("/server_info" if info.settings else "Not read yet."),
            ),
            DataSource("Metrics", not info.metrics_detail, info.metrics_detail or "/metrics"),
            DataSource("KV events", bool(streams) and not disconnected, info.kv_detail or summary),
        ]
        if why_down(info) and info.source != LOG_SOURCE:
            of_server = [DataSource(each.name, False, "Not until the server answers.") for each in of_server]
        return [
            loads,
            *of_server,
            DataSource(
                "Access log",
                logged,
                visibility.log_detail
                or (
                    ("Read" if info.source == LOG_SOURCE else "Followed")
                    if logged
                    else "Give one with --log to name legacy callers."
                ),
            ),
        ]
