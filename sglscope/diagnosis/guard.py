"""Runs a user's rule so that it cannot hold up the others, or put into a finding what no file could hold."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar, get_args

import msgspec

from sglscope.common.errors import InputError
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.records import Finding, Severity
from sglscope.storage.names import UnknownSeriesError, check_spelling

T = TypeVar("T")
PATIENCE_S = 1.0  # For all servers of one evaluation.
_MOST_SAVED_S = (
    5.0  # A rule saves the time that it does not use, so that one stall of the machine is forgiven.
)
_REST_S = 60


class TooSlowError(Exception):
    """A rule has used up its time."""


class Guard:
    """Calls one rule in another thread. If that takes too long, the rule is left out until it returns."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._thread: threading.Thread | None = None
        self._evaluation, self._left_s, self._rests_until = 0.0, _MOST_SAVED_S, 0.0

    def judge(self, server: Observation) -> Verdict:
        if server.now != self._evaluation:
            self._evaluation, self._left_s = server.now, min(max(0, self._left_s) + PATIENCE_S, _MOST_SAVED_S)
        try:
            verdict = self._call(lambda: self._rule.judge(server))
        except UnknownSeriesError as error:
            check_spelling(error.name, server.history.families.declared())
            return Needs(f"a series that was not seen ({str(error).removesuffix('.')})")
        if not isinstance(verdict, Firing | Needs | None):
            raise InputError(f"detect must return a Firing or None, not {type(verdict).__name__}.")
        if isinstance(verdict, Firing):
            if verdict.severity not in get_args(Severity):
                raise InputError("A Firing's severity is info, warning or critical.")
            verdict.dp_ranks, verdict.since = tuple(map(int, verdict.dp_ranks)), float(verdict.since)
            verdict.evidence = msgspec.json.decode(msgspec.json.encode(verdict.evidence))
        return verdict

    def in_words(self, found: Finding) -> Finding:
        found = self._call(lambda: self._rule.in_words(found))
        return msgspec.structs.replace(found, message=str(found.message), remedy=str(found.remedy or ""))

    def _call(self, work: Callable[[], T]) -> T:
        began, outcome = time.monotonic(), Future[T]()
        if began < self._rests_until or (self._thread and self._thread.is_alive()):
            raise TooSlowError

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:  # Even SystemExit must end no more than this call.
                outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        thread = threading.Thread(target=run, name=f"sglscope rule {self._rule.id}", daemon=True)
        thread.start()
        wait([outcome], max(0, self._left_s))
        self._left_s -= time.monotonic() - began
        if not outcome.done():
            self._thread, self._rests_until = thread, began + _REST_S
            raise TooSlowError
        return outcome.result()
