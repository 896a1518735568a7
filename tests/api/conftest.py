import socket

import pytest

from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from tests.api.fleets import fleet_of
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import Recording


@pytest.fixture(scope="module")
def server():
    """In another process, so that its threads and sockets are not counted as ours."""
    with FleetProcess(FleetSpec(servers=1, ranks=2)) as fleet:
        yield fleet.servers[0].url


@pytest.fixture
def mute_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(scope="session")
def real():
    """Real SGLang 1.0.1, whose rank 1 was frozen for 15 s."""
    return fleet_of(played(recorded_exchanges(Recording("1.0.1"), "gpu-a"), interval_s=0.5))
