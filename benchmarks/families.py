"""What it costs to keep every series of eight servers of eight ranks, made of real scrapes, for an hour."""

import gc
import re
from collections.abc import Iterator
from itertools import cycle

from benchmarks.measuring import Line, at_most, cpu_of, in_fresh_process, memory_mb
from sglscope.storage.memory import Store
from sglscope.watching.families import FamilyWriter
from tests.drills.tuning import recorded

SERVERS, RANKS, SCRAPE_S, HOUR_S = 8, 8, 10, 3600


def _with_more_ranks(body: str) -> bytes:
    """Each line of rank 1 is repeated for the further ranks."""

    def repeated(line: re.Match[str]) -> str:
        return "".join(line[0].replace('dp_rank="1"', f'dp_rank="{rank}"') for rank in range(1, RANKS))

    return re.sub(r'(?m)^.*dp_rank="1".*\n', repeated, body).encode()


def measure() -> tuple[float, float, int]:
    bodies = [_with_more_ranks(body) for _, kind, body in recorded("records").replies if kind == "metrics"][
        6:
    ]
    store = Store()
    writers = [FamilyWriter(store, f"server-{number}") for number in range(SERVERS)]

    def an_hour() -> None:
        for time, body in zip(range(0, HOUR_S + 600, SCRAPE_S), cycle(bodies), strict=False):
            for writer in writers:
                writer.add(1e9 + time, body)
                writer.write()

    gc.collect()
    before = memory_mb()
    cpu_s = cpu_of(an_hour)
    series = sum(len(own.keys) for *_, own in store.families.each(["server-0"], 0, 2e9))
    return memory_mb() - before, 100 * cpu_s / (HOUR_S + 600), series


def lines() -> Iterator[Line]:
    megabytes, percent, series = in_fresh_process(measure)
    yield at_most(f"Memory for an hour of all {SERVERS} × {series:,} series", megabytes, 100, "MB")
    yield at_most("Their share of a core", percent, 3, "%")
