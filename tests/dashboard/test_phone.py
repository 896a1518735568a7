"""Nothing is cut off on a narrow phone, even with names as long as those of Kubernetes."""

from contextlib import asynccontextmanager, contextmanager

import pytest
from playwright.sync_api import expect

from sglscope.config.settings import Settings
from sglscope.dashboard.app.server import start_page_server
from sglscope.dashboard.short_names import short_names
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.dashboard.views import review
from sglscope.dashboard.views.tabs import TABS
from sglscope.model.deployments import DEPLOYMENT_LABEL, ROUTER_LABEL
from sglscope.model.targets import Target
from sglscope.notify.silences import add_silence
from sglscope.server.access import Access
from sglscope.simulation import fleet as offline
from sglscope.simulation import router
from sglscope.simulation.scenarios import FleetSpec
from sglscope.storage.notes import add_note
from sglscope.watching.collector import Collector
from sglscope.watching.running import play
from tests.drills.tuning import recorded
from tests.server.loops import on_a_loop
from tests.support.browser import visiting
from tests.support.playing import played
from tests.watching.test_requests import opened

POD = "llama-3-1-70b-instruct-decode-7c9d8f6b54-x2k{}.sglang_inference.svc.cluster.local:30000"
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}

# Whatever reaches past the screen, past a box that clips it or past its cell, and any plot that has no room.
CUT_OFF = """(app, width) => {
  const found = new Set()
  const check = (box, from, what) => {
    const isOutside = ({ left, right }) => box.left < left - 1.5 || box.right > right + 1.5
    if (!box.width) return
    if (isOutside({ left: 0, right: width })) found.add(`past the screen: ${what}`)
    for (let outer = from; outer !== app; outer = outer.parentElement) {
      const bounds = outer.matches("td, th, .tile, .card") || getComputedStyle(outer).overflowX !== "visible"
      if (bounds && !outer.closest("svg") && isOutside(outer.getBoundingClientRect())) {
        found.add(`past its ${outer.localName}.${outer.className}: ${what}`)
      }
    }
  }
  const texts = document.createTreeWalker(app, NodeFilter.SHOW_TEXT)
  for (let text; (text = texts.nextNode()); ) {
    const [range, parent] = [document.createRange(), text.parentElement]
    if (!text.data.trim() || !parent.checkVisibility() || parent.closest("select, textarea")) continue
    range.selectNode(text)
    check(range.getBoundingClientRect(), parent, text.data.trim().slice(0, 50))
  }
  for (const part of app.querySelectorAll("button, select, input, textarea, summary, svg, .meter, .plot")) {
    const what = part.outerHTML.slice(0, 80)
    if (part.checkVisibility()) check(part.getBoundingClientRect(), part.parentElement, what)
  }
  for (const view of Bokeh.index.all_views()) {
    if (view.canvas_view && view.el.isConnected && view.frame.bbox.width < 170) found.add("a narrow plot")
  }
  return [...found]
}"""
ARE_DRAWN = "[...Bokeh.index.all_views()].every((view) => !view.canvas_view || view.has_finished())"


@contextmanager
def served(store):
    @asynccontextmanager
    async def serving():
        server = start_page_server(store, 0, Access())
        yield f"http://127.0.0.1:{server.port}/"
        server.stop()

    with on_a_loop(serving()) as url:
        yield url


def cut_off(page, view):
    expect(page.locator(".plot:not(:has(.bk-Plot))")).to_have_count(0)
    page.wait_for_function(ARE_DRAWN)
    width = page.viewport_size["width"]
    return [f"{view}: {each}" for each in page.locator(".app").evaluate(CUT_OFF, width)]


def cut_off_in(page, queries):
    """Goes from one view to the next as Back does, which is quicker than loading each."""
    found = []
    for query in queries:
        content = "Bokeh.documents[0].get_model_by_name('shell').data.content"
        before = page.evaluate(f"{content}.address")
        go = "(query) => { history.pushState(null, '', `?${query}`); dispatchEvent(new Event('popstate')) }"
        page.evaluate(go, query)
        page.wait_for_function(f"(before) => {content}.address !== before", arg=before)
        found += cut_off(page, query)
    return found


