"""Lists the tabs, and builds the bar that chooses among them."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from sglscope.dashboard.scope import Scope, facets_of
from sglscope.dashboard.views.balance import DpBalance
from sglscope.dashboard.views.deprecations import Deprecations
from sglscope.dashboard.views.kv_cache import KvCache
from sglscope.dashboard.views.latency import Latency
from sglscope.dashboard.views.overview import Overview, RankDetail
from sglscope.dashboard.views.servers import Servers
from sglscope.dashboard.views.view import Session, View

TABS: dict[str, type[View]] = {
    view.key: view for view in (Overview, Latency, KvCache, Deprecations, Servers, DpBalance)
}
WINDOWS = {"5m": 300, "15m": 900, "1h": 3600, "24h": 86_400}


def view_of(tab: str, scope: Scope, session: Session) -> View:
    view = TABS.get(tab, Overview)
    return (RankDetail if view is Overview and scope.selection.rank and scope.ranks else view)(scope, session)


class Tab(NamedTuple):
    """A tab in the bar, with the number on its badge."""

    key: str
    title: str
    badge: int
    is_critical: bool


class Bar(View):
    """The bar at the top of the page, with the tabs, filters and time range."""

    key = "bar"
    windows = WINDOWS

    @property
    def tabs(self) -> list[Tab]:
        callers = [row.state for row in Deprecations(self.scope, self.session).callers]
        down = [target.state for target in self.scope.targets if target.state not in ("up", "departed")]
        badges = {
            "deprecations": (len(callers), "broken" in callers),
            "servers": (len(down), any(state != "starting" for state in down)),
        }
        return [Tab(key, view.title, *badges.get(key, (0, False))) for key, view in TABS.items()]

    @property
    def filters(self) -> dict[str, list[str]]:
        """The values of each facet that tells servers apart."""
        values = defaultdict(list)
        for target in self.scope.fleet:
            for facet, value in facets_of(target).items():
                values[facet].append(value)
        count = len(self.scope.fleet)
        varying = {
            facet: found for facet, found in values.items() if len(set(found)) > 1 or len(found) < count
        }
        return {
            facet: sorted(set(varying[facet])) for facet in sorted(varying, key=lambda f: (f == "server", f))
        }

    @property
    def servers(self) -> int:
        return sum(target.state != "departed" for target in self.scope.targets)

    @property
    def since_reply_s(self) -> float | None:
        replies = [target.last_reply for target in self.scope.targets if target.last_reply]
        return max(0, self.scope.now - max(replies)) if replies else None

    @property
    def range_inputs(self) -> list[str]:
        times = (max(0, self.scope.start), self.scope.end)
        return [datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%S") for time in times]
