import re

import pytest
from playwright.sync_api import expect

from tests.api.lab import command, jupyterlab, notebook_of, run_cell, wait_for_kernel
from tests.dashboard.pages import drag
from tests.support.browser import visiting

CELLS = [
    "import sglscope\nfleet = sglscope.demo(servers=1, ranks=2, history=0).wait(1)",
    "fleet.dashboard()",
    "fleet.plot('token_usage')",
    "",
]
DASHBOARD, PLOT, SPARE = 1, 2, 3


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    with jupyterlab(home, notebook_of(CELLS)) as url, visiting(browser, url) as visit:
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


def test_closing_the_fleet_ends_the_updates_without_alarm(lab):
    run_cell(lab.page, SPARE, "fleet.close()")
    expect(lab.page.locator(".app .pulse")).to_contain_text("as of")
    expect(lab.page.locator(".app [role=alert]")).to_be_hidden()
