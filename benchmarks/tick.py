"""What one viewer of the Overview costs per tick: `sglscope demo` with its incident, seen in Chromium."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.measuring import DESKTOP, Line, amount, at_least, cpu_of, in_fresh_process, main_thread_cpu_s
from tests.support.browser import chromium, visiting
from tests.support.processes import serving

FLEETS = (8, 64, 512, 1024)
TICKS = 140  # enough to take in the tick that sends a heat map afresh
POINTS = 300
BEAT = "Bokeh.documents[0].get_model_by_name('shell').data.content.beat"


def tick_costs(browser, ranks: int) -> tuple[float, list[int], float]:
    """Milliseconds in the server, the bytes of each tick, and milliseconds in the browser."""
    sizes = [0]

    def count(event: dict) -> None:
        frame = event["response"]
        sizes[-1] += len(frame["payloadData"].encode()) * (3 if frame["opcode"] == 2 else 4) // 4
        if '"beat"' in frame["payloadData"]:
            sizes.append(0)

    def totals() -> np.ndarray:
        metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
        return np.array([main_thread_cpu_s(server.process.pid), metrics["TaskDuration"], page.evaluate(BEAT)])

    with (
        serving("demo", "--servers", ranks // 8, "--ranks", 8, "--history", POINTS) as server,
        visiting(browser, "about:blank", viewport=DESKTOP) as visit,
    ):
        page = visit.page
        page.context.unroute_all()
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        tools.send("Network.enable")
        page.goto(f"{server.url}?window={POINTS}")
        page.wait_for_selector(".finding")
        page.wait_for_function(f"{BEAT} > 20", polling=500)
        tools.on("Network.webSocketFrameReceived", count)
        before = totals()
        page.wait_for_function(f"{BEAT} > {before[2] + TICKS}", polling=2000, timeout=600_000)
        server_s, browser_s, ticks = totals() - before
    return 1000 * server_s / ticks, sizes[1:-1], 1000 * browser_s / ticks


def dynamic_map_ms(ranks: int = 64) -> float:
    """The four charts as plain DynamicMaps. Nothing is serialised or sent, which flatters them."""
    import holoviews as hv
    import panel as pn
    from bokeh.document import Document

    hv.extension("bokeh")
    pipe, random = hv.streams.Pipe(), np.random.default_rng(1)

    def curves(data: np.ndarray) -> hv.NdOverlay:
        times = time.time() + np.arange(POINTS)
        return hv.NdOverlay({rank: hv.Curve((times, values)) for rank, values in enumerate(data)})

    pipe.send(random.random((ranks, POINTS)))
    document = Document()
    document.add_root(
        pn.Column(*(hv.DynamicMap(curves, streams=[pipe]) for _ in range(4))).get_root(document)
    )
    return 1000 * np.median([cpu_of(lambda: pipe.send(random.random((ranks, POINTS)))) for _ in range(7)])


def lines() -> Iterator[Line]:
    with chromium() as browser:
        for ranks in FLEETS:
            server_ms, sizes, browser_ms = tick_costs(browser, ranks)
            mean_kb, most_kb = np.mean(sizes) / 1000, max(sizes) / 1000
            yield Line(
                f"One tick at {ranks:,} ranks: server; mean and largest size; browser",
                f"{amount(server_ms, 'ms')}; {mean_kb:.0f} and {most_kb:.0f} KB; {browser_ms:.0f} ms",
                "≤ 15 ms; 60 KB; 200 ms",
                bool(server_ms <= 15 and most_kb <= 60 and browser_ms <= 200),
            )
            if ranks == 64:
                plain_ms = in_fresh_process(dynamic_map_ms)
                remark = f" ({amount(plain_ms, 'ms')})"
                yield at_least(
                    "A DynamicMap's tick over ours, 64 ranks", plain_ms / server_ms, 20, "×", remark
                )
