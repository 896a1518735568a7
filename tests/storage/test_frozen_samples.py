"""Files that version 1 wrote. They are never written again: every later sglscope must still read them."""

from math import inf

import pytest

from sglscope.common.times import Span
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import HISTOGRAMS
from sglscope.model.records import Caller, Finding, Routing
from sglscope.sources.files import open_history
from tests.storage.stores import frame, minute_frame
from tests.support.recordings import DATA


@pytest.fixture(scope="module", params=["snapshot-v1.html", "recording-v1"])
def history(request):
    return open_history(DATA / "formats" / request.param)


def values(rows, column):
    return rows[column].to_numpy(dtype=object, na_value=None).tolist()


def test_the_samples_are_read(history):
    rows = frame(history)
    assert [str(time) for time in rows["time"].unique()] == [
        "2026-01-01 00:00:57+00:00",
        "2026-01-01 00:00:58.250000+00:00",
        "2026-01-01 00:00:59+00:00",
        "2026-01-01 00:01:00.000001+00:00",
    ]
    assert values(rows, "dp_rank") == [None, 0, 1, 0, 1, 0]
    for column in ("num_used_tokens", "num_total_tokens"):
        assert values(rows, column) == [None, 3648, 9_007_199_254_740_991, None, None, 12]
    assert values(rows, "token_usage") == [None, 0.8906, 0.5, None, None, 0.25]
    assert values(rows, "recent_cache_hit_rate") == [None, 0.3333333333333333, None, None, None, None]
    assert values(minute_frame(history), "token_usage_max") == [0.8906, 0.5]
    buckets = frame(history, HISTOGRAMS)
    assert (values(buckets, "le"), values(buckets, "queue_time_seconds")) == ([0.5, inf], [2, 3])


def test_the_records_are_read(history):
    (info,) = history.targets()
    assert (info.name, info.version, info.labels, info.settings) == (
        "a",
        "1.0.1",
        {"zone": "é"},
        {"dp_size": 2},
    )
    finding = Finding(
        "a", "rank-silent", "warning", (1,), 1_767_225_661.0, "Stuck.", "Restart it.", category="outage"
    )
    assert history.table(Finding) == [event.finding for event in history.events()] == [finding]
    assert history.table(Caller) == [Caller("a", "/get_load", "10.0.0.9", 8, "broken")]
    assert (history.now(), history.origin.interval_s) == (1_767_225_661.0, 1.0)
    assert history.origin.note == {"snapshot-v1.html": "Rank 1 hung."}.get(history.origin.title)


def test_a_thinned_recording_is_read():
    recording = open_history(DATA / "formats" / "recording-v1-thin")
    assert values(minute_frame(recording), "num_running_reqs_max") == [50, 50, 110, 110]
    assert values(frame(recording), "num_running_reqs") == [120, 120, 130, 130, 9001, 9001]
    assert recording.thinned_before == 1_767_225_730


def test_a_deployment_is_read():
    """Its prefill server was killed, and the clients saw 97 of their 110 requests fail."""
    history = open_history(DATA / "formats" / "snapshot-v1-deployment.html")
    (deployment,), (found,), (routing,) = (
        history.deployments(),
        history.table(Finding),
        history.table(Routing),
    )
    assert [info.kind for info in deployment.routers] == ["router"]
    assert {info.role for info in deployment.servers} == set(routing.pools) == {"prefill", "decode"}
    assert (found.rule, found.deployment, found.side) == ("unreachable", deployment.name, "prefill")
    totals = Measurement(history, Span(history.now() - 49, history.now()), deployment.measured).totals
    assert (totals.requests, totals.failed) == (110, 97)
