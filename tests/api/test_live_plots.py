"""Live plots and the page's parts, in real JupyterLab and under `panel serve`."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.api.fleets import ROOT
from tests.api.lab import command, jupyterlab, notebook_of, run_cell, wait_for_kernel
from tests.support.browser import visiting
from tests.support.waiting import wait_patiently

LAYOUT = """both = fleet.plot("num_running_reqs", live=True) * fleet.plot("num_waiting_reqs", live=True)
both.opts(title="Both") + fleet.plot("sglang:generation_tokens_total", live=True)"""
CELLS = [
    "import asyncio, threading, holoviews as hv, sglscope\n"
    "fleet = sglscope.demo(servers=1, ranks=2, history=0).wait(2)",
    LAYOUT,
    'fleet.live(lambda frame: hv.Curve(frame.groupby("time").token_usage.max().tz_localize(None)))',
    'fleet.view("tiles")',
    "",
]
COMPOSED, OWN, TILES, SPARE = 1, 2, 3, 4
FIGURES = (
    """[...Bokeh.index.all_views()].filter((view) => view.model.type === "Figure" && view.el.isConnected)"""
)
LEFT_BEHIND = """from sglscope.dashboard.ticks import ticks_of
timers = [each for each in asyncio.get_running_loop()._scheduled if "_keep_ticking" in repr(each)]
threads = [each for each in threading.enumerate() if "sglscope" in each.name and "look-up" not in each.name]
print("left", len(ticks_of(fleet._history).subscribers), len(timers), len(threads))"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home, size = tmp_path_factory.mktemp("lab"), {"width": 1440, "height": 1800}
    with jupyterlab(home, notebook_of(CELLS)) as url, visiting(browser, url, viewport=size) as visit:
        wait_for_kernel(visit.page)
        command(visit.page, "notebook:run-all-cells")
        expect(visit.page.locator(".tile").first).to_be_visible()
        visit.page.wait_for_function(f"{FIGURES}.length === 3")
        yield visit.page
    assert visit.strays == []


def ends(page):
    return page.evaluate(f"{FIGURES}.map((view) => view.model.x_range.end)")


def wait_until_all_move(page):
    page.wait_for_function(
        f"(ends) => {FIGURES}.every((view, n) => view.model.x_range.end > ends[n])", arg=ends(page)
    )


def test_a_composed_layout_and_a_function_of_a_frame_move_and_fit_the_window(lab):
    wait_until_all_move(lab)
    assert lab.evaluate(f"Math.max(...{FIGURES}.map((view) => view.el.getBoundingClientRect().right))") < 1440
    assert min(lab.evaluate(f"{FIGURES}.map((view) => view.frame.bbox.width)")) > 150
    expect(lab.locator("[data-mime-type*=stderr]")).to_have_count(0)


def test_a_pan_is_kept_while_data_comes_until_it_is_reset(lab):
    # On a busy machine the button can rest for 300 ms, which Bokeh takes for a long press and not a drag.
    lab.evaluate(f"{FIGURES}[0].canvas_view.ui_event_bus.ui_gestures.constructor.press_threshold = 1e6")
    box = lab.evaluate(f"{FIGURES}[0].el.getBoundingClientRect().toJSON()")
    lab.mouse.move(box["x"] + 150, box["y"] + 150)
    lab.mouse.down()
    lab.mouse.move(box["x"] + 250, box["y"] + 150, steps=3)
    times = f"{FIGURES}[0].model.x_range"
    # Data comes while the button is still held, too.
    lab.wait_for_function(f"{times}.reset_end > {lab.evaluate(f'{times}.reset_end')}")
    lab.mouse.up()
    kept, newest = lab.evaluate(f"[{times}.end, {times}.reset_end]")
    lab.wait_for_function(f"{times}.reset_end > {newest} + 1500")
    assert ends(lab)[0] == kept < newest
    lab.evaluate(f"{FIGURES}[0].reset()")
    wait_until_all_move(lab)


def test_running_the_cell_twenty_times_leaves_nothing_behind(lab):
    def left_behind(mark):
        run_cell(lab, SPARE, LEFT_BEHIND.replace("left", mark))
        output = lab.locator(".jp-Cell").nth(SPARE).locator(".jp-OutputArea-output")
        expect(output).to_contain_text(mark)
        return output.inner_text().split()[1:]

    before, prompt = left_behind("before"), lab.locator(".jp-Cell").nth(COMPOSED).locator(".jp-InputPrompt")
    first = int(lab.locator(".jp-Cell").nth(SPARE).locator(".jp-InputPrompt").inner_text().strip("[]: \n"))
    for run in range(1, 21):
        run_cell(lab, COMPOSED)
        expect(prompt).to_have_text(f"[{first + run}]:")
    lab.wait_for_function(f"{FIGURES}.length === 3")
    wait_until_all_move(lab)
    assert left_behind("after") == before
    assert int(before[0]) > 0


def test_after_a_reload_a_part_goes_on_or_says_to_run_its_cell_again(lab):
    """Whether JupyterLab reconnects a restored output to the kernel differs from one reload to the next."""
    lab.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lab.reload()
    alert, tiles, seen = lab.locator(".app [role=alert]"), lab.locator(".tiles"), set()

    def goes_on():
        seen.add(tiles.text_content())
        return len(seen) > 3

    wait_patiently(lambda: "Run this cell again" in alert.text_content() or goes_on())
    wait_for_kernel(lab)
    run_cell(lab, TILES)
    expect(alert).to_be_hidden()
    expect(tiles).not_to_have_text(tiles.text_content())


@contextmanager
def panel_serve(folder, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--address", "127.0.0.1", "--port", str(port), "--allow-websocket-origin", f"127.0.0.1:{port}"]
    with (log := folder / "log").open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", "panel", "serve", name, *address],
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        wait_patiently(lambda: "app running at" in log.read_text())
        yield f"http://127.0.0.1:{port}/{name.removesuffix('.ipynb')}", process
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()
        process.wait()


def test_panel_serve_makes_an_app_of_the_example_with_one_collector(browser, tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path, dirs_exist_ok=True)
    with panel_serve(tmp_path, "6-own-rule.ipynb") as (url, process), visiting(browser, url) as first:
        expect(first.page.locator(".ranks tbody tr")).to_have_count(4)
        fleets = len(process.children())  # Each simulated fleet is a process.
        with visiting(browser, url) as second:
            for page in (first.page, second.page):
                page.wait_for_function(f"{FIGURES}.length === 1")
                wait_until_all_move(page)
            assert len(process.children()) == fleets > 0
        first.page.locator("select").select_option("token_usage")
        first.page.wait_for_function(f"{FIGURES}[0]?.model.title.text === 'token_usage'")
        wait_until_all_move(first.page)
        ranks = first.page.locator(".ranks")
        expect(ranks).not_to_have_text(ranks.text_content())
        assert first.errors == []
