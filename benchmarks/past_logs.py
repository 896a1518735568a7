"""Opening logs that are made of recorded batch and access lines: speed by CPU time, memory, and the page."""

import re
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.logs import RECORDED, plain, repeat
from benchmarks.measuring import MEGABYTE, Line, at_least, at_most, cost_of
from tests.support.browser import chromium, visiting
from tests.support.processes import serving

_BUSY = [line for line in RECORDED if " batch, " in line or "/generate" in line]
_RANKS = 8


def write_log(path: Path, lines_per_s: int, seconds: float = 86_400, size: float = float("inf")) -> float:
    """The recorded lines over and over, with new times and ranks. Returns its megabytes."""
    start, written, place = datetime(2026, 1, 1, tzinfo=UTC), 0, 0
    tails = [re.sub(r"^\[[\d: -]{19}", "", line) for line in _BUSY]
    tails = [
        re.sub(r"DP\d", f"DP{(n + shift) % _RANKS}", t)
        for shift in range(_RANKS)
        for n, t in enumerate(tails)
    ]
    with path.open("w") as file:
        file.writelines(f"[{start:%F %T}{line[20:]}\n" for line in RECORDED if "max_total_" in line[:200])
        for second in range(int(seconds)):
            stamp = f"[{start + timedelta(seconds=second):%F %T}"
            written += file.write(
                "".join(f"{stamp}{tails[(place + n) % len(tails)]}\n" for n in range(lines_per_s))
            )
            place += lines_per_s
            if written >= size:
                break
    return written / MEGABYTE


def _reporting(what: str, path: Path, megabytes: float) -> Iterator[Line]:
    cpu_s, peak = cost_of("report", path)
    yield at_least(f"`report` on {what}", megabytes / cpu_s, 50, "MB/s")
    yield at_most("Its memory", peak, 500, "MB")


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        megabytes = write_log(path, lines_per_s=24, seconds=10 * 86_400, size=1000 * MEGABYTE)
        yield from _reporting("1 GB of nothing but batch and access lines", path, megabytes)
        with path.open("wb") as file:
            megabytes = sum(map(file.write, repeat(RECORDED, plain, 1000 * MEGABYTE))) / MEGABYTE
        yield from _reporting("1 GB of a recorded log, with its polls and a start each hour", path, megabytes)

        megabytes = write_log(path, lines_per_s=2 * _RANKS)
        with chromium() as browser:
            began = time.perf_counter()
            with serving("serve", path) as running, visiting(browser, running.url) as visit:
                visit.page.locator(".ranks tbody tr").first.wait_for()
                took_s = time.perf_counter() - began
        yield at_most(f"A day of 8 ranks ({megabytes:.0f} MB), from the command to the page", took_s, 6, "s")
