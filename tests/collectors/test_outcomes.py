"""How requests ended, from counters that move as those of real SGLang 1.0.1 do."""

import pytest

from sglscope.model.catalog import SERVER
from tests.diagnosis.scripts import rank, script, watch

NAMES = (
    "new_requests",
    "new_failures",
    "new_server_errors",
    "new_refusals",
    "new_abandoned",
    "in_flight_reqs",
)


def scrape(finished=0, aborted=0, open_requests=0, arrived=0, **by_status):
    lines = [
        f'http_responses_total{{endpoint="/generate",status_code="{s[1:]}"}} {n}'
        for s, n in by_status.items()
    ]
    lines += [f"num_requests_total {finished}", f"num_aborted_requests_total {aborted}"]
    lines += [f'http_requests_active{{endpoint="/generate"}} {open_requests}']
    lines += [f'http_requests_total{{endpoint="/generate"}} {arrived}']
    lines += [
        'http_responses_total{endpoint="/wp-login.php",status_code="404"} 7',
        'http_requests_active{endpoint="/metrics"} 1',
    ]
    return "\n".join(f"sglang:{line}" for line in lines)


def outcome(*scrapes, version="1.0.1"):
    replies = script(
        lambda t: [rank(t, running=0)],
        10 * len(scrapes) - 10,
        version=version,
        metrics_at=lambda t: scrapes[int(t) // 10],
    )
    sample = watch(replies).latest("a", SERVER)
    return tuple(sample[name].item() for name in NAMES)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        pytest.param(scrape(50, s200=50), (50, 0, 0, 0, 0, 0), id="served"),
        pytest.param(scrape(50, open_requests=12, s200=38), (38, 0, 0, 0, 0, 0), id="streams that linger"),
        pytest.param(scrape(0, open_requests=12), (0, 0, 0, 0, 0, 12), id="hung"),
        pytest.param(scrape(89, s200=131), (131, 42, 0, 42, 0, 0), id="streams refused"),
        pytest.param(scrape(76, s200=76, s503=27), (103, 27, 0, 27, 0, 0), id="plain requests refused"),
        pytest.param(scrape(36, 36, s200=36), (36, 36, 0, 0, 36, 0), id="streams given up"),
        pytest.param(scrape(0, 9, s200=9), (9, 9, 0, 0, 9, 0), id="streams given up in the queue"),
        pytest.param(scrape(25, 25, s400=25), (25, 25, 0, 0, 25, 0), id="plain requests given up"),
        pytest.param(scrape(0, s400=8, s500=4), (12, 12, 4, 0, 0, 0), id="errors"),
        pytest.param(scrape(80, s200=10), (10, 0, 0, 0, 0, 0), id="several prompts in one request"),
    ],
)
def test_each_way_to_end_is_counted_once(after, expected):
    assert outcome(scrape(s200=0), after) == expected


def test_streams_that_lingered_are_not_taken_for_refused_ones_when_they_close():
    assert outcome(scrape(50, open_requests=12, s200=38), scrape(50, s200=50))[:2] == (12, 0)


def test_batches_of_prompts_do_not_hide_later_refusals():
    assert outcome(scrape(s200=0), scrape(80, s200=10), scrape(80, s200=15))[1] == 5


def test_counters_that_began_again_count_from_zero():
    assert outcome(scrape(900, s200=900), scrape(5, s200=5, s500=2))[:2] == (7, 2)


def test_an_older_release_is_not_said_to_refuse_the_streams_that_it_counts_early():
    assert outcome(scrape(s200=0), scrape(10, s200=40), version="0.5.9")[:2] == (40, 0)


def test_a_client_that_left_is_one_failure_though_its_response_is_counted_a_scrape_later():
    idle, waiting, aborted = scrape(), scrape(open_requests=4), scrape(aborted=3, open_requests=4)
    answered, failures = scrape(aborted=3, s200=4), NAMES.index("new_failures")
    assert outcome(idle, waiting, aborted)[failures] == 3
    assert outcome(idle, waiting, aborted, answered)[failures] == 1
    assert outcome(idle, waiting, aborted, aborted, answered)[failures] == 4  # These are other requests.


def test_the_last_requests_that_end_while_the_counters_are_read_are_no_failures():
    torn, whole = scrape(finished=4, arrived=4, s200=2), scrape(finished=4, arrived=4, s200=4)
    assert outcome(scrape(), torn, whole)[:2] == (2, 0)


def test_a_request_that_ends_while_the_counters_are_read_is_no_failure():
    busy, torn = scrape(finished=2, open_requests=5), scrape(finished=5, open_requests=1, s200=3)
    assert outcome(scrape(), busy, torn, scrape(finished=5, s200=5))[NAMES.index("new_failures")] == 0
