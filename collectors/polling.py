"""The event loop that keeps one poller running for each target."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sglscope.collectors.workers import Workers

T = TypeVar("T")

_LOOK_EVERY_S = 0.1
_GOLDEN_RATIO = 0.618034  # spreads any number of phases evenly, without knowing the number
_THREADS = 64  # a name look-up holds one, and a dead resolver must not starve the other targets


async def keep_polling(
    wanted: Callable[[], Mapping[str, T]],
    poll: Callable[[T, float], Coroutine[None, None, None]],
    on_left: Callable[[T], None],
    workers: Workers,
) -> None:
    """`wanted` gives a new mapping whenever the targets have changed."""
    executor = ThreadPoolExecutor(_THREADS, "sglscope look-up")
    asyncio.get_running_loop().set_default_executor(executor)
    running: dict[str, tuple[T, asyncio.Task[None]]] = {}
    current: Mapping[str, T] = {}
    started = 0

    async def persist(name: str, target: T, phase: float) -> None:
        while True:
            try:
                await poll(target, phase)
            except Exception as error:
                workers.report_crash(f"poller of {name}", error)
                await asyncio.sleep(1)

    while not workers.stopping.is_set():
        if (latest := wanted()) is not current:
            current = latest
            for name, (target, task) in list(running.items()):
                if current.get(name) is not target:
                    del running[name]
                    task.cancel()
                    await asyncio.wait([task])
                    on_left(target)
            for name, target in current.items():
                if name not in running:
                    phase, started = started * _GOLDEN_RATIO % 1, started + 1
                    running[name] = (target, asyncio.create_task(persist(name, target, phase)))
        await asyncio.sleep(_LOOK_EVERY_S)
