"""What replies and scrapes become in the store."""

import numpy as np
import pytest

from sglscope.model.catalog import LOADS, POOL, SERVER
from sglscope.model.records import Caller
from sglscope.simulation.exchange import Exchange
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import SERVERS, Recording
from tests.support.replies import loads_body, metrics_body, rank

START = 1_767_225_600
REFUSED = None


def polled(*bodies):
    return played(Exchange(START + n, "a", "loads", body) for n, body in enumerate(bodies)).store


def scraped(*scrapes):
    exchanges = (Exchange(START + 10 * n, "a", "metrics", metrics_body(*s)) for n, s in enumerate(scrapes))
    return played(exchanges).store


def events(store, kind):
    return [event for event in store.events() if event.kind == kind]


def stepped(steps, **envelope):
    moments = [steps, 4 * steps, 20_000 * steps, 16 * steps, 80_000 * steps, 4 * steps]
    return loads_body(rank(decode_moments=moments), sent_at=START, **envelope)


def started(seconds):
    return {"process_start_time": START + seconds}


@pytest.mark.parametrize(
    "bodies",
    [
        pytest.param([loads_body(), REFUSED, loads_body()], id="refused"),
        pytest.param([stepped(8), REFUSED, stepped(8)], id="refused, with only the warm-up's steps"),
        pytest.param([loads_body(version="0.5.20"), loads_body()], id="another release"),
        pytest.param([stepped(5000), stepped(8)], id="fewer steps"),
        pytest.param([stepped(8, **started(-60)), stepped(8, **started(30))], id="a later start"),
    ],
)
def test_a_restart(bodies):
    assert len(events(polled(*bodies, bodies[-1]), "restart")) == 1


@pytest.mark.parametrize(
    "bodies",
    [
        pytest.param([REFUSED, loads_body()], id="the first start"),
        pytest.param([loads_body(), b"null", loads_body()], id="a bad reply"),
        pytest.param([stepped(5000), REFUSED, stepped(5100)], id="a tunnel, by the steps"),
        pytest.param([stepped(8, **started(-60)), REFUSED, stepped(8, **started(-60))], id="a tunnel"),
        pytest.param([stepped(8, **started(-60)), stepped(8, **started(-59))], id="two tokenizer workers"),
    ],
)
def test_no_restart(bodies):
    assert events(polled(*bodies), "restart") == []


def test_a_tunnel_that_was_down_counts_no_call_twice():
    loads = stepped(8, **started(-60))
    counter = metrics_body('http_responses_total{endpoint="/get_load",status_code="404"} 9')
    steps = [
        ("loads", loads),
        ("metrics", counter),
        ("loads", REFUSED),
        ("loads", loads),
        ("metrics", counter),
    ]
    store = played(Exchange(START + n, "a", *step) for n, step in enumerate(steps)).store
    assert [row.calls for row in store.table(Caller)] == [9]


def test_a_role_ends_with_its_process():
    decoding = loads_body(rank(disaggregation={"mode": "decode"}))
    assert polled(decoding).target("a").role == "decode"
    assert polled(decoding, REFUSED, loads_body()).target("a").role is None


def test_a_rank_that_drops_out_stays_as_unknown():
    latest = polled(loads_body(rank(0), rank(1)), loads_body(rank(1))).latest("a", LOADS)
    np.testing.assert_equal((latest.keys, latest["num_running_reqs"]), ((0, 1), [np.nan, 3]))


def test_throughput_and_step_time_are_estimated_from_the_counters():
    latest = polled(stepped(1000), stepped(1050), stepped(1100)).latest("a", LOADS)
    assert (latest["est_throughput"], latest["est_step_time_ms"]) == (200, 20)


def ages(timestamps):
    bodies = [loads_body(rank(timestamp=START + t), sent_at=START + n) for n, t in enumerate(timestamps)]
    return polled(*bodies).series("a", ["heartbeat_age_s"]).values.ravel()


def test_a_rank_that_stops_beating_ages_by_our_clock():
    assert ages([0, 1, 1, 1, 4]).tolist() == [0, 0, 1, 2, 0]


def test_a_rank_that_never_beat_is_as_old_as_the_reply_says():
    np.testing.assert_equal(ages([-90, -90, -90]), [np.nan, np.nan, 92])


def test_an_idle_rank_on_a_node_whose_clock_is_behind_is_never_called_old():
    np.testing.assert_equal(ages([-7200, -7200, -7198]), [np.nan, np.nan, 0])


def test_the_recorded_pause_ages_only_the_stopped_rank():
    recording = Recording("1.0.1")
    pause = recording.facts["pause"]
    store = played(recorded_exchanges(recording)).store
    oldest = store.series("a", ["heartbeat_age_s"], pause["sigstop"], pause["sigcont"]).values[0].max(axis=0)
    assert oldest[1] == pytest.approx(pause["sigcont"] - pause["sigstop"], abs=1)
    assert oldest[0] < 3


@pytest.mark.slow
@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recording_has_its_retractions_and_no_restart(recording):
    store = played(recorded_exchanges(recording)).store
    retracted = sum(event.message.values["requests"] for event in events(store, "retraction"))
    assert retracted == recording.facts["requests"]["retractions_in_replies"]
    assert events(store, "restart") == []


def test_the_hit_rate_is_weighted_by_tokens():
    # Batches alternate between 9,000 of 10,000 cached and 0 of 10.
    totals = [(0, 0), (9000, 10_000), (9000, 10_010), (18_000, 20_010), (18_000, 20_020)]
    store = scraped(*([f"cached_tokens_total {c}", f"prompt_tokens_total {p}"] for c, p in totals))
    assert store.latest("a", SERVER)["token_hit_rate"] == pytest.approx(0.9, abs=0.001)


def test_one_scrape_gives_no_rate():
    sample = scraped(["num_requests_total 5000"]).latest("a", SERVER)
    assert [name for name in SERVER.names if not np.isnan(sample[name])] == ["paused"]


def test_a_rate_survives_a_reset():
    store = scraped(["num_requests_total 5000"], ["num_requests_total 5100"], ["num_requests_total 30"])
    assert store.series("a", ["requests_per_s"]).values.ravel()[1:].tolist() == [10, 3]


def buckets(*counts):
    bounds = ("0.1", "1.0", "+Inf")
    return [
        f'time_to_first_token_seconds_bucket{{le="{b}"}} {n}' for b, n in zip(bounds, counts, strict=True)
    ]


def test_quantiles_are_of_recent_observations_across_a_reset():
    # 10 fast ones, then a restart and 30 slow ones. The middle bucket does not fall, yet was reset too.
    store = scraped(buckets(15, 15, 900), buckets(25, 25, 910), buckets(0, 30, 30))
    assert store.latest("a", SERVER)["ttft_p50"] == pytest.approx(0.1 + 0.9 * 10 / 30)


def test_a_histogram_that_is_born_counts_its_first_observations():
    store = scraped(["num_requests_total 0"], buckets(4, 4, 4))
    assert store.latest("a", SERVER)["ttft_p50"] == pytest.approx(0.05)


def test_a_first_retraction_is_marked_on_its_rank():
    pools = ['kv_used_tokens{dp_rank="0"} 5', 'kv_used_tokens{dp_rank="1"} 5']
    store = scraped(pools, [*pools, 'num_retracted_requests_total{dp_rank="1"} 3'])
    assert [(str(e.message), e.dp_ranks) for e in events(store, "retraction")] == [("3 retracted", (1,))]
    assert store.latest("a", POOL)["retractions_per_s"].tolist() == [0, 0.3]
