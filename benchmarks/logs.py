"""How fast, and in how much memory, a large log is read: `python -m benchmarks.logs [MEGABYTES]`."""

import gzip
import json
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from multiprocessing import get_context
from pathlib import Path

from sglscope.collectors.protocol.access_log import LogDecoder
from sglscope.collectors.protocol.deprecations import ROUTES
from sglscope.collectors.sources.logs import read_log
from tests.support.recordings import Recording

MEGABYTE = 1_000_000
RECORDED = Recording("1.0.1").bytes("server.log").decode().splitlines()
ONLY_CALLS = [
    line for line in Recording("0.5.20").bytes("server.log").decode().splitlines() if "/get_" in line
]
RECORDED_HOUR = re.compile(r"\d{4}-\d\d-\d\d \d\d")


def plain(line: str, hour: str) -> str:
    return line


def docker(line: str, hour: str) -> str:
    record = {"log": line + "\n", "stream": "stdout", "time": f"{hour.replace(' ', 'T')}:00:00.123456789Z"}
    return json.dumps(record, separators=(",", ":"))


def repeat(lines: list[str], wrap: Callable[[str, str], str], size: int) -> Iterator[bytes]:
    """The lines over and over, an hour later each time, so that no cache of times flatters the result."""
    template = "".join(wrap(RECORDED_HOUR.sub("@HOUR@", line), "@ISO@") + "\n" for line in lines).encode()
    moment = datetime(2026, 1, 1, tzinfo=UTC)
    while size > 0:
        moment += timedelta(hours=1)
        hour = f"{moment:%Y-%m-%d %H}".encode()
        text = template.replace(b"@HOUR@", hour).replace(b"@ISO@", hour.replace(b" ", b"T"))
        size -= len(text)
        yield text


def read(path: Path) -> tuple[int, float, float, float]:
    """Calls, seconds, seconds of processor time, and the process's peak memory in megabytes."""
    began, cpu_before = time.perf_counter(), time.process_time()
    calls = sum(1 for _ in read_log(str(path), LogDecoder(ROUTES)))
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return calls, seconds, cpu_seconds, peak / MEGABYTE


def measure(name: str, text: Iterator[bytes], compress: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        with gzip.open(path, "wb", compresslevel=1) if compress else path.open("wb") as file:
            megabytes = sum(map(file.write, text)) / MEGABYTE
        # A process of its own, so that the peak is the reader's alone.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            calls, seconds, cpu_seconds, peak = pool.submit(read, path).result()
    print(
        f"{name:<24}{megabytes:>6.0f} MB{calls:>11,} calls{megabytes / seconds:>6.0f} MB/s"
        f" ({megabytes / cpu_seconds:.0f} per CPU second){peak:>5.0f} MB peak"
    )


def main(megabytes: int = 1000) -> None:
    size = megabytes * MEGABYTE
    measure("as recorded", repeat(RECORDED, plain, size))
    measure("gzip", repeat(RECORDED, plain, size // 4), compress=True)
    measure("Docker's JSON lines", repeat(RECORDED, docker, size // 4))
    measure("only calls and warnings", repeat(ONLY_CALLS, plain, size // 10))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
