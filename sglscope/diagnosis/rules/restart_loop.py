"""Finds a server that is killed and launched again and again."""

from itertools import pairwise
from statistics import median
from typing import Any

from msgspec import convert, to_builtins

from sglscope.common.words import duration
from sglscope.diagnosis.failures import LogRule
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Count, Firing, Verdict
from sglscope.model.records import Finding
from sglscope.model.runs import LogPlace
from sglscope.sglang.logs.explanations import pointer
from sglscope.sglang.logs.failures import BY_CODE

_SHORTEST_S = 900


class RestartLoop(LogRule, frozen=True):
    """**Warning.** At least `loop_restarts` times, the server's log stopped with no error and no shutdown,
    and the server was then launched again with the same settings. Stops that are over six hours apart are not
    counted together. The finding ends once the server has lived for twice as long as it usually did. Needs
    the log.

    Something kills the whole server. Look for the kernel's out-of-memory killer, then for a liveness probe.
    """

    id = "restart-loop"
    category = "harm"
    needs = "nothing"
    loop_restarts: Count = 2

    def detect(self, server: Observation) -> Verdict:
        if not (run := server.run) or len(run.breaks) < self.loop_restarts or run.is_stopped:
            return None
        every_s = median([later - earlier for earlier, later in pairwise(run.breaks)] or [0])
        if server.now - run.began.get("arguments", run.breaks[-1]) > max(2 * every_s, _SHORTEST_S):
            return None
        facts = {"restarts": len(run.breaks), "every_s": every_s, "log": to_builtins(run.last_break)}
        flags = server.flags("enable_hierarchical_cache")
        return Firing("warning", (), run.breaks[0], flags=flags, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        every = f", about every {duration(facts['every_s'])}" if facts["every_s"] else ""
        has_cache = facts["flags"].get("enable_hierarchical_cache")
        return (
            f"{found.target} is in a restart loop: it was killed and launched again {facts['restarts']} "
            f"times{every}. Each time its log broke off with no error and no shutdown, and its requests were "
            f"lost. {pointer(convert(facts['log'], LogPlace))}",
            str(BY_CODE["restart-loop"].remedy)
            + " The hierarchical cache takes host memory on every rank: lower --hicache-ratio."
            * bool(has_cache),
        )
