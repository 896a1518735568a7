import threading
import time

import pytest

from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.server.status import status_of
from sglscope.watching.collector import Collector
from tests.support.faults import healthy
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["polling", "diagnosis", "KV subscriber"])
def test_a_thread_that_dies_is_shown_and_started_again(name, caplog):
    readings = []

    def clock():
        if threading.current_thread().name == f"sglscope {name}":
            readings.append(time.time())
            if len(readings) == 1:
                raise MemoryError("swordfish")
        return time.time()

    with ScriptedServer({"/v1/loads": healthy()}) as server:
        collector = Collector(Settings((Target("a", server.url),), interval_s=0.1))
        collector.store.clock = clock
        with collector:
            (problem,) = wait_for(lambda: status_of(collector.store)["problems"])
            failed = time.time()
            wait_for(lambda: readings[-1] > failed and (collector.store.target("a").last_reply or 0) > failed)
    assert "was restarted" in problem
    assert "swordfish" not in problem
    assert [record.levelname for record in caplog.records] == ["ERROR"]
