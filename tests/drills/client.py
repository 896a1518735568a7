"""A load client that writes down what each request really got. It shares no code with sglscope."""

import asyncio
import json
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from tests.real.traffic import EOS


@dataclass(frozen=True)
class Load:
    """Requests that arrive at `rate(t)` per second, whether or not the earlier ones have been answered."""

    rate: Callable[[float], float]
    prompt: tuple[int, int] = (30, 90)  # The fewest and the most tokens.
    output: tuple[int, int] = (16, 48)
    stream: bool = True
    patience_s: float = 600
    extra: Callable[[random.Random], dict] = lambda _: {}  # More fields of the request.
    most_in_flight: int = 1500
    sender: Callable[[random.Random], str] | None = None  # It is sent as the header x-client-id.


def steady(rate, **options):
    return Load(lambda _: rate, **options)


@dataclass
class Request:
    sent: float
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    tokens: int = 0
    outcome: str = "open"  # In the end it is ok, failed or gave-up.
    id: str | None = None
    sender: str | None = None
    prompt_tokens: int | None = None


@dataclass
class Client:
    ports: list[int]
    requests: list[Request] = field(default_factory=list)
    _tasks: set = field(default_factory=set)

    async def __aenter__(self):
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_):
        await self.drain(0)
        await self._session.close()

    async def offer(self, load, seconds, rng):
        """Send the load for so long. Requests that are still open afterwards carry on."""
        began, peak = time.monotonic(), max(load.rate(t / 10) for t in range(int(seconds * 10)))
        due = 0.0
        while (due := due + (rng.expovariate(peak) if peak else math.inf)) < seconds:
            await asyncio.sleep(began + due - time.monotonic())
            if rng.random() * peak < load.rate(due) and len(self._tasks) < load.most_in_flight:
                self._tasks.add(task := asyncio.create_task(self._send(load, rng)))
                task.add_done_callback(self._tasks.discard)
        await asyncio.sleep(began + seconds - time.monotonic())

    async def drain(self, seconds):
        """Wait so long for the open requests, and then give them up."""
        if self._tasks and seconds:
            await asyncio.wait(self._tasks, timeout=seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def command(self, port, route, key, **body):
        headers = {"Authorization": f"Bearer {key}"}
        async with self._session.post(self._url(port, route), json=body, headers=headers) as reply:
            return reply.status

    async def _send(self, load, rng):
        # With ignore_eos, 1.0.1 would reserve memory for the whole output and never retract.
        sampling = {"max_new_tokens": rng.randint(*load.output), "logit_bias": {str(EOS): -100}}
        body = {"input_ids": rng.choices(range(256), k=rng.randint(*load.prompt)), "stream": load.stream}
        body |= {"sampling_params": sampling, **load.extra(rng)}
        self.requests.append(request := Request(time.time(), sender=load.sender and load.sender(rng)))
        request.prompt_tokens = len(body["input_ids"])
        headers = {"x-client-id": request.sender} if request.sender else {}
        try:
            url = self._url(rng.choice(self.ports), "/generate")
            async with (
                asyncio.timeout(load.patience_s),
                self._session.post(url, json=body, headers=headers) as reply,
            ):
                request.outcome = "ok" if reply.status == 200 and await _read(reply, request) else "failed"
        except TimeoutError:
            request.outcome = "gave-up"
        except aiohttp.ClientError:
            request.outcome = "failed"
        finally:
            request.outcome = "gave-up" if request.outcome == "open" else request.outcome
            request.ended = time.time()

    @staticmethod
    def _url(port, route):
        return f"http://127.0.0.1:{port}{route}"


async def _read(reply, request):
    """Whether the answer came to its proper end."""
    finished = False
    async for line in reply.content:
        if (text := line.removeprefix(b"data:").strip()) in (b"", b"[DONE]") or line.startswith(
            (b":", b"event:")
        ):
            continue
        facts = json.loads(text).get("meta_info") or {}
        request.id = facts.get("id", request.id)
        reason = (facts.get("finish_reason") or {}).get("type")
        finished = reason in ("length", "stop")
        if reason != "abort" and facts.get("completion_tokens", 0) > request.tokens:
            request.tokens, request.last_token = facts["completion_tokens"], time.time()
            request.first_token = request.first_token or request.last_token
    return finished
