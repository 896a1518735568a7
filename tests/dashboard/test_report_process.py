"""The snapshot of a large live fleet, which another process draws."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sglscope.common.errors import InputError
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.snapshot import MOST_TARGETS_IN_PROCESS, report_html, report_html_apart
from sglscope.storage.snapshot.archive import pack
from tests.support.faults import healthy
from tests.support.forked import serving
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside


def markup_data_and_plots(html):
    """Without what depends on the process: Bokeh's ids, and what an imported Panel adds to Bokeh's script."""
    html = re.sub(r"\bp\d+\b|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", html)
    markup_and_data, _ = html.split("<script>", 1)
    [document] = json.loads(re.search(r"const docs_json = '(.*)';", html)[1]).values()
    return markup_and_data, document["roots"]


def drawing_child(parent):
    def is_drawing(child):
        return "sglscope.dashboard.snapshot" in child.cmdline()

    return wait_patiently(lambda: next(filter(is_drawing, parent.children()), None))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def large_fleet():
    with ScriptedServer() as server:
        names = [f"gpu-{number}" for number in range(MOST_TARGETS_IN_PROCESS + 1)]
        server.routes = {f"/{name}/v1/loads": healthy() for name in names}
        with serving("serve", *(f"{name}={server.url}/{name}" for name in names)) as running:
            wait_patiently(lambda: all(target["ranks"] for target in running.status()["targets"]))
            yield running


def test_the_report_is_the_same_as_one_drawn_here(incident):
    request = (pack(incident, incident.start(), incident.now(), note="né"), Selection(group="model"))
    same = markup_data_and_plots(report_html_apart(*request)) == markup_data_and_plots(report_html(*request))
    assert same  # pytest would take minutes to show how megabytes differ


def test_an_error_keeps_its_cause():
    with pytest.raises(InputError, match="cut short"):
        report_html_apart(b"no zip", Selection())


def test_a_killed_child_is_named_and_a_stopped_server_takes_its_child_along(large_fleet):
    server = psutil.Process(large_fleet.process.pid)
    with ThreadPoolExecutor() as viewer:
        download = viewer.submit(large_fleet.get, "api/snapshot")
        drawing_child(server).kill()
        assert "ended with status -9" in download.result().json()["error"]

        viewer.submit(large_fleet.get, "api/snapshot")
        child = drawing_child(server)
        server.send_signal(signal.SIGTERM)
        assert large_fleet.process.wait(20) == 0
    wait_patiently(lambda: has_ended(child))  # It notices only once its imports are done.
    assert "Traceback" not in large_fleet.output
