"""Runs the rules, and records the onset and the end of each finding."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import replace

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.diagnosis.clients import DURING_S, client_evidence
from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.deployment_rule import DeploymentRule
from sglscope.diagnosis.deployment_service import DeploymentJudge
from sglscope.diagnosis.guard import PATIENCE_S, Guard, TooSlowError
from sglscope.diagnosis.harm import HARM_FACTS, KINDS, Objective
from sglscope.diagnosis.membership import Membership
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Firing, Rule, SharedThresholds, plain_evidence
from sglscope.diagnosis.service import ServiceJudge
from sglscope.diagnosis.waits import RECURS_WITHIN_S
from sglscope.model.catalog import LOADS
from sglscope.model.incidents import IncidentTracker
from sglscope.model.records import (
    HARMED_STATES,
    SEVERITIES,
    CannotTell,
    Ending,
    Event,
    Finding,
    Service,
    ServiceState,
    Severity,
)
from sglscope.storage.history import validity_s
from sglscope.storage.memory import Store

log = logging.getLogger(__name__)

STEADY_S = 10  # In a large fleet, the rules see a steady server only so often.
_CLIENT_EVERY_S, _CLIENT_SETTLED_S = 3, 20
_OTHER_SIDE = {"prefill": "decode", "decode": "prefill"}


@dataclass(slots=True)
class _OpenFinding:
    finding: Finding
    worst: Finding  # As it was at its worst moment, which is how it is remembered.
    eased_at: float | None = None  # Since when the rule has reported something milder.
    cleared_at: float | None = None  # Since when the rule has not fired at all.
    harmed_at: float = 0  # The last time after that at which its harm went on.
    was_clear: bool = False  # Whether the rule last said "clear", before any "cannot tell".
    client: dict[str, Any] = field(default_factory=dict)  # The evidence on whose traffic is behind it.
    client_due: float = 0


class _Review(NamedTuple):
    """What the rules last saw of a server, and the state that they gave it."""

    outline: object
    due: float
    state: ServiceState | None


class Evaluator:
    """Judges a store's servers and deployments. A rule that raises is reported, and the others go on."""

    def __init__(
        self,
        store: Store,
        rules: Iterable[Rule],
        thresholds: SharedThresholds | None = None,
        objectives: Sequence[Objective] = (),
        custom_rules: Sequence[Rule] = (),
        is_shard: bool = False,
    ) -> None:
        self._limits = thresholds or SharedThresholds()
        self._judges = defaultdict[str, ServiceJudge](lambda: ServiceJudge(self._limits, objectives))
        self._deployment_judges = defaultdict[str, DeploymentJudge](
            lambda: DeploymentJudge(self._limits, objectives)
        )
        self._store, self._rules = store, (*rules, *custom_rules)
        self._server_rules = [rule for rule in self._rules if not isinstance(rule, DeploymentRule)]
        self._deployment_rules = [rule for rule in self._rules if isinstance(rule, DeploymentRule)]
        self._membership = Membership(store, is_shard)
        self._guards = {rule.id: Guard(rule) for rule in custom_rules}
        self._open: dict[str, dict[str, _OpenFinding]] = {}  # By target, and then by rule.
        self._ended: dict[str, dict[str, Finding]] = defaultdict(dict)
        self._incidents = IncidentTracker()
        self._reviews: dict[str, _Review] = {}
        self._errors: dict[str, dict[str, Exception]] = defaultdict(dict)  # By rule, and then by target.

    def evaluate(self, now: float) -> None:
        infos = [info for info in self._store.targets() if info.state != "departed"]
        # A reply may have come in since the clock was read. Its state must not be judged without its samples.
        if (replied := max((info.last_reply or 0 for info in infos), default=0)) > now:
            now = round(replied, 6)
        servers = {
            info.name: Observation(self._store, info, now, self._judges[info.name].reports_every_s)
            for info in infos
        }
        deployments = self._observe_deployments(servers, now)
        # A router is taken for a server until it first answers, and its deployment then gets its name.
        for name in self._judges.keys() - servers.keys():
            self._forget(name, now)
        for name in self._deployment_judges.keys() - deployments.keys():
            self._forget(name, now)
        pools = _with_peers(servers.values())
        for server in servers.values():
            self._judges[server.name].observe(server)
        for deployment in deployments.values():
            self._deployment_judges[deployment.name].observe(deployment)
        services = {}
        for place, server in enumerate(servers.values()):
            last, outline = self._reviews.get(server.name), _outline(server)
            if not last or last.outline != outline or not last.due - STEADY_S <= now < last.due:
                state = self._review(server, self._server_rules)
                # Servers take turns, so that each evaluation costs about the same.
                is_steady = len(servers) > limits.LARGE_FLEET and self._is_steady(server)
                due = now + STEADY_S - (now + place) % STEADY_S if is_steady else now
                last = self._reviews[server.name] = _Review(outline, due, state)
            services[server.name] = self._judges[server.name].service(server, last.state)
            self._store.put_rows(Service, server.name, [services[server.name]])
        self._review_deployments(deployments.values(), services)
        # These refer to each other, which would keep their windows in memory until a garbage collection.
        for pool in pools:
            pool.clear()
        for server in servers.values():
            server.deployment = None
        self._report_errors()

    def _observe_deployments(
        self, servers: dict[str, Observation], now: float
    ) -> dict[str, DeploymentObservation]:
        deployments = {}
        for members in self._membership.update(now) if self._deployment_rules else ():
            own = [servers[name] for name in members.server_names if name in servers]
            deployments[members.name] = deployment = DeploymentObservation(self._store, members, now, own)
            for server in own:
                server.deployment = deployment
        return deployments

    def _review_deployments(
        self, deployments: Collection[DeploymentObservation], services: dict[str, Service]
    ) -> None:
        for deployment in deployments:
            findings = [
                each.finding for server in deployment.servers for each in self._open[server.name].values()
            ]
            deployment.take_in(findings, deployments)
            self._review(deployment, self._deployment_rules)
            findings += [each.finding for each in self._open[deployment.name].values()]
            own = [services[server.name] for server in deployment.servers]
            service = self._deployment_judges[deployment.name].service(deployment, own, findings)
            self._store.put_rows(Service, deployment.name, [service])

    def _forget(self, name: str, now: float) -> None:
        for rule in list(self._open.get(name, ())):
            self._store.add_event(Event.about(self._end(now, name, rule, "unseen"), now))
        for table in (Finding, CannotTell, Service):
            self._store.put_rows(table, name, [])
        kept: list[dict[str, Any]] = [
            self._judges,
            self._deployment_judges,
            self._open,
            self._ended,
            self._reviews,
        ]
        for by_name in (*kept, *self._errors.values()):
            by_name.pop(name, None)

    def _is_steady(self, server: Observation) -> bool:
        """Whether nothing is about to change: every harm is explained, and no finding is ending."""
        findings = self._open[server.name]
        return not (
            server.harms
            or any(each.cleared_at or each.eased_at for each in findings.values())
            or any(rule.state for rule in self._rules if rule.id in findings)
        )

    def _review(self, server: Observation, rules: Sequence[Rule]) -> ServiceState | None:
        """Run rules on a server or a deployment. Returns the state that its findings and harms give it."""
        findings = self._open.setdefault(server.name, {})
        is_cut_off = server.deployment is not None and server.deployment.is_cut_off(server)
        cannot_tell, is_down, stopped, states = [], False, None, set()
        ended: list[Finding] = []
        for rule in rules:
            verdict = None if is_cut_off and rule.category == "harm" else self._judge(rule, server)
            if isinstance(verdict, Needs):
                cannot_tell.append(CannotTell(server.name, rule.id, *verdict))
            if rule.id in findings:
                ended += filter(None, [self._follow(server, rule, verdict, is_down or stopped is not None)])
            elif isinstance(verdict, Finding):
                found = self._begin(server, rule, verdict)
                self._store.add_event(Event.about(found, server.now))
                ended = [replace(each, ending="replaced") if rule.explains else each for each in ended]
            if not (current := findings.get(rule.id)):
                if ended and (ended[-1].rule, ended[-1].ending) == (rule.id, "cleared"):
                    server.harms = [harm for harm in server.harms if harm.kind not in rule.explains]
                continue
            ranks = current.finding.dp_ranks
            states.add(current.finding.harm_state)
            if rule.explains:
                server.explain(rule.explains)
            if rule.hides:
                server.hide(ranks or server.sample.keys * server.answers)
                is_down |= not ranks and not server.answers
            if rule.state and len(ranks) in (0, len(server.states)):
                stopped = stopped or rule.state
                server.explain(KINDS)
                self._judges[server.name].ignore_harm_before(server.now)
        for found in ended:
            self._leave_behind(server, found)
            self._store.add_event(Event.about(found, server.now))
        states |= {"failing" if harm.critical else "degraded" for harm in server.harms}
        state = stopped or next((each for each in HARMED_STATES.values() if each in states), None)
        self._publish(server.name, cannot_tell)
        return state

    def _leave_behind(self, server: Observation, ended: Finding) -> None:
        """What a finding did to the rest of its deployment must not be reported once it has ended."""
        deployment = server if isinstance(server, DeploymentObservation) else server.deployment
        if deployment is None or ended.ending not in ("cleared", "restarted") or ended.until is None:
            return
        is_outage = (ended.category, ended.severity) == ("outage", "critical")
        if is_outage or "users_target" in ended.evidence or (server is deployment and ended.impact):
            self._deployment_judges[deployment.name].ignore_harm_before(ended.until)
            deployment.failures, deployment.harms = [], []
        for each in deployment.servers if is_outage else ():
            if server is deployment or each.info.role != server.info.role:
                self._judges[each.name].ignore_harm_before(ended.until)
                each.explain(KINDS)

    def _begin(self, server: Observation, rule: Rule, found: Finding) -> Finding:
        """The onset is part of a finding's identity. A long wait that soon returns is the same finding."""
        last = self._ended[server.name].get(rule.id)
        ended_at, worst = last.until or 0 if last else -inf, None
        is_of_long_wait = last and last.evidence.get("harm") == "waiting" and last.severity == "critical"
        if last and is_of_long_wait and rule.needs_harm and server.now - ended_at < RECURS_WITHIN_S:
            found, worst = replace(found, since=last.since), last
        elif not ended_at <= found.since <= server.now:
            found = replace(found, since=server.now)
        found = self._incidents.assign(found, server.now)
        worst = replace(worst, until=None, ending=None, incident=found.incident) if worst else found
        self._open[server.name][rule.id] = _OpenFinding(found, _at_worst(found, worst))
        if found.evidence.get("harm") == "waiting":
            self._judges[server.name].waits.blame(rule.id)
        return found

    def _judge(self, rule: Rule, server: Observation) -> Finding | Needs | None:
        found, caller = None, self._guards.get(rule.id, rule)
        self._errors[rule.id].pop(server.name, None)
        try:
            if not isinstance(verdict := caller.judge(server), Firing):
                return verdict
            words = f"The rule {rule.id} fires on {server.name}."
            found = Finding(server.name, rule.id, message=words, category=rule.category, **vars(verdict))
            if harm := server.worst_harm(rule.explains):
                severity: Severity = (
                    "critical" if harm.critical or found.severity == "critical" else "warning"
                )
                found = replace(found, severity=severity, evidence=found.evidence | plain_evidence(harm))
            elif rule.needs_harm and server.waits_are_known and not found.evidence.get("refusing"):
                found = replace(found, severity="info")
            if isinstance(server, DeploymentObservation):
                found = server.weigh_own(found, self._limits)
            elif server.deployment:
                found = server.deployment.weigh(server, found, rule.category_of(found.evidence), self._limits)
            current = self._open[server.name].get(rule.id)
            if rule.follows_load:
                found = replace(found, evidence=found.evidence | self._client(found, current, server.now))
            if current and _facts(current.finding) == _facts(found):
                return current.finding
            return caller.in_words(found)
        except Exception as error:
            self._errors[rule.id][server.name] = error
            return found or Needs("a fix, since it failed")  # A finding counts even without its words.

    def _client(self, found: Finding, current: _OpenFinding | None, now: float) -> dict[str, Any]:
        if current is None:
            return client_evidence(self._store, found.target, min(found.since, now), now)
        # It is too costly to find at every evaluation, and is settled soon after the onset.
        settled_at = current.finding.since + (_CLIENT_SETTLED_S if current.client else 2 * DURING_S)
        if current.client_due <= min(now, settled_at):
            current.client = (
                client_evidence(self._store, found.target, current.finding.since, now) or current.client
            )
            current.client_due = now + _CLIENT_EVERY_S
        return current.client

    def _follow(
        self, server: Observation, rule: Rule, verdict: Finding | Needs | None, is_down: bool
    ) -> Finding | None:
        """Updates an open finding, and returns it if it has ended. It eases or ends only after a hold."""
        current = self._open[server.name][rule.id]
        now, before = server.now, current.finding
        hold_s = rule.recovered_s if rule.recovers and verdict is None else rule.clear_s
        current.was_clear = current.was_clear if isinstance(verdict, Needs) else verdict is None
        ending: Ending = "cleared" if current.was_clear else "unseen"
        taken_over = (
            server.hides_any(before.dp_ranks)
            if rule.hides and before.dp_ranks
            else server.is_explained(before.evidence.get("harm"))
        )
        if rule.needs != "nothing" and (is_down or taken_over):
            hold_s, ending = 0, "replaced"
        elif (
            rule.needs_harm
            and not isinstance(verdict, Finding)
            and (harm := server.worst_harm(rule.explains))
        ):
            # While the harm goes on or keeps coming back, one incident must not pass from rule to rule.
            hold_s *= inf if harm.facts.get("every_s") else 3
            current.harmed_at = now
        # The finding must outlast one failed poll, at any interval.
        if isinstance(verdict, Needs) and ending != "replaced":
            hold_s = max(hold_s, validity_s(server.history, LOADS))
        if not isinstance(verdict, Finding):
            current.cleared_at = current.cleared_at or now
            return (
                self._end(now, server.name, rule.id, ending) if now - current.cleared_at >= hold_s else None
            )
        current.cleared_at = None
        finding = replace(verdict, since=before.since)
        if _says_less(finding, before):
            current.eased_at = current.eased_at or now
            if now - current.eased_at < hold_s:
                return None
        finding = self._incidents.update(finding, before, now)
        current.finding, current.eased_at = finding, None
        current.worst = _at_worst(finding, current.worst)
        if (finding.severity, finding.dp_ranks) != (before.severity, before.dp_ranks):
            self._store.add_event(Event.about(finding, now))
        return None

    def _end(self, now: float, target: str, rule: str, ending: Ending) -> Finding:
        current = self._open[target].pop(rule)
        self._incidents.end(current.finding, now)
        until = max(current.cleared_at or now, current.harmed_at, current.finding.since)
        if ending == "cleared" and (current.worst.impact or current.worst.category == "outage"):
            is_of_load = any(each.needs_harm for each in self._rules if each.id == rule)
            if judge := self._judges.get(target):
                judge.ignore_harm_before(until, may_recur=is_of_load)
        lately = self._store.events(
            max(until - 2 * validity_s(self._store, LOADS), current.finding.since + 1)
        )
        if ending == "cleared" and any((event.target, event.kind) == (target, "restart") for event in lately):
            ending = "restarted"
        self._ended[target][rule] = replace(current.worst, until=until, ending=ending)
        return self._ended[target][rule]

    def _publish(self, target: str, cannot_tell: list[CannotTell]) -> None:
        self._store.put_rows(Finding, target, [current.finding for current in self._open[target].values()])
        self._store.put_rows(CannotTell, target, cannot_tell)

    def _report_errors(self) -> None:
        for rule in self._rules:
            error = next(iter(self._errors[rule.id].values()), None)
            # The page gets only the error's type, since its text could quote a reply.
            problem = f"The rule {rule.id} fails with {type(error).__name__}; the others go on. See the log."
            if isinstance(error, TooSlowError):
                problem = (
                    f"The rule {rule.id} takes over {PATIENCE_S:g} s, and is left out; the others go on."
                )
            elif isinstance(error, InputError):
                problem = f"The rule {rule.id} fails; the others go on. {error}"
            if self._store.set_problem(f"rule {rule.id}", problem if error else None) and error:
                log.error("The rule %s failed", rule.id, exc_info=error)


