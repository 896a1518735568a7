"""The page, its parts and live plots in real JupyterLab. The tests share one notebook, and run in order."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.figures import FIGURES, ends, notices, wait_until_all_move
from tests.api.lab import command, jupyterlab, notebook_of, run_cell, wait_for_kernel
from tests.dashboard.pages import drag
from tests.support.browser import visiting
from tests.support.waiting import wait_patiently

CELLS = [
    "import asyncio, threading, holoviews as hv, panel as pn, sglscope\n"
    "fleet = sglscope.demo(servers=1, ranks=2, history=0).wait(2)",
    "fleet.dashboard()",
    "fleet.plot('token_usage')",
    "",
    "",
]
DASHBOARD, PLOT, TILES, SPARE = 1, 2, 3, 4
COMPOSED = DASHBOARD  # The live plots take the page's place, since the two together keep the browser busy.
LAYOUT = """both = fleet.plot("num_running_reqs", live=True) * fleet.plot("num_waiting_reqs", live=True)
both.opts(title="Both") + fleet.plot("sglang:generation_tokens_total", live=True)"""
OF_A_FRAME = 'fleet.live(lambda frame: hv.Curve(frame.groupby("time").token_usage.max().tz_localize(None)))'
BESIDE = """metric = pn.widgets.Select(options=["num_waiting_reqs", "token_usage"])
slider, box = pn.widgets.IntSlider(end=9), pn.widgets.Checkbox()
said = pn.bind(lambda *values: pn.pane.Str(f"Python has {values}"), metric, slider, box)
plot = pn.bind(fleet.plot, metric, live=True)
pn.Column(fleet.view("waiting_requests"), metric, slider, box, said, plot)"""
FRAGILE = """calls, divisor = [], 1
def share(frame):
    calls.append(1)
    return frame.tail(2)[["num_running_reqs"]].assign(share=1 / divisor)
fleet.live(share)"""
# The narrowest that any plot's frame has been.
WATCH_WIDTHS = f"""() => {{
    window.narrowest = Infinity
    setInterval(() => {FIGURES}.forEach((view) => {{
        if (view.has_finished()) narrowest = Math.min(narrowest, view.frame.bbox.width)
    }}), 50)
}}"""
LEFT_BEHIND = """from sglscope.dashboard.live import ticks_of
timers = [each for each in asyncio.get_running_loop()._scheduled if "_keep_ticking" in repr(each)]
threads = [each for each in threading.enumerate() if "sglscope" in each.name and "look-up" not in each.name]
print("left", len(ticks_of(fleet._history).subscribers), len(timers), len(threads))"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home, size = tmp_path_factory.mktemp("lab"), {"width": 1440, "height": 1800}
    with jupyterlab(home, notebook_of(CELLS)) as url, visiting(browser, url, viewport=size) as visit:
        wait_for_kernel(visit.page)
        command(visit.page, "notebook:run-all-cells")
        expect(visit.page.locator(".jp-Cell").nth(PLOT).locator("canvas").first).to_be_attached()
        yield visit
    # The kernel closes the channels of outputs from before a reload, which the browser no longer knows.
    errors = [error for error in visit.errors if not error.startswith("Comm not found")]
    assert (visit.strays, errors) == ([], [])


def expect_change(page):
    figures = page.locator(".app [data-region=lead]")
    expect(figures).to_contain_text("Running")
    expect(figures).not_to_have_text(figures.text_content())


def test_the_dashboard_and_its_charts_keep_changing(lab):
    expect_change(lab.page)
    newest = """Math.max(...Bokeh.documents.flatMap((document) => [...document.all_models])
        .filter((model) => model.data?.["0.rank0"]).map((source) => source.data.x.at(-1)))"""
    lab.page.wait_for_function(f"{newest} > {lab.page.evaluate(newest)}")


def test_a_drag_pauses_it(lab):
    """Before any change of tab, after which the old plots linger for a moment."""
    app = lab.page.locator(".app")
    drag(app.locator("[data-plot]").first, 120, 300)
    app.get_by_role("button", name="Resume").click()
    expect(app.get_by_role("button", name="Pause")).to_be_visible()


def test_its_tabs_can_be_clicked(lab):
    app = lab.page.locator(".app")
    app.get_by_role("button", name="KV cache").click()
    expect(app).to_contain_text("Is it too small?")
    expect(app.locator("[data-plot] canvas").first).to_be_visible()
    assert lab.strays == []
    app.get_by_role("button", name="Overview").click()
    expect_change(lab.page)


