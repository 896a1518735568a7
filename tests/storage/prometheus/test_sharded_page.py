"""Two `collect` processes, real Prometheus, `serve --prometheus` and Chromium."""

from contextlib import ExitStack

import httpx
from playwright.sync_api import expect

import sglscope
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.dashboard.pages import drawn
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.prometheus import prometheus, query
from tests.support.waiting import wait_patiently

ROWS = "(rows) => rows.map((row) => [0, 2, 3].map((cell) => row.cells[cell].textContent.trim()))"


def test_the_page_has_every_rank_once_and_a_killed_shard_is_missing_data(browser, tmp_path):
    with ExitStack() as stack:
        fleet = stack.enter_context(FleetThread(FleetSpec(servers=6, ranks=2)))
        direct = []
        for server in fleet.servers:
            for rank in range(2):
                fleet.freeze(server.name, rank)  # so that there is one set of values to compare
            for load in httpx.get(f"{server.url}/v1/loads").json()["loads"]:
                figures = (str(load["num_running_reqs"]), str(load["num_waiting_reqs"]))
                direct.append([f"{server.name} · {load['dp_rank']}", *figures])
        targets = [f"{server.name}={server.url}" for server in fleet.servers]
        shards = [stack.enter_context(serving("collect", *targets, "--shard", f"{i}/2")) for i in range(2)]
        url = stack.enter_context(prometheus([httpx.URL(shard.url).port for shard in shards]))
        wait_patiently(lambda: len(query(url, "rate(sglscope_num_running_reqs[1m])")) == 12)
        server = stack.enter_context(serving("serve", "--prometheus", url))
        visit = stack.enter_context(visiting(browser, server.url + "?window=300"))
        page, rows = visit.page, visit.page.locator(".ranks tbody tr")

        wait_patiently(lambda: sorted(rows.evaluate_all(ROWS)) == direct)
        expect(page.locator(".banner.calm")).to_contain_text("Prometheus")
        wait_patiently(lambda: len(drawn(page)["Running requests"]) == 12)

        victim = max(shards, key=lambda shard: len(shard.status()["targets"]))
        lost = {target["name"] for target in victim.status()["targets"]}
        victim.process.kill()
        missing = [[row[0], "–", "–"] if row[0].split()[0] in lost else row for row in direct]
        wait_patiently(lambda: sorted(rows.evaluate_all(ROWS)) == missing)
        assert all(0 not in line for line in drawn(page)["Running requests"].values())

        for tab in ("KV cache", "Latency", "Balance", "Deprecations", "Servers"):
            page.locator("nav").get_by_role("button", name=tab).click()
            expect(page.locator("nav [aria-current=true]")).to_contain_text(tab)
        with sglscope.read(url) as past:
            snapshot = sglscope.read(past.snapshot(tmp_path / "fleet.html"))
        assert snapshot.frame().groupby(["target", "dp_rank"]).ngroups == 12
        assert "Traceback" not in server.output
    assert visit.errors == []
