"""Tells a pause from a hang on a server that has no metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from sglscope.collectors.failures import PollError
from sglscope.sglang.loads import Loads

_FROZEN_S, _AGAIN_S = 3, 5


class PauseProbe:
    """Asks /ready once all ranks have stopped, which a paused server refuses at once.

    A hung server refuses it too, but only after a health check has waited for 20 seconds. So the answer
    counts only if the ranks were seen to stop.
    """

    def __init__(self, ask_ready: Callable[[], Awaitable[object]]) -> None:
        self._ask_ready, self._wanted = ask_ready, asyncio.Event()
        self._stamps: bytes | None = None
        self._moved_at: float | None = None  # It is None once the question has been asked.
        self.is_paused = False

    def follow(self, loads: Loads) -> None:
        now, before, self._stamps = time.monotonic(), self._stamps, loads["timestamp"].tobytes()
        if before not in (None, self._stamps):
            self._moved_at, self.is_paused = now, False
        elif self._moved_at is not None and now - self._moved_at >= _FROZEN_S:
            self._moved_at = None
            self._wanted.set()

    async def run(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            stamps = self._stamps
            while await self._is_refused() and self._stamps == stamps:
                self.is_paused = True
                await asyncio.sleep(_AGAIN_S)
            self.is_paused = False

    async def _is_refused(self) -> bool:
        try:
            await self._ask_ready()
        except PollError as error:
            return error.status == 503
        return False
