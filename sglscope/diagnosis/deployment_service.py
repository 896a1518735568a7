"""Judges what the users of a whole deployment get, by its routers' counts and by the state of its servers."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf, isnan

from sglscope.diagnosis import scrapes
from sglscope.diagnosis.baseline import Baseline
from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.harm import KINDS, Harm, Objective
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.diagnosis.scrapes import RECENT_S, Scrapes
from sglscope.measurement.recent import deployment_minute
from sglscope.model.messages import Text, code_of, message
from sglscope.model.records import HARMED_STATES, WORST_FIRST, Finding, Service, ServiceState


class DeploymentJudge:
    """Follows one deployment from second to second."""

    def __init__(self, limits: SharedThresholds, objectives: Sequence[Objective]) -> None:
        self._limits = limits
        self._goal = next((goal for goal in objectives if goal.subject == "errors"), None)
        self._usual = defaultdict[str, Baseline](Baseline)  # By router.
        self._ignored_before, self._failing_since = 0.0, inf
        self._harms: dict[str, tuple[float, list[Harm]]] = {}  # By router, with the time of their scrape.

    def observe(self, deployment: DeploymentObservation) -> None:
        """Tell the rules what fails at the routers."""
        self._harms = {each.name: self._failures(each) for each in deployment.routers if each.scraped}
        harms = [harm for _, of_router in self._harms.values() for harm in of_router]
        harms.sort(key=lambda harm: (not harm.critical, KINDS.index(harm.kind)))
        deployment.failures, deployment.harms = harms, list(harms)
        self._failing_since = min(self._failing_since, deployment.now) if harms else inf
        deployment.failing_since = self._failing_since

    def ignore_harm_before(self, now: float, may_recur: bool = False) -> None:
        self._ignored_before, self._harms = now, {}

    def service(
        self, deployment: DeploymentObservation, services: Sequence[Service], findings: Sequence[Finding]
    ) -> Service:
        """`services` are those of its servers, and `findings` are its own and theirs."""
        state, detail = _state(deployment, services, findings)
        figures = deployment_minute(deployment.history, deployment.members, services, deployment.now)
        if state == "idle" and figures.get("requests"):
            state = "ok"
        if sides := [side for side in deployment.sides if side.is_known]:
            figures |= {"serving": sum(side.left for side in sides), "replicas": sum(s.total for s in sides)}
        return Service.of(deployment.name, state, detail, figures)

    def _failures(self, router: Observation) -> tuple[float, list[Harm]]:
        assert router.scraped
        time, usual = router.scraped.time, self._usual[router.name]
        if (known := self._harms.get(router.name)) and known[0] == time:
            return known
        recent = Scrapes(router, time, self._ignored_before)
        harms = list(scrapes.failures(recent, usual, self._limits, self._goal))
        if (requests := recent.total("new_requests", RECENT_S)) > 0:
            usual.note(router.now, "failed_share", recent.total("new_failures", RECENT_S) / requests)
        usual.settle(router.now, bool(harms))
        return time, [_with_reason(harm, router) for harm in harms]


def _with_reason(harm: Harm, router: Observation) -> Harm:
    """Says which of the router's own reasons accounts for most of some refusals."""
    if harm.kind != "refused":
        return harm
    over_limit, without_worker = (
        router.total_since(name, harm.since) for name in ("new_over_limit", "new_without_worker")
    )
    half = harm.facts["failed"] / 2
    return harm._replace(
        facts=harm.facts | {"over_limit": over_limit > half, "no_worker": without_worker > half}
    )


def _state(
    deployment: DeploymentObservation, services: Sequence[Service], findings: Sequence[Finding]
) -> tuple[ServiceState, Text | None]:
    unfelt = [each for each in findings if each.is_unfelt]
    states = {each.harm_state for each in findings if each not in unfelt}
    states |= {"failing" if harm.critical else "degraded" for harm in deployment.harms}
    explained = {each.target for each in findings if each.harm_state}
    if any(row.state in HARMED_STATES.values() and row.target not in explained for row in services):
        states.add("degraded")
    if harmed := next((state for state in HARMED_STATES.values() if state in states), None):
        return harmed, None
    unseen = next((each for each in deployment.routers if not _is_counted(each)), None)
    if unseen and not unseen.info.failed_polls:
        detail = unseen.info.metrics_detail
        return "unknown", message("too-early") if code_of(detail) in (None, "not-scraped") else detail
    if unfelt and not deployment.routers:
        return "unknown", message("loss-unjudged")
    serving = {name for side in deployment.sides for name in side.serving}
    rows = [row for row in services if row.target in serving and row.target not in explained] or services
    # A replica that has only just come must not make the verdict on all the others unknown.
    rows = [row for row in rows if code_of(row.detail) != "too-early"] or rows
    if not (worst := min(rows, key=lambda row: WORST_FIRST.index(row.state), default=None)):
        return "idle", message("only-router")
    if worst.state != "unknown" and not deployment.routers:
        return worst.state, message("no-router").followed_by(worst.detail)
    return worst.state, worst.detail


def _is_counted(router: Observation) -> bool:
    return router.scraped is not None and not isnan(router.scraped["scrape_span_s"].item())
