"""Decides why a view has nothing to show. A missing flag is the reason only if none of these is."""

from typing import Literal, NamedTuple

from sglscope.common import words
from sglscope.dashboard.scope import Scope
from sglscope.diagnosis.assessment import was_watched
from sglscope.model.messages import Text, code_of
from sglscope.model.records import TargetInfo


class Absence(NamedTuple):
    """Why a scope has no figures, and a link to a selection that has some."""

    code: Literal["no-server", "not-watched", "no-match", "no-rank", "down"]
    text: str
    way_out: str = ""
    query: str = ""

    @property
    def is_total(self) -> bool:
        """Whether there is nothing at all to show. A server that is down still has findings and events."""
        return self.code != "down"


def absence_of(scope: Scope) -> Absence | None:
    history, rank = scope.history, scope.selection.rank
    if scope.at is not None and (scope.at < history.start() or _falls_between_runs(scope)):
        began = f" The data begin at {scope.clock_and_zone(history.start())}." * (scope.at < history.start())
        span = f"from {scope.clock(scope.start)} to {scope.clock_and_zone(scope.end)}"
        text = f"Nothing was watched {span}.{began}"
        return Absence(
            "not-watched", text, "Show the present" if history.origin.live else "Show the end", "end="
        )
    if not scope.fleet and scope.deployments:
        return Absence("no-server", "Only the router is known, and none of its servers.")
    if not scope.fleet:
        return Absence("no-server", "No server has been found yet.")
    if not scope.targets:
        return Absence("no-match", "No server matches this filter.", "Show all", "only=&rank=")
    if rank and not scope.ranks and (others := scope.ranks_of(rank.target)):
        known = words.some_of(list(map(str, others)), 8)
        text = f"{rank.target} has no rank {rank.dp_rank}. It has {known}."
        return Absence("no-rank", text, "Show all ranks", "rank=")
    if all(map(why_down, scope.targets)):
        verb = "gives" if len(scope.names) == 1 else "give"
        return Absence(
            "down", f"{words.some_of(scope.names)} {verb} no figures. {why_down(scope.targets[0])}"
        )
    return None


def why_down(target: TargetInfo) -> Text | None:
    """Why nothing at all can be read from a server, if that is so."""
    # A server that sends bad replies is still running, and its other routes may work.
    is_down = target.state not in ("up", "bad-reply") or (target.state == "bad-reply" and not target.settings)
    if code_of(target.detail) == "failure":  # Its cause is too long to repeat in every chart.
        return "Its log shows that it is down, and the finding says why."
    return (target.detail or f"It is {target.state}.") if is_down else None


def why_lacking(target: TargetInfo, detail: Text | None) -> Text | None:
    """Why one kind of data is missing, given what was last known of that kind."""
    return why_down(target) or detail


def _falls_between_runs(scope: Scope) -> bool:
    return (
        not any(
            was_watched(scope.history, target, scope.at) or scope.ranks_of(target.name)
            for target in scope.fleet
        )
        and not scope.events
    )