def test_the_kernel_is_sent_the_click_and_no_echo_of_its_own_updates(lab):
    lab.page.evaluate(
        """() => {
            const send = WebSocket.prototype.send
            window.sent = ""
            WebSocket.prototype.send = function (frame) {
                sent += typeof frame === "string" ? frame : new TextDecoder().decode(frame)
                send.call(this, frame)
            }
        }"""
    )
    app = lab.page.locator(".app")
    app.get_by_role("button", name="KV cache").click()
    expect(app).to_contain_text("Is it too small?")
    app.get_by_role("button", name="Overview").click()
    expect_change(lab.page)
    assert set(re.findall(r'"kind":"(\w+)"', lab.page.evaluate("sent"))) == {"MessageSent"}


def test_run_again_in_the_dark_theme_it_is_dark_and_outlives_a_reload(lab):
    page = lab.page
    expect(page.locator(".app")).to_have_css("color-scheme", "light")
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    wait_for_kernel(page)
    run_cell(page, DASHBOARD)
    expect(page.locator(".app")).to_have_css("color-scheme", "dark")
    expect_change(page)


@pytest.fixture(scope="module")
def plots(lab):
    run_cell(lab.page, PLOT, "")
    lab.page.evaluate(WATCH_WIDTHS)
    for place, source in ((COMPOSED, LAYOUT), (PLOT, OF_A_FRAME), (TILES, 'fleet.view("tiles")')):
        run_cell(lab.page, place, source)
    expect(lab.page.locator(".app.part .tile").first).to_be_visible()
    lab.page.wait_for_function(f"{FIGURES}.length === 3")
    return lab.page


def test_a_composed_layout_and_a_function_of_a_frame_move_and_fit_the_window(plots):
    wait_until_all_move(plots)
    assert (
        plots.evaluate(f"Math.max(...{FIGURES}.map((view) => view.el.getBoundingClientRect().right))") < 1440
    )
    wait_until_all_move(plots)
    assert 150 < plots.evaluate("narrowest") < 1440
    expect(plots.locator("[data-mime-type*=stderr]")).to_have_count(0)


def test_a_pan_is_kept_while_data_comes_until_it_is_reset(plots):
    # On a busy machine the button can rest for 300 ms, which Bokeh takes for a long press and not a drag.
    plots.evaluate(f"{FIGURES}[0].canvas_view.ui_event_bus.ui_gestures.constructor.press_threshold = 1e6")
    box = plots.evaluate(f"{FIGURES}[0].el.getBoundingClientRect().toJSON()")
    plots.mouse.move(box["x"] + 150, box["y"] + 150)
    plots.mouse.down()
    plots.mouse.move(box["x"] + 250, box["y"] + 150, steps=3)
    times = f"{FIGURES}[0].model.x_range"
    # Data comes while the button is still held, too.
    plots.wait_for_function(f"{times}.reset_end > {plots.evaluate(f'{times}.reset_end')}")
    plots.mouse.up()
    kept, newest = plots.evaluate(f"[{times}.end, {times}.reset_end]")
    plots.wait_for_function(f"{times}.reset_end > {newest} + 1500")
    assert ends(plots)[0] == kept < newest
    plots.evaluate(f"{FIGURES}[0].reset()")
    wait_until_all_move(plots)


def test_running_the_cell_again_and_again_leaves_nothing_behind(plots):
    def left_behind(mark):
        run_cell(plots, SPARE, LEFT_BEHIND.replace("left", mark))
        output = plots.locator(".jp-Cell").nth(SPARE).locator(".jp-OutputArea-output")
        expect(output).to_contain_text(mark)
        return output.inner_text().split()[1:]

    before, prompt = left_behind("before"), plots.locator(".jp-Cell").nth(COMPOSED).locator(".jp-InputPrompt")
    first = int(plots.locator(".jp-Cell").nth(SPARE).locator(".jp-InputPrompt").inner_text().strip("[]: \n"))
    for run in range(1, 5):
        run_cell(plots, COMPOSED)
        expect(prompt).to_have_text(f"[{first + run}]:")
    plots.wait_for_function(f"{FIGURES}.length === 3")
    wait_until_all_move(plots)
    assert left_behind("after") == before
    assert int(before[0]) > 0


