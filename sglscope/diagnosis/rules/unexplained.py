"""Reports harm for which no rule has found a cause, with what changed at that time."""

from typing import Any

from sglscope.common.words import listed
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.records import Finding

_LATELY_S = 300
_CHANGES = {"requests_per_s": "traffic", "prompt_tokens": "the length of prompts"}


class Unexplained(Rule, frozen=True):
    """Users suffer, and no other rule knows why. The finding lists what changed then: a restart, a cleared
    cache, or a change of 50% or more in traffic or prompt length.

    Start from what changed, and take a snapshot.
    """

    id = "unexplained"
    category = "harm"
    suspects_hardware = True
    follows_load = True
    needs, explains = "a reply", KINDS

    def detect(self, server: Observation) -> Verdict:
        if not (harm := server.worst_harm(self.explains)) or server.may_soon_be_explained(harm):
            return None
        events = server.history.events(harm.since - _LATELY_S)
        kinds = {event.kind for event in events if event.target == server.name}
        facts: dict[str, Any] = {"restarted": "restart" in kinds, "cache_cleared": "clear" in kinds}
        for name in _CHANGES if server.scrapes else ():
            usual = server.usual[name]
            facts[f"{name}_ratio"] = getattr(server.scrapes, name) / usual if usual > 0 else None
        return Firing("warning", (), harm.since, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        changes = ["it restarted" * facts["restarted"], "its cache was cleared" * facts["cache_cleared"]]
        for name, words in _CHANGES.items():
            if (ratio := facts.get(f"{name}_ratio")) and not 0.5 < ratio < 1.5:
                changes.append(f"{words} went to {ratio:.1f}× the usual")
        what = (
            f"At about that time {listed(changes, 'and')}."
            if any(changes)
            else "No change was seen at that time."
        )
        if facts["harm"] == "stuck":
            return (
                f"{found.target} has open requests that no scheduler holds. {what}",
                "Look at its tokenizer and detokenizer processes in the log, take a snapshot, and "
                "restart it.",
            )
        return (
            f"{found.target} shows no known cause for this. {what}",
            "Compare the Latency tab before and after, read the server's log, and take a snapshot.",
        )
