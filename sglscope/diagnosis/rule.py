"""What a rule is, and what rules share: their verdicts, some thresholds, and how they name flags."""

import re
from inspect import cleandoc
from math import inf, isfinite
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from sglscope.common.words import counted, listed, number, sentence, subject
from sglscope.diagnosis.clients import client_sentence
from sglscope.diagnosis.hardware import SETTLED_S, hardware_evidence, hardware_sentence
from sglscope.diagnosis.harm import Harm, Kind, impact
from sglscope.diagnosis.observation import Needs, Observation, Sustained
from sglscope.diagnosis.replicas import replicas_sentence
from sglscope.diagnosis.restarts import RESTART_FACTS, restart_evidence, restart_sentence
from sglscope.diagnosis.signals import Signal
from sglscope.measurement.limits import LimitClassifier
from sglscope.measurement.loads import Bools, Condition, RankLoads
from sglscope.model.records import LOG_SOURCE, METRICS_SOURCE, Category, Finding, ServiceState, Severity
from sglscope.storage.history import SILENT_S, STARTING_S

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Hold = Annotated[float, Meta(ge=0, le=86_400)]
Share = Annotated[float, Meta(gt=0, le=1)]
Factor = Annotated[float, Meta(gt=1, le=1000)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]

_USUAL = LimitClassifier()
NEEDS_USAGE = Needs("token usage from /v1/loads (SGLang 0.5.8)")


class Firing:
    """A rule's verdict that something is wrong. The evidence is named numbers and other plain data."""

    def __init__(
        self, severity: Severity, dp_ranks: tuple[int, ...] = (), since: float = inf, **evidence: Any
    ) -> None:
        """With no ranks it is about the whole server, and with no `since` it begins now."""
        self.severity: Severity = severity
        self.dp_ranks, self.since = dp_ranks, since
        self.evidence = {name: plain(value) for name, value in evidence.items()}


Verdict = Firing | Needs | None  # None means that all is clear.


class SharedThresholds(Struct, frozen=True, forbid_unknown_fields=True):
    """The thresholds that belong to no single rule."""

    clear_s: Hold = 10
    recovered_s: Hold = 3
    steady_share: Share = _USUAL.steady_share
    silent_s: Seconds = SILENT_S
    starting_s: Hold = STARTING_S
    return_s: Hold = 600
    harm_s: Seconds = 10
    slow_factor: Factor = 5
    least_wait_s: Seconds = 0.5
    first_look_wait_s: Seconds = 2
    critical_wait_s: Seconds = 10
    slow_step_factor: Factor = 3
    least_slowdown: Factor = 1.7
    least_step_s: Seconds = 0.01
    least_token_s: Seconds = 0.05
    failing_share: Share = 0.05
    abandoned_share: Share = 0.25


