import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from tests.support.waiting import wait_for

pytestmark = pytest.mark.outside

PARENT = """
import sys
from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
fleet = FleetProcess(FleetSpec(servers=1, ranks=1))
print(fleet.pid, fleet.servers[0].log_path, flush=True)
sys.stdin.read()
"""


def test_a_fleet_serves_on_loopback_has_a_past_and_leaves_nothing_behind(capfd):
    with FleetProcess(FleetSpec(servers=2, ranks=3, history_s=30)) as fleet:
        server = fleet.servers[1]
        assert len(httpx.get(f"{server.url}/v1/loads", trust_env=False).json()["loads"]) == 3
        assert {link.laddr.ip for link in psutil.Process(fleet.pid).net_connections()} == {"127.0.0.1"}
        times = [past.time for past in fleet.history() if (past.server, past.kind) == (server.name, "loads")]
        assert times == sorted(times)
        assert times[-1] - times[0] >= 29
        assert times[-1] == pytest.approx(time.time(), abs=15)
    assert not psutil.pid_exists(fleet.pid)
    assert not server.log_path.parent.exists()
    assert capfd.readouterr().err == ""


def test_a_fleet_ends_when_its_parent_is_killed():
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        pid, log_path = parent.stdout.readline().strip().split(" ", 1)
        child = psutil.Process(int(pid))
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE  # until whoever inherited it reaps it
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    assert not Path(log_path).parent.exists()
