"""Shows single requests: which were slow or failed, why, and who sent them."""

from functools import cached_property, partial
from math import inf
from typing import NamedTuple

from sglscope.common.words import rounded_shares
from sglscope.dashboard.charts.group import Actions, Plots
from sglscope.dashboard.charts.palette import COLOURS
from sglscope.dashboard.charts.points import CLIENT_COLOURS, MOST_POINTS, PointGroup
from sglscope.dashboard.views.view import View
from sglscope.diagnosis.clients import client_sentence
from sglscope.insights import requests as insights
from sglscope.insights.requests import Explanation, Totals
from sglscope.model.records import Finding
from sglscope.model.requests import RECORD_FLAGS, Request, Requests

_USUAL_ROWS, _MOST_ROWS = 8, 100
_FRESH_S = 3


class ChosenRequests(NamedTuple):
    """The requests that the viewer has chosen, and what the tab shows of them."""

    requests: Requests
    totals: Totals
    slowest: list[Request]
    unserved: list[Request]
    clients: dict[str, Totals]
    client_count: int
    colours: dict[str, str]
    remark: str


class RequestsTab(View):
    """The tab that shows single requests and their clients."""

    key, title = "requests", "Requests"
    flags, no_clients, most_points = RECORD_FLAGS, insights.NO_CLIENTS, MOST_POINTS

    def group(self, last: Plots | None, actions: Actions | None = None) -> Plots:
        if not self.summary.requests:
            return super().group(last, actions)
        if not isinstance(last, PointGroup) or last.zone != self.scope.zone:
            last = PointGroup(self.scope, actions)
        last.offer(self.summary.requests, self.summary.colours)
        return last

    @cached_property
    def summary(self) -> ChosenRequests:
        return self.cached("requests", self._summarise, _FRESH_S)

    @property
    def has_records(self) -> bool:
        """Whether any requests are known. Live data is searched only lately, as it may go back weeks."""
        scope = self.scope
        lately = partial(
            scope.history.requests,
            min(scope.start, scope.end - 86_400) if scope.history.origin.live else -inf,
        )
        return bool(self.summary.requests) or bool(self.cached("records", lately))

    @property
    def client_shares(self) -> dict[str, float]:
        counts = {name: totals.requests for name, totals in self.summary.clients.items()}
        rest = (
            0 if self.scope.selection.client else max(0, self.summary.totals.requests - sum(counts.values()))
        )
        return dict(zip(counts, rounded_shares([*counts.values(), rest]), strict=False))

    @property
    def named_in(self) -> dict[str, tuple[Finding, str]]:
        """For each client, the last finding of the window that names it, and what that says."""
        named = ((found, client_sentence(found.evidence)) for found in self.scope.past_findings)
        return {found.evidence["client"]: (found, said) for found, said in named if said}

    @cached_property
    def matches(self) -> list[Request]:
        """The search covers all that is kept, since whoever has an id seldom knows its time."""

        def search() -> list[Request]:
            found = insights.with_id(self.scope.history.requests(), self.scope.selection.request)
            return found.where(slice(-_MOST_ROWS, None)).rows()

        return self.cached("matches", search, _FRESH_S)

    @property
    def explanation(self) -> Explanation:
        request = self.matches[-1]
        return self.cached(
            ("why", request.id, request.outcome), lambda: insights.explain(self.scope.history, request)
        )

    def _summarise(self) -> ChosenRequests:
        selection, requests = self.scope.selection, self.scope.requests
        rows = _MOST_ROWS if selection.all_rows and self.session.medium != "snapshot" else _USUAL_ROWS
        if band := selection.band:
            requests = requests.where(
                (requests[band.field] >= band.low) & (requests[band.field] <= band.high)
            )
        clients, count = insights.by_client(requests, rows)
        if selection.client:
            requests = requests.where(requests["client"] == selection.client)
        return ChosenRequests(
            requests,
            Totals.of(requests),
            insights.slowest(requests, rows),
            insights.unserved(requests).where(slice(rows)).rows(),
            clients,
            count,
            self._colours(clients),
            insights.sample_remark(requests),
        )

    def _colours(self, clients: dict[str, Totals]) -> dict[str, str]:
        """A client keeps its colour for as long as it is among the largest."""
        largest = [name for name in clients if name][: len(CLIENT_COLOURS)]
        colours = {name: colour for name, colour in self.session.client_colours.items() if name in largest}
        free = (colour for colour in CLIENT_COLOURS if colour not in colours.values())
        self.session.client_colours = {name: colours.get(name) or next(free) for name in largest}
        return self.session.client_colours or {"": COLOURS[0]}
