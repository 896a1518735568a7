"""Shows who calls legacy routes, and what an upgrade would break."""

from functools import cached_property
from urllib.parse import quote

from sglscope.collectors.protocol.releases import NEWEST, Release, format_release, parse_release
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.views.view import View, by_reason
from sglscope.deprecations import verdict
from sglscope.deprecations.table import BRIDGED, ROUTES
from sglscope.deprecations.verdict import callers_csv
from sglscope.model.records import Caller, Visibility

_CALLS = Chart(
    "Legacy calls",
    ("legacy_calls_per_min",),
    "routes",
    note="in the last minute, per route",
    empty="No call in this window.",
    wide=True,
)


class Deprecations(View):
    """The tab that lists the callers of legacy routes."""

    key, title = "deprecations", "Deprecations"

    def charts(self) -> list[Chart]:
        return [_CALLS] if self.callers else []

    @cached_property
    def callers(self) -> list[Caller]:
        return verdict.worst_first(row for row in self.scope.table(Caller) if not row.own)

    @property
    def own_calls(self) -> list[Caller]:
        return [row for row in self.scope.table(Caller) if row.own]

    @property
    def release(self) -> Release:
        return parse_release(self.scope.selection.upgrade_to) or NEWEST

    @property
    def releases(self) -> list[tuple[str, bool]]:
        """Each release that can be chosen, and whether it is the chosen one."""
        offered = sorted({self.release, *verdict.releases_to_offer(self.callers)}, reverse=True)
        return [(format_release(release), release == self.release) for release in offered]

    @property
    def verdict(self) -> verdict.Verdict:
        present = [target.name for target in self.scope.targets if target.state != "departed"]
        return verdict.verdict(self.scope.history, present, self.release, self.scope.at)

    def breaks(self, row: Caller) -> bool:
        return verdict.breaks_in(row, self.release)

    @property
    def notices(self) -> list[tuple[str, str]]:
        return by_reason(
            {visibility.target: visibility.log_detail for visibility in self.scope.table(Visibility)}
        )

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
