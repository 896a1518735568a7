"""Lists the tabs, and builds the bar that chooses among them."""

from collections import defaultdict
from typing import NamedTuple

from sglscope.common import limits, words
from sglscope.common.times import Span
from sglscope.dashboard.scope import Scope, facets_of
from sglscope.dashboard.views.balance import DpBalance
from sglscope.dashboard.views.deprecations import Deprecations
from sglscope.dashboard.views.explore import Explore
from sglscope.dashboard.views.kv_cache import KvCache
from sglscope.dashboard.views.latency import Latency
from sglscope.dashboard.views.overview import Overview
from sglscope.dashboard.views.rank import RankDetail
from sglscope.dashboard.views.requests import RequestsTab
from sglscope.dashboard.views.servers import ServersTab
from sglscope.dashboard.views.view import Blank, Session, View
from sglscope.model.records import Silence

TABS: dict[str, type[View]] = {
    view.key: view
    for view in (Overview, RequestsTab, Latency, KvCache, Deprecations, ServersTab, DpBalance, Explore)
}
WINDOWS = {"5m": 300, "15m": 900, "1h": 3600, "24h": 86_400}


def view_of(tab: str, scope: Scope, session: Session) -> View:
    if (blank := Blank(scope, session)).absence and blank.absence.is_total:
        return blank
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
    note_chars = limits.TIMELINE_NOTE_CHARS

    @property
    def windows(self) -> dict[str, int]:
        """A week is offered once there is more than a day to show."""
        return WINDOWS | ({"7d": 7 * 86_400} if self.scope.history.start() < self.scope.now - 90_000 else {})

    @property
    def resuming(self) -> str:
        """The query that follows the present again, in the window from before any zoom."""
        window = self.session.live_window or self.scope.selection.window
        return f"end=&window={window if self.session.live_window or window in WINDOWS.values() else ''}"

    @property
    def silences(self) -> list[Silence]:
        return [each for each in self.scope.history.origin.silences if each.until > self.scope.now]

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
        """The values of each facet that tells servers apart, and the one that is chosen."""
        values = defaultdict(list)
        for target in self.scope.fleet:
            for facet, value in facets_of(target).items():
                values[facet].append(value)
        count = len(self.scope.fleet)
        varying = {
            facet: found for facet, found in values.items() if len(set(found)) > 1 or len(found) < count
        }
        facet, _, chosen = self.scope.selection.only.partition(":")
        if chosen:
            varying.setdefault(facet, []).append(chosen)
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
        scope, typed = self.scope, self.session.typed
        if "from" in typed:
            return [typed["from"], typed.get("to", "")]
        if scope.moving:
            seconds = round(scope.selection.window)
            size, unit = next(each for each in ((3600, "h"), (60, "m"), (1, "s")) if seconds % each[0] == 0)
            return [f"-{seconds // size}{unit}", "now"]
        return [words.clock(time, None, scope.zone) for time in self.shown]

    @property
    def shown(self) -> Span:
        # The URL rounds the end and the window, which can put a typed start a moment before its second.
        start = max(round(self.scope.start, 2), self.scope.history.start())
        return Span(min(start, self.scope.end), self.scope.end)

    @property
    def covered(self) -> str:
        history, zone = self.scope.history, self.scope.zone
        if history.origin.live:
            return f"Data since {words.clock(history.start(), self.scope.now, zone)}."
        first = history.start()
        return f"Data from {words.clock(first, None, zone)} to {words.clock(self.scope.now, first, zone)}."

    @property
    def zones(self) -> list[str]:
        """The time zones to offer. page.js adds the browser's zone."""
        return list(dict.fromkeys(["UTC", str(self.session.opening.zone), str(self.scope.zone)]))

    @property
    def takes_notes(self) -> bool:
        return self.scope.history.store is not None

    @property
    def note_time(self) -> str:
        scope = self.scope.worse or self.scope
        return "now" if scope.moving else words.clock(scope.end, None, scope.zone)
