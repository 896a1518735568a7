"""From a change on the server to the frame that shows it in Chromium, in a fleet of 64 ranks."""

import random
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.measuring import DESKTOP, Line, at_most, fleet_of
from tests.support.browser import chromium, visiting
from tests.support.processes import serving
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply

CHANGES = 60
# The timer fires once the frame that the change asked for has been painted.
WATCH = """(app) => {
  window.shownAt = {}
  new MutationObserver(() => {
    const waiting = app.querySelector(".ranks tbody td:nth-child(4)").textContent
    requestAnimationFrame(() => setTimeout(() => (shownAt[waiting] ??= Date.now() / 1000)))
  }).observe(app, {subtree: true, characterData: true, childList: true})
}"""


def delays(browser, others: list[str], interval: float) -> list[float]:
    def loads() -> bytes:
        return loads_body(
            *(rank(r, timestamp=time.time(), num_waiting_reqs=0 if r else waiting) for r in range(8))
        )

    waiting, pauses, found = 500, random.Random(1), []
    with (
        ScriptedServer({"/v1/loads": reply(loads)}) as probe,
        serving("serve", f"probe={probe.url}", *others, "--interval", interval) as server,
        visiting(browser, server.url, viewport=DESKTOP) as visit,
    ):
        visit.page.get_by_text("64 ranks ·").wait_for()
        visit.page.wait_for_timeout(5000)
        visit.page.locator(".app").evaluate(WATCH)
        for waiting in range(501, 501 + CHANGES):
            changed_at = time.time()
            visit.page.wait_for_function(f"shownAt[{waiting}]", polling=100)
            found.append(visit.page.evaluate(f"shownAt[{waiting}]") - changed_at)
            time.sleep(pauses.uniform(0, interval))  # so that changes fall anywhere between two polls
    return found


def lines() -> Iterator[Line]:
    with chromium() as browser, fleet_of(56) as others:
        for interval, limit in ((1, 1.5), (0.25, 0.5)):
            p95 = np.percentile(delays(browser, others, interval), 95)
            yield at_most(f"Server to browser, p95, polling each {interval:g} s", p95, limit, "s")
