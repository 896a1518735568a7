"""Tells the time by which sglscope stamps its data and measures durations. It never runs backward.

The system clock can be set to anything at any moment. So this clock starts from it, and then runs on a
monotonic clock. If the system clock is stepped and stays there, it is taken to be right: this clock then
jumps forward to it, or runs slightly slow until the two agree.
"""

import threading
import time
from math import inf

from sglscope.common import words

TRUSTED_AFTER_S = 300
_STEP_S = 2.0  # A smaller difference is not worth a warning.
_SLOWDOWN = 0.01  # Rates read this much too high while the system clock catches up.
# On Linux, only this clock counts the time for which the machine was suspended.
_SUSPEND_AWARE = getattr(time, "CLOCK_BOOTTIME", None)


def _monotonic() -> float:
    return time.monotonic() if _SUSPEND_AWARE is None else time.clock_gettime(_SUSPEND_AWARE)


class Clock:
    """Unix time that follows the system clock without its steps. Any thread may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at, self._stepped_at = _monotonic(), -inf
        self._offset = time.time() - self._read_at
        self._system_ahead_s = 0.0

    def now(self) -> float:
        with self._lock:
            # In this order, a pause between the two readings cannot push the time into the future.
            system, monotonic = time.time(), _monotonic()
            ahead_s = system - (monotonic + self._offset)
            if abs(ahead_s - self._system_ahead_s) > _STEP_S:
                self._stepped_at = monotonic
            if abs(ahead_s) <= _STEP_S or monotonic - self._stepped_at >= TRUSTED_AFTER_S:
                correction = max(ahead_s, -_SLOWDOWN * (monotonic - self._read_at))
                self._offset, ahead_s = self._offset + correction, ahead_s - correction
            self._read_at, self._system_ahead_s = monotonic, ahead_s
            return monotonic + self._offset

    def system_ahead_s(self) -> float:
        """How far the system clock is ahead of this one: negative if it is behind, and 0 if they agree."""
        self.now()
        return self._system_ahead_s if abs(self._system_ahead_s) > _STEP_S else 0.0

    def problem(self) -> str | None:
        if not (ahead_s := self.system_ahead_s()):
            return None
        step = f"The system clock was changed, and is {words.duration(round(abs(ahead_s)))}"
        if ahead_s > 0:
            wait = words.duration(TRUSTED_AFTER_S)
            return f"{step} ahead of the times shown here. They follow it once it has stayed so for {wait}."
        return f"{step} behind the times shown here. If it is right, restart sglscope to follow it at once."


_CLOCK = Clock()
now, system_ahead_s, problem = _CLOCK.now, _CLOCK.system_ahead_s, _CLOCK.problem
