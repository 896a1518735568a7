"""The real command, a simulated fleet and Chromium."""

import signal
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

import sglscope
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.dashboard.hostile import MARKUP, hostile_store
from tests.dashboard.pages import drag, drawn
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.waiting import wait_patiently

LIGHT, DARK = "rgb(244, 245, 248)", "rgb(15, 18, 24)"


@pytest.fixture(scope="module")
def fleet():
    with FleetThread(FleetSpec(servers=2, ranks=2, scenario="legacy-caller", incident_at_s=0)) as running:
        yield running


@pytest.fixture(scope="module")
def arguments(fleet):
    targets = [f"{server.name}={server.url}" for server in fleet.servers]
    return ["serve", *targets, *(f"--log={server.name}={server.log_path}" for server in fleet.servers)]


@pytest.fixture(scope="module")
def server(arguments):
    with serving(*arguments) as running:
        yield running
        assert "Traceback" not in running.output


@contextmanager
def opened(browser, server):
    with visiting(browser, server.url + "?window=300") as visit:
        expect(visit.page.locator(".ranks tbody tr")).to_have_count(4)
        wait_patiently(lambda: drawn(visit.page)["Running requests"])
        yield visit.page
    assert visit.errors == []
    assert visit.strays == []


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield page


def points(page):
    return [value for value in drawn(page)["Running requests"]["gpu-a · 0"] if value == value]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


class TestOneVisit:
    """These share a page, since opening one takes seconds. Each finds it live and on the Overview."""

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, browser, server):
        with opened(browser, server) as page:
            yield page

    def test_charts_move_until_paused_and_again_when_resumed(self, page):
        first = points(page)
        wait_patiently(lambda: len(points(page)) > len(first))
        button(page, "Pause").click()
        expect(page.locator(".pulse")).to_contain_text("paused at")
        paused, beat = points(page), "Bokeh.documents[0].get_model_by_name('shell').data.content.beat"
        page.wait_for_function(f"{beat} > {page.evaluate(beat)} + 5")
        assert points(page) == paused
        button(page, "Resume").click()
        wait_patiently(lambda: len(points(page)) > len(paused) + 1)

    def test_a_row_stays_with_its_rank_and_waits_while_the_pointer_is_aiming(self, page):
        turn_over = """(body, aiming) => {
            if (aiming) body.dispatchEvent(new PointerEvent("pointermove", { bubbles: true }))
            const { content } = Bokeh.documents[0].get_model_by_name("shell").data
            const update = Object.assign(document.createElement("div"), { innerHTML: content.tables })
            const rows = update.querySelector(".ranks tbody")
            for (const row of rows.rows) row.cells[2].textContent += "!"
            rows.append(...[...rows.rows].reverse())
            content.setv({ tables: update.innerHTML }, { sync: false })
            return [...body.rows].map(({ cells }) => [cells[0].textContent, cells[2].textContent.at(-1)])
        }"""
        button(page, "Pause").click()
        expect(page.locator(".pulse")).to_contain_text("paused at")
        body = page.locator(".ranks tbody")
        links = body.get_by_role("button")
        order = links.all_text_contents()
        links.first.focus()

        assert body.evaluate(turn_over, True) == [[rank, "!"] for rank in order]
        expect(links).to_have_text(order[::-1])
        expect(links.last).to_be_focused()
        assert body.evaluate(turn_over, False) == [[rank, "!"] for rank in order]
        button(page, "Resume").click()
        expect(button(page, "Pause")).to_be_visible()

    def test_zooming_pauses_on_the_dragged_range_and_hovering_names_the_ranks(self, page):
        plot = page.locator(".plot").first
        right = plot.bounding_box()["width"] - 32
        aim = {"x": right, "y": 60}
        wait_patiently(lambda: plot.hover(position=aim) or page.get_by_role("tooltip").count())
        expect(page.get_by_role("tooltip")).to_contain_text("gpu-b · 1")
        before = len(drawn(page)["Running requests"]["gpu-a · 0"])
        drag(plot, right, right - 150)
        expect(button(page, "Resume")).to_be_visible()
        assert "end=" in page.url
        wait_patiently(lambda: len(drawn(page)["Running requests"]["gpu-a · 0"]) < before / 2)
        button(page, "Resume").click()
        expect(button(page, "Pause")).to_be_visible()

    def test_the_theme_follows_the_system_and_then_the_choice(self, page):
        expect(page.locator(".app")).to_have_css("background-color", LIGHT)
        page.emulate_media(color_scheme="dark")
        expect(page.locator(".app")).to_have_css("background-color", DARK)
        button(page, "Light or dark").click()
        page.reload()
        expect(page.locator(".app")).to_have_css("background-color", LIGHT)

    def test_every_tab_draws_all_of_its_charts(self, page):
        for tab, heading in (
            *(
                ("KV cache", "Is it too small?"),
                ("Latency", "Time to first token"),
                ("Balance", "Token budget"),
            ),
            *(("Deprecations", "Callers"), ("Servers", "gpu-a"), ("Overview", "Timeline")),
        ):
            page.locator("nav").get_by_role("button", name=tab).click()
            expect(page.get_by_role("heading", name=heading)).to_be_visible()
            expect(page.locator(".plot:not(:has(.bk-Plot))")).to_have_count(0)

    def test_a_legacy_caller_is_named_and_can_be_downloaded(self, page):
        page.locator("button.finding", has_text="/get_load").click()
        expect(page.locator(".verdict")).to_contain_text("Already broken: 404s now for 1 caller")
        with page.expect_download() as download:
            page.get_by_text("Download CSV").click()
        assert "gpu-a,/get_load,10.0.3.17," in download.value.path().read_text()


