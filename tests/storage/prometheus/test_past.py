"""Three days of the past in real Prometheus, scraped every 15 s: more than one query may ask for."""

import time

import httpx
import numpy as np
import pytest

from sglscope.model.catalog import HISTOGRAMS, LOADS
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.history import Steps
from tests.support.prometheus import prometheus
from tests.support.waiting import wait_for

pytestmark = pytest.mark.outside

DAY = 86_400
END = int(time.time()) // 3600 * 3600 - 4 * 3600
START = END - 3 * DAY
SPIKE = END - DAY - 45
KEYS = {"a": (0,), "b": (10,)}
WAITING = ("num_waiting_reqs",)


def past():
    def lines(series, value, end=END):
        return [f"sglscope_{series} {value(time)} {time}\n" for time in range(START, end, 15)]

    return "".join(
        [
            *lines('collector_timestamp_seconds{simulated="false"}', lambda time: time),
            *lines('num_waiting_reqs{target="a",dp_rank="0"}', lambda time: time // 15 % 4),
            *lines('num_waiting_reqs{target="b",dp_rank="10"}', lambda _: 7, START + DAY),
            *lines('peak_num_waiting_reqs{target="a",dp_rank="0"}', lambda time: 90 if time == SPIKE else 3),
            *lines('peak_num_waiting_reqs{target="b",dp_rank="10"}', lambda _: 7, START + DAY),
            *lines('target_info{target="a",url="http://a",state="up"}', lambda _: 1, START + 60),
            *lines('target_info{target="b",url="http://b",state="up"}', lambda _: 1, START + 60),
            "# EOF\n",
        ]
    )


@pytest.fixture(scope="module")
def url():
    with prometheus(past=past()) as url:
        yield url


@pytest.fixture
def history(url):
    with open_prometheus(f"{url}/graph") as history:
        yield history


def range_queries(url):
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    counted = 'prometheus_http_requests_total{code="200",handler="/api/v1/query_range"}'
    return sum(int(line.split()[-1]) for line in lines if line.startswith(counted))


def test_servers_of_the_past_are_listed_as_departed(history):
    assert [(info.name, info.state) for info in history.targets()] == [("a", "departed"), ("b", "departed")]
    assert (history.start(), history.origin.interval_s) == (START, 15)
    assert history.origin.problems == ("Prometheus gets nothing from any collector.",)


def test_a_short_range_has_every_scrape(history):
    series = history.series("a", WAITING, END - 3600, END)
    assert series.times.tolist() == list(range(END - 3600, END, 15))
    assert series["num_waiting_reqs"][:, 0].tolist() == [0, 1, 2, 3] * 60


@pytest.mark.parametrize("window_s", [4 * 3600, DAY, 7 * DAY])
def test_a_long_window_keeps_a_spike_in_its_own_step(history, window_s):
    steps = Steps.covering(SPIKE + 3600 - window_s, SPIKE + 3600, history.origin.interval_s)
    of_a = history.fleet_series(WAITING, steps, KEYS).values[0, :, 0]
    # A peak is that of the 15 s before its scrape.
    assert np.flatnonzero(of_a == 90).tolist() == [(SPIKE - 1) // steps.seconds - steps.first]
    assert not np.isnan(of_a[steps.edges[:-1] >= START]).any()


def test_a_server_is_unknown_after_its_last_scrape(history):
    steps = Steps.covering(START, END, 15)
    of_b, edges = history.fleet_series(WAITING, steps, KEYS).values[0, :, 1], steps.edges[:-1]
    assert set(of_b[edges < START + DAY]) == {7}
    assert np.isnan(of_b[edges >= START + DAY]).all()


def test_all_the_data_can_be_asked_for_at_once(history):
    series = history.series("a", WAITING)
    assert series.times[0] == START
    assert np.nanmax(series.values) == 90


def test_minutes_have_their_minimum_mean_and_maximum(history):
    columns = [f"num_waiting_reqs_{statistic}" for statistic in ("min", "mean", "max")]
    minutes = history.minutes("a", LOADS, columns, END - 600, END - 480)
    assert minutes.times.tolist() == [END - 600, END - 540]
    # Before Prometheus 3, a range also takes in the sample at its start.
    assert minutes.values[:, 0, 0] == pytest.approx([0, 1.5, 3], abs=0.31)


def test_a_moment_of_the_past_has_its_own_sample(history):
    assert history.latest("a", LOADS, END - 600 + 35)["num_waiting_reqs"].tolist() == [2]
    assert history.latest("b", LOADS, END - 600) is None


def test_more_targets_and_more_viewers_make_no_more_queries(history, url):
    steps, before = Steps.covering(START, START + 3600, 15), range_queries(url)
    history.fleet_series(WAITING, steps, {"a": (0,)})
    for_one = wait_for(lambda: range_queries(url) - before)
    for _ in range(3):
        history.fleet_series(WAITING, steps, KEYS)
    assert range_queries(url) - before == for_one <= 6


def test_histograms_are_empty_and_the_note_says_why(history):
    assert not len(history.series("a", ["queue_time_seconds"], START, START + 600))
    assert history.latest("a", HISTOGRAMS, START + 600) is None
    assert "no histograms" in history.origin.note
