"""Names the inputs that /metrics may lack. A rule without its input must not say "clear"."""

from collections.abc import Callable
from typing import NamedTuple

from sglscope.diagnosis.observation import Needs, Observation


class Signal(NamedTuple):
    """An input of a rule: whether a server's /metrics has it, and what would give it."""

    is_there: Callable[[Observation], bool]
    needs: Needs


def _has_heartbeat(server: Observation) -> bool:
    """An older release shows life only by working, which says nothing about a rank that hangs while idle."""
    return bool((server.pool("scheduler_iterations_total") > 0).any())


HEARTBEAT = Signal(_has_heartbeat, Needs("a heartbeat: /v1/loads, or the /metrics of SGLang 1.0"))
SLOTS = Signal(
    lambda server: server.reports(server.sample["max_running_requests"]),
    Needs("the cap on running requests: /v1/loads, or the /metrics of SGLang 1.0"),
)
STEP_TIMES = Signal(
    lambda server: server.reports(server.sample["decode_busy_us"]),
    Needs("the time that steps take: /v1/loads, or the /metrics of SGLang 0.5.20"),
)
DEMAND = Signal(
    lambda server: not server.longest_queue, Needs("/v1/loads, to see whether the queued prompts fit")
)
RESPONSES = Signal(
    lambda server: server.has_recent("new_failures"), Needs("the counters of SGLang's own HTTP server")
)
OPEN_REQUESTS = Signal(
    lambda server: server.has_recent("in_flight_reqs"), Needs("the counters of SGLang 1.0's own HTTP server")
)
