"""A recording of 30 days of 64 ranks: its size, opening all of it, and a snapshot of its last 10 hours.

Nobody waits a month for this. Two simulated hours, with KV events and /metrics, are recorded and thinned.
Copies of the thin files, moved in time, make up the first 29 days, and copies of the whole ones the last.
Their numbers are jittered, so that they pack no better than new ones would. Each day has an incident.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from heapq import merge
from math import inf
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from benchmarks.measuring import MEGABYTE, Line, at_most, cost_of, in_fresh_process
from sglscope.config.settings import Settings
from sglscope.model.records import Event, Finding
from sglscope.simulation import fleet as offline
from sglscope.simulation.scenarios import FleetSpec
from sglscope.storage import formats, tables
from sglscope.storage.recording.folder import MANIFEST_NAME, FolderReader
from sglscope.storage.recording.recorder import Recorder
from sglscope.storage.recording.thinning import Thinner
from sglscope.storage.recording.writer import FolderWriter
from sglscope.watching.collector import Collector
from tests.support.playing import played

BLOCK_S, DAY_S, DAYS = 7200, 86_400, 30
FLUSH_EVERY_S = 5
EXPLORED = ("sglang:time_to_first_token_seconds", "sglang:num_queue_reqs", "token_usage")


def record_a_block(folder: Path) -> None:
    def half(seed: int) -> Iterator:
        for exchange in offline.play(FleetSpec(4, 8, seed=seed), BLOCK_S):
            yield exchange._replace(server=f"{exchange.server}{seed}")

    recorders, evaluate = [], Collector.evaluate

    def evaluate_and_flush(collector: Collector, now: float) -> None:
        evaluate(collector, now)
        recorders[:] = recorders or [Recorder(collector.store, folder, 1 << 40, inf)]
        if round(now) % FLUSH_EVERY_S == 0:
            recorders[0].flush()

    with patch.object(Collector, "evaluate", evaluate_and_flush):
        played(merge(half(1), half(2), key=lambda exchange: exchange.time))
    recorders[0].close()


def moved(rows: pa.Table, seconds: float, jitter: np.random.Generator | None) -> pa.Table:
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    columns["time"] = formats.time_column(formats.times_in(rows) + seconds)
    if "times" in columns:
        times = columns["times"].combine_chunks()
        columns["times"] = pa.ListArray.from_arrays(times.offsets, times.values.to_numpy() + seconds)
    for name, column in columns.items():
        if jitter and name not in ("time", "target", "dp_rank", "le", "route") and len(column.unique()) > 100:
            values = column.to_numpy() * jitter.uniform(0.99, 1.01, len(rows))
            exact = values.round(0 if column.type == pa.int64() else 4)
            columns[name] = pa.array(exact, column.type, from_pandas=True)
    return pa.table(columns)


def record_a_month(block: Path, folder: Path) -> None:
    limits, jitter = (Settings.record_max_bytes, Settings.record_max_age_s), np.random.default_rng(1)
    writer, reader = FolderWriter(folder, *limits, print), FolderReader(block, print)
    shutil.copy(block / MANIFEST_NAME, folder)
    names = {str(path.parent.relative_to(block)) for path in block.rglob("*.parquet")} - {"events"}
    began, server, thinner = reader.parts("targets")[0].start, reader.targets()[0].name, Thinner(reader)
    onsets, last_day = [began + day * DAY_S + 1800 for day in range(DAYS)], began + (DAYS - 1) * DAY_S
    for since in onsets:
        found = Finding(server, "backlog", "warning", (), since, "A backlog.", impact="Users wait.")
        events = [Event.about(found, since), Event.about(replace(found, until=since + 600), since + 600)]
        writer.append("events", tables.records_to_table(Event, events), since, since + 600)

    def append(name: str, pieces: list[pa.Table]) -> None:
        rows = pa.concat_tables(pieces, promote_options="permissive")
        if order := thinner.order(name):
            rows = rows.sort_by([(column, "ascending") for column in order])
        if len(times := formats.times_in(rows)):
            writer.append(name, rows, times.min(), times.max())

    for name in names:
        whole = [(part, part.read()) for part in reader.parts(name)]
        is_summary = name.startswith("minutes") or name == "samples/server"
        is_raw = not is_summary and name.startswith(("samples", "families")) and name != "samples/histograms"
        thin = [rows if is_summary else thinner.thin(name, part, rows) for part, rows in whole]
        for shift in range(0, (DAYS - 1) * DAY_S, DAY_S // 2):
            if not is_raw:
                shifts = range(shift, shift + DAY_S // 2, BLOCK_S)
                append(
                    name,
                    [moved(rows, each, jitter if is_summary else None) for each in shifts for rows in thin],
                )
            elif shift % DAY_S == 0:
                for part, rows in whole:
                    if part.end > began + 1200 and part.start < began + 3000:
                        append(name, [moved(rows, shift, None)])
        if is_raw:  # Thinning leaves an empty file for a quiet time, which shows how far it has come.
            writer.append(name, whole[0][1].slice(0, 0), last_day - 1, last_day - 1)
        for shift in range((DAYS - 1) * DAY_S, DAYS * DAY_S, BLOCK_S):
            for part, rows in whole:
                writer.append(name, moved(rows, shift, None), part.start + shift, part.end + shift)
    with patch("sglscope.storage.recording.writer._THINNING_S", inf):
        writer.thin(began + DAYS * DAY_S, DAY_S, Thinner(FolderReader(folder, print)))
    writer.close()


def open_all(folder: Path, series: str) -> tuple[float, float, float]:
    """The seconds until the page of the whole recording is made, and then that series; and its days."""
    from sglscope.cli.running import prepare_process
    from sglscope.dashboard.app.page import Page
    from sglscope.sources.files import open_history

    prepare_process()
    began = time.process_time()
    page = Page(history := open_history(folder), "server")
    opened = time.process_time()
    page.change(f"tab=explore&series={series}")
    return opened - began, time.process_time() - opened, (history.now() - history.start()) / DAY_S


def recorded_month(scratch: str) -> Path:
    """With BENCH_FOLDER set, it is made only once."""
    block, month = (Path(os.environ.get("BENCH_FOLDER", scratch), name) for name in ("block", "month"))
    if not block.exists():
        in_fresh_process(record_a_block, block)
    if not month.exists():
        in_fresh_process(record_a_month, block, month)
    return month


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        month = recorded_month(scratch)
        size = sum(path.stat().st_size for path in month.rglob("*")) / MEGABYTE
        opening, exploring, (days, *_) = zip(
            *(in_fresh_process(open_all, month, each) for each in EXPLORED), strict=True
        )
        yield at_most(f"{days:.0f} days of 64 ranks on disk", size, 1000, "MB")
        yield at_most("Opening all of it, to the page", np.median(opening), 1.5, "s", ", imports apart")
        slowest = f" (`{EXPLORED[np.argmax(exploring)]}`)"
        yield at_most("Its Explore tab, with the slowest of three series", max(exploring), 2, "s", slowest)
        seconds, peak = cost_of("snapshot", month, "--last", "10h", "-o", path := Path(scratch, "a.html"))
        remark = f" (a file of {path.stat().st_size / MEGABYTE:.0f} MB)"
        yield at_most("A snapshot of its last 10 hours", seconds, 10, "s", remark)
        yield at_most("The memory of that", peak, 600, "MB")
