"""Decides since when a server's logs can be trusted to show every legacy call."""

from collections.abc import Collection, Iterable, Sequence

from sglscope.collectors.logs.evidence import LONGEST_SILENCE_S, LogEvidence
from sglscope.collectors.logs.follower import LogFollower
from sglscope.common import words
from sglscope.model.messages import Message, message
from sglscope.model.records import Caller

# Our own polls are access lines, so a live log that is silent for this long has stopped.
STOPPED_AFTER_S = 60


def doubt_about(
    logs: Iterable[LogEvidence],
    routes: Collection[str],
    rows: Iterable[Caller],
    unlogged_paths: tuple[str, ...] | None = None,
) -> Message | None:
    """Why some calls may be missing from the access lines, or None if there is no such doubt."""
    doubts = (log.doubt(routes, unlogged_paths) for log in logs)
    warned = sorted({row.route for row in rows if row.seen_in == "warning"})
    return next(filter(None, doubts), message("log-unmatched", routes=", ".join(warned)) if warned else None)


def logged_since(
    logs: Iterable[LogEvidence], doubt: Message | None, now: float, stopped_after_s: float = LONGEST_SILENCE_S
) -> tuple[float | None, Message | None]:
    """When the unbroken record that reaches to `now` began, or why there is none."""
    spans = [span for log in logs for span in tuple(log.spans) if span[0] <= now + 1]
    alive = [start for start, end in spans if now - end <= stopped_after_s]
    if doubt or not spans:
        return None, doubt or message("log-no-access-line")
    return (
        (min(alive), None)
        if alive
        else (None, message("log-stopped", time=words.clock(max(end for _, end in spans)) + " UTC"))
    )


def followed_since(
    logs: Sequence[LogFollower], doubt: Message | None, now: float, interval_s: float
) -> tuple[float | None, Message | None]:
    """The same for logs that are being followed."""
    statuses = [log.status() for log in logs]
    if not statuses:
        return None, None
    problem = next((status.problem for status in statuses if status.problem), None)
    if problem and problem.code != "log-overlong":
        return None, problem
    has_times = any(
        log.evidence.spans for log in logs
    )  # Lines without a time prove nothing until one is added.
    if not all(status.caught_up for status in statuses) or (
        not has_times and any(status.saw_access_line for status in statuses)
    ):
        return None, doubt or message("log-being-read")
    since, detail = logged_since([log.evidence for log in logs], doubt, now, STOPPED_AFTER_S + 3 * interval_s)
    return since, detail or problem
