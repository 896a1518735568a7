from collections import Counter
from datetime import UTC

import pytest

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.deprecations.callers import OVERFLOW, AddressBook, CallCounter
from sglscope.deprecations.table import ROUTES
from sglscope.sglang.logs.extractors import Call, LogDecoder
from sglscope.sglang.metrics import RouteCount, decode_metrics
from tests.support.recordings import SERVERS

START = 1_767_225_600
ROUTE = "/get_load"
CLIENT = "10.0.0.9"


@pytest.fixture
def call_counter():
    return CallCounter("a", ROUTES, AddressBook({"10.0.0.0/8": "cluster", " 10.0.0.9": "router"}), START)


def log(call_counter, *seconds, caller=CLIENT, status=200, own=False):
    """Lines from before the start are the backlog; the others come as they are written."""
    for second in seconds:
        call = Call(START + second, caller, ROUTE, status, own=own)
        call_counter.logged([call], backlog=second < 0, now=START + max(second, 0))


def scrape(call_counter, second, calls, not_found=0, settle=True):
    call_counter.counted(START + second, {ROUTE: RouteCount(calls, not_found)})
    if settle:
        call_counter.settle(START + second)


def calls(call_counter):
    return {"own" if row.own else row.caller: row.calls for row in call_counter.rows(None)}


def row_of(call_counter, caller, version=None):
    (row,) = (row for row in call_counter.rows(version) if row.caller == caller)
    return row


@pytest.mark.parametrize("backlog", [True, False])
@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recorded_log_explains_its_counters_wholly(recording, backlog):
    facts = recording.facts
    started = facts["marks"]["end"] + 5 if backlog else facts["marks"]["launch"]
    call_counter = CallCounter("a", ROUTES, AddressBook({}), started)
    for call in LogDecoder(ROUTES, UTC).feed(recording.bytes("server.log")):
        call_counter.logged([call], backlog, max(started, call.time))
    call_counter.counted(
        facts["marks"]["end"], decode_metrics(recording.bytes("metrics-end.txt"), ROUTES).routes
    )
    call_counter.settle(facts["marks"]["end"])
    rows = [row for row in call_counter.rows(facts["sglang"]) if row.caller != facts["poller"]["source"]]
    made = Counter((call["source"], call["path"]) for call in facts["legacy_call_log"])
    assert {(row.caller, row.route): row.calls for row in rows} == made
    assert made == {
        (who, route): n for who, routes in facts["legacy_calls"].items() for route, n in routes.items()
    }


def test_a_call_that_is_logged_and_counted_is_one_call(call_counter):
    scrape(call_counter, 0, 0)
    log(call_counter, 1, 2, 3)
    scrape(call_counter, 10, 3)
    assert calls(call_counter) == {CLIENT: 3}
    assert call_counter.in_last_minute(START + 10) == {ROUTE: 3}


def test_calls_that_the_log_does_not_explain_are_one_unknown_row(call_counter):
    scrape(call_counter, 0, 0)
    log(call_counter, 1, 2)
    scrape(call_counter, 10, 7)
    assert calls(call_counter) == {CLIENT: 2, None: 5}
    assert (row_of(call_counter, None).calls_before, row_of(call_counter, None).last_seen) == (0, START + 10)


def test_a_line_that_comes_after_its_count_is_waited_for(call_counter):
    scrape(call_counter, 0, 0)
    scrape(call_counter, 10, 1, settle=False)
    call_counter.settle(START + 9)
    assert calls(call_counter) == {}
    log(call_counter, 11)
    call_counter.settle(START + 10)
    assert calls(call_counter) == {CLIENT: 1}


def test_scrapes_that_come_faster_than_lines_are_waited_for_still_settle(call_counter):
    for second in range(5):
        scrape(call_counter, second, second, settle=False)
        call_counter.settle(START + second - 2)
    assert calls(call_counter) == {None: 2}


def test_calls_from_before_the_start_are_shown_as_such(call_counter):
    log(call_counter, -30, -20)
    scrape(call_counter, 0, 9, not_found=9)
    unknown, known = row_of(call_counter, None), row_of(call_counter, CLIENT)
    assert (unknown.calls, unknown.calls_before, unknown.last_seen, unknown.state) == (7, 7, None, "broken")
    assert (known.calls, known.calls_before) == (2, 2)
    assert call_counter.in_last_minute(START) == {}


