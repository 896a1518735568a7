from collections import Counter
from math import inf

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglscope.common.errors import DecodeError
from sglscope.deprecations.table import ROUTES
from sglscope.model.catalog import LATENCIES
from sglscope.sglang.metrics import RouteCount, decode_metrics
from tests.support.recordings import SERVERS, Recording
from tests.support.replies import metrics_body

each_recording = pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)


def decoded(*lines):
    return decode_metrics(metrics_body(*lines), ROUTES)


def last_scrape(recording):
    return decode_metrics(recording.bytes("metrics-end.txt"), ROUTES)


@each_recording
def test_recorded_counters_agree_with_what_the_clients_did(recording):
    scrape, facts = last_scrape(recording), recording.facts
    made = sum(map(Counter, facts["legacy_calls"].values()), Counter())
    if facts["poller"]["path"] in ROUTES:
        made[facts["poller"]["path"]] += facts["poller"]["answered"]
    assert {route: count.calls for route, count in scrape.routes.items()} == made
    assert scrape.totals["cached_tokens_total"] == facts["requests"]["cached_tokens_in_replies"]


@each_recording
def test_recorded_histograms_are_what_the_full_parser_reads(recording):
    expected = {name: Counter() for name in LATENCIES}
    for family in text_string_to_metric_families(recording.bytes("metrics-end.txt").decode()):
        if (name := family.name.removeprefix("sglang:")) in expected:
            for sample in (sample for sample in family.samples if "le" in sample.labels):
                expected[name][float(sample.labels["le"])] += sample.value
    assert last_scrape(recording).histograms == {name: dict(counts) for name, counts in expected.items()}


def test_recorded_pools_and_404s():
    scrape = last_scrape(Recording("1.0.1"))
    assert scrape.ranks["kv_evictable_tokens"] == {0: 3936, 1: 4032}
    assert scrape.routes["/get_load"] == RouteCount(calls=9, not_found=9)


def test_both_prefixes_and_both_line_ends_read_alike():
    body = Recording("1.0.1").bytes("metrics-end.txt")
    other = body.replace(b"\nsglang:", b"\nsglang_").replace(b"\n", b"\r\n")
    assert decode_metrics(other, ROUTES) == decode_metrics(body, ROUTES)


def test_the_copies_of_tensor_and_pipeline_ranks_count_once():
    lines = [f'kv_used_tokens{{pp_rank="{pp}",tp_rank="{tp}"}} 6' for tp in range(8) for pp in range(2)]
    assert decoded(*lines).ranks == {"kv_used_tokens": {0: 6}}


def test_ranks_under_dp_attention_are_all_kept():
    lines = [
        f'queue_time_seconds_bucket{{dp_rank="{tp // 2}",le="+Inf",tp_rank="{tp}"}} 6' for tp in range(8)
    ]
    assert decoded(*lines).histograms == {"queue_time_seconds": {inf: 24}}


def test_a_frontend_counter_is_summed_over_its_labels():
    lines = ['cached_tokens_total{cache_source="device"} 5', 'cached_tokens_total{cache_source="host"} 7']
    assert decoded(*lines).totals == {"cached_tokens_total": 12}


def test_labels_may_hold_anything_and_a_sample_may_have_a_time():
    line = r'queue_time_seconds_bucket{a="x} 9,le=\"7\"",dp_rank="1",le="0.5"} 2.0 1767225600000'
    assert decoded(line).histograms == {"queue_time_seconds": {0.5: 2}}


def test_only_legacy_routes_are_counted_by_name_and_a_redirect_is_no_call():
    replies = [
        ("/get_load/", 307),
        ("/get_load", 200),
        ("/get_loads", 404),
        ("/.env", 404),
        ("/generate", 503),
    ]
    scrape = decoded(*(f'http_responses_total{{endpoint="{e}",status_code="{s}"}} 2' for e, s in replies))
    assert (scrape.routes, scrape.server_errors) == ({"/get_load": RouteCount(2, 0)}, 2)


def test_no_calls_differ_from_no_counting():
    assert decoded('http_requests_total{endpoint="/metrics"} 1').routes == {}
    assert decoded("num_requests_total 1").routes is None


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-3", "1e300"])
def test_an_implausible_value_is_left_out(value):
    assert decoded(f"num_requests_total {value}").totals == {}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<html>", "HTML"),
        (b"go_goroutines 7\n", "no SGLang series"),
        (metrics_body("num_requests_total many"), "not a number"),
        (metrics_body('kv_used_tokens{dp_rank="5000"} 1'), "dp_rank"),
        (metrics_body(*(f'queue_time_seconds_bucket{{le="{n}"}} 1' for n in range(513))), "512 buckets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(body, cause):
    with pytest.raises(DecodeError, match=cause):
        decode_metrics(body, ROUTES)
