"""The commands that run until they are stopped."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from sglscope.sources.files import open_history
from tests.support.faults import healthy
from tests.support.processes import COMMAND, serving
from tests.support.recordings import DATA
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside

QUICK = ("--interval", "0.1")


@pytest.fixture
def server():
    with ScriptedServer({"/v1/loads": healthy()}) as running:
        yield running


def times(path):
    return list(open_history(path).series("a", ["num_running_reqs"]).times)


def stop(running, number):
    running.process.send_signal(number)
    assert running.process.wait(20) == 0
    assert "Traceback" not in running.output


def test_a_recording_is_flushed_by_either_signal_and_carried_on_after_a_restart(
    cli, server, tmp_path, monkeypatch
):
    folder, copy = tmp_path / "recording", tmp_path / "copy.html"
    arguments = (f"a={server.url}", *QUICK, "--record", folder)
    with serving("collect", *arguments) as first:
        wait_patiently(lambda: server.calls("/v1/loads") > 10)
        stop(first, signal.SIGTERM)
    earlier = times(folder)
    assert len(earlier) >= server.calls("/v1/loads") - 1

    with serving(
        "serve", *arguments, env={"SGLSCOPE_PASSWORD": "hunter2", "SGLSCOPE_TOKEN": "sesame"}
    ) as second:
        assert "needs its token" in cli("snapshot", second.url, "-o", copy).err
        monkeypatch.setenv("SGLSCOPE_TOKEN", "sesame")
        assert "--for is for watching servers" in cli("snapshot", second.url, "--for", "1s", "-o", copy).err
        assert cli("snapshot", f"{second.url}?only=server:a", "--last", "10m", "-o", copy).code == 0
        stop(second, signal.SIGINT)
    assert times(copy)[: len(earlier)] == earlier
    assert len(times(folder)) >= server.calls("/v1/loads") - 2


def test_collect_serves_metrics_to_the_token_and_never_imports_panel(server):
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "SGLSCOPE_TOKEN": "sesame"}
    with serving(
        "collect", server.url, *QUICK, "--prefix", "shard", "--shard", "0/1", env=environment
    ) as running:
        headers = {"Authorization": "Bearer sesame"}
        wait_patiently(lambda: "sglscope_num_running_reqs{" in running.get("metrics", headers=headers).text)
        assert running.url.endswith("/shard/")
        assert (running.get("metrics").status_code, running.get("healthz").status_code) == (401, 200)
        imported = set(re.findall(r"\| +(\w+)$", running.output, re.MULTILINE))
    assert "tornado" in imported
    assert not imported & {"panel", "bokeh", "holoviews"}


def test_a_recording_can_be_browsed():
    path = DATA / "formats" / "recording-v1"
    with serving("serve", path) as running:
        served = [target["name"] for target in running.status()["targets"]]
        assert running.get("").status_code == 200
    assert served == [target.name for target in open_history(path).targets()]


def test_the_demo_follows_its_flags_and_ctrl_c_takes_its_child_along(tmp_path):
    flags = (
        "--servers 2 --ranks 2 --scenario Rank-Silent --release 1.0.1 --seed 5 --history 20s --bridge-port 0"
    )
    with serving("demo", *flags.split(), "--snapshot-dir", tmp_path) as running:
        (child,) = psutil.Process(running.process.pid).children()
        wait_patiently(lambda: list(tmp_path.glob("auto-*.html")))
        report = running.status()
        assert re.search(r"The bridge is at http://127.0.0.1:\d+/<target>/get_load", running.output)
        stop(running, signal.SIGINT)
    assert not child.is_running()
    assert report["simulated"]
    assert [(target["version"], len(target["ranks"])) for target in report["targets"]] == [("1.0.1", 2)] * 2
    assert "rank-silent" in [finding["rule"] for finding in report["findings"]]


def test_a_signal_during_start_up_leaves_nothing_behind(tmp_path):
    command = [*COMMAND, "demo", "--port", "0", "--history", "1h"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as process:
        try:
            (child,) = wait_patiently(psutil.Process(process.pid).children)
            wait_patiently(lambda: sum(child.cpu_times()[:2]) > 0.05)
        finally:
            process.terminate()
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert not child.is_running()
    assert not list(tmp_path.iterdir())