def test_a_busy_caller_at_the_first_scrape_invents_no_unknown_one(call_counter):
    log(call_counter, *range(-10, 0))
    scrape(call_counter, 0, 10, settle=False)
    log(call_counter, 1, 2)
    call_counter.settle(START)
    scrape(call_counter, 10, 12)
    assert calls(call_counter) == {CLIENT: 12}


def test_a_log_of_earlier_processes_hides_no_new_unknown_call(call_counter):
    log(call_counter, *range(-100, 0))
    scrape(call_counter, 0, 4)
    scrape(call_counter, 10, 7)
    assert calls(call_counter) == {CLIENT: 100, None: 3}


@pytest.mark.parametrize("logged", [True, False])
def test_our_own_calls_are_set_apart_once(call_counter, logged):
    scrape(call_counter, 0, 0)
    call_counter.count_poll(ROUTE, 3)
    if logged:
        log(call_counter, 1, 2, 3, own=True)
    scrape(call_counter, 10, 4)
    assert calls(call_counter) == {"own": 3, None: 1}
    assert call_counter.in_last_minute(START + 10) == {ROUTE: 1}


def test_a_counter_that_falls_was_reset(call_counter):
    scrape(call_counter, 0, 10)
    scrape(call_counter, 10, 2)
    assert calls(call_counter) == {None: 12}


def test_a_known_restart_counts_from_zero_even_past_the_old_value(call_counter):
    scrape(call_counter, 0, 2)
    call_counter.restart()
    scrape(call_counter, 10, 5)
    assert calls(call_counter) == {None: 7}


def test_a_failed_scrape_ends_the_sight_and_loses_no_count(call_counter):
    scrape(call_counter, 0, 2)
    call_counter.counted(START + 10, None)
    assert call_counter.counted_since is None
    scrape(call_counter, 20, 3)
    assert (call_counter.counted_since, calls(call_counter)) == (START + 20, {None: 3})


def test_calls_to_the_bridge_explain_no_count_and_are_not_broken(call_counter):
    scrape(call_counter, 0, 0)
    call_counter.bridged(Call(START + 1, CLIENT, ROUTE, 200, "curl/8.5.0"))
    scrape(call_counter, 10, 1)
    assert calls(call_counter) == {CLIENT: 1, None: 1}
    row = row_of(call_counter, CLIENT, "1.0.1")
    assert (row.state, row.user_agent) == ("deprecated", "curl/8.5.0")


def test_a_flood_of_addresses_is_bounded_and_loses_no_call(call_counter):
    for n in range(limits.CALLERS_PER_TARGET + 500):
        log(call_counter, 1, caller=f"2001:db8::{n:x}")
    assert len(calls(call_counter)) == limits.CALLERS_PER_TARGET + 1
    assert calls(call_counter)[OVERFLOW] == 500


@pytest.mark.parametrize(
    ("status", "version", "state"),
    [(200, "0.5.20", "deprecated"), (200, "0.5.21", "broken"), (404, None, "broken")],
)
def test_a_caller_is_broken_by_a_404_or_by_the_release(call_counter, status, version, state):
    log(call_counter, 1, status=status)
    assert row_of(call_counter, CLIENT, version).state == state


def test_a_regular_caller_has_a_period_and_a_rate(call_counter):
    log(call_counter, 0, 30, 61, 90, 120)
    assert (row_of(call_counter, CLIENT).period_s, row_of(call_counter, CLIENT).per_minute) == (30, 2)


def test_an_irregular_caller_has_no_period(call_counter):
    log(call_counter, 0, 3, 50, 62, 200)
    assert row_of(call_counter, CLIENT).period_s is None


def test_a_live_line_from_another_zone_is_from_now(call_counter):
    call_counter.logged([Call(START - 7200, CLIENT, ROUTE, 200)], backlog=False, now=START + 5)
    assert row_of(call_counter, CLIENT).last_seen == START + 5


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (CLIENT, "router"),
        ("10.1.2.3", "cluster"),
        ("::ffff:10.1.2.3", "cluster"),
        ("::1", None),
        ("host", None),
    ],
)
def test_the_narrowest_range_names_a_caller(call_counter, caller, name):
    log(call_counter, 1, caller=caller)
    assert row_of(call_counter, caller).name == name


def test_a_bad_range_is_the_users_error():
    with pytest.raises(InputError, match="neither an address nor a range"):
        AddressBook({"10.0.0.0/33": "cluster"})
