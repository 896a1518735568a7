"""A worker that has /metrics and no other route, as under NVIDIA Dynamo."""

import re

import numpy as np
import pytest

from sglscope.model.catalog import LOADS
from sglscope.model.messages import code_of
from sglscope.model.records import CannotTell, Finding, Service
from tests.support.recordings import SERVERS, Recording
from tests.support.scraped import Scraped, warnings, watched
from tests.support.scripted_server import reply
from tests.support.waiting import wait_for

OVERLOAD = Scraped.load()
BEFORE_1_0 = ("scheduler_", "max_running_requests")


def body(*series):
    return "".join(f"sglang:{line}\n" for line in series).encode()


def latest(*series):
    return watched([(1000, body(*series))]).latest("a", LOADS)


def cannot_tell(store):
    return {row.rule: row.needs for row in store.table(CannotTell)}


def frozen(scraped, seconds):
    """The scrapes until the overload has set in, and then the last of them over and over."""
    bodies = [each for each in scraped.bodies() if each[0] < scraped.staged + 12]
    time, last = bodies[-1]
    return watched([*bodies, *((time + later, last) for later in range(5, seconds + 1, 5))])


def test_it_is_watched_per_rank_and_says_what_is_missing(serve, watch):
    server = serve({"/metrics": reply(Recording("1.0.1").bytes("metrics-2.txt"))})
    store = watch(server.url)
    wait_for(lambda: store.target("a").model and store.table(CannotTell))
    info = store.target("a")
    assert (info.state, info.source, info.model) == ("up", "/metrics", "tiny")
    assert code_of(info.detail) == "metrics-only"
    sample = store.latest("a", LOADS)
    assert sample["max_total_num_tokens"].tolist() == [4096, 4096]
    assert np.isnan(sample["num_total_tokens"]).all()
    assert server.calls("/server_info") == 0

    server.routes["/metrics"] = reply(status=500)
    wait_for(lambda: store.target("a").state == "bad-reply" and store.target("a").metrics_detail)
    assert "/metrics answered HTTP 500" in str(store.target("a").detail)

    loads = next(row["body"] for row in reversed(Recording("1.0.1").rows("loads.jsonl")) if row["body"])
    server.routes["/v1/loads"] = reply(loads.encode())
    wait_for(lambda: store.target("a").source == "/v1/loads")


@pytest.mark.parametrize("metrics", [b"", b"node_load1 0.5\n", b"sglang_router_active_workers 2\n"])
def test_other_metrics_do_not_make_a_server_and_are_not_asked_for_again_at_once(serve, watch, metrics):
    server = serve({"/metrics": reply(metrics)})
    store = watch(server.url)
    wait_for(lambda: store.target("a").failed_polls >= 5)
    assert code_of(store.target("a").detail) == "not-sglang"
    assert server.calls("/metrics") == 1


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_every_release_gives_the_figures_of_its_body(recording):
    text = recording.bytes("metrics-end.txt")
    sample = watched([(1000, text)]).latest("a", LOADS)
    for figure, pattern in {
        "num_used_tokens": rb"num_used_tokens{.*",
        "max_total_num_tokens": rb"max_total_num_tokens{.*",
        "total_prefill_uncached_tokens": rb'realtime_tokens_total{.*mode="prefill_compute".*',
    }.items():
        values = re.findall(rb"^sglang:%b (\S+)$" % pattern, text, re.MULTILINE)
        assert values
        assert sample[figure].sum() == sum(map(float, values))
    assert np.isnan(sample["heartbeat_age_s"]).all()


def test_copies_across_schedulers_and_priorities_count_once():
    sample = latest(
        *(
            f'{name}{{dp_rank="{dp}",tp_rank="{2 * dp + tp}",pp_rank="{pp}",{more}}} {value + dp}'
            for dp in (0, 1)
            for tp in (0, 1)
            for pp in (0, 1)
            for name, more, value in (
                ("num_running_reqs", 'priority=""', 5),
                ("num_running_reqs", 'priority="7"', 2),
                ("realtime_tokens_total", 'mode="prefill_compute"', 100),
            )
        )
    )
    assert sample["num_running_reqs"].tolist() == [5, 6]
    assert sample["total_prefill_uncached_tokens"].tolist() == [100, 101]


def test_the_stages_of_a_pd_server_count_as_waiting():
    counts = {"running": 1, "queue": 2, "decode_prealloc_queue": 3, "decode_transfer_queue": 4}
    series = (f'num_{name}_reqs{{engine_type="decode"}} {count}' for name, count in counts.items())
    store = watched([(1000, body(*series))])
    assert store.target("a").role == "decode"
    assert store.latest("a", LOADS)["num_waiting_reqs"].tolist() == [9]


def test_transfers_are_timed_by_the_newest_ones():
    def scrape(total_ms, count):
        timed = (f"kv_transfer_latency_ms_sum {total_ms}", f"kv_transfer_latency_ms_count {count}")
        return body('num_running_reqs{engine_type="prefill"} 0', *timed)

    store = watched([(1000, scrape(3000, 100)), (1005, scrape(11_000, 102)), (1010, scrape(11_000, 102))])
    latencies = store.series("a", ["disagg_kv_transfer_latency_ms"]).values.ravel()
    np.testing.assert_equal(latencies, [np.nan, 4000, 4000])


@pytest.mark.parametrize("missing", [(), ("http_",), ("http_", *BEFORE_1_0)])
def test_a_full_pool_is_named_as_it_is_by_polls(missing):
    store = watched(OVERLOAD.without(*missing).bodies())
    assert warnings(store) == {"kv-exhausted"}
    assert (
        min(event.time for event in store.events() if event.finding and event.finding.impact)
        > OVERLOAD.staged
    )


def test_what_the_series_cannot_show_is_never_clear():
    everything, dynamo, old = (
        cannot_tell(watched(OVERLOAD.without(*missing).bodies()))
        for missing in ((), ("http_",), ("http_", *BEFORE_1_0))
    )
    assert "rank-missing" in everything
    assert dynamo.keys() - everything.keys() >= {
        "paused",
        "requests-fail",
        "clients-give-up",
        "orphaned-work",
    }
    assert old.keys() - dynamo.keys() >= {"rank-silent", "slots-full", "slow-steps", "no-progress"}
    assert "/v1/loads" in old["rank-silent"]


def test_a_hung_rank_shows_by_its_iterations_though_its_gauges_stay():
    store = frozen(OVERLOAD.without("http_"), 15)
    assert [found.rule for found in store.table(Finding)] == ["rank-silent"]


def test_before_1_0_a_hang_shows_only_once_an_idle_rank_would_have_said_so():
    old = OVERLOAD.without("http_", *BEFORE_1_0)
    assert "rank-silent" not in warnings(frozen(old, 40))
    assert "rank-silent" in warnings(frozen(old, 50))


def test_gauges_alone_are_not_taken_for_a_working_server():
    gauges = body("num_running_reqs 8", "num_queue_reqs 0")
    (service,) = watched([(time, gauges) for time in range(1000, 1100, 5)]).table(Service)
    assert (service.state, code_of(service.detail)) == ("unknown", "no-heartbeat")


def test_counters_that_fall_mark_one_restart():
    counts = (900, 1000, 30, 60, 2000)
    scrapes = [body("num_running_reqs 0", f"scheduler_iterations_total {count}") for count in counts]
    store = watched([(1000 + 5 * place, scrape) for place, scrape in enumerate(scrapes)])
    assert [event.time for event in store.events() if event.kind == "restart"] == [1010]
