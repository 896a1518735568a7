"""A running collector against servers that misbehave."""

import gzip
import logging
import time
from itertools import cycle

import numpy as np
import pytest

from sglscope.model.catalog import LOADS
from tests.collectors.stores import event_kinds, polls, reaches, wait_for_polls
from tests.support.faults import FAULTS, IMPLAUSIBLE, half_open, healthy
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import reply
from tests.support.waiting import wait_for


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.endswith("loads.writer")]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_the_target_recovers_by_itself(serve, watch, name):
    fault = FAULTS[name]
    server = serve({"/v1/loads": fault.behaviour})
    store = watch(server.url, timeout_s=0.4 if fault.state == "timeout" else 10)
    info = reaches(store, fault.state, fault.detail)
    assert info.aggregate == {}
    assert sum(info.bad_replies.values()) == (info.failed_polls if fault.state == "bad-reply" else 0)

    server.routes["/v1/loads"] = healthy()
    assert reaches(store, "up").aggregate["total_running_reqs"] == 6
    assert store.origin.problems == ()
    assert server.calls("/elsewhere") == server.calls("/get_load") == 0


def test_a_target_that_is_down_at_the_start_is_picked_up(serve, watch):
    server = serve({"/v1/loads": healthy()})
    server.stop()
    store = watch(server.url)
    reaches(store, "unreachable", "Connection refused")
    server.start()
    reaches(store, "up")
    assert event_kinds(store) == ["gap", "recovery"]


def test_a_missed_poll_is_a_gap_and_not_a_zero(serve, watch):
    server = serve({"/v1/loads": healthy()})
    store = watch(server.url)
    reaches(store, "up")
    server.stop()
    reaches(store, "unreachable")
    latest = store.latest("a", LOADS)
    assert latest.keys == (0, 1)
    assert np.isnan(latest.values).all()


def test_a_hung_target_has_one_poll_in_flight_and_disturbs_no_other(serve, watch):
    hung, well = serve({"/v1/loads": half_open}), serve({"/v1/loads": healthy()})
    store = watch(hung.url, well.url, timeout_s=60)
    wait_for_polls(store, 10, "b")
    assert set(polls(store, "b")) == {1}
    assert len(hung.requests) == 1


def test_hung_slow_routes_do_not_delay_the_loads(serve, watch):
    server = serve({"/v1/loads": healthy(), "/metrics": half_open, "/server_info": half_open})
    store = watch(server.url, timeout_s=60)
    wait_for_polls(store, 10)
    assert set(polls(store)) == {1}
    assert server.calls("/metrics") == server.calls("/server_info") == 1


def test_bad_slow_routes_are_named_and_leave_the_target_up(serve, watch):
    page = FAULTS["HTML"].behaviour
    store = watch(serve({"/v1/loads": healthy(), "/metrics": page, "/server_info": page}).url)
    wait_for(lambda: "/metrics answered with an HTML page" in str(store.target("a").metrics_detail))
    wait_for(lambda: "/server_info answered with an HTML page" in str(store.target("a").info_detail))
    assert store.target("a").state == "up"


def test_implausible_numbers_are_unknown_and_cost_no_others(serve, watch):
    aggregate = reaches(watch(serve({"/v1/loads": IMPLAUSIBLE}).url), "up").aggregate
    assert aggregate["total_running_reqs"] == 3
    assert aggregate["total_waiting_reqs"] is aggregate["total_used_tokens"] is None
    assert aggregate["avg_token_usage"] is None


def test_a_reply_that_a_proxy_compressed_unasked_is_read(serve, watch):
    compressed = reply(gzip.compress(loads_body()), headers={"Content-Encoding": "gzip"})
    assert reaches(watch(serve({"/v1/loads": compressed}).url), "up").aggregate["total_reqs"] == 4


def test_ranks_without_a_pool_are_starting(serve, watch):
    server = serve({"/v1/loads": reply(loads_body(rank(max_total_num_tokens=0)))})
    assert reaches(watch(server.url), "starting", "loading the model").aggregate["total_reqs"] is None


@pytest.mark.parametrize("hours", [-7, 7])
def test_a_clock_that_is_hours_off_changes_nothing(serve, watch, hours):
    store = watch(serve({"/v1/loads": healthy(clock_offset_s=hours * 3600)}).url)
    wait_for_polls(store, 3)
    series = store.series("a", ["heartbeat_age_s"])
    assert series.values.max() == 0
    assert series.times[-1] == pytest.approx(time.time(), abs=60)


def test_each_cause_is_logged_once(serve, watch, caplog):
    caplog.set_level(logging.INFO, "sglscope")
    server = serve()
    server.routes["/v1/loads"] = FAULTS["HTML"].behaviour
    store = watch(server.url)
    wait_for_polls(store, 4)
    server.routes["/v1/loads"] = FAULTS["null"].behaviour
    wait_for_polls(store, 4)
    server.routes["/v1/loads"] = healthy()
    reaches(store, "up")
    page, null, recovery = said(caplog)
    assert "an HTML page" in page
    assert "`null`" in null
    assert recovery == "a answers again"


def test_a_target_that_fails_every_other_poll_does_not_fill_the_log(serve, watch, caplog):
    bodies = cycle([b"null", loads_body()])
    store = watch(serve({"/v1/loads": reply(lambda: next(bodies))}).url)
    wait_for_polls(store, 8)
    assert len(said(caplog)) == 1
    assert event_kinds(store).count("gap") >= 4
