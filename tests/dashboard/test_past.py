"""Ranges, zones, the worst moment, notes and what moved, in Chromium and on a recording of real SGLang."""

import re
from datetime import datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from sglscope.common.times import Range, parse_zone
from sglscope.dashboard.charts.zones import offsets_around
from sglscope.dashboard.selection import Selection, opening_selection
from sglscope.dashboard.snapshot import snapshot_html
from tests.dashboard.hostile import MARKUP
from tests.dashboard.pages import drag, drawn, page_of, words
from tests.storage.stores import T0, Harness
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import Recording
from tests.support.waiting import wait_patiently

AXIS = """() => {
  const axis = [...Bokeh.index.all_views()].find((view) => view.model.ticker?.type === "CustomJSTicker")
  return axis ? axis.model.formatter.doFormat(axis.tick_coords.major[0], axis) : []
}"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """From 04:24:26 to 04:27:38 UTC. Queues come in two bursts, and the end is calm."""
    store = played(recorded_exchanges(Recording("1.0.1"), "gpu-a"), interval_s=0.5).store
    path = tmp_path_factory.mktemp("past") / "night.html"
    look = Selection(tz="Asia/Kathmandu")
    path.write_text(snapshot_html(store, store.start(), store.now(), look=look), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def server(path):
    with serving("serve", path, "--tz", "Asia/Kathmandu") as running:
        yield running
        assert "Traceback" not in running.output


def waiting(page):
    return page.locator(".tile:visible", has_text="Waiting").locator("b")


def click(page, text):
    page.get_by_text(text, exact=True).first.click()


def test_a_served_file_opens_on_its_worst_moment_and_offers_the_end(browser, server):
    with visiting(browser, server.url) as visit:
        page = visit.page
        expect(page.locator(".moment")).to_contain_text("The worst moment, 10:1")
        assert int(waiting(page).inner_text()) >= 5
        page.get_by_text("Show the end").click()
        expect(waiting(page)).to_have_text("0")
        page.reload()
        expect(page.locator(".moment")).to_contain_text("The end of the range, 10:12:38")
        assert visit.errors == []


def test_a_snapshot_does_so_without_scripts_and_says_its_zone(browser, path):
    with visiting(browser, path.as_uri(), java_script_enabled=False) as visit:
        page = visit.page
        expect(page.locator(".pulse")).to_contain_text("10:09:26 to 10:12:38 Asia/Kathmandu")
        assert int(waiting(page).inner_text()) >= 5
        page.get_by_text("Show the end").click()
        expect(waiting(page)).to_have_text("0")


def test_the_range_and_the_zone_are_typed_held_in_the_url_and_followed_by_the_charts(browser, server):
    with visiting(browser, server.url, timezone_id="America/New_York") as visit:
        page = visit.page
        click(page, "Range")
        page.get_by_label("From").fill("soon")
        click(page, "Show")
        expect(page.get_by_role("status")).to_contain_text("The data covers 2026-12-25 10:09:26")
        click(page, "Range")
        page.get_by_label("From").fill("10:11")
        page.get_by_label("To", exact=True).fill("-30s")
        click(page, "Show")
        expect(page.locator(".pulse")).to_contain_text("10:11:00 to 10:12:08")
        expect(page.get_by_role("status")).to_have_count(0)
        for zone, minute, name in (("America/New_York", "23:26", "EST"), ("UTC", "04:26", "UTC")):
            click(page, "Range")
            page.get_by_role("button", name=zone, exact=True).click()
            expect(page.locator(".pulse")).to_contain_text(f"{minute}:00 to")
            wait_patiently(lambda minute=minute: f"{minute}:30" in page.evaluate(AXIS))
            page.reload()
            expect(page.locator(".pulse")).to_contain_text(f"{minute}:00 to")
            wait_patiently(lambda: page.locator(".plot").first.hover() or page.get_by_role("tooltip").count())
            expect(page.get_by_role("tooltip")).to_contain_text(minute)
            expect(page.get_by_role("tooltip")).to_contain_text(name)
        assert visit.errors == []


def test_a_note_is_text_on_the_timeline_and_on_the_charts(browser, server):
    with visiting(browser, f"{server.url}?from=10:10&to=10:12") as visit:
        page = visit.page
        click(page, "Add note")
        expect(page.get_by_text("The file is not changed")).to_be_visible()
        page.get_by_label("What happened", exact=True).fill(MARKUP)
        page.get_by_label("When").fill("10:11")
        click(page, "Add")
        expect(page.locator(".timeline tr", has_text=MARKUP)).to_contain_text("10:11:00")
        plot, tooltip = page.locator(".plot").first, page.get_by_role("tooltip")
        middle = {"x": (plot.bounding_box()["width"] + 52 - 26) / 2, "y": 60}
        wait_patiently(lambda: plot.hover(position=middle) or tooltip.filter(has_text=MARKUP).count())
        page.on("dialog", lambda asked: asked.accept())
        click(page, "Remove")
        expect(page.get_by_role("status")).to_contain_text("Removed the note")
        expect(page.locator(".timeline tr", has_text=MARKUP)).to_have_count(0)
        assert visit.errors == []


def test_what_moved_is_listed_for_a_finding_and_for_a_dragged_range(browser, server):
    with visiting(browser, server.url) as visit:
        page, card = visit.page, visit.page.locator(".moved")
        page.locator(".timeline tr", has_text="rank-silent").last.get_by_text("What moved").click()
        expect(card).to_contain_text("heartbeat_age_s")
        expect(card).to_be_in_viewport()
        page.goto(f"{server.url}?at=")
        wait_patiently(lambda: page.evaluate(AXIS))
        expect(card).to_have_count(0)
        drag(page.locator(".plot").first, 55, 300)
        expect(card).to_contain_text("too little data before")
        page.set_viewport_size({"width": 1280, "height": 500})
        page.evaluate("scrollTo(0, 0)")
        drag(page.locator(".plot").first, 300, 500)
        click(page, "What moved ↓")
        expect(card).to_be_in_viewport()
        expect(page.get_by_text("What moved ↓")).to_be_hidden()


Y_AXIS = """(plot) => {
  const view = [...Bokeh.index.all_views()].find((view) => view.frame && plot.contains(view.el))
  return view?.model.y_range.end || 0
}"""


def test_after_a_drag_on_a_calm_range_the_y_axis_still_follows_the_data(browser, server):
    with visiting(browser, f"{server.url}?from=-8s&to=-1s") as visit:
        page, plot = visit.page, visit.page.locator(".plot").nth(1)
        assert wait_patiently(lambda: plot.evaluate(Y_AXIS)) < 3
        drag(plot, 100, 500)
        page.wait_for_url(re.compile("moved=1"))
        click(page, "5m")
        peak = wait_patiently(lambda: np.nanmax([0, *np.ravel([*drawn(page)["Waiting requests"].values()])]))
        assert peak >= 5
        wait_patiently(lambda: plot.evaluate(Y_AXIS) > peak)


def test_back_goes_back_however_quickly_it_is_pressed_and_from_any_link(browser, server):
    with visiting(browser, f"{server.url}?tab=servers") as visit:
        page, current = visit.page, visit.page.locator("nav [aria-current=true]")
        page.goto(relative := f"{server.url}?from=-100s&to=-50s")
        for tab in ("Latency", "KV cache", "Balance"):
            click(page, tab)
            expect(current).to_have_text(tab)
        length = page.evaluate("history.length")
        page.evaluate("addEventListener('popstate', () => history.back(), { once: true }); history.back()")
        expect(current).to_have_text("Latency")
        page.go_back()
        expect(current).to_have_text("Overview")
        assert (page.url, page.evaluate("history.length")) == (relative, length)
        page.go_back()
        expect(current).to_have_text("Servers")
        page.go_forward()
        page.go_forward()
        expect(current).to_have_text("Latency")


HAS_BLUE = """(plot) => {
  const view = [...Bokeh.index.all_views()].find((view) => view.frame && plot.contains(view.el))
  const { canvas } = view?.canvas_view.primary ?? {}
  if (!canvas?.width) return false
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
  return data.some((red, at) => at % 4 === 0 && data[at + 2] > red + 120 && data[at + 3] > 128)
}"""


def test_a_point_between_two_gaps_is_drawn(browser, tmp_path):
    store = Harness().tick(5, ranks=(0,)).tick(1, ranks=(0,), step_s=3 * 86_400 + 1800)
    (path := tmp_path / "a.html").write_text(snapshot_html(store, T0, T0 + 4 * 86_400), encoding="utf-8")
    with visiting(browser, path.as_uri()) as visit:
        wait_patiently(lambda: visit.page.locator(".plot").first.evaluate(HAS_BLUE))


@pytest.mark.slow
def test_a_live_range_follows_the_present_only_if_it_reaches_it(incident):
    assert opening_selection(incident, Range("-2h")) == Selection(window=7200)
    assert "updated" in words(page_of(incident, "from=-1m&to=now"), "pulse")
    assert "updated" not in words(page_of(incident, "from=-1m&to=-10s"), "pulse")


def test_the_charts_learn_the_second_at_which_summer_time_ends():
    change = datetime.fromisoformat("2026-10-25T01:00Z").timestamp()
    assert (change * 1000, 3_600_000, "CET") in offsets_around(change + 86_400, parse_zone("Europe/Berlin"))
