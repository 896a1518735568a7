"""Finds a server that does not answer."""

from math import inf, nextafter
from typing import Any

from msgspec import convert, to_builtins

from sglscope.common.words import counted, duration
from sglscope.diagnosis.harm import KINDS
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Count,
    Firing,
    Rule,
    Verdict,
    advise_restart,
    flag,
)
from sglscope.model.messages import Message, code_of
from sglscope.model.records import Category, Finding
from sglscope.sglang.releases import polls_wait_for_schedulers

_DYING_S = 60  # A server can go on answering for a while after a crash.
_MEMORY_FLAGS = ("mem_fraction_static", "chunked_prefill_size")
_FAILING = {"unauthorized": "has refused our requests", "bad-reply": "has sent no usable reply"}


class Unreachable(Rule, frozen=True):
    """**Critical.** `failed_polls` polls in a row have failed, or one, if the target has never answered or
    its log tells of a crash. The finding then has the crash's cause.

    Check the process, the address or the key; the remedy says which. Up to SGLang 0.5.12 a poll waits for
    every scheduler, so timeouts on an open port suggest a hang. Treat that as `rank-silent`.
    """

    id = "unreachable"
    category = "outage"
    needs, hides, recovers = "nothing", True, True
    explains = KINDS
    failed_polls: Count = 3

    def detect(self, server: Observation) -> Verdict:
        info = server.info
        if info.last_reply is None and not info.failed_polls:
            return Needs("a first reply")
        if not info.failed_polls:
            return None
        lately = server.history.events((info.last_reply or server.now) - _DYING_S, nextafter(server.now, inf))
        own = [
            each
            for each in lately
            if each.target == server.name and each.kind in ("crash", "start", "restart")
        ]
        if own and (crash := own[-1]).kind == "crash":
            flags = server.flags(*_MEMORY_FLAGS, "soft_watchdog_timeout")
            hung_s = crash.message.values.get("seconds", 0) if isinstance(crash.message, Message) else 0
            since = max(crash.time - float(hung_s), server.now - server.watched_s)
            return Firing(
                "critical", (), min(since, crash.time), crash=to_builtins(crash.message), flags=flags
            )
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
        return Firing("critical", (), since, flags=server.flags("soft_watchdog_timeout"), **facts)

    def category_of(self, facts: dict[str, Any]) -> Category:
        """A server that turns sglscope away may be serving its users well."""
        return "risk" if facts.get("state") in _FAILING else self.category

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        if "crash" in facts:
            crash = convert(facts["crash"], Message)
            return f"{found.target} crashed. {crash}", _against(crash.code, found)
        span = "since we began to watch" if facts["down_s"] is None else f"for {duration(facts['down_s'])}"
        what = _FAILING.get(facts["state"], "has not answered")
        words = f"{found.target} {what} {span} ({counted(facts['polls'], 'poll')})."
        if facts["hung"]:
            hint = "Its port is open but polls time out, which up to SGLang 0.5.12 suggests a hung scheduler."
            return f"{words} {hint}", advise_restart(found)
        cause = convert(facts["cause"], Message | str | None)
        return words, str(cause or "Check the process, the address and the key.")


def _against(crash: str, found: Finding) -> str:
    fraction, chunk = (flag(found, name) or f"--{name.replace('_', '-')}" for name in _MEMORY_FLAGS)
    if crash == "crash-no-pool":
        return f"Raise {fraction}, or spread the model over more GPUs."
    if crash == "crash-memory":
        return f"Lower {fraction} or {chunk}, to leave more memory for activations."
    if crash == "crash-watchdog":
        soft = flag(found, "soft_watchdog_timeout")
        hint = f" With {soft}, SGLang logs where it is stuck before it ends." if soft else ""
        return f"Check the GPUs and links of every rank: the one that logs it may only have waited.{hint}"
    if crash == "crash-killed":
        return "Look in the kernel's log and at the container's memory limit."
    return "Read the traceback at that time in the server's log, and restart it."
