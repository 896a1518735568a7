"""Shows what an upgrade would break: the servers' launch flags, and the callers of legacy routes."""

from functools import cached_property
from urllib.parse import quote

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.views.view import View, by_reason
from sglscope.deprecations import verdict
from sglscope.deprecations.table import BRIDGED, ROUTES
from sglscope.deprecations.verdict import callers_csv
from sglscope.model.records import Caller, TargetInfo, Visibility
from sglscope.sglang.releases import NEWEST, Release, exact_release, format_release

_CALLS = Chart(
    "Legacy calls",
    ("legacy_calls_per_min",),
    "routes",
    note="in the last minute, per route",
    empty="No call in this window.",
    wide=True,
)


class Deprecations(View):
    """The tab that lists the launch flags to change and the callers of legacy routes."""

    key, title = "deprecations", "Deprecations"

    def charts(self) -> list[Chart]:
        return [_CALLS] if self.callers else []

    @cached_property
    def callers(self) -> list[Caller]:
        return verdict.worst_first(row for row in self.scope.table(Caller) if not row.own)

    @property
    def sglscope_calls(self) -> list[Caller]:
        return [row for row in self.scope.table(Caller) if row.own]

    @property
    def release(self) -> Release:
        return exact_release(self.scope.selection.upgrade_to) or NEWEST

    @cached_property
    def servers(self) -> list[TargetInfo]:
        return [target for target in self.scope.targets if target.state != "departed"]

    @property
    def release_name(self) -> str:
        return format_release(self.release)

    @property
    def releases(self) -> list[str]:
        return list(map(format_release, verdict.releases_to_offer(self.servers)))

    @cached_property
    def flags(self) -> list[verdict.FlagRow]:
        return verdict.flag_rows(self.servers, self.release)

    @cached_property
    def verdict(self) -> verdict.Verdict:
        names = [target.name for target in self.servers]
        return verdict.verdict(self.scope.history, names, self.release, self.scope.at)

    def breaks(self, row: Caller) -> bool:
        return verdict.breaks_in(row, self.release)

    @property
    def notices(self) -> list[tuple[str, str]]:
        """What is wrong with the logs, apart from what the verdict says already."""
        details = {row.target: row.log_detail for row in self.scope.table(Visibility)}
        return [notice for notice in by_reason(details) if notice[1] != self.verdict.reason]

    @property
    def migrations(self) -> list[tuple[Caller, tuple[tuple[str, str], ...]]]:
        """A row for each route that is called, with the mapping of its fields."""
        known = ROUTES | BRIDGED
        by_route = {row.route: row for row in self.callers}
        return [(row, known[route].fields if route in known else ()) for route, row in by_route.items()]

    @property
    def csv_link(self) -> str:
        if self.session.medium == "server":
            return f"api/callers.csv?{self.scope.selection.query}"
        return "data:text/csv;charset=utf-8," + quote(callers_csv(self.scope.table(Caller)))
