"""Every rule, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Needs, Verdict, needs_samples
from sglscope.diagnosis.rules import admission, callers, liveness, reuse, stalls

_NEEDS_REPLY = Needs("a reply from the server")
_NEEDS_LIVE_RANK = Needs("a rank with fresh figures")


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    check: Callable[[Observation], Verdict]
    reads: Literal["anything", "reply", "live ranks"]
    window: str | None = None  # the threshold that says for how long it has to watch
    hides: bool = False  # its ranks are explained, and later rules on loads pass them by
    recovers: bool = False  # clear means that something is back, which needs little proof

    def judge(self, server: Observation) -> Verdict:
        if self.reads != "anything" and not server.answers:
            return _NEEDS_REPLY
        if self.reads == "live ranks" and not server.is_live:
            return _NEEDS_LIVE_RANK
        verdict = self.check(server)
        if verdict is None and self.window:
            seconds = getattr(server.thresholds, self.window)
            return needs_samples(seconds) if server.watched_s < seconds else None
        return verdict


RULES = (
    Rule("unreachable", liveness.unreachable, "anything", hides=True, recovers=True),
    Rule("rank-missing", liveness.rank_missing, "reply", hides=True, recovers=True),
    Rule("rank-silent", liveness.rank_silent, "reply", hides=True, recovers=True),
    Rule("pd-stuck", stalls.pd_stuck, "live ranks", hides=True),
    Rule("no-progress", stalls.no_progress, "live ranks", "no_progress_s", hides=True),
    Rule("imbalance", admission.imbalance, "live ranks", "imbalance_s", hides=True),
    Rule("kv-exhausted", admission.kv_exhausted, "live ranks", "kv_exhausted_s", hides=True),
    Rule("slots-full", admission.slots_full, "live ranks", "slots_full_s", hides=True),
    Rule("backlog", admission.backlog, "live ranks", "backlog_s", hides=True),
    Rule("kv-leak", stalls.kv_leak, "live ranks", "leak_s"),
    Rule("cache-cold", reuse.cache_cold, "live ranks"),
    Rule("cache-thrash", reuse.cache_thrash, "live ranks", "thrash_s"),
    Rule("kv-events-unreliable", reuse.kv_events_unreliable, "anything"),
    Rule("legacy-caller", callers.legacy_caller, "anything"),
)
RULE_IDS = tuple(rule.id for rule in RULES)
