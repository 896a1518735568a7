import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.nginx import nginx
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply

DEPLOYMENT = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
(UNDER_A_PREFIX,) = re.findall(r"```nginx\n(.*?)```", DEPLOYMENT, re.DOTALL)


def test_a_viewer_logs_in_through_nginx_under_a_prefix_and_the_page_updates(browser):
    with (
        ScriptedServer({"/v1/loads": reply(lambda: loads_body(rank(num_waiting_reqs=731)))}) as server,
        serving(
            "serve", server.url, "--prefix", "/sglscope/", env={"SGLSCOPE_PASSWORD": "pässwörd"}
        ) as running,
        nginx(
            UNDER_A_PREFIX.replace("http://127.0.0.1:5006", running.url.removesuffix("/sglscope/"))
        ) as proxy,
        visiting(browser, f"{proxy.url}/sglscope/") as visit,
    ):
        page = visit.page
        page.get_by_label("Password").fill("pässwörd")
        visit.errors.clear()  # the browser reports the form's own 401
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("cell", name="731", exact=True)).to_be_visible()
        server.routes["/v1/loads"] = reply(lambda: loads_body(rank(num_waiting_reqs=842)))
        expect(page.get_by_role("cell", name="842", exact=True)).to_be_visible()
        assert (visit.errors, visit.strays) == ([], [])
        assert visit.requests
        assert all(url.startswith(f"{proxy.url}/sglscope/") for url in visit.requests)
        assert "pässwörd" not in running.output
