"""Restarts real SGLang nine times under load, with the same flags, worse ones and better ones.

`python -m tests.drills deploys` runs it, in about 17 minutes. The clients keep sending through every restart.
"""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from sglscope.config.settings import Settings
from sglscope.model.deploys import deploys_in
from sglscope.model.targets import Target
from sglscope.watching.collector import Collector
from tests.drills.client import Client, Load, steady
from tests.drills.plan import STEP_S
from tests.drills.recording import TARGET, Recording, Span
from tests.drills.tuning import HEADER, RECORD_FLAGS
from tests.real.servers import free_ports, launched, wait_until

_KEY, _SERVES_S = "drills", 60
_FLAGS = ("--admin-api-key", _KEY, "--dp-size", "1", *RECORD_FLAGS)


def _load(rate, **options):
    return steady(rate, sender=lambda rng: "batch" if rng.random() < 0.3 else "chat", **options)


class Launch(NamedTuple):
    name: str
    load: Load = _load(3)
    flags: tuple[str, ...] = ()
    verdicts: tuple[str, ...] = ("alike", "unknown")  # Those that are right.


LAUNCHES = (
    Launch("first"),
    Launch("same"),
    Launch("same-less-load", _load(1.5)),
    Launch("same-more-load", _load(4.5)),
    Launch("same-longer-prompts", _load(3, prompt=(200, 400))),
    Launch("same-again"),
    Launch("fewer-slots", flags=("--max-running-requests", "2"), verdicts=("worse",)),
    Launch("slots-restored", verdicts=("better",)),
    Launch("smaller-chunks", flags=("--chunked-prefill-size", "16"), verdicts=("worse",)),
    Launch("chunks-restored", verdicts=("better",)),
)


def run(seed):
    """Returns the recording, and the store of the collector that watched."""
    recording, port, logs = Recording(), free_ports(), []
    settings = Settings((Target(TARGET, f"http://127.0.0.1:{port}"),))
    with ExitStack() as watching:
        collector = Collector(settings)

        def watch():
            watching.enter_context(recording.listening())
            watching.enter_context(collector)

        asyncio.run(_deploy_all(recording, port, logs, watch, random.Random(seed)))
        collector.evaluate(time.time(), final=True)
    recording.keep_log("".join(logs), "")
    collector.store.stop()
    return recording, collector.store


def replayed(recording):
    """The store of a collector that saw the recording, and then judged the last launch by what there was."""
    collector = recording.collector()
    collector.evaluate(collector.store.now(), final=True)
    return collector.store


def verdicts(recording, store):
    """The verdict on each launch but the first."""
    found = deploys_in(store.events())
    return {
        launch: next((each for each in found if span.start <= each.time < span.end), None)
        for launch, span in zip(LAUNCHES[1:], recording.spans[1:], strict=True)
    }


def misses(found):
    return [
        f"{launch.name}: {deploy.message if deploy else 'no verdict'}"
        for launch, deploy in found.items()
        if not deploy
        or deploy.outcome not in launch.verdicts
        or not all(each in deploy.changes for each in launch.flags)
    ]


async def _deploy_all(recording, port, logs, watch, rng):
    async with Client([port]) as client:
        recording.requests, load = client.requests, steady(0)
        # After an interrupt, a start that is under way has to end before its server can be stopped.
        with ExitStack() as running, ThreadPoolExecutor(1) as thread:

            def restart(launch):
                running.close()
                with ExitStack() as starting:
                    flags = (*_FLAGS, *launch.flags)
                    server = starting.enter_context(launched("1.0.1", *flags, port=port, env=HEADER))
                    # The file is deleted once the server has stopped, and stays readable while it is open.
                    log = running.enter_context(server.log_path.open(errors="replace"))
                    running.callback(lambda: logs.append(log.read()))
                    wait_until(server, server.is_ready)
                    running.push(starting.pop_all())

            for launch in LAUNCHES:
                began, meanwhile = time.time(), asyncio.create_task(client.offer(load, 600, rng))
                await asyncio.wrap_future(thread.submit(restart, launch))
                await client.command(port, "/slow_down", _KEY, forward_sleep_time=STEP_S)
                meanwhile.cancel()
                if launch is LAUNCHES[0]:
                    watch()
                    await asyncio.sleep(2)  # The first scrape has to come before the first request.
                ready, load = time.time(), launch.load
                await client.offer(load, _SERVES_S, rng)
                recording.spans.append(Span(launch.name, [], began, ready, time.time()))
            await client.drain(10)
            await asyncio.sleep(13)  # One more scrape counts the last requests.
            recording.spans[-1].end = time.time()
