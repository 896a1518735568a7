"""Finds running requests that get few tokens because prefill takes all the time."""

from typing import Any

from sglscope.common.words import choices, counted, duration, subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Firing, Rule, Share, Verdict, advise, advise_smaller_chunks
from sglscope.diagnosis.rules.slow_steps import SlowSteps, unexplained_ranks
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding


class PrefillStarvesDecode(Rule, frozen=True):
    """Tokens come slowly, and prefill has mostly taken `starving_share` of a rank's busy time for `harm_s`
    seconds while requests were running. Needs 0.5.17. Under DP attention all ranks step together, so the rule
    also fires when one rank's prefills slow the others.

    Use `--enable-mixed-chunk`, lower `--chunked-prefill-size`, or move prefill to servers of its own.
    """

    id = "prefill-starves-decode"
    category = "harm"
    follows_load = True
    rests_on = STEP_TIMES
    hides, explains = True, SlowSteps.explains
    starving_share: Share = 0.8

    def detect(self, server: Observation) -> Verdict:
        if server.info.role or not server.worst_harm(("slow-tokens",)):
            return None
        flags = server.flags("enable_mixed_chunk", "chunked_prefill_size")
        if server.slow_ranks and not unexplained_ranks(server):
            worst = max(server.slow_ranks.values(), key=lambda pace: pace.step_s)
            facts = {"step_s": worst.step_s, "usual_step_s": worst.usual_s}
            return Firing("warning", (), worst.slow_since, flags=flags, **facts)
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
        return Firing("warning", ranks.ranks, ranks.since, flags=flags, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        mixed = (
            None if facts["flags"].get("enable_mixed_chunk") else advise(found, "use", "enable_mixed_chunk")
        )
        remedy = choices(mixed, advise_smaller_chunks(found), "split prefill from decode (PD)")
        if "step_s" in facts:
            step, usual = duration(facts["step_s"]), duration(facts["usual_step_s"])
            return (
                f"{found.target} runs DP attention, so all its ranks wait for each other's prefills: "
                f"a decode step takes {step}, and not {usual}.",
                remedy,
            )
        return (
            f"{subject(found.target, found.dp_ranks, 'spends', 'spend')} "
            f"{facts['prefill_share']:.0%} of the time on "
            f"prefill, which starves the decoding of {counted(facts['running'], 'running request')}.",
            remedy,
        )