def _with_peers(servers: Collection[Observation]) -> list[list[Observation]]:
    """Tell each server of the others with its model: of its own role, and of the other PD role."""
    pools = defaultdict[tuple[str | None, ...], list[Observation]](list)
    for server in servers:
        if server.info.model:
            place = server.deployment.name if server.deployment else None, server.info.model
            server.peers = pool = pools[*place, server.info.role]
            pool.append(server)
            server.pool_facts = pool[0].pool_facts
            server.partners = pools[*place, _OTHER_SIDE[server.info.role]] if server.info.role else ()
    return list(pools.values())


def _outline(server: Observation) -> object:
    """A change in any of these has the rules look at a server at once."""
    harms = [(harm.kind, harm.critical) for harm in server.harms]
    deployment = server.deployment and (server.deployment.name, not server.deployment.left)
    return server.info.state, server.info.failed_polls, server.states, harms, deployment


def _facts(finding: Finding) -> tuple[object, ...]:
    return finding.severity, finding.dp_ranks, finding.evidence, finding.deployment


def _at_worst(latest: Finding, earlier: Finding) -> Finding:
    """The gravest harm, with the cause as it was at the longest queue. Waits peak after their queue does."""
    gravest = max(latest, earlier, key=_gravity)
    other = earlier if gravest is latest else latest
    if not _queue(other) > _queue(gravest) > 0:
        return gravest
    cause = {name: value for name, value in other.evidence.items() if name not in HARM_FACTS}
    harm = {name: value for name, value in gravest.evidence.items() if name in HARM_FACTS}
    return replace(
        gravest, message=other.message, remedy=other.remedy, dp_ranks=other.dp_ranks, evidence=cause | harm
    )


def _queue(finding: Finding) -> float:
    waiting = finding.evidence.get("waiting")
    return waiting if isinstance(waiting, int | float) else 0


def _gravity(finding: Finding) -> tuple[float, ...]:
    """Of two moments that are equally grave, `max` keeps the later one."""
    kind = finding.evidence.get("harm")
    harm = (-KINDS.index(kind), finding.evidence["harm_size"] or 0) if kind else (-len(KINDS), 0)
    return -SEVERITIES.index(finding.severity), *harm


def _says_less(finding: Finding, before: Finding) -> bool:
    milder = SEVERITIES.index(finding.severity) - SEVERITIES.index(before.severity)
    if milder < 0 or not set(finding.dp_ranks) <= set(before.dp_ranks):
        return False
    return milder > 0 or finding.dp_ranks != before.dp_ranks
