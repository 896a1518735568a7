"""`sglscope callers` on large logs made of recorded lines: speed by the clock, and peak memory."""

import gzip
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.measuring import MEGABYTE, Line, amount, at_least, memory_mb
from tests.support.processes import COMMAND
from tests.support.recordings import Recording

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


def measure(text: Iterator[bytes], compress: bool = False) -> tuple[float, str]:
    """Megabytes of text per second, and a remark on memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        with gzip.open(path, "wb", compresslevel=1) if compress else path.open("wb") as file:
            megabytes = sum(map(file.write, text)) / MEGABYTE
        began, peak = time.perf_counter(), 0.0
        with subprocess.Popen([*COMMAND, "callers", path], stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                peak = max(peak, memory_mb(process.pid))
                time.sleep(0.02)
            assert b"/get_load" in process.stdout.read()
        return megabytes / (time.perf_counter() - began), f" ({peak:.0f} MB of memory)"


def lines() -> Iterator[Line]:
    size = 1000 * MEGABYTE
    speed, memory = measure(repeat(RECORDED, plain, size))
    yield at_least("`callers` on 1 GB as SGLang writes it", speed, 100, "MB/s", memory)
    for what, text, compress in (
        ("250 MB, gzipped", repeat(RECORDED, plain, size // 4), True),
        ("250 MB of Docker's JSON lines", repeat(RECORDED, docker, size // 4), False),
        ("100 MB of nothing but legacy calls", repeat(ONLY_CALLS, plain, size // 10), False),
    ):
        speed, memory = measure(text, compress)
        yield Line(what, amount(speed, "MB/s") + memory)
