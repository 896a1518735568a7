"""Every rule, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sglscope.collectors.analysis import admission, callers, liveness, reuse, stalls
from sglscope.collectors.analysis.scene import Scene
from sglscope.collectors.analysis.verdicts import Needs, Verdict, needs_samples

_NEEDS_REPLY = Needs("a reply from the server")
_NEEDS_LIVE_RANK = Needs("a rank with fresh figures")


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    check: Callable[[Scene], Verdict]
    reads: Literal["anything", "reply", "live ranks"]
    window: str | None = None  # the threshold that says for how long it has to watch
    hides: bool = False  # its ranks are explained, and later rules on loads pass them by
    recovers: bool = False  # clear means that something is back, which needs little proof

    def judge(self, scene: Scene) -> Verdict:
        if self.reads != "anything" and not scene.answers:
            return _NEEDS_REPLY
        if self.reads == "live ranks" and not scene.is_live:
            return _NEEDS_LIVE_RANK
        verdict = self.check(scene)
        if verdict is None and self.window:
            seconds = getattr(scene.thresholds, self.window)
            return needs_samples(seconds) if scene.watched_s < seconds else None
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