def output_of(page, place):
    return page.locator(".jp-Cell").nth(place).locator(".jp-OutputArea")


def printed(page, mark, expression):
    run_cell(page, SPARE, f"print({mark!r}, {expression})")
    expect(output_of(page, SPARE)).to_contain_text(mark)
    return output_of(page, SPARE).inner_text().split()[1]


def test_a_function_that_raises_says_so_in_its_own_output_and_stops_once_it_is_replaced(plots, lab):
    run_cell(plots, TILES, FRAGILE)
    table = output_of(plots, TILES).locator("table")
    expect(table).not_to_have_text(table.text_content())
    run_cell(plots, PLOT, OF_A_FRAME.replace(".max()", ".max().mul(1 / divisor)"))
    plots.wait_for_function(f"{FIGURES}.length === 3")
    run_cell(plots, SPARE, "divisor = 0")
    error = output_of(plots, TILES).get_by_text("ZeroDivisionError in line 4")
    expect(error).to_be_visible()
    wait_patiently(lambda: "ZeroDivisionError" in "".join(notices(plots)))
    assert sum(map(bool, notices(plots))) == 1
    first = ends(plots)
    wait_patiently(lambda: sum(now > then for now, then in zip(ends(plots), first, strict=True)) == 2)
    run_cell(plots, SPARE, "divisor = 1")
    expect(error).to_be_hidden()
    wait_until_all_move(plots)
    assert not any(notices(plots))

    run_cell(plots, TILES, 'fleet.view("tiles")')
    calls = printed(plots, "replaced", "len(calls)")
    for _ in range(2):
        wait_until_all_move(plots)
    assert printed(plots, "later", "len(calls)") == calls
    expect(plots.locator("[data-mime-type*=stderr]")).to_have_count(0)
    assert lab.strays == []


def test_widgets_beside_a_part_of_the_page_reach_python(plots):
    run_cell(plots, COMPOSED, "")
    run_cell(plots, PLOT, BESIDE)
    output = output_of(plots, PLOT)
    output.locator("select").select_option("token_usage")
    plots.wait_for_function(f"{FIGURES}.some((view) => view.model.title.text === 'token_usage')")
    output.get_by_role("checkbox").check()
    output.get_by_role("slider").press("End")
    expect(output.get_by_text("Python has ('token_usage', 9, True)")).to_be_visible()
    drag(output.locator("[data-plot]"), 120, 300)
    output.get_by_text("Back to the usual view").click()
    wait_until_all_move(plots)
    run_cell(plots, PLOT, "")


def test_after_a_reload_a_part_goes_on_or_says_to_run_its_cell_again(plots):
    """Whether JupyterLab reconnects a restored output to the kernel differs from one reload to the next."""
    plots.evaluate("jupyterapp.commands.execute('docmanager:save')")
    plots.reload()
    alert, tiles, seen = plots.locator(".app [role=alert]"), plots.locator(".tiles"), set()

    def goes_on():
        seen.add(tiles.text_content())
        return len(seen) > 3

    wait_patiently(lambda: "Run this cell again" in alert.text_content() or goes_on())
    wait_for_kernel(plots)
    run_cell(plots, TILES)
    expect(alert).to_be_hidden()
    expect(tiles).not_to_have_text(tiles.text_content())


def test_closing_the_fleet_ends_the_updates_with_a_sign_and_no_alarm(lab):
    run_cell(lab.page, TILES, "fleet.dashboard('tab=servers')")
    expect(lab.page.locator(".app .pulse")).to_contain_text("updated")
    run_cell(lab.page, COMPOSED, 'pn.Column(fleet.view("verdict"), fleet.live(len))')
    run_cell(lab.page, PLOT, 'fleet.plot("token_usage", live=True)')
    lab.page.wait_for_function(f"{FIGURES}.length === 1")
    wait_until_all_move(lab.page)
    run_cell(lab.page, SPARE, "fleet.close()")
    expect(output_of(lab.page, COMPOSED).get_by_text("fleet was closed")).to_have_count(2)
    wait_patiently(lambda: "fleet was closed" in notices(lab.page)[0])
    expect(lab.page.locator(".app .pulse")).to_contain_text("as of")
    expect(lab.page.locator(".app [role=alert]:visible")).to_have_count(0)