@pytest.fixture(scope="module")
def fleet():
    spec = FleetSpec(3, 6, "0.5.20", "default", incident_at_s=60)
    store = played(
        each._replace(server=POD.format(each.server[-1])) for each in offline.play(spec, 110)
    ).store
    store.update_origin(notifies=True, title=POD.format("a") + ".log")
    add_silence(store, "2h", POD.format("b"), POD.format("b"), "imbalance")
    add_note(store, POD.format("c"), store.now(), POD.format("c"))
    return store


def test_no_tab_and_no_menu_is_cut_off(browser, fleet):
    start, end = fleet.now() - 45, fleet.now() - 1
    views = [
        *(f"tab={tab}" for tab in TABS),
        f"group=server&start={start}&end={end}&moved=1",
        f"baseline={fleet.start()}:{start - 10}&start={start}&end={end}",
        f"rank={POD.format('b')}/1&from=-100s&to=-2s",
        f"only=server:{POD.format('b')}&tab=kv",
        "tab=explore&series=sglang:realtime_tokens_total&by=mode,dp_rank",
    ]
    with served(fleet) as url, visiting(browser, url, **PHONE) as visit:
        page = visit.page
        expect(page.locator(".finding").first).to_contain_text(POD.format("b"))
        found = cut_off_in(page, views)
        for menu in page.locator(".menu summary").all():
            menu.tap()
            found += cut_off(page, menu.inner_text())
            menu.tap()
        page.set_viewport_size({"width": 390, "height": 844})
        found += cut_off_in(page, views[-5:-3])
        page.set_viewport_size({"width": 960, "height": 800})  # as wide as a notebook's cell
        assert found + cut_off_in(page, ["tab=latency", "tab=deprecations", "tab="]) == []


@pytest.fixture(scope="module")
def deployment():
    """Prefill and decode servers behind a router, with transfers that are stuck."""
    exchanges = list(offline.play(FleetSpec(3, 1, scenario="pd-stuck", incident_at_s=120, router=True), 190))
    names = {each.server: POD.format(each.server) for each in exchanges}
    labels = {DEPLOYMENT_LABEL: POD.format("d"), ROUTER_LABEL: names[router.NAME]}
    targets = tuple(
        Target(long, f"http://{name}.invalid:30000", labels=labels) for name, long in names.items()
    )
    collector = Collector(Settings(targets), since=exchanges[0].time)
    play(collector, (each._replace(server=names[each.server]) for each in exchanges))
    collector.store.clock = lambda: exchanges[-1].time
    return collector.store


def test_nor_are_the_path_of_a_request_and_a_review(browser, deployment, monkeypatch):
    monkeypatch.setattr(review, "LONG_S", 120)
    with served(deployment) as url, visiting(browser, url, **PHONE) as visit:
        page = visit.page
        expect(page.locator(".path")).to_contain_text([POD.format("d")])
        page.locator(".review summary").tap()
        found = cut_off(page, "the review") + cut_off_in(page, ["tab=latency", "tab=servers"])
        page.set_viewport_size({"width": 1280, "height": 800})
        assert found + cut_off(page, "a wide screen") == []


def test_nor_are_requests_and_a_log(browser, tmp_path):
    log = recorded("records").log.replace('"batch"', f'"{POD.format("c")}"')
    store = opened(tmp_path, [log], POD.format("a"))
    views = ["", "tab=latency", f"tab=requests&request={store.requests()['id'][50]}"]
    with served(store) as url, visiting(browser, url + "?tab=requests", **PHONE) as visit:
        for column in ("Whole answer", "First token"):
            expect(visit.page.locator(f".requests td[data-label='{column}']").first).to_be_visible()
        assert cut_off_in(visit.page, views) == []


def test_nor_is_a_snapshot(browser, fleet, tmp_path):
    (path := tmp_path / "a.html").write_text(
        snapshot_html(fleet, fleet.start(), fleet.now()), encoding="utf-8"
    )
    with visiting(browser, path.as_uri(), **PHONE) as visit:
        assert cut_off(visit.page, "the snapshot") == []


def test_a_short_name_keeps_what_tells_its_server_from_the_others():
    short = short_names([POD.format("a"), POD.format("b"), "gpu-a"])
    assert list(short.values()) == [
        "…x2ka…",
        "…x2kb…",
        "gpu-a",
    ]
    assert short_names(["10.0.0.1:30000", "10.0.0.2:30000"])["10.0.0.2:30000"] == "10.0.0.2:30000"
