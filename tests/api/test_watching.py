import asyncio
import gc
import threading

import psutil
import pytest
from pandas.testing import assert_frame_equal

import sglscope
from tests.support.waiting import wait_for

pytestmark = pytest.mark.outside


def in_use():
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("sglscope")]
    return len(ours), len(psutil.Process().net_connections())


def is_connected(fleet):
    return list(fleet.table("kv_streams").state.isin(["exact", "partial"])) == [True, True]


def test_watch_returns_before_the_server_has_answered(mute_server):
    with sglscope.watch(mute_server, timeout="60s") as fleet:
        assert "is starting: Waiting for the first reply." in repr(fleet)


def test_collecting_goes_on_while_an_event_loop_is_kept_busy(server):
    async def busy_cell():
        with sglscope.watch(server, interval=0.1) as fleet:
            return wait_for(lambda: fleet.frame().time.nunique() >= 3)

    assert asyncio.run(busy_cell())


def test_closing_gives_back_threads_and_sockets(server):
    before = in_use()
    with sglscope.watch(server) as fleet:
        wait_for(lambda: is_connected(fleet))
        assert in_use() > before
    wait_for(lambda: in_use() == before)


def test_a_fleet_that_nothing_refers_to_stops(server):
    before = in_use()
    sglscope.watch(server).wait(0.2)
    wait_for(lambda: in_use() == before)


def test_a_fleet_that_is_collected_in_another_thread_stops(server):
    before = in_use()
    cycle = [sglscope.watch(server).wait(0.2)]
    cycle.append(cycle)
    del cycle
    threading.Thread(target=gc.collect).start()
    wait_for(lambda: in_use() == before)


def test_a_closed_fleet_stands_still_and_can_be_read(server):
    with sglscope.watch(server, interval=0.1) as fleet:
        wait_for(lambda: len(fleet.frame()))
    frame = fleet.frame()
    fleet.close()
    assert_frame_equal(fleet.wait("1h").frame(last="1m"), frame)
    assert repr(fleet).startswith("<Fleet (closed): 1 server, 2 ranks")
    assert fleet.status()["targets"][0]["state"] == "up"
    assert not fleet.dashboard().live


def test_what_was_recorded_reads_back_equal(server, tmp_path):
    with sglscope.watch([server], interval=0.1, record=tmp_path) as fleet:
        wait_for(lambda: is_connected(fleet) and len(fleet.frame()))
    assert_frame_equal(sglscope.read(tmp_path).frame(), fleet.frame())
