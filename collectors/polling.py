"""Runs the pollers of a fleet on one event loop, as targets come and go."""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sglscope.common.workers import Workers

T = TypeVar("T")

_LOOK_EVERY_S = 0.1
_GOLDEN_RATIO = 0.618034  # spreads any number of phases evenly, without knowing the number
_BUNCH = 32  # This many polls go out together, which costs a third less CPU than one at a time.
_THREADS = 64  # a name look-up holds one, and a dead resolver must not starve the other targets
_MANY_SOCKETS = 64
_PAUSE_S = 0.05


class _PausingSelector(selectors.DefaultSelector):
    """Lets the replies of a large fleet gather for a moment when there is nothing to do.

    A thread that wakes for each reply finds the CPU's caches cold, and takes twice as long over it.
    """

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not timeout or len(self.get_map()) < _MANY_SOCKETS:
            return super().select(timeout)
        if not (ready := super().select(0)):
            time.sleep(min(timeout, _PAUSE_S))
        return ready


def run_together(*loops: Coroutine[None, None, None]) -> None:
    async def together() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "sglscope look-up"))
        await asyncio.gather(*loops)

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_PausingSelector())) as runner:
        runner.run(together())


async def keep_polling(
    wanted: Callable[[], Mapping[str, T]],
    poll: Callable[[str, T, float], Coroutine[None, None, None]],
    workers: Workers,
    on_left: Callable[[T], None] = lambda _: None,
) -> None:
    """`wanted` gives a new mapping whenever the targets have changed."""
    running: dict[str, tuple[T, asyncio.Task[None]]] = {}
    current: Mapping[str, T] = {}
    started = 0

    async def persist(name: str, target: T, phase: float) -> None:
        while True:
            try:
                await poll(name, target, phase)
            except Exception as error:
                workers.report_crash(f"poller of {name}", error)
                await asyncio.sleep(1)

    async def end(names: list[str]) -> list[T]:
        ended = [running.pop(name) for name in names]
        tasks = {task for _, task in ended}
        while tasks:  # Cancel repeatedly, since a cancellation is lost if it coincides with an error.
            for task in tasks:
                task.cancel()
            _, tasks = await asyncio.wait(tasks, timeout=_LOOK_EVERY_S)
        return [target for target, _ in ended]

    while not workers.stopping.is_set():
        if (latest := wanted()) is not current:
            current = latest
            for target in await end([name for name in running if current.get(name) is not running[name][0]]):
                on_left(target)
            for name, target in current.items():
                if name not in running:
                    phase, started = started // _BUNCH * _GOLDEN_RATIO % 1, started + 1
                    running[name] = (target, asyncio.create_task(persist(name, target, phase)))
        await asyncio.sleep(_LOOK_EVERY_S)
    await end(list(running))
