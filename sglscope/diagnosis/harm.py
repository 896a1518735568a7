"""The ways in which a server's users can suffer, and the objectives that say when they do."""

import re
from typing import Any, Literal, NamedTuple, Self, get_args

from sglscope.common.errors import InputError
from sglscope.common.words import counted, duration, parse_duration

Kind = Literal["errors", "refused", "stuck", "gave-up", "waiting", "late-start", "slow-tokens", "late-end"]
KINDS: tuple[Kind, ...] = get_args(Kind)  # The worst comes first.
FAILURES: tuple[Kind, ...] = ("errors", "refused", "gave-up")

# The evidence that describes a harm, and not its cause.
HARM_FACTS = frozenset(
    {"harm", "harm_size", "latency_s", "usual_s", "objective_s", "percentile", "estimated", "every_s"}
    | {"queued", "most_queued", "stuck_requests", "failed", "requests", "failed_share", "span_s", "status"}
    | {"users_target", "over_limit", "no_worker"}
)

_LATENCY_OBJECTIVE = re.compile(r"(ttft|itl|e2e)_p(\d{1,2}(?:\.\d{1,3})?)")
_PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d{1,6})?|\.\d{1,6})\s*(%?)")


class Harm(NamedTuple):
    """What users get that they should not. `size` tells a worse moment of one kind from a milder one."""

    kind: Kind
    since: float
    critical: bool
    size: float
    facts: dict[str, Any]

    @property
    def evidence(self) -> dict[str, Any]:
        return {"harm": self.kind, **self.facts}


class Objective(NamedTuple):
    """At most `share` of the requests may fail, or have a latency over `limit_s`."""

    subject: str  # One of ttft, itl, e2e and errors.
    share: float
    limit_s: float = 0

    @classmethod
    def parse(cls, name: str, value: str | float) -> Self:
        name, text = name.strip().lower(), str(value).strip()
        if name == "errors":
            number = _PERCENTAGE.fullmatch(text)
            if number and (share := float(number[1]) / (100 if number[2] else 1)) < 1:
                return cls(name, share)
            raise InputError(f"errors: {text[:40]!r} is not a share below 100%. Write one such as 1%.")
        if (latency := _LATENCY_OBJECTIVE.fullmatch(name)) and float(latency[2]):
            return cls(latency[1], round(1 - float(latency[2]) / 100, 6), parse_duration(text))
        raise InputError(
            f"{name[:40]!r} is not an objective. Write one such as ttft_p90=2s, itl_p99=200ms, e2e_p50=30s "
            "or errors=1%."
        )


def impact(target: str, facts: dict[str, Any]) -> str | None:
    """What users got, in words, from the evidence of a finding."""
    target = facts.get("users_target", target)
    match facts.get("harm"):
        case "errors" | "refused" | "gave-up":
            return _failures(target, facts)
        case "stuck":
            return f"{counted(facts['stuck_requests'], 'request')} to {target} got stuck, with no answer."
        case "waiting":
            how = ", by estimate" if facts["estimated"] else ""
            wait = f"wait about {duration(facts['latency_s'])} for a first token{how}{_expected(facts)}"
            if facts.get("every_s"):
                longest = f"up to {duration(facts['latency_s'])} for a first token{how}{_expected(facts)}"
                return f"About every {duration(facts['every_s'])}, users of {target} wait {longest}."
            if (most := facts.get("most_queued", 0)) > 2 * facts["queued"]:
                return f"Users of {target} {wait}. The queue reached {counted(most, 'request')}."
            return f"Users of {target} {wait}. {counted(facts['queued'], 'is', 'are')} waiting."
        case "late-start":
            return f"Users of {target} wait {_latency(facts)} for a first token{_expected(facts)}."
        case "slow-tokens":
            return f"Users of {target} wait {_latency(facts)} for each token{_expected(facts)}."
        case "late-end":
            return f"Users of {target} wait {_latency(facts)} for a whole answer{_expected(facts)}."
    return None


def _failures(target: str, facts: dict[str, Any]) -> str:
    fate = {"errors": "failed", "refused": "were refused or cut off", "gave-up": "were given up"}[
        facts["harm"]
    ]
    status = f", with HTTP {facts['status']:.0f}" if facts["status"] else ""
    share = f"{facts['failed']:,.0f} of {counted(facts['requests'], 'request')} ({facts['failed_share']:.0%})"
    return f"{share} to {target} {fate} in the last {duration(facts['span_s'])}{status}."


def _latency(facts: dict[str, Any]) -> str:
    percentile = facts.get("percentile")
    return duration(facts["latency_s"]) + (f" (p{percentile:g})" if percentile else "")


def _expected(facts: dict[str, Any]) -> str:
    if facts.get("objective_s"):
        return f", against an objective of {duration(facts['objective_s'])}"
    return f", usually {duration(facts['usual_s'])}" if facts.get("usual_s") else ""
