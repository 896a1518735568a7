"""Opening a million request records, made of those of real SGLang: CPU time, memory, and the Requests tab."""

import lzma
import re
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.measuring import DESKTOP, MEGABYTE, Line, at_most, cost_of
from tests.drills.tuning import EXPORT, recorded
from tests.support.browser import chromium, visiting
from tests.support.processes import serving

RECORDS = 1_000_000
_DRAWN = """() => [...Bokeh.index.all_views()]
  .some((view) => view.glyph?.sx?.length > 1000 && view.has_finished())"""
_START, _PER_S = 1_767_225_600, 12


def write_records(path: Path, lines: list[str]) -> float:
    """The lines over and over, with new ids and times, for about a day. Returns its megabytes."""
    templates = []
    for line in lines:
        line = re.sub(r'("r?id": ")\w{8}', r"\1%(copy)08x", line.replace("%", "%%"))
        line = re.sub(r"(?<=: )\d{10}(?=\.)", "%(second)d", line)
        templates.append(re.sub(r"\d{4}-\d\d-\d\d.\d\d:\d\d:\d\d", "%(clock)s", line) + "\n")
    with path.open("w") as file:
        for number in range(RECORDS):
            second = _START + number // _PER_S
            clock = f"{datetime.fromtimestamp(second, UTC):%F %T}"
            file.write(
                templates[number % len(lines)]
                % {"copy": number // len(lines), "second": second, "clock": clock}
            )
    return path.stat().st_size / MEGABYTE


def _loading(what: str, path: Path, lines: list[str]) -> Iterator[Line]:
    megabytes = write_records(path, lines)
    cpu_s, peak = cost_of("requests", path)
    yield at_most(f"`requests` on a million {what} ({megabytes:,.0f} MB)", cpu_s, 20, "s")
    yield at_most("Its memory", peak, 500, "MB")


def lines() -> Iterator[Line]:
    log = recorded("records").log.splitlines()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        yield from _loading(
            "exported records", path, lzma.decompress(EXPORT.read_bytes()).decode().splitlines()[:600]
        )
        yield from _loading(
            "JSON records, of arrivals and ends",
            path,
            [each for each in log if '"request.' in each[:90]][:1200],
        )
        with (
            chromium() as browser,
            serving("serve", path) as running,
            visiting(browser, running.url, viewport=DESKTOP) as visit,
        ):
            visit.page.locator(".plot canvas").first.wait_for(state="attached")
            began = time.perf_counter()
            visit.page.get_by_role("button", name="Requests", exact=True).click()
            visit.page.wait_for_function(_DRAWN)
            took_s = time.perf_counter() - began
    yield at_most("Opening their tab, until the points are drawn", took_s, 2, "s")
