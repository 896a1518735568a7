"""Gives the rules all that is known of a deployment, and weighs a server's trouble by what users feel."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import inf
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from sglscope.diagnosis.harm import FAILURES, Harm
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds, plain_evidence
from sglscope.measurement.loads import PD_STAGES
from sglscope.model.catalog import ROUTER
from sglscope.model.deployments import Deployment
from sglscope.model.messages import code_of
from sglscope.model.records import LOG_SOURCE, METRICS_SOURCE, Category, Finding, Routed, Routing, TargetInfo
from sglscope.model.runs import START_STAGES
from sglscope.model.targets import same_place
from sglscope.storage.history import History

_DOWN_STATES = ("unreachable", "timeout")
_LOST_AFTER_POLLS = 2
_NEXT_SCRAPE_S, _SUSPECT_S = 11, 20
_FOUND_LATER_S = 10  # A server that is first seen this long after another has joined while we watched.


class Side(NamedTuple):
    """The replicas of one role. Without PD, a deployment has one side, whose role is empty."""

    role: str
    servers: list[Observation]
    serving: frozenset[str]  # Those of `servers` that can take requests and are given some.
    unwatched: int  # The workers that take requests, as far as the router knows, and that are not polled.
    total: int
    is_known: bool  # A log may tell of a router, or of one side, without telling of these replicas.
    is_listed: bool  # It is false if the router is known to have no worker of this role.

    @property
    def left(self) -> int:
        return len(self.serving) + self.unwatched

    @property
    def has_stopped(self) -> bool:
        """Whether none of its replicas works, whatever the router makes of them."""
        if not self.is_listed:
            return True
        return (
            self.is_known
            and not self.unwatched
            and not any(each.is_working and _is_up(each) for each in self.servers)
        )


class DeploymentObservation(Observation):
    """One deployment at one time. Its harms are those that its routers count."""

    def __init__(
        self, history: History, deployment: Deployment, now: float, servers: Sequence[Observation]
    ) -> None:
        super().__init__(history, deployment.info or TargetInfo(deployment.name, ""), now)
        self.members, self.servers = deployment, servers
        self.routers = [
            Observation(history, each, now) for each in deployment.routers if each.state != "departed"
        ]
        self.has_troubled_sibling = False  # Whether its router also serves a model that is in trouble.
        self.failures: list[Harm] = []  # Unlike `harms`, this keeps those that a finding has explained.
        self.failing_since = inf

    @cached_property
    def routings(self) -> list[Routing]:
        answering = (each for each in self.routers if not each.info.failed_polls)
        return [row for each in answering for row in self.history.table(Routing, each.name)]

    @property
    def lists_workers(self) -> bool:
        return bool(self.routings) and self.routers[0].info.source != LOG_SOURCE

    @cached_property
    def routed(self) -> dict[str, Routed]:
        """The state of each worker, by its URL. One router that sends it requests is enough."""
        states: dict[str, Routed] = {}
        for url, state in (pair for row in self.routings for pair in row.workers.items()):
            if states.get(same_place(url)) != "routed":
                states[same_place(url)] = state
        return states

    @cached_property
    def sides(self) -> list[Side]:
        pools = Counter[str]()
        for row in () if self.members.shares_routers else self.routings:
            pools.update({role: max(0, size - pools[role]) for role, size in row.pools.items()})
        roles = {*pools, *(info.role or "" for info in self.members.servers)}
        # A server has no role before its first reply.
        roles = roles - {""} or {""}
        if self.lists_workers and not self.members.shares_routers:
            # Whatever a router does not list, it does not have.
            roles = roles if roles == {""} else {"prefill", "decode"}
            pools.update(dict.fromkeys(roles, 0))
        return [self._side(role, pools) for role in sorted(roles, reverse=True)]

    def side_of(self, server: Observation) -> Side | None:
        return next((side for side in self.sides if side.role == (server.info.role or "")), None)

    def routing_of(self, server: Observation) -> Routed | Literal["left"]:
        """Prometheus goes on scraping a worker that its router has dropped."""
        is_dropped = server.info.source == METRICS_SOURCE and self._knows_addresses
        return self.routed.get(same_place(server.info.url), "left" if is_dropped else "routed")

    @cached_property
    def _knows_addresses(self) -> bool:
        return any(same_place(each.info.url) in self.routed for each in self.servers)

    def router_figure(self, metric: str) -> float:
        samples = (self.history.latest(each.name, ROUTER, self.now) for each in self.routers)
        return float(np.fmax.reduce([np.nan, *(each[metric].item() for each in samples if each)]))

    def away_since(self, server: Observation) -> float | None:
        """When a server began to start or to drain on purpose. None if it did not, or no other serves."""
        info, run = server.info, server.run
        side = self.side_of(server) or min(self.sides, key=lambda side: side.left)
        if not side.serving - {server.name} and not side.unwatched:
            return None
        if self.routing_of(server) in ("draining", "left"):
            return info.last_reply
        if info.state not in _DOWN_STATES or code_of(info.detail) == "no-reply" or (run and run.failure):
            return None
        if run and (run.is_stopped or run.stage in START_STAGES):
            return info.last_reply or server.now - server.watched_s
        # A router lists a worker only once it has answered.
        is_new = info.last_reply is None and same_place(info.url) not in self.routed
        return server.now - server.watched_s if is_new and self._has_joined(server) else None

    def is_cut_off(self, server: Observation) -> bool:
        """Whether its routers or all of the other side have stopped, so that it shows only symptoms."""
        if self.routers and all(each.info.state in _DOWN_STATES for each in self.routers):
            return True
        others = (side for side in self.sides if server.info.role not in (None, side.role))
        return self.has_lost_side and any(side.has_stopped for side in others)

    @cached_property
    def has_lost_side(self) -> bool:
        return any(side.has_stopped for side in self.sides)

    @property
    def has_traffic(self) -> bool:
        return any(each.total_since("new_requests", self.now - 60) for each in self.routers)

    def may_soon_be_explained(self, harm: Harm) -> bool:
        """Whether a rule on one of its servers is likely to fire shortly. Those are scraped less often."""
        is_suspect = any(each.harms or (not each.is_working and not each.has_outage) for each in self.servers)
        patience_s = _SUSPECT_S if is_suspect else _NEXT_SCRAPE_S if self.servers else 0
        return self.has_troubled_sibling or self.now - self.failing_since < patience_s

    def weigh(
        self, server: Observation, found: Finding, category: Category, limits: SharedThresholds
    ) -> Finding:
        """A server's finding, with the severity that the users of the whole deployment give it."""
        found = replace(found, deployment=self.name, side=server.info.role or "")
        if category not in ("outage", "harm") or not found.is_serious:
            return found
        side, facts = self.side_of(server), dict[str, Any]()
        is_lost = category == "outage" and len(found.dp_ranks) in (0, len(server.states))
        left = len(side.serving - {server.name}) + side.unwatched if side else self.left
        if is_lost:
            facts = {"deployment_target": self.name, "role": server.info.role, "replicas_left": left}
            facts |= {"replicas": side.total if side else len(self.servers), **self._held_up(server)}
        if harm := next(self._harms_of(found, category), None):
            facts |= {"users_target": self.name, **plain_evidence(harm)}
        is_critical = (
            (is_lost and not left)
            or bool(harm and harm.critical)
            or (found.severity == "critical" and self._hurt_share(server, is_lost) >= limits.abandoned_share)
        )
        found = replace(
            found, severity="critical" if is_critical else "warning", evidence=found.evidence | facts
        )
        # A process that has gone without a crash in its log may just be restarting.
        if is_lost and not (is_critical or harm or _hangs(server) or "failure" in found.evidence):
            return self._held(found, limits)
        return found

    def weigh_own(self, found: Finding, limits: SharedThresholds) -> Finding:
        """A router keeps a restarted replica out for a while, and that too is a loss that ends by itself."""
        found = replace(found, deployment=self.name)
        is_unfelt = (found.category, found.severity) == ("outage", "warning") and not self.failures
        return self._held(found, limits) if is_unfelt else found

    def _held(self, found: Finding, limits: SharedThresholds) -> Finding:
        known = (each.since for each in self.history.table(Finding, found.target) if each.rule == found.rule)
        since = min(found.since, self.now, *known)
        return replace(found, held_until=round(since + min(limits.return_s, limits.starting_s)))

    def take_in(self, findings: Sequence[Finding], deployments: Iterable["DeploymentObservation"]) -> None:
        """Leave to its own rules only the harms that the findings on its servers do not explain."""
        explained = (
            self._harms_of(found, found.category) for found in findings if "users_target" in found.evidence
        )
        kinds = {harm.kind for harms in explained for harm in harms}
        self.harms = [harm for harm in self.harms if harm.kind not in kinds]
        self.has_troubled_sibling = self.members.shares_routers and any(
            other is not self and other.members.routers == self.members.routers and other.is_troubled
            for other in deployments
        )

    @property
    def is_troubled(self) -> bool:
        return not self.left or any(each.has_outage or each.is_badly_harmed for each in self.servers)

    @cached_property
    def left(self) -> int:
        """How many replicas serve on the side that has the fewest."""
        return min((side.left for side in self.sides if side.is_known), default=0)

    def _side(self, role: str, pools: Counter[str]) -> Side:
        servers = [each for each in self.servers if (each.info.role or "") == role]
        serving = [each.name for each in servers if _is_up(each) and self.routing_of(each) == "routed"]
        is_listed = role not in pools or pools[role] > 0
        watched = {same_place(each.info.url) for each in self.servers}
        others = sum(state == "routed" for url, state in self.routed.items() if url not in watched)
        total = max(len(servers), pools[role])
        is_known = role in pools or any((info.role or "") == role for info in self.members.servers)
        unwatched = min(others if self.lists_workers else total, total - len(servers))
        return Side(role, servers, frozenset(serving * is_listed), unwatched, total, is_known, is_listed)

    def _has_joined(self, server: Observation) -> bool:
        longest_s = max(each.watched_s for each in self.servers)
        return -inf < server.watched_s < longest_s - _FOUND_LATER_S

    def _harms_of(self, found: Finding, category: Category) -> Iterator[Harm]:
        """The failures at the router that a server's finding can be the cause of, the worst first."""
        kind = found.evidence.get("harm")
        for harm in self.failures:
            if harm.facts.get("over_limit") or harm.facts.get("no_worker"):
                is_cause = category == "outage" and self.has_lost_side
            else:
                is_cause = category == "outage" or kind in FAILURES or (harm.kind == "gave-up" and bool(kind))
            if is_cause:
                yield harm

    def _hurt_share(self, server: Observation, is_lost: bool) -> float:
        """The share of a side's replicas, or else of its requests, that are where users are badly hurt."""
        side = self.side_of(server)
        if side is None or (is_lost and not _hangs(server)):
            return 0
        hurt = {each.name: each for each in (server, *filter(_hurts, side.servers))}.values()
        hurt_count = sum(self.routing_of(each) == "routed" for each in hurt)
        held = sum(each.held for each in side.servers)
        replicas = max(1, len(side.serving | {each.name for each in hurt}) + side.unwatched)
        return max(hurt_count / replicas, sum(each.held for each in hurt) / held if held else 0)

    def _held_up(self, server: Observation) -> dict[str, Any]:
        """The stage of the other side in which the most requests wait for this one."""
        depths = Counter(dict(self._stage_depths(server.info.role)))
        return (
            dict(zip(("held_stage", "held_reqs"), depths.most_common(1)[0], strict=True)) if +depths else {}
        )

    def _stage_depths(self, role: str | None) -> Iterator[tuple[str, float]]:
        others = [each.latest.stages for each in self.servers if role and each.info.role not in (None, role)]
        for place, stage in enumerate(PD_STAGES if others else ()):
            yield stage, sum(float(np.nansum(stages[place])) for stages in others)


def _is_up(server: Observation) -> bool:
    """A server that only turns sglscope away may well be serving."""
    info = server.info
    if info.state == "starting" or (info.state in _DOWN_STATES and info.last_reply is None):
        return False
    if info.state in _DOWN_STATES and info.failed_polls >= _LOST_AFTER_POLLS:
        return False
    return not any(
        found.category == "outage" and len(found.dp_ranks) in (0, len(server.states))
        for found in server.history.table(Finding, server.name)
    )


def _hangs(server: Observation) -> bool:
    """A server that takes connections and does not work keeps the requests that a dead one would pass on."""
    return server.answers or code_of(server.info.detail) == "no-reply"


def _hurts(server: Observation) -> bool:
    return server.is_badly_harmed or (
        _hangs(server) and server.info.state != "starting" and not _is_up(server)
    )
