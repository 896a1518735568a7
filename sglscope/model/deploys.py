"""Defines the verdict on a deploy or a restart. It is recorded as an event, which a later one can revise."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from sglscope.model.messages import Message
from sglscope.model.records import Event

DEPLOY = "deploy"  # The kind of those events.
Outcome = Literal["worse", "better", "alike", "unknown"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
IN_WORDS: dict[Outcome, str] = {
    "worse": "worse",
    "better": "better",
    "alike": "alike",
    "unknown": "cannot tell",
}

_OUTCOME_OF = {f"deploy-{outcome}": outcome for outcome in OUTCOMES}
_TOGETHER_S = 3600  # Within this time, the same change on another server is part of the same deploy.


class Deploy(NamedTuple):
    """The latest verdict on some servers that returned with the same change."""

    time: float  # When the first of them returned.
    targets: list[str]
    outcome: Outcome
    changes: str  # It is empty if no change of release or flags was seen.
    message: Message  # The verdict on the first of them.

    @property
    def is_notable(self) -> bool:
        """Whether it has to be shown. A plain restart is mentioned only if it made a difference."""
        return bool(self.changes) or self.outcome in ("worse", "better")


def deploys_in(events: Iterable[Event]) -> list[Deploy]:
    """In order of time. Servers with the same change and the same verdict share a row."""
    latest: dict[tuple[float, str], Message] = {}
    for event in events:
        if event.kind == DEPLOY and isinstance(said := event.message, Message) and said.code in _OUTCOME_OF:
            latest[float(said.values["deployed"]), event.target] = said
    alike: dict[tuple[str, str], list[Deploy]] = defaultdict(list)
    for (time, target), said in sorted(latest.items(), key=lambda item: item[0]):
        changes = str(said.values["changes"])
        rows = alike[said.code, changes]
        if rows and time - rows[-1].time < _TOGETHER_S and target not in rows[-1].targets:
            rows[-1].targets.append(target)
        else:
            rows.append(Deploy(time, [target], _OUTCOME_OF[said.code], changes, said))
    return sorted((row for rows in alike.values() for row in rows), key=lambda row: row.time)
