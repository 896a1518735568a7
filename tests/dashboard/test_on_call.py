"""From a message's link to the verdict, the worst rank and a snapshot: by touch, and by keyboard alone."""

import re
import signal

import pytest
from playwright.sync_api import expect

import sglscope
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.dashboard.views.tabs import TABS
from tests.dashboard.pages import drawn
from tests.support.axe import serious_violations
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.receivers import Webhook
from tests.support.waiting import wait_patiently
from tests.watching.test_requests import recorded

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    """The demo, and the link in its message about the swamped rank."""
    env = {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}
    with Webhook() as hook, serving("demo", "--history", "3m", "--notify", hook.url, env=env) as server:
        got = wait_patiently(lambda: next((each for each in hook.got if "imbalance" in each.title), None))
        yield server, re.search(r"See it: (\S+)", got.body)[1]
        assert "Traceback" not in server.output


def is_in_sight(locator):
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= 390 and 0 <= box["y"] <= 844 - box["height"]


def swipe_up(page, x, y):
    session = page.context.new_cdp_session(page)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
    for step in range(1, 9):
        point = {"x": x + 4 * step, "y": y - 25 * step}
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def tab_to(page, locator):
    for _ in range(80):
        if locator.evaluate("(node) => node.matches(':focus')"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {locator}")


def test_by_touch(browser, told):
    with visiting(browser, told[1], **PHONE) as visit:
        page, plot = visit.page, visit.page.locator(".plot").nth(1)
        verdict = page.locator(".finding").first
        expect(verdict).to_contain_text("Users of gpu-b wait")
        assert is_in_sight(verdict)
        expect(page.get_by_text("tap for values")).to_be_visible()
        wait_patiently(lambda: drawn(page)["Waiting requests"])

        plot.evaluate("(node) => node.scrollIntoView({ block: 'center' })")
        wait_patiently(lambda: plot.tap(position={"x": 300, "y": 80}) or page.get_by_role("tooltip").count())
        expect(page.get_by_role("tooltip")).to_contain_text("gpu-b · 1")
        assert is_in_sight(page.get_by_role("tooltip"))
        url, top = page.url, page.evaluate("scrollY")
        swipe_up(page, 150, plot.bounding_box()["y"] + 80)
        page.wait_for_function(f"scrollY > {top} + 100")
        assert is_in_sight(page.locator(".paused"))

        row = page.locator(".ranks tbody tr").first
        row.scroll_into_view_if_needed()
        running, waiting, usage = (row.locator("td").nth(column) for column in (2, 3, 4))
        assert int(waiting.inner_text()) > 5
        assert all(
            cell.bounding_box()["x"] + cell.bounding_box()["width"] <= 390 for cell in (running, usage)
        )
        assert page.url == url
        row.get_by_role("button", name="gpu-b · 1").tap()
        expect(page.locator("nav .focus")).to_contain_text("Only gpu-b rank 1")
        page.wait_for_function("scrollY === 0")

        page.get_by_text("Snapshot", exact=True).tap()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").tap()
        assert set(sglscope.read(download.value.path()).frame()["dp_rank"]) == {1}
        page.get_by_role("button", name="Go live").tap()
        expect(page.locator(".pulse")).to_contain_text("updated")
    assert visit.errors == []


def test_by_keyboard(browser, told):
    with visiting(browser, told[1]) as visit:
        page, keys = visit.page, visit.page.keyboard
        expect(page.locator(".finding").first).to_contain_text("Users of gpu-b wait")
        tab_to(page, servers := page.get_by_label("Servers", exact=True))
        expect(servers).to_have_value(re.compile("deployment:"))  # The message's link chose it.
        for name in ("gpu-a", "gpu-b"):
            keys.press("ArrowDown")
            page.wait_for_url(re.compile(f"only=server:{name}"))
            expect(servers).to_be_focused()
        for name in ("Latency", "Overview"):
            tab_to(page, tab := page.locator("nav").get_by_role("button", name=name))
            keys.press("Enter")
            expect(tab).to_have_attribute("aria-current", "true")
            expect(page.locator(".plot:not(:has(.bk-Plot))")).to_have_count(0)
            expect(tab).to_be_focused()

        tab_to(page, page.locator(".finding").first)
        keys.press("Enter")
        expect(page.locator(".ranks tbody tr")).to_have_count(1)
        tab_to(page, menu := page.get_by_text("Snapshot", exact=True))
        for key in ("Enter", "Tab", "Escape"):
            keys.press(key)
        expect(page.locator(".menu[open]")).to_have_count(0)
        expect(menu).to_be_focused()
        keys.press("Enter")
        tab_to(page, page.get_by_role("button", name="Download"))
        with page.expect_download() as download:
            keys.press("Enter")
        assert "Users of gpu-b wait" in download.value.path().read_text(encoding="utf-8")
    assert visit.errors == []


def test_a_drag_zooms_after_a_rest(browser, told):
    with visiting(browser, told[0].url) as visit:
        page = visit.page
        wait_patiently(lambda: drawn(page).get("Running requests"))
        box = page.locator(".plot").first.bounding_box()
        wait_patiently(lambda: page.locator(".plot").first.hover() or page.get_by_role("tooltip").count())
        page.mouse.down()
        page.wait_for_function(f"performance.now() > {page.evaluate('performance.now()')} + 500")
        page.mouse.move(box["x"] + box["width"] - 60, box["y"] + 60, steps=4)
        page.mouse.up()
        expect(page.get_by_role("button", name="Resume")).to_be_visible()


def test_a_silenced_finding_is_still_shown(browser, told):
    with visiting(browser, told[0].url + "?only=server:gpu-b") as visit:
        page = visit.page
        page.locator("summary", has_text="Silence").click()
        page.get_by_label("Reason").fill("Load test")
        page.get_by_role("button", name="Add silence").click()
        expect(page.locator(".finding").first).to_contain_text("silenced until")
        expect(page.locator(".timeline")).to_contain_text("No message is sent about imbalance")
        page.locator("summary", has_text="Silence").click()
        page.get_by_role("button", name="End", exact=True).click()
        expect(page.locator(".finding").first).not_to_contain_text("silenced until")


def violations_on(page, tab):
    page.locator("nav").get_by_role("button", name=tab).click()
    expect(page.locator("nav [aria-current=true]")).to_contain_text(tab)
    expect(page.locator(".plot:not(:has(.bk-Plot))")).to_have_count(0)
    found = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        found += [(tab, scheme, *each) for each in serious_violations(page)]
    return found + [(tab, "wider than the screen")] * page.evaluate(
        "document.documentElement.scrollWidth > innerWidth"
    )


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_axe_finds_nothing_serious_on_any_tab(browser, told, device):
    with visiting(browser, told[0].url + "?end=now&series=token_usage&group=server", **device) as visit:
        assert [each for view in TABS.values() for each in violations_on(visit.page, view.title)] == []


def log_in(page):
    page.get_by_label("Password").fill("open")
    page.keyboard.press("Enter")


def test_a_served_snapshot_keeps_a_long_note_and_a_typed_one_and_has_a_way_to_log_out(browser, tmp_path):
    store, note = recorded("records").play(), "\n".join(f"Line {number}" for number in range(45))
    (path := tmp_path / "a.html").write_text(snapshot_html(store, store.start(), store.now(), note=note))
    with (
        serving("serve", path, env={"SGLSCOPE_PASSWORD": "open"}) as server,
        visiting(browser, server.url, **PHONE) as visit,
    ):
        page = visit.page
        log_in(page)
        page.get_by_role("button", name="Log out").tap()
        expect(page.get_by_text("You have logged out.")).to_be_visible()
        assert page.request.get(server.url + "api/status").status == 401
        log_in(page)
        assert page.locator(".banner.calm").bounding_box()["height"] < 100
        assert violations_on(page, "Requests") == []

        page.get_by_text("Snapshot", exact=True).tap()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").tap()
        assert "Line 44" in download.value.path().read_text(encoding="utf-8")
        page.get_by_text("Snapshot", exact=True).tap()
        page.get_by_label("Note").fill("Typed at night")
        server.process.send_signal(signal.SIGKILL)
        server.process.wait()
        page.get_by_role("button", name="Download").tap()
        expect(page.get_by_text("sglscope does not answer")).to_be_visible()
        expect(page.get_by_label("Note")).to_have_value("Typed at night")
