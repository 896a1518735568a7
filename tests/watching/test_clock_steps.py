"""The system clock is stepped under a running sglscope."""

import os
import time

import pytest

from sglscope.sources.files import open_history
from tests.support.processes import serving
from tests.support.receivers import Webhook
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for, wait_patiently

pytestmark = pytest.mark.outside

STEPPED_TIME = """
import os, pathlib, time
real, step = time.time, pathlib.Path(__file__).with_name("step")
time.time = lambda: real() + int(os.readlink(step))
"""


def test_steps_of_the_clock_cost_no_recorded_sample_and_delay_no_message(tmp_path):
    def step_clock(seconds):
        (tmp_path / "next").symlink_to(str(seconds))
        (tmp_path / "next").replace(tmp_path / "step")

    def wait_for_flush():
        def newest():
            return max(os.listdir(loads), default=None) if loads.exists() else None  # noqa: PTH208

        before = newest()
        wait_patiently(lambda: newest() != before)

    folder, loads = tmp_path / "recording", tmp_path / "recording/samples/loads"
    (tmp_path / "sitecustomize.py").write_text(STEPPED_TIME)
    step_clock(0)
    with ScriptedServer({"/v1/loads": reply(loads_body)}) as server, Webhook() as hook:
        options = ("--record", folder, "--notify", hook.url)
        with serving("collect", server.url, *options, env={"PYTHONPATH": str(tmp_path)}) as running:
            wait_for_flush()
            first = open_history(folder).start()
            step_clock(50 * 86_400)
            wait_for_flush()
            assert open_history(folder).start() == first
            step_clock(-600)
            server.stop()
            assert "unreachable" in wait_for(lambda: hook.titles, timeout=60)[0]
            status = running.status()
            assert [finding["rule"] for finding in status["findings"]] == ["unreachable"]
            assert "10 min behind" in " ".join(status["problems"])
    recording = open_history(folder)
    assert recording.start() == first
    assert time.time() - 60 < recording.now() < time.time()
