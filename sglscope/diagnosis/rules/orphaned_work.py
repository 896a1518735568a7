"""Finds a server that generates tokens for clients that have gone."""

from typing import Any

from sglscope.common.words import counted, subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Firing, Rule, Seconds, Verdict
from sglscope.diagnosis.signals import OPEN_REQUESTS
from sglscope.model.records import Finding


class OrphanedWork(Rule, frozen=True):
    """**Warning.** For `orphaned_s` seconds requests have been running and making tokens, though none has
    arrived or ended and every scrape found no generation request open over HTTP. Needs SGLang 1.0 and
    `--enable-metrics`.

    Background requests of `/v1/responses` and sessions of `/v1/realtime` look the same, and need nothing.
    Otherwise call `/abort_request`, and check that your proxy closes its connection to SGLang when a client
    disconnects.
    """

    id = "orphaned-work"
    rests_on = OPEN_REQUESTS
    orphaned_s: Seconds = 20

    def detect(self, server: Observation) -> Verdict:
        if server.info.metrics_detail is not None:
            return server.needs_metrics
        if not server.scraped or server.scraped["in_flight_reqs"].item() != 0 or not server.held:
            return None
        if not isinstance(ranks := server.lasting(lambda then: then.running > 0, self.orphaned_s), Sustained):
            return None
        names = ("in_flight_reqs", "new_requests", "requests_per_s")
        in_flight, ended, finished = server.recent(names, self.orphaned_s).values[..., 0]
        if (
            len(in_flight) < 2
            or (in_flight != 0).any()
            or (ended + finished)[1:].any()
            or ranks.growth(ranks.window.prefilled) > 0
            or not ranks.growth(ranks.window.steps) > 0
        ):
            return None
        return Firing(
            "warning", ranks.ranks, server.now - self.orphaned_s, running=ranks.total(server.latest.running)
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        return (
            f"{subject(found.target, found.dp_ranks, 'runs', 'run')} {counted(facts['running'], 'request')} "
            "though no generation request is open over HTTP.",
            "If clients use background /v1/responses or /v1/realtime, these may be theirs. Otherwise their "
            "clients have gone: call /abort_request, and check that any proxy passes on a disconnect.",
        )
