import base64
import io
import json
import zipfile

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import sglscope
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.storage.snapshot.embedding import extract
from tests.dashboard.hostile import MARKUP, hostile_store
from tests.dashboard.pages import drag, drawn
from tests.support.browser import visiting
from tests.support.recordings import Recording
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for, wait_patiently

pytestmark = pytest.mark.slow

# How many pixels of each chart are painted in a colour, which axes and grid lines are not.
COLOURED = """(root) => [...root.querySelectorAll(".plot:not(.unfilled)")].map((holder) => {
  const view = [...Bokeh.index.all_views()].find((v) => v.model.type === "Plot" && holder.contains(v.el))
  const canvas = view?.canvas_view.primary.canvas
  if (!canvas?.width) return 0
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
  let count = 0
  for (let i = 0; i < data.length; i += 4) {
    count += data[i + 3] > 60 && Math.max(...data.slice(i, i + 3)) - Math.min(...data.slice(i, i + 3)) > 60
  }
  return count
})"""


def written(store, path, **options):
    path.write_text(snapshot_html(store, store.start(), store.now(), **options), encoding="utf-8")
    return path


def everything_in(path):
    """The page and its data, decompressed, as one text."""
    texts = [path.read_text(encoding="utf-8")]
    with zipfile.ZipFile(io.BytesIO(extract(path))) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            texts.append(
                str(pq.read_table(io.BytesIO(data)).to_pylist() if name.endswith(".parquet") else data)
            )
    return "\n".join(texts)


@pytest.fixture(scope="module")
def report(incident, tmp_path_factory):
    return written(incident, tmp_path_factory.mktemp("snapshot") / "incident.html", note="Paged at night.")


def test_it_opens_offline_with_every_chart_drawn_and_zoom_and_hover_working(browser, report):
    with visiting(browser, report.as_uri(), offline=True) as visit:
        page = visit.page
        assert page.locator(".chart").count() >= 20
        expect(page.locator(".plot.unfilled")).to_have_count(0)
        wait_patiently(lambda: min(page.locator(".app").evaluate(COLOURED)) > 200)
        assert drawn(page)["Waiting requests"]["gpu-b · 1"][-1] > 10

        plot = page.locator(".plot").nth(1)
        plot.scroll_into_view_if_needed()
        box = plot.bounding_box()
        middle, y = box["width"] / 2, box["y"] + 60
        page.mouse.move(box["x"] + middle + 200, y, steps=3)
        expect(page.get_by_role("tooltip")).to_contain_text("gpu-b · 1")

        span = "Math.min(...Bokeh.documents[0].roots().map(({x_range: {start, end}}) => end - start))"
        whole = page.evaluate(span)
        drag(plot, middle + 200, middle)
        wait_patiently(lambda: page.evaluate(span) < whole / 2)
        page.mouse.dblclick(box["x"] + middle, y)
        wait_patiently(lambda: page.evaluate(span) == whole)
    assert visit.requests == []
    assert visit.errors == []


def test_a_tooltip_goes_when_its_chart_moves_and_not_on_a_scroll_event_that_comes_late(browser, report):
    with visiting(browser, report.as_uri(), offline=True) as visit:
        page, tooltip = visit.page, visit.page.get_by_role("tooltip")
        wait_patiently(lambda: min(page.locator(".app").evaluate(COLOURED)) > 200)
        page.locator(".plot").first.hover()
        expect(tooltip).to_be_visible()
        page.evaluate("document.dispatchEvent(new Event('scroll'))")
        assert tooltip.count() == 1
        assert page.evaluate("""() => {
          scrollBy(0, 20)
          document.dispatchEvent(new Event("scroll"))
          return document.querySelector("[role=tooltip]") === null
        }""")


def test_on_paper_every_chart_is_whole(browser, report):
    with visiting(browser, report.as_uri(), offline=True) as visit:
        page = visit.page
        wait_patiently(lambda: min(page.locator(".app").evaluate(COLOURED)) > 200)
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 1000, "height": 700})
        fit = "(all) => all.map((c) => c.offsetWidth > 300 && c.offsetWidth <= c.parentNode.clientWidth)"
        assert page.locator(".on-paper").evaluate_all(fit) == [True] * page.locator(".chart").count()
    assert visit.errors == []


def test_on_a_phone_nothing_sticks_out_and_a_finding_has_the_whole_width(browser, report):
    with visiting(browser, report.as_uri(), viewport={"width": 390, "height": 800}) as visit:
        assert visit.page.evaluate("document.documentElement.scrollWidth") == 390
        assert visit.page.locator(".finding .text").first.bounding_box()["width"] > 300


def test_its_summary_is_readable_with_scripts_off(browser, report):
    with visiting(browser, report.as_uri(), java_script_enabled=False) as visit:
        text = " ".join(visit.page.inner_text("body").split())
    for part in (
        *("2026-01-01 00:00:00 to 00:02:30 UTC", "Paged at night.", "gpu-b rank 1 has", "SGLang 0.5.20"),
        *("load_balance_method round_robin", "Upgrading to 1.0.1 breaks", "gpu-c · 3"),
    ):
        assert part in text


@pytest.mark.parametrize("ranks", [2, 9], ids=["lines", "heat map"])
def test_markup_in_a_name_a_model_a_caller_or_the_note_stays_text(browser, tmp_path, ranks):
    path = written(hostile_store(ranks), tmp_path / "hostile.html", note=MARKUP)
    with visiting(browser, path.as_uri(), offline=True) as visit:
        page = visit.page
        wait_patiently(lambda: page.locator(".app").evaluate(COLOURED)[0] > 100)
        for place in (".remark", ".callers", ".server >> nth=0", ".ranks"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        page.locator(".plot").first.hover()
        expect(page.get_by_role("tooltip")).to_contain_text(MARKUP)
        assert page.locator("img:not(.logo)").count() == 0
        assert page.title() != "ran"
    assert visit.errors == []
    assert sglscope.read(path).status()["targets"][0]["model"] == MARKUP


def test_no_key_or_password_is_anywhere_in_the_file(tmp_path):
    info = Recording("0.5.20").json("server_info.json") | {"kv_events": None, "kv_events_config": None}
    info |= {"api_key": "planted-key", "admin_api_key": "planted-admin", "served_model_name": "shown-model"}
    routes = {"/server_info": reply(json.dumps(info).encode()), "/v1/loads": reply(loads_body)}
    with ScriptedServer(routes) as server:
        url = server.url.replace("//", "//planted-user:planted-password@")
        with sglscope.watch(url, api_key="planted-key") as fleet:
            wait_for(lambda: fleet.status()["targets"][0]["model"])
            text = everything_in(fleet.snapshot(tmp_path / "out.html"))
    assert "shown-model" in text
    assert "planted" not in text
    assert base64.b64encode(b"planted-user:planted-password").decode() not in text


def test_redaction_reaches_the_report_and_its_data(incident, tmp_path):
    text = everything_in(written(incident, tmp_path / "public.html", note="gpu-b is slow", redact=True))
    assert "server-2 is slow" in text
    assert "gpu-b" not in text
    assert ".invalid:30000" not in text
