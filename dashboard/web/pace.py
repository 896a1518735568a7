"""Spaces the viewers' updates out when they would crowd the collectors, with which they share a core."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakSet

_SHARE_OF_A_CORE = 0.12
_LONGEST_WAIT_S = 5.0


class Pace:
    """One for each viewer."""

    _everyone: ClassVar[WeakSet["Pace"]] = WeakSet()

    def __init__(self) -> None:
        self._cost_s = 0.0
        self._last = float("-inf")
        self._everyone.add(self)

    def allows_update(self) -> bool:
        now = time.monotonic()
        round_s = sum(pace._cost_s for pace in self._everyone if now - pace._last < 2 * _LONGEST_WAIT_S)
        return now - self._last >= min(round_s / _SHARE_OF_A_CORE, _LONGEST_WAIT_S)

    @contextmanager
    def updating(self) -> Iterator[None]:
        self._last, began = time.monotonic(), time.thread_time()
        yield
        self._cost_s += (time.thread_time() - began - self._cost_s) / 8
