"""Finds a replica that is starting or draining while others serve."""

from typing import Any

from sglscope.common.words import duration
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.records import Finding


class Rollout(Rule, frozen=True):
    """**Info.** A replica is away on purpose while others of its deployment serve. It was discovered before
    its port is open, its router drains it, or its log shows that it was told to stop or is starting. If it
    does not answer within `starting_s` seconds, it is [unreachable](#unreachable).

    Wait, and watch the server's log.
    """

    id = "rollout"
    needs, recovers, state = "nothing", True, "starting"

    def detect(self, server: Observation) -> Verdict:
        if server.answers or (since := server.awaited_since(self.starting_s)) is None:
            return None
        return Firing("info", (), since, away_s=server.now - since, is_new=server.info.last_reply is None)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        what = (
            "has joined, and has yet to answer after"
            if facts["is_new"]
            else "was stopped, and has been away for"
        )
        return (
            f"{found.target} {what} {duration(facts['away_s'])}. Other replicas serve meanwhile.",
            "Loading a model can take many minutes. The server's log shows the progress.",
        )
