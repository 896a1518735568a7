"""Runs a session's drills on real SGLang, while the ordinary collector watches with its default settings."""

import asyncio
import os
import random
import socket
import time
from contextlib import nullcontext, suppress

from sglscope.config.settings import Settings
from sglscope.model.catalog import SERVER
from sglscope.model.targets import Target
from sglscope.watching.collector import Collector
from tests.drills.client import Client, steady
from tests.drills.plan import STEP_S
from tests.drills.recording import TARGET, Recording, Span
from tests.real.servers import launched, wait_until
from tests.real.traffic import call

_KEY = "drills"
_LEAD_IN_S = 10
_DRAIN_S = 25
_LINGER_S = 2.5  # SGLang counts a stream's response two seconds after its end.


class Stage:
    def __init__(self, server, client, store):
        self._server, self._client, self._store = server, client, store
        self.port = server.port
        self._pids = {}

    async def command(self, route, **body):
        for port in self._client.ports:
            status = await self._client.command(port, route, _KEY, **body)
            assert status == 200, f"{route} answered {status}"

    async def signal(self, rank, number):
        self._pids[rank] = self._pids.get(rank) or self._server.scheduler_pid(rank)
        os.kill(self._pids[rank], number)

    async def fill_session(self):
        """Open a streaming session, which holds the memory of its first turn from then on."""
        await self.command("/open_session", capacity_of_str_len=4000, session_id="s", streaming=True)
        turn = steady(
            50, prompt=(600, 600), extra=lambda _: {"session_params": {"id": "s"}}, most_in_flight=1
        )
        await self._client.offer(turn, 0.2, random.Random(1))

    async def quiet(self):
        """Let the open requests end. Returns a time just after the first scrape that has them all."""
        await self._client.drain(_DRAIN_S)
        after = time.time() + _LINGER_S
        with suppress(TimeoutError):
            async with asyncio.timeout(15):
                while not ((sample := self._store.latest(TARGET, SERVER)) and sample.time > after):
                    await asyncio.sleep(0.05)
        return time.time()


def run(session, seed, inboxes=None):
    """Returns the recording, and the store of the collector that watched."""
    recording = Recording()
    with launched("1.0.1", "--admin-api-key", _KEY, *session.flags, env=session.env) as server:
        # Before the port is open, a server that starts cannot be told from one that is gone.
        wait_until(server, lambda: _is_open(server.port))
        with recording.listening(), Collector(Settings((Target(TARGET, server.url),))) as collector:
            began = time.time()
            wait_until(server, server.is_ready)
            # The Rust front end can say that it is ready before its second listener is open.
            wait_until(server, lambda: _is_open(server.port + session.listeners - 1))
            with inboxes.told_by(collector, recording) if inboxes else nullcontext():
                asyncio.run(_drill(session, server, collector.store, recording, began, random.Random(seed)))
        recording.keep_log(server.log_path.read_text(errors="replace"), call(server.port, "/metrics").text)
    collector.store.stop()
    return recording, collector.store


async def _drill(session, server, store, recording, began, rng):
    async with Client([server.port + offset for offset in range(session.listeners)]) as client:
        stage, recording.requests = Stage(server, client, store), client.requests
        await stage.command("/slow_down", forward_sleep_time=STEP_S)
        start = await stage.quiet()
        recording.spans.append(Span("start-up", [], began, began, start))
        for drill in session.drills:
            if drill.causes:
                await client.offer(session.usual, _LEAD_IN_S, rng)
            staged = time.time()
            if drill.begin:
                await drill.begin(stage)
            await client.offer(
                drill.load(recording, store) if callable(drill.load) else drill.load, drill.seconds, rng
            )
            if drill.end:
                await drill.end(stage)
            if drill.name == "killed-scheduler":  # Its requests will never end.
                await client.drain(0)
            end = await stage.quiet()
            recording.spans.append(Span(drill.name, list(drill.causes), start, staged, end))
            start = end


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
