"""Finds running requests that get few tokens because prefill takes all the time."""

from typing import Any

from sglscope.common.words import choices, counted, subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Firing, Rule, Share, Verdict, advise
from sglscope.diagnosis.rules.slow_steps import SlowSteps
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding


class PrefillStarvesDecode(Rule, frozen=True):
    """Tokens come slowly, and prefill has mostly taken `starving_share` of a rank's busy time for `harm_s`
    seconds while requests were running. Needs 0.5.17.

    Use `--enable-mixed-chunk`, lower `--chunked-prefill-size`, or move prefill to servers of its own.
    """

    id = "prefill-starves-decode"
    category = "harm"
    follows_load = True
    shows_in_logs = False
    rests_on = STEP_TIMES
    hides, explains = True, SlowSteps.explains
    starving_share: Share = 0.8

    def detect(self, server: Observation) -> Verdict:
        if server.info.role or not server.worst_harm(("slow-tokens",)):
            return None
        ranks = server.lasting(
            lambda then: (then.prefill_share >= self.starving_share) & (then.running > 0),
            self.harm_s,
            self.steady_share,
            False,
        )
        if not isinstance(ranks, Sustained):
            return None
        facts = {
            "prefill_share": server.latest.prefill_share[ranks.columns].max(),
            "running": ranks.total(server.latest.running),
        }
        return Firing(
            "warning",
            ranks.ranks,
            ranks.since,
            flags=server.flags("enable_mixed_chunk", "chunked_prefill_size"),
            **facts,
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        mixed = (
            None if facts["flags"].get("enable_mixed_chunk") else advise(found, "use", "enable_mixed_chunk")
        )
        return (
            f"{subject(found.target, found.dp_ranks, 'spends', 'spend')} "
            f"{facts['prefill_share']:.0%} of the time on "
            f"prefill, which starves the decoding of {counted(facts['running'], 'running request')}.",
            choices(mixed, advise(found, "lower", "chunked_prefill_size"), "split prefill from decode (PD)"),
        )