def test_the_url_follows_clicks_and_restores_the_view(page):
    page.locator(".ranks").get_by_role("button", name="gpu-b · 1").click()
    expect(page.get_by_text("All series")).to_be_visible()
    wait_patiently(lambda: list(drawn(page)["Running requests"]) == ["gpu-b · 1"])
    button(page, "KV cache").click()
    button(page, "1h").click()
    page.wait_for_function("location.search === '?tab=kv&window=3600&rank=gpu-b/1'")
    page.reload()
    wait_patiently(lambda: list(drawn(page).get("Stored", ())) == ["gpu-b · 1"])
    page.go_back()
    expect(button(page, "5m")).to_have_attribute("aria-pressed", "true")


def test_a_filter_and_a_note_go_into_the_snapshot(page):
    page.get_by_label("Servers", exact=True).select_option("server:gpu-b")
    expect(page.locator(".ranks tbody tr")).to_have_count(2)
    page.get_by_text("Snapshot", exact=True).click()
    page.get_by_label("Note").fill("Slow & odd")
    first = page.locator(".ranks").inner_text()
    wait_patiently(lambda: page.locator(".ranks").inner_text() != first)  # typed text has to outlast updates
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.suggested_filename.endswith(".html")
    assert "Slow &amp; odd" in download.value.path().read_text(encoding="utf-8")
    assert set(sglscope.read(download.value.path()).frame()["target"]) == {"gpu-b"}
    first = page.locator(".ranks").inner_text()
    wait_patiently(lambda: page.locator(".ranks").inner_text() != first)  # the page outlasts the download


def test_a_hung_rank_is_named_and_a_click_on_the_finding_focuses_it(page, fleet):
    fleet.freeze("gpu-b", 1)
    try:
        page.locator("button.finding", has_text="gpu-b rank 1 has been silent").click()
        expect(page.locator(".ranks tbody tr")).to_have_count(1)
        expect(page.locator(".ranks tr.stale")).to_contain_text("silent")
    finally:
        fleet.thaw("gpu-b", 1)
    expect(page.locator(".timeline")).to_contain_text("cleared after")


def test_a_page_that_loses_its_server_says_so_and_comes_back_by_itself(browser, arguments):
    with serving(*arguments) as first, visiting(browser, first.url + "?tab=balance") as visit:
        expect(visit.page.locator(".budgets")).to_have_count(2)
        first.process.send_signal(signal.SIGKILL)
        expect(visit.page.get_by_role("alert")).to_contain_text("No contact with sglscope")
        with serving(*arguments, port=httpx.URL(first.url).port):
            expect(visit.page.get_by_role("alert")).to_be_hidden()
            expect(visit.page.locator(".budgets")).to_have_count(2)


def test_a_served_file_has_a_range_picker_and_a_heat_map_and_keeps_markup_as_text(browser, tmp_path):
    store, path = hostile_store(ranks=9), tmp_path / "hostile.html"
    path.write_text(snapshot_html(store, store.start(), store.now(), note=MARKUP), encoding="utf-8")
    with serving("serve", path) as server, visiting(browser, server.url) as visit:
        page = visit.page
        page.get_by_text("Range", exact=True).click()
        page.get_by_label("To", exact=True).fill("2026-01-01T00:00:09")
        button(page, "Show").click()
        expect(page.locator(".pulse")).to_contain_text("to 00:00:09 UTC")

        heat_map = page.locator(".tall .plot")
        wait_patiently(lambda: heat_map.hover() or page.get_by_role("tooltip").count())  # once it is drawn
        expect(page.get_by_role("tooltip")).to_contain_text(MARKUP)
        heat_map.click()
        expect(page.locator("nav .focus")).to_contain_text(MARKUP)
        for tab in ("KV cache", "Latency", "Balance", "Deprecations", "Servers"):
            page.locator("nav").get_by_role("button", name=tab).click()
            expect(page.locator("nav [aria-current=true]")).to_contain_text(tab)
            expect(page.locator("main")).to_contain_text(MARKUP)
            assert page.locator("img:not(.logo)").count() == 0
    assert visit.errors == []


def test_the_demos_deployment_leaves_the_four_charts_on_the_first_screen_of_a_laptop(browser):
    laptop = {"viewport": {"width": 1440, "height": 900}}
    with serving("demo", "--history", "4m") as demo, visiting(browser, demo.url, **laptop) as visit:
        expect(visit.page.locator(".path")).to_contain_text("3 of 3 replicas")
        expect(visit.page.get_by_text("critical", exact=True).first).to_be_visible()
        wait_patiently(lambda: drawn(visit.page).get("Total vs used tokens"))
        for place in range(4):
            expect(visit.page.locator(".plot").nth(place)).to_be_in_viewport(ratio=1)
