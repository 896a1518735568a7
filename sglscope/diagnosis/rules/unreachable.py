"""Finds a server that does not answer."""

from typing import Any

from msgspec import convert, to_builtins

from sglscope.collectors.protocol.releases import polls_wait_for_schedulers
from sglscope.common.words import counted, duration
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Count,
    Firing,
    Rule,
    Verdict,
    advise_restart,
)
from sglscope.model.messages import Message, code_of
from sglscope.model.records import Finding

_FAILING = {"unauthorized": "has refused our requests", "bad-reply": "has sent no usable reply"}


class Unreachable(Rule, frozen=True):
    """**Critical.** `failed_polls` polls in a row have failed, or one, if the target has never answered.

    Check the process, the address or the key; the remedy says which. Up to SGLang 0.5.12 a poll waits for
    every scheduler, so timeouts on an open port suggest a hang. Treat that as `rank-silent`.
    """

    id = "unreachable"
    needs, hides, recovers = "nothing", True, True
    explains = KINDS
    failed_polls: Count = 3

    def detect(self, server: Observation) -> Verdict:
        info = server.info
        if info.last_reply is None and not info.failed_polls:
            return Needs("a first reply")
        # Without any reply, one failure is all that a short look may ever see.
        if info.last_reply is not None and info.failed_polls < self.failed_polls:
            return None
        since = info.last_reply or server.now - max(server.watched_s, 0)
        hung = code_of(info.detail) == "no-reply" and polls_wait_for_schedulers(info.version)
        facts = {"state": info.state, "cause": to_builtins(info.detail), "hung": hung}
        facts |= {"down_s": info.last_reply and server.now - since, "polls": info.failed_polls}
        return Firing("critical", (), since, flags=server.flags("soft_watchdog_timeout"), **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        span = "since we began to watch" if facts["down_s"] is None else f"for {duration(facts['down_s'])}"
        what = _FAILING.get(facts["state"], "has not answered")
        words = f"{found.target} {what} {span} ({counted(facts['polls'], 'poll')})."
        if facts["hung"]:
            hint = "Its port is open but polls time out, which up to SGLang 0.5.12 suggests a hung scheduler."
            return f"{words} {hint}", advise_restart(found)
        cause = convert(facts["cause"], Message | str | None)
        return words, str(cause or "Check the process, the address and the key.")
