"""Runs a deployment's drills, while the ordinary collector watches its router with the default settings.

The ports are fixed, so this has to run in a network namespace of its own.
"""

import asyncio
import os
import random
import time
from contextlib import ExitStack, suppress

import httpx

from sglscope.config.settings import Settings
from sglscope.model.incidents import QUIET_S
from sglscope.model.records import Finding
from sglscope.model.targets import Target
from sglscope.watching.collector import Collector
from tests.drills.client import Client, steady
from tests.drills.deployments.plan import USUAL
from tests.drills.deployments.recording import PORTS, Recording, Span, url_of
from tests.drills.plan import STEP_S
from tests.real import servers

_KEY = "drills"
_METRICS = "http://127.0.0.1:29000/metrics"
_LEAD_IN_S = 5
_SETTLE_S = 13  # A stream is counted up to two seconds after its end, and scrapes are ten seconds apart.


class Stage:
    """The processes of a deployment, and what a drill can do to them."""

    def __init__(self, session, client, rng):
        self._session, self._client, self._rng = session, client, rng
        self._stacks, self._running, self.logs = {}, {}, {}

    async def open(self):
        names = self._session.servers
        await asyncio.gather(*map(self.start, names))
        if self._session.router_flags is not None:
            workers = ["--worker-urls", *map(url_of, names)]
            if "prefill" in names:
                workers = ["--pd-disaggregation", "--prefill", url_of("prefill"), str(PORTS["prefill"] + 5)]
                workers += ["--decode", url_of("decode")]
            self._enter("router", servers.smg(*workers, *self._session.router_flags, port=PORTS["router"]))
            await self.until_routed()

    async def close(self):
        await asyncio.gather(*map(self.stop, list(self._stacks)))

    async def start(self, name, *flags):
        flags, port = ("--dp-size", "1", "--admin-api-key", _KEY, *flags), PORTS[name]
        if name.startswith("node"):
            flags += ("--tp-size", "2", "--nnodes", "2", "--node-rank", name[-1])
            flags += ("--dist-init-addr", "127.0.0.1:31450")
        is_side = name in ("prefill", "decode")
        server = self._enter(
            name,
            servers.pd_side(name, *flags, port=port)
            if is_side
            else servers.launched("1.0.1", *flags, port=port),
        )
        if name != "node-1":
            await asyncio.to_thread(servers.wait_until, server, server.is_ready)
            assert await self._client.command(port, "/slow_down", _KEY, forward_sleep_time=STEP_S) == 200

    async def stop(self, name):
        await asyncio.to_thread(self._stacks.pop(name).close)

    async def kill(self, name):
        servers.kill(self._running[name])

    async def signal_scheduler(self, name, number):
        os.kill(self._running[name].scheduler_pid(), number)

    async def leave(self, name):
        (worker,) = (each for each in await self._workers() if each["url"] == url_of(name))
        await self._ask("DELETE", f"/workers/{worker['id']}")
        await self._until(lambda workers: url_of(name) not in [each["url"] for each in workers])

    async def join(self, name):
        role = {"worker_type": name} if name == "decode" else {}
        await self._ask("POST", "/workers", json={"url": url_of(name), **role})
        await self.until_routed()

    async def until_routed(self):
        count = len(self._session.servers)
        await self._until(lambda workers: sum(each["is_healthy"] for each in workers) == count)

    async def until_used(self, name):
        """A breaker that opened while a server was away closes only once requests come."""
        closed = f'smg_worker_cb_state{{worker="{url_of(name)}"}} 0'
        await self.until_routed()
        async with asyncio.timeout(180), httpx.AsyncClient(trust_env=False, verify=False) as client:
            while closed not in (await client.get(_METRICS)).text:
                await self._trickle()

    async def until_served(self):
        """Send a trickle until ten requests in a row are answered."""
        async with asyncio.timeout(180):
            while [each.outcome for each in self._client.requests[-10:]] != ["ok"] * 10:
                await self._trickle()

    async def offer(self, load, seconds):
        await self._client.offer(load, seconds, self._rng)

    @staticmethod
    async def wait(seconds):
        await asyncio.sleep(seconds)

    async def _trickle(self):
        await self._client.offer(steady(3, output=(2, 4)), 2, self._rng)
        await self._client.drain(30)

    def _enter(self, name, launch):
        stack = self._stacks[name] = ExitStack()
        server = self._running[name] = stack.enter_context(launch)
        log = server.log_path.open(errors="replace")  # It is read only after the process has ended.
        self.logs.setdefault(name, []).append(log)
        return server

    async def _until(self, holds):
        async with asyncio.timeout(180):
            while True:
                with suppress(httpx.HTTPError):
                    if holds(await self._workers()):
                        return
                await asyncio.sleep(0.5)

    async def _workers(self):
        return (await self._ask("GET", "/workers")).json()["workers"]

    @staticmethod
    async def _ask(method, route, **options):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            return (await client.request(method, url_of("router") + route, **options)).raise_for_status()


async def run(session, seed, inboxes):
    """Returns the recording, and the store of the collector that watched."""
    given = ("router",) if session.router_flags is not None else session.servers
    recording = Recording(given=list(given))
    async with Client([PORTS[given[0]]]) as client:
        stage, recording.requests = Stage(session, client, random.Random(seed)), client.requests
        try:
            await stage.open()
            settings = Settings(tuple(Target(name, url_of(name)) for name in given))
            with recording.listening(), Collector(settings) as collector:
                inboxes.listen_to(collector)
                await stage.wait(_SETTLE_S)
                for drill in session.drills:
                    recording.spans.append(await _drill(drill, stage, client, collector.store))
        finally:
            await stage.close()
    recording.keep_logs(stage.logs)
    collector.store.stop()
    return recording, collector.store


async def _drill(drill, stage, client, store):
    start = time.time()
    await stage.offer(USUAL, _LEAD_IN_S)
    staged = time.time()
    acting = asyncio.create_task(drill.act(stage) if drill.act else stage.wait(0))
    await stage.offer(drill.load, drill.seconds)
    while not acting.done():
        await stage.offer(drill.load, 2)
    await acting
    await client.drain(30)
    if drill.mend:
        await drill.mend(stage)
    # An incident is over only after a quiet time, and the next drill must not fall into it.
    await stage.wait(_SETTLE_S)
    if drill.causes and "killed" not in drill.name:
        async with asyncio.timeout(120):
            while any(each.is_trouble for each in store.table(Finding)):
                await stage.wait(0.5)
        await stage.wait(QUIET_S)
    return Span(drill.name, list(drill.causes), start, staged, time.time())
