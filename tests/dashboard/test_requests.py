"""The Requests tab and the comparison of two ranges, in Chromium and on a log of real SGLang."""

import json

import pytest
from playwright.sync_api import expect

from tests.dashboard.hostile import MARKUP
from tests.drills.tuning import MARKER, recorded
from tests.support.browser import visiting
from tests.support.forked import serving

POINTS = """() => [...Bokeh.index.all_views()].some((view) => view.model.data_source?.get_length() > 100)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = recorded("records").log.replace('"chat"', json.dumps(MARKUP))
    (path := tmp_path_factory.mktemp("records") / "gpu-a.log").write_text(log, "utf-8")
    with serving("serve", path) as running:
        yield running
        assert "Traceback" not in running.output


def place(page, across, down):
    box = page.locator(".plot canvas").first.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def brush(page, start, end):
    page.mouse.move(*place(page, *start))
    page.mouse.down()
    page.mouse.move(*place(page, *end), steps=4)
    page.mouse.up()


def test_a_brush_narrows_the_tables_and_a_request_explains_itself(browser, server):
    with visiting(browser, f"{server.url}?tab=requests") as visit:
        page = visit.page
        expect(page.locator(".clients tr", has_text="batch")).to_contain_text("behind slots-full")
        expect(page.locator(".clients")).to_contain_text(MARKUP)
        page.wait_for_function(POINTS)
        brush(page, (0.3, 0.06), (0.55, 0.3))
        expect(page.locator(".chip")).to_contain_text("First token in")
        expect(page.locator(".tile", has_text="From the cache").locator("b")).to_have_text("0%")
        page.locator(".requests .link").first.click()
        expect(page.locator(".why-slow")).to_contain_text("of its time, in the queue")
        page.get_by_label("Request id").fill("no-such-id")
        page.keyboard.press("Enter")
        expect(page.locator(".why-slow")).to_contain_text("No request with no-such-id")
        assert MARKER not in page.locator(".app").inner_html()
        assert visit.errors == []


def test_a_point_has_a_tooltip_and_a_click_opens_it(browser, server):
    where = """() => {
      const view = [...Bokeh.index.all_views()].find((view) => view.model.data_source?.get_length() > 100)
      const box = view.plot_view.el.getBoundingClientRect()
      return [box.x + view.glyph.sx?.[300], box.y + view.glyph.sy?.[300]] // NaN until it is drawn
    }"""
    with visiting(browser, f"{server.url}?tab=requests") as visit:
        page = visit.page
        page.wait_for_function(POINTS)
        page.wait_for_function(f"() => ({where})()[0] > 100")
        page.mouse.move(*page.evaluate(where), steps=2)
        expect(page.get_by_role("tooltip")).to_contain_text("Whole answer")
        page.mouse.click(*page.evaluate(where))
        expect(page.locator(".why-slow")).to_contain_text("Prefill")


def test_a_kept_range_is_compared_with_the_next(browser, server):
    calm, flood = recorded("records").spans[1:3]
    with visiting(browser, f"{server.url}?start={calm.start}&end={calm.end}&moved=1") as visit:
        page = visit.page
        page.get_by_text("Compare with another range").click()
        expect(page.get_by_text("Drag over a chart to choose B.")).to_be_visible()
        page.goto(f"{page.url}&start={flood.staged}&end={flood.end}")
        expect(page.locator(".comparison")).to_contain_text("The load differed")
        expect(page.locator(".comparison path")).to_have_count(8)
        assert visit.errors == []
