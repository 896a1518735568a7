"""Finds a batch that has outgrown the CUDA graphs."""

from math import ceil
from typing import Any

import numpy as np

from sglscope.common.words import duration, sentence, subject
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict, advise, suggestion
from sglscope.diagnosis.rules.slow_steps import SlowSteps, unexplained_ranks
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding
from sglscope.model.samples import with_keys

_LOOK_BACK_S = 900


class CudaGraphs(Rule, frozen=True):
    """A rank's decode steps are slow (see `slow-steps`). They ran in a CUDA graph within the last 15 minutes,
    and no longer do. Needs `--enable-metrics`.

    Raise `--cuda-graph-max-bs-decode` (`--cuda-graph-max-bs` in older releases) to cover the batch.
    """

    id = "cuda-graphs"
    category = "harm"
    rests_on = STEP_TIMES
    hides, explains = True, SlowSteps.explains

    def detect(self, server: Observation) -> Verdict:
        if not (slow := server.unhidden(unexplained_ranks(server))):
            return None
        (in_graph,) = with_keys(server.recent(("is_cuda_graph",), _LOOK_BACK_S), slow)
        if not len(in_graph) or not (in_graph == 1).any():
            return None
        if not (ranks := tuple(rank for rank, now in zip(slow, in_graph[-1], strict=True) if now == 0)):
            return None
        worst = max((server.slow_ranks[rank] for rank in ranks), key=lambda pace: pace.batch)
        flags = server.flags("cuda_graph_max_bs_decode") if server.info.settings else {}
        flags = flags or server.flags("cuda_graph_max_bs")
        # A batch that the graphs cover has left them for some other reason.
        if any(
            isinstance(size, int) and size >= np.nanmax([worst.batch, *server.latest.running])
            for size in flags.values()
        ):
            return None
        facts = {"batch": worst.batch, "step_s": worst.step_s, "usual_step_s": worst.usual_s}
        return Firing(
            "warning",
            ranks,
            worst.slow_since,
            flags=flags,
            try_value=2 ** ceil(np.log2(1.25 * worst.batch)),
            **facts,
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        larger = [advise(found, "raise", name) for name in facts["flags"]]
        return (
            f"{subject(found.target, found.dp_ranks, 'has', 'have')} outgrown the CUDA graphs with "
            f"a batch of "
            f"{facts['batch']:.0f}: a step takes {duration(facts['step_s'])}, and not "
            f"{duration(facts['usual_step_s'])}.",
            sentence(larger[0]) + suggestion(found)
            if larger and larger[0]
            else "Capture CUDA graphs for larger batches.",
        )
