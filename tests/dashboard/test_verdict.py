"""The top of the Overview, and its timeline."""

import pytest

from sglscope.dashboard.snapshot import snapshot_html
from tests.dashboard.pages import page_of, words
from tests.diagnosis.scripts import REFUSED, rank, script, watch
from tests.diagnosis.traffic import incident

QUIET = {"requests": 0, "running": 0, "loads": {"token_usage": 0}}


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        ({}, "ok Users are fine."),
        (QUIET, "idle No requests in the last minute."),
        (
            {"running": 48, "waiting": 60},
            "critical Users of a wait about 15 s for a first token, usually 300 ms. 60 are waiting.",
        ),
    ],
)
def test_the_page_opens_on_what_users_get(second, verdict):
    text = words(page_of(incident(second, 70, healthy_s=60)))
    assert verdict in text
    assert ("Users are fine" in text) == (not second)


def test_a_queue_that_cannot_be_judged_yet_is_not_green():
    text = words(page_of(watch(script(lambda t: [rank(t, waiting=19)], 3))))
    assert "Cannot tell whether the users of a are fine. Requests are waiting" in text


def test_the_tiles_have_the_clients_figures_and_what_the_percentile_rests_on():
    text = words(page_of(incident({}, 10, healthy_s=60)))
    assert "Requests 4/s 0 failed in the last minute" in text
    assert "requests; 200 ms to 400 ms" in text
    assert "Output 580 tokens/s" in text


@pytest.mark.outside
def test_one_cause_on_many_servers_is_one_card_and_one_row():
    store = watch(*(script(lambda t: [rank(t, 32, 30)], 25, name=f"s{number}") for number in range(64)))
    text = words(page_of(store))
    assert text.count("On 64 servers.") == 2
    assert "Likewise s1, s2, s3 and 60 more." in text
    assert snapshot_html(store, store.start(), store.now()).count("<tr") < 250


def test_a_connection_that_flaps_is_one_row():
    text = words(page_of(watch(script(lambda t: REFUSED if t % 10 == 5 else [rank(t)], 100))))
    assert text.count("Connection refused") == 1
    assert "10 times in all." in text


def test_a_silent_rank_whose_server_then_dies_is_one_incident_that_has_not_cleared():
    text = words(page_of(watch(script(lambda t: [rank(t), rank(min(t, 5))] if t < 40 else REFUSED, 60))))
    assert (text.count("Also found: "), "ongoing" in text, "cleared" in text) == (1, True, False)
