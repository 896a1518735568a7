"""Holds the estimated saving against real SGLang: `python -m benchmarks.cache_sizing [PORT]`.

Each seeded workload runs at capacity C, where sglscope predicts what 2C would save, and then at 2C. The real
saving is the difference in prompt tokens that the server says it computed.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import NamedTuple

from sglscope.config.settings import Settings
from sglscope.insights.cache import Sizing, sizing
from sglscope.model.catalog import KV
from sglscope.model.records import KvStream
from sglscope.model.targets import Target
from sglscope.watching.collector import Collector
from tests.real.servers import sglang
from tests.real.traffic import client
from tests.support.waiting import wait_for

CAPACITY = 8192
REQUESTS = 300
OUTPUT_TOKENS = 4
TARGET = "real"

Prompt = list[int]


def text(random: Random, fewest: int, most: int) -> Prompt:
    return [random.randrange(256) for _ in range(random.randint(fewest, most))]


def popular_documents(random: Random) -> Iterator[Prompt]:
    """Questions about 120 documents of Zipf popularity."""
    documents = [text(random, 200, 600) for _ in range(120)]
    weights = [1 / (place + 1) for place in range(len(documents))]
    for document in random.choices(documents, weights, k=REQUESTS):
        yield document + text(random, 10, 50)


def conversations(random: Random) -> Iterator[Prompt]:
    """32 chats at a time behind one system prompt, each growing until it ends."""
    system = text(random, 256, 256)
    chats = [system] * 32
    for _ in range(REQUESTS):
        place = random.randrange(len(chats))
        chats[place] = (chats[place] if len(chats[place]) < 1000 else system) + text(random, 80, 200)
        yield chats[place]


def documents_among_noise(random: Random) -> Iterator[Prompt]:
    """30 equally likely documents; three prompts in ten are never seen again."""
    documents = [text(random, 300, 700) for _ in range(30)]
    for _ in range(REQUESTS):
        yield (
            text(random, 200, 800)
            if random.random() < 0.3
            else random.choice(documents) + text(random, 10, 50)
        )


def loop_at_the_edge(random: Random) -> Iterator[Prompt]:
    """A loop through as much as 2C holds. Either all of it fits or little does, which is the worst case."""
    documents = [text(random, 513, 513) for _ in range(2 * CAPACITY // 512)]
    for number in range(REQUESTS // 2):
        yield documents[number % len(documents)]


# With the number of requests in flight.
WORKLOADS = {popular_documents: 1, conversations: 4, documents_among_noise: 8, loop_at_the_edge: 1}


class Run(NamedTuple):
    computed_tokens: int
    estimate: Sizing


def run_all(capacity: int, port: int | None) -> list[Run]:
    with (
        sglang("1.0.1", "--dp-size", "1", "--max-total-tokens", str(capacity), port=port) as server,
        Collector(Settings((Target(TARGET, server.url),))) as collector,
        client(server.port, timeout=180) as http,
    ):
        store = collector.store

        def flush() -> float:
            """Returns a time by which every earlier event has been counted."""
            (before,) = wait_for(lambda: [row for row in store.table(KvStream) if row.state == "exact"])
            wait_for(lambda: http.post("/flush_cache").is_success)
            wait_for(lambda: store.table(KvStream)[0].clears > before.clears)
            seen = time.time()
            wait_for(lambda: store.latest(TARGET, KV).time > seen)
            return time.time()

        def compute(prompt: Prompt) -> int:
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": OUTPUT_TOKENS}}
            meta = http.post("/generate", json=body).raise_for_status().json()["meta_info"]
            return meta["prompt_tokens"] - meta["cached_tokens"]

        runs, start = [], flush()
        for workload, in_flight in WORKLOADS.items():
            with ThreadPoolExecutor(in_flight) as pool:
                computed = sum(pool.map(compute, workload(Random(1))))
            end = flush()
            runs.append(Run(computed, sizing(store, [TARGET], start, end)))
            start = end
        return runs


def main(port: int | None = None) -> None:
    small, large = run_all(CAPACITY, port), run_all(2 * CAPACITY, port)
    print(f"{'':<24}{'at C':>9}{'at 2C':>9}{'saved':>9}{'predicted':>11}{'error':>9}{'re-stored':>11}")
    for workload, at_c, at_2c in zip(WORKLOADS, small, large, strict=True):
        saved, predicted = at_c.computed_tokens - at_2c.computed_tokens, at_c.estimate.saved_tokens[2]
        error = f"{predicted / saved - 1:+.1%}" if saved else "-"
        print(
            f"{workload.__name__:<24}{at_c.computed_tokens:>9,}{at_2c.computed_tokens:>9,}{saved:>9,}"
            f"{predicted:>11,}{error:>9}{at_c.estimate.restored_share:>11.0%}  {at_c.estimate.accuracy}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