class Rule(SharedThresholds, frozen=True):
    """The base of all rules. A rule's fields are its thresholds, and its docstring is its runbook entry."""

    id: ClassVar[str]
    category: ClassVar[Category] = "risk"  # An outage or a harm decides the state of its server.
    needs: ClassVar[Literal["nothing", "a reply", "a live rank"]] = "a live rank"
    window: ClassVar[str | None] = None  # The threshold that says how long it must watch to say "clear".
    hides: ClassVar[bool] = False  # Whether it explains its ranks, so that later rules pass them by.
    recovers: ClassVar[bool] = False  # Whether it ends after the shorter hold, `recovered_s`.
    explains: ClassVar[tuple[Kind, ...]] = ()  # The harms of which it can be the cause.
    needs_harm: ClassVar[bool] = False  # Whether it is only info while users are known to be fine.
    state: ClassVar[ServiceState | None] = None  # The state of a server that it finds stopped on purpose.
    rests_on: ClassVar[Signal | None] = None  # Without it, /metrics alone cannot show that all is clear.
    shows_in_logs: ClassVar[bool] = True
    only_in_logs: ClassVar[bool] = False  # Without a log it stays quiet, and is not listed as unable to tell.
    follows_load: ClassVar[bool] = False  # Whether one client's traffic can be behind it.
    suspects_hardware: ClassVar[bool] = False  # Whether it shows what moved on the server's machine.

    def detect(self, server: Observation) -> Verdict:
        raise NotImplementedError

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        """The message and the remedy, from a finding and its evidence alone; by default, the docstring."""
        first, *rest = re.split(r"\n\s*\n", cleandoc(type(self).__doc__ or f"The rule {self.id} fires."))
        what, remedy = " ".join(first.split()), " ".join(rest)
        numbers = ", ".join(
            f"{name} {number(value) if isinstance(value, float) else value}" for name, value in facts.items()
        )
        ranks = f" rank {listed(map(str, found.dp_ranks), 'and')}" if found.dp_ranks else ""
        return f"{found.target}{ranks}: {what}{numbers and f' ({numbers})'}", " ".join(remedy.split())

    def category_of(self, facts: dict[str, Any]) -> Category:
        """For a rule whose findings are not all of one category."""
        return self.category

    def in_words(self, found: Finding) -> Finding:
        message, remedy = self.describe(found, found.evidence)
        for sentence_on in (replicas_sentence, client_sentence, restart_sentence, hardware_sentence):
            message += sentence_on(found.evidence)
        harm, category = impact(found.target, found.evidence), self.category_of(found.evidence)
        return replace(found, message=message, remedy=remedy, impact=harm, category=category)

    def with_thresholds(self, thresholds: SharedThresholds) -> Self:
        names = self.__struct_fields__
        return type(self)(**{name: getattr(thresholds, name, getattr(self, name)) for name in names})

    def judge(self, server: Observation) -> Verdict:
        """`detect`, if the server offers what the rule needs."""
        if self.only_in_logs and not server.run:
            return None
        if not self.shows_in_logs and server.info.source == LOG_SOURCE:
            return Needs("polls of the running server")
        if self.needs != "nothing" and not server.answers:
            return Needs("a reply from the server")
        if self.needs == "a live rank" and not server.is_live:
            return Needs("a rank with fresh figures")
        verdict = self.detect(server)
        signal = self.rests_on if server.info.source == METRICS_SOURCE else None
        if signal and not isinstance(verdict, Firing) and not signal.is_there(server):
            return signal.needs
        if verdict is None and self.window and server.watched_s < getattr(self, self.window):
            return Needs.samples(getattr(self, self.window))
        if isinstance(verdict, Firing) and (self.category == "harm" or self.suspects_hardware):
            verdict.evidence |= self._circumstances(server, verdict)
        return verdict

    def _circumstances(self, server: Observation, firing: Firing) -> dict[str, Any]:
        """What else happened at a finding's onset. Once that is settled, the open finding has it."""
        earlier = server.open_finding(self.id)
        since = earlier.since if earlier else min(firing.since, server.now)
        known = earlier.evidence if earlier else {}
        facts = {name: known[name] for name in (*RESTART_FACTS, "hardware") if name in known}
        if not earlier and self.category == "harm":
            restart = restart_evidence(server, since)
            # A new image can be slower under the same flags, but it does not explain a queue or an error.
            facts |= restart if restart.get("restart_changes") or self.suspects_hardware else {}
        if self.suspects_hardware and (not earlier or server.now - since < SETTLED_S):
            facts |= hardware_evidence(server, since, is_working=self.category == "harm")
        return facts


