"""Shows the requests and tokens by which SGLang's balancer picks a rank."""

from functools import cached_property

from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.views.view import View
from sglscope.diagnosis.ranks import rank_states
from sglscope.insights.balance import Balance, RankBudget, balance

_CHARTS = [
    Chart("Request budget", ("num_running_reqs", "num_waiting_reqs"), note="running + waiting, per rank"),
    Chart(
        "Token budget",
        ("num_total_tokens",),
        note="used + queued tokens, per rank",
        empty="No total tokens in this window. Older releases leave them out of /v1/loads.",
    ),
]


class DpBalance(View):
    """The tab that shows how evenly each server's ranks are loaded."""

    key, title = "balance", "Balance"

    def charts(self) -> list[Chart]:
        return _CHARTS

    @cached_property
    def servers(self) -> list[tuple[str, Balance]]:
        """The servers that have several ranks, with the most skewed first."""
        found = ((info.name, balance(self.scope.history, info, self.scope.at)) for info in self.scope.targets)
        several = [(name, each) for name, each in found if each and len(each.ranks) > 1]
        return sorted(
            several, key=lambda pair: -int(2 * max(pair[1].request_skew or 0, pair[1].token_skew or 0))
        )

    @property
    def has_several_ranks(self) -> bool:
        return any(len(self.scope.ranks_of(name)) > 1 for name in self.scope.names)

    def states(self, target: str) -> dict[int, str]:
        return rank_states(self.scope.history, target, self.scope.at)

    def budgets(self, found: Balance) -> list[RankBudget]:
        """The ranks to show. If not all fit, those that the balancer would pick and the busiest."""
        picks = (found.next_by_requests, found.next_by_tokens)
        telling = sorted(found.ranks, key=lambda rank: (rank.dp_rank not in picks, -rank.requests))
        return sorted(self.some(telling, 8), key=lambda rank: rank.dp_rank)
