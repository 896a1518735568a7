import json
import re
import shutil

import pytest
from pandas.testing import assert_frame_equal

import sglscope
from notebooks.data.make_incident import RECORDING, write_incident
from tests.api.fleets import ROOT
from tests.api.lab import notebook_of, private_environment
from tests.support.waiting import PATIENCE_S

FOLDER = ROOT / "notebooks"
# For each notebook, what its prose says of its results.
CLAIMS = {
    "1-live-tour": "by_rank.num_waiting_reqs.max() > 0.7 * by_rank.num_waiting_reqs.sum()"
    " and busiest == fleet.findings().query('rule == \"imbalance\"').target.iloc[0]",
    "2-post-mortem": "'2 → 8' in restarts.message.item() and totals.after.peak_waiting < "
    "totals.before.peak_waiting / 10 "
    "and 0.8 < totals.after.requests / totals.before.requests < 1.2",
    "3-tuning": "comparison.verdict == 'B' and phases.queue_s.median() > 10 * phases.decode_s.median() "
    "and room.limit[0] == 'slots'",
    "4-upgrade-audit": "callers.period_s.notna().sum() == 2"
    " and 'breaks 1' in fleet.upgrade_verdict('0.5.21')",
    "5-cache-sizing": "sizes.saved_share[1] > 0.8 * sizes.saved_share.max() > 0.4",
    "6-own-rule": "set(fired.values()) == {(1, 0)}",
    "7-weekly-review": "budgets['errors'].data.iloc[-1, 1] < 0 < budgets['ttft_p95'].data.iloc[-1, 1] < 0.5"
    " and days.day[days.replicas_needed.idxmax()] == 'Thu 08' and '| worse |' in str(review)",
}


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_bytes())["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == "code"]


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """One kernel, with its names cleared for each notebook, since its imports take longer than they do."""
    from jupyter_client import KernelManager
    from nbclient import NotebookClient

    home = tmp_path_factory.mktemp("kernel")
    shutil.copytree(FOLDER / "data", home / "data")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in private_environment(home).items():
            patch.setenv(name, value)
        kernel = KernelManager()
        kernel.start_kernel(cwd=home)
    connection = kernel.client()
    connection.start_channels()
    connection.wait_for_ready(PATIENCE_S)

    def run(cells):
        client = NotebookClient(notebook_of(["%reset -f", *cells]), km=kernel, timeout=PATIENCE_S)
        try:
            return [output for cell in client.execute().cells for output in cell.outputs]
        finally:
            client.kc.stop_channels()

    yield run
    connection.stop_channels()
    kernel.shutdown_kernel()


def test_every_notebook_is_tested():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(CLAIMS)


@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_has_no_outputs_and_one_line_to_change(name):
    cells = code_cells(name)
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    assert sum(cell["source"].count("# yours") for cell in cells) == 1


@pytest.mark.outside
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_without_warnings_and_shows_what_it_says(execute, name):
    import nbformat

    nbformat.validate(nbformat.read(FOLDER / f"{name}.ipynb", as_version=4))
    cells = [cell["source"] for cell in code_cells(name)]
    outputs = execute([*cells, f"assert {CLAIMS[name]}", "if 'fleet' in dir(): fleet.close()"])
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("application/vnd.holoviews_exec.v0+json" in output.get("data", {}) for output in outputs)


# Each differs from the notebook's own source in what a user's may: its names, and what it lacks.
YOURS = {
    "1-live-tour": "fleet = sglscope.watch({server!r})",
    "2-post-mortem": "past = sglscope.read('data/8-slots.html', tz='Europe/Paris')",
    "3-tuning": "before, after = sglscope.read('data/incident.html'), sglscope.read('data/gpu-a.log.gz')",
    "4-upgrade-audit": "fleet = sglscope.read('data/gpu-a.log.gz')",
    "5-cache-sizing": "fleet = sglscope.read('data/2-slots.html')",
    "6-own-rule": "past = sglscope.read('data/incident.html')",
    "7-weekly-review": "fleet = sglscope.read('data/gpu-a.log.gz')",
}


@pytest.mark.outside
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_with_its_one_line_changed(execute, server, name):
    line = YOURS[name].format(server=server)
    cells = [re.sub(r"(?m)^.*# yours.*$", line, cell["source"]) for cell in code_cells(name)]
    assert sum(line in cell for cell in cells) == 1
    outputs = execute([*cells, "if 'fleet' in dir(): fleet.close()"])
    assert [output.text for output in outputs if "Traceback" in output.get("text", "")] == []


@pytest.mark.outside
def test_running_a_cell_again_leaks_no_threads_or_sockets(execute, server):
    setup = f"""
import sys, threading, psutil, sglscope
sys.path.append({str(ROOT)!r})
from tests.support.waiting import wait_for

def in_use():
    sockets = [each for each in psutil.Process().net_connections() if each.laddr.port not in own]
    names = [thread.name for thread in threading.enumerate() if thread.name.startswith("sglscope")]
    return sorted(names), len(sockets)

def workers():  # the pool's threads start only as replies come in
    return [name for name in in_use()[0] if "look-up_" not in name]

own = [each.laddr.port for each in psutil.Process().net_connections()]
"""
    cell = f"fleet = sglscope.watch({server!r}).wait(0.3)\nfleet.dashboard()"  # which the output keeps alive
    same_again = "assert first; wait_for(lambda: workers() == first)"
    none_left = "fleet.close(); wait_for(lambda: in_use() == ([], 0))"
    outputs = execute([setup, cell, "first = workers()", cell, cell, same_again, none_left])
    assert outputs[-1].data["text/plain"] == "True"


@pytest.mark.slow
def test_the_bundled_snapshot_is_what_its_script_builds(tmp_path):
    write_incident(tmp_path / "incident.html")
    built, bundled = sglscope.read(tmp_path / "incident.html"), sglscope.read(FOLDER / "data/incident.html")
    assert_frame_equal(built.frame(), bundled.frame())
    calls = bundled.callers().set_index(["caller", "route"]).calls
    assert {caller: dict(calls[caller]) for caller, _ in calls.index} == RECORDING.facts["legacy_calls"]
