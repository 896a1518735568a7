"""Finds a server that does not answer."""

from typing import Any

from msgspec import convert, to_builtins

from sglscope.common.words import counted, duration
from sglscope.diagnosis.failures import LogRule, described, failure_of, firing_for
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Count,
    Firing,
    Verdict,
    advise_restart,
)
from sglscope.model.messages import Message, code_of
from sglscope.model.records import Category, Finding
from sglscope.sglang.logs.explanations import DOING, advice_for
from sglscope.sglang.releases import polls_wait_for_schedulers

_FAILING = {"unauthorized": "has refused our requests", "bad-reply": "has sent no usable reply"}


class Unreachable(LogRule, frozen=True):
    """**Critical.** `failed_polls` polls in a row have failed. One is enough if the target has never answered
    or its log shows a crash. After a crash, the finding gives [its cause](failures.md). In a deployment it
    is a **warning** while other replicas serve and users do not feel it.

    Check the process, the address or the key; the remedy says which. Up to SGLang 0.5.12 a poll waits for
    every scheduler, so timeouts on an open port suggest a hang. Treat that as `rank-silent`.
    """

    id = "unreachable"
    category = "outage"
    suspects_hardware = True
    needs, hides, recovers = "nothing", True, True
    explains = KINDS
    failed_polls: Count = 3

    def detect(self, server: Observation) -> Verdict:
        info = server.info
        if info.last_reply is None and not info.failed_polls:
            return Needs("a first reply")
        if not info.failed_polls or server.awaited_since(self.starting_s):
            return None
        if failure := failure_of(server):
            return None if failure.is_of_start else firing_for(server, failure)
        # Without any reply, one failure is all that a short look may ever see.
        if info.last_reply is not None and info.failed_polls < self.failed_polls:
            return None
        since = info.last_reply or server.now - max(server.watched_s, 0)
        hung = (
            server.is_polled
            and code_of(info.detail) == "no-reply"
            and polls_wait_for_schedulers(info.version)
        )
        facts = {"state": info.state, "cause": to_builtins(info.detail), "hung": hung}
        facts |= {"down_s": info.last_reply and server.now - since, "polls": info.failed_polls}
        if (run := server.run) and run.stage in DOING and not (run.is_stopped or run.failure):
            facts |= {"stage": run.stage, "stage_s": server.now - run.began.get(run.stage, server.now)}
        return Firing("critical", (), since, flags=server.flags("soft_watchdog_timeout"), **facts)

    def category_of(self, facts: dict[str, Any]) -> Category:
        """A server that turns sglscope away may be serving its users well."""
        return "risk" if facts.get("state") in _FAILING else self.category

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        if "failure" in facts:
            return described(found)
        span = "since we began to watch" if facts["down_s"] is None else f"for {duration(facts['down_s'])}"
        what = _FAILING.get(facts["state"], "has not answered")
        words = f"{found.target} {what} {span} ({counted(facts['polls'], 'poll')})."
        if stage := facts.get("stage"):
            doing = f"Its log shows that it has been {DOING[stage]} for {duration(facts['stage_s'])}."
            return f"{words} {doing}", f"Wait for it. If it stays there: {advice_for(stage)}"
        if facts["hung"]:
            hint = "Its port is open but polls time out, which up to SGLang 0.5.12 suggests a hung scheduler."
            return f"{words} {hint}", advise_restart(found)
        cause = convert(facts["cause"], Message | str | None)
        return words, str(cause or "Check the process, the address and the key.")