class QueueRule(Rule, frozen=True):
    """A rule on why requests queue. It hides those after it, so it has to say when requests are refused."""

    category = "harm"
    hides, needs_harm, follows_load = True, True, True
    explains = ("waiting", "late-start", "late-end", "gave-up", "refused")
    long_queue_reqs: Count = 3
    queue_full_share: Share = 0.95
    slots_full_share: Share = _USUAL.slots_full_share
    kv_full_usage: Share = _USUAL.kv_full_usage
    kv_free_reqs: Amount = _USUAL.kv_free_reqs
    kv_exhausted_share: Share = _USUAL.kv_exhausted_share

    @property
    def classifier(self) -> LimitClassifier:
        return LimitClassifier._make(getattr(self, name) for name in LimitClassifier._fields)

    def lasting(
        self,
        server: Observation,
        condition: Condition,
        seconds: float,
        share: float = 1,
        from_start: bool = True,
    ) -> Sustained | Needs | None:
        """Leaves out the ranks that took no step, since an earlier rule reports those."""
        if server.may_be_imbalance:
            return None
        ranks = server.lasting(condition, seconds, share, from_start)
        return ranks.only(~server.no_step_since(server.latest)) if isinstance(ranks, Sustained) else ranks

    def has_long_queue(self, then: RankLoads) -> Bools:
        return then.queue >= self.long_queue_reqs

    def has_full_queue(self, server: Observation, then: RankLoads, share: float | None = None) -> Bools:
        """SGLang applies --max-queued-requests to the main queue alone, and not at all under PD."""
        limit = server.info.settings.get("max_queued_requests")
        limit = limit if isinstance(limit, int) and limit > 0 and not server.info.role else np.inf
        return np.fmin(then.main_queue, then.queue) >= (share or self.queue_full_share) * limit

    def firing(
        self, server: Observation, ranks: Sustained, *flags: str, critical: bool = False, **evidence: Any
    ) -> Firing:
        refusing = bool(self.has_full_queue(server, server.latest)[ranks.columns].any())
        if server.worst_harm(("refused",)):  # A poll often finds the queue just short of its limit.
            refusing = bool(self.has_full_queue(server, ranks.window, 0.5)[ranks.window.first :].any())
        evidence |= {"waiting": ranks.total(server.latest.queue), "refusing": refusing}
        evidence["flags"] = server.flags("max_queued_requests", *flags)
        # Where the server's counters tell how many are refused, that share decides the severity.
        critical |= refusing and server.scrapes is None
        return Firing("critical" if critical else "warning", ranks.ranks, ranks.since, **evidence)

    def queueing(self, found: Finding, why: str, harm: str | None = None) -> str:
        waiting = counted(found.evidence["waiting"], "request")
        words = f"{subject(found.target, found.dp_ranks, 'has', 'have')} {waiting} waiting {why}"
        refusal = f"new requests are being refused at {flag(found, 'max_queued_requests')}"
        harms = [harm, refusal if found.evidence["refusing"] else None]
        return f"{words} {sentence(listed(harms, 'and'))}" if any(harms) else words


def flag(found: Finding, name: str, to: str = "") -> str | None:
    """Such as "--kv-cache-dtype (now auto)", or None if it is not among the finding's `flags`."""
    if name not in found.evidence["flags"]:
        return None
    spelled, value = f"--{name.replace('_', '-')} {to}".rstrip(), found.evidence["flags"][name]
    if value is None or isinstance(value, bool):
        value = {None: "unset", True: "on", False: "off"}[value]
    return spelled if value == "" else f"{spelled} (now {value})"


def advise(found: Finding, verb: str, name: str, to: str = "") -> str | None:
    """Such as "raise --mem-fraction-static (now 0.8)", if the server has the flag."""
    named = flag(found, name, to)
    return named and f"{verb} {named}"


def advise_larger_pool(found: Finding) -> str | None:
    """Past a fraction of about 0.92, the activations no longer fit and the server runs out of memory."""
    fraction = found.evidence["flags"].get("mem_fraction_static")
    if isinstance(fraction, float) and fraction >= 0.92:
        return None
    return advise(found, "raise", "max_total_tokens") or advise(found, "raise", "mem_fraction_static")


def advise_smaller_chunks(found: Finding) -> str | None:
    """A size of -1 turns chunks off, so there is nothing to lower."""
    size = found.evidence["flags"].get("chunked_prefill_size")
    return advise(found, "set" if isinstance(size, int) and size < 1 else "lower", "chunked_prefill_size")


def advise_hierarchical_cache(found: Finding) -> str | None:
    if found.evidence["flags"].get("enable_hierarchical_cache"):
        return "enlarge the hierarchical cache"
    return advise(found, "use", "enable_hierarchical_cache")


def advise_restart(found: Finding) -> str:
    doubt = ", unless it was paused on purpose: a pause looks like a hang"
    remedy = f"Drain and restart the server{doubt if found.evidence.get('may_be_paused', True) else ''}."
    watchdog = flag(found, "soft_watchdog_timeout")
    stacks = f" With {watchdog} and py-spy on its PATH, SGLang logs where a scheduler is stuck."
    return remedy + stacks if watchdog else remedy


def plain(value: Any) -> Any:
    """Evidence is stored as JSON, which has neither NumPy's numbers nor NaN."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float):
        return round(float(value), 4) if isfinite(value) else None
    return value


def plain_evidence(harm: Harm) -> dict[str, Any]:
    return {name: plain(value) for name, value in {**harm.evidence, "harm_size": harm.size}.items()}


def suggestion(found: Finding) -> str:
    """The sentence that gives a value for the first flag of a remedy, if the rule has worked one out."""
    return f" Try {found.evidence['try_value']:.0f}." if found.evidence.get("try_value") else ""
