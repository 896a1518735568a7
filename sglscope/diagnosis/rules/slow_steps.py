"""Finds ranks whose decode steps take far longer than usual."""

from typing import Any

from sglscope.common.words import counted, duration, subject
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding, Severity
from sglscope.sglang.releases import attention_ranks

_AWAIT_SCRAPE_S = 20


class SlowSteps(Rule, frozen=True):
    """For about ten seconds, a rank's decode steps have been [slow](#what-counts-as-harm) for their batch
    size, and its work cannot explain that. Needs 0.5.17, and a minute of healthy traffic first. Under DP
    attention all ranks step together, so the finding cannot say which of them is the slow one.

    If it began with a restart, suspect the release or the flags that the finding names, and roll back.
    Otherwise look at the hardware of the ranks that are named: clocks, temperature, links, and other
    processes. With [exporters](exporters.md), the finding says which of those moved.
    """

    id = "slow-steps"
    category = "harm"
    suspects_hardware = True
    rests_on = STEP_TIMES
    hides = True
    explains = ("slow-tokens", "waiting", "late-start", "late-end", "gave-up", "refused")

    def detect(self, server: Observation) -> Verdict:
        if not server.reports(server.latest.steps):
            return Needs("the step counters of /v1/loads (SGLang 0.5.17)")
        if not (ranks := server.unhidden(unexplained_ranks(server))):
            return None
        worst = max((server.slow_ranks[rank] for rank in ranks), key=lambda pace: pace.step_s / pace.usual_s)
        # Only a scrape from after the slowdown can tell whether `cuda-graphs` is its cause.
        may_have_left_graphs = (
            server.pool("is_cuda_graph") == 1
        ).any() and server.now - worst.slow_since < _AWAIT_SCRAPE_S
        if (
            may_have_left_graphs
            and server.scraped
            and server.scraped.time < worst.slow_since + self.harm_s / 2
        ):
            return None
        facts = {"batch": worst.batch, "step_s": worst.step_s, "usual_step_s": worst.usual_s}
        others_are_fine = (
            bool(server.paces.keys() - server.slow_ranks.keys()) and not server.latest.is_lockstep
        )
        severity: Severity = "warning" if server.worst_harm(self.explains) else "info"
        return Firing(severity, ranks, worst.slow_since, others_are_fine=others_are_fine, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        step, usual = duration(facts["step_s"]), duration(facts["usual_step_s"])
        return (
            f"{subject(found.target, found.dp_ranks, 'makes', 'make')} tokens "
            f"{facts['step_s'] / facts['usual_step_s']:.2g}× slower than usual at this batch size: "
            f"a step for {counted(facts['batch'], 'request')} takes {step}, and not {usual}.",
            _remedy(facts),
        )


def _remedy(facts: dict[str, Any]) -> str:
    where = "the GPUs of these ranks, as the others are fine" if facts["others_are_fine"] else "the machine"
    hardware = f"{where}: clocks, temperature, links, and other processes."
    # A release would slow every rank, and would not move a clock.
    if "restarted_at" not in facts or facts["others_are_fine"] or facts.get("hardware"):
        return f"Check {hardware}"
    if facts["restart_changes"]:
        return "Roll back what the restart changed. If there were several changes, try them one at a time."
    return f"Suspect a new image or release, and roll it back. If there was none, check {hardware}"


def unexplained_ranks(server: Observation) -> list[int]:
    """The slow ranks, unless they wait for other ranks' prefills, or for ranks that cannot be seen."""
    seen, ranks = len(server.states), attention_ranks(server.info.settings)
    is_shared = any(pace.waits_for_prefill for pace in server.slow_ranks.values())
    return [] if is_shared or (not server.is_polled and seen < ranks) else list(server.slow_ranks)
