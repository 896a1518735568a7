"""The KV subscriber's speed and memory.

Publishers run in another process, and each case in a fresh one, so CPU time and memory are the subscriber's
alone, ZeroMQ's thread included. A block is one hash in a store or a removal.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from random import Random
from typing import NamedTuple

import numpy as np
import psutil
import zmq

from benchmarks.measuring import MEGABYTE, Line, at_least, in_fresh_process
from sglscope.collectors.kv.sockets import allow_many_files
from sglscope.config.settings import Settings
from sglscope.model.records import KvStream
from sglscope.model.targets import KvEndpoint, Target
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.watching.collector import Collector
from tests.collectors.kv.events import CLEARED, Lru, payload, zipf_requests
from tests.collectors.kv.publisher import ANY_PORT
from tests.collectors.kv.watch import Watch
from tests.support.waiting import wait_for

SPAWN = get_context("spawn")
FLOOD_S = 10


class Case(NamedTuple):
    name: str
    ranks: int
    page: int
    capacity: int  # this and the next in blocks
    prompt: int
    requests: int  # per rank
    event_per_block: bool = False


CASES = (
    Case("8 ranks, page 16", 8, 16, 20_000, 64, 3000),
    Case("the same, an event per block", 8, 16, 20_000, 64, 3000, event_per_block=True),
    Case("8 ranks, page 1, 2M tokens each", 8, 1, 2_000_000, 2000, 3000),
    Case("512 ranks, page 16", 512, 16, 4000, 64, 250),
)


def traffic(case: Case) -> tuple[list[bytes], int]:
    """A batch per request to an LRU cache that holds a tenth of the documents, and the blocks in them."""
    cache, bodies, blocks = Lru(case.capacity, case.page), [], 0
    documents = 10 * case.capacity // case.prompt
    for number, request in enumerate(zipf_requests(Random(1), documents, case.prompt, case.requests)):
        events = [event for event in cache.request(request) if event["block_hashes"]]
        blocks += sum(len(event["block_hashes"]) for event in events)
        if case.event_per_block:
            events = [single for event in events for single in one_by_one(event)]
        if events:
            bodies.append(payload(*events, time=float(number)))
    return bodies, blocks


def one_by_one(event: dict) -> Iterator[list]:
    """As arrays, in the manner of 0.5.9 to 0.5.14."""
    tokens = {"token_ids": event["token_ids"][: event["block_size"]]} if "token_ids" in event else {}
    for block in event["block_hashes"]:
        yield list((event | tokens | {"block_hashes": [block]}).values())


def publish(case: Case, flood: bool, pipe: Connection) -> None:
    """Every rank sends the same batches. Outside a flood none is dropped, and a clear marks the end."""
    bodies, blocks = traffic(case)
    with closing(pipe), zmq.Context() as context:
        sockets = [context.socket(zmq.XPUB) for _ in range(case.ranks)]
        for socket in sockets:
            socket.xpub_nodrop, socket.linger = not flood, 0
            socket.bind(ANY_PORT)
        pipe.send(([socket.last_endpoint.decode() for socket in sockets], blocks * case.ranks))
        for socket in sockets:
            socket.recv()
        pipe.recv()
        deadline = time.monotonic() + FLOOD_S
        for sequence, body in enumerate(bodies * 10_000 if flood else [*bodies, payload(CLEARED, time=1e9)]):
            for socket in sockets:
                socket.send_multipart([b"", sequence.to_bytes(8), body])
            if flood and time.monotonic() > deadline:
                break
        pipe.send("sent")
        pipe.recv()
        context.destroy()


@contextmanager
def publishing(case: Case, flood: bool = False) -> Iterator[tuple[Connection, dict[int, KvEndpoint], int]]:
    pipe, far_end = SPAWN.Pipe()
    process = SPAWN.Process(target=publish, args=(case, flood, far_end), daemon=True)
    process.start()
    endpoints, blocks = pipe.recv()
    yield pipe, dict(enumerate(map(KvEndpoint, endpoints))), blocks
    pipe.send("stop")
    process.join()


def speed(case: Case) -> Line:
    with publishing(case) as (pipe, endpoints, blocks), closing(Watch()) as watch:
        store, process = watch.store, psutil.Process()
        store.update_target("a", settings={"max_total_num_tokens": case.capacity * case.page})
        watch.follow(kv_endpoints=endpoints)
        wait_for(lambda: [row.state for row in store.table(KvStream)] == ["partial"] * case.ranks)
        before = peak = process.memory_info().rss
        one_in, cpu_before = 1, time.process_time()
        pipe.send("go")

        def finished() -> bool:
            nonlocal peak, one_in
            rows = store.table(KvStream)
            peak, one_in = max(peak, process.memory_info().rss), max(one_in, rows[0].sampled_one_in)
            return all(row.clears for row in rows)

        wait_for(finished, timeout=600)
        cpu_s = time.process_time() - cpu_before
        assert not any(row.lost_batches or row.decode_errors for row in store.table(KvStream))
    remark = f" ({(peak - before) / MEGABYTE:.0f} MB, 1 in {one_in} tracked)"
    return at_least(f"Blocks per CPU second: {case.name}", round(blocks / cpu_s, -4), 300_000, "", remark)


def flood(case: Case) -> Line:
    with publishing(case, flood=True) as (pipe, endpoints, _), FleetThread(FleetSpec(1, 1)) as fleet:
        target = Target("a", fleet.servers[0].url, kv_endpoints=endpoints)
        with Collector(Settings((target,))) as collector:
            store = collector.store
            wait_for(lambda: store.target("a").model and len(store.table(KvStream)) == case.ranks)
            pipe.send("go")
            began = time.time()
            pipe.recv()
            polls = store.series("a", ["up", "poll_duration_s", "poll_lateness_s"], began)
            lost = sum(row.lost_batches for row in store.table(KvStream))
    slowest_s = np.max(polls["poll_duration_s"] + polls["poll_lateness_s"])
    answered = int(polls["up"].sum())
    measured = (
        f"{lost:,} batches lost; {answered} of {len(polls)} polls answered, within {slowest_s * 1000:.0f} ms"
    )
    return Line(f"A flood of {FLOOD_S} s", measured, "polls go on", answered >= FLOOD_S - 1)


def lines() -> Iterator[Line]:
    allow_many_files()
    for case in CASES:
        yield in_fresh_process(speed, case)
    yield in_fresh_process(flood, CASES[0])
