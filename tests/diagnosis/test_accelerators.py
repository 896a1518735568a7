"""Polled servers with the step times, modes and routes of production."""

import json
import time

import pytest

from sglscope.common.errors import DecodeError
from sglscope.diagnosis.rules import Thresholds
from sglscope.model.records import Finding, Service
from sglscope.sglang.metrics import decode_metrics
from tests.diagnosis.scripts import START, ever, only, rank, script, stages, watch
from tests.diagnosis.traffic import Second, incident, service, the_finding, traffic
from tests.support.scraped import warnings, watched
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("usual_s", "slow_s"), [(0.007, 0.04), (0.005, 0.011), (0.05, 0.1)])
def test_a_step_that_doubles_is_found_at_any_speed(usual_s, slow_s):
    store = incident({"step_s": slow_s}, healthy=Second(step_s=usual_s), healthy_s=600, metrics=False)
    assert the_finding(store).rule == "slow-steps"


def test_a_polled_rank_that_waits_for_its_neighbours_prefill_is_not_slow_hardware():
    def ranks(t):
        slow_s = max(0, t - 120)
        steps = 40 * (t - slow_s) + 8 * slow_s + 1
        moments = [steps, 20 * steps, 1e6 * t + 1, 0, 0, 20 * steps]
        prefills = [
            {
                "total_prefill_uncached_tokens": 9000 * busy_s + 1,
                "total_prefill_busy_us": 800_000 * busy_s + 1,
            }
            for busy_s in (0, slow_s)
        ]
        return [rank(t, 20, decode_moments=moments, **each) for each in prefills]

    found = only(watch(script(ranks, 160, dp_size=2, enable_dp_attention=True, chunked_prefill_size=4096)))
    assert found.rule == "prefill-starves-decode"
    assert "--chunked-prefill-size (now 8192)" in found.remedy


@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_cap_that_the_mamba_pool_overrides_is_not_raised(has_metrics):
    metrics_at = (lambda t: 'sglang:mamba_usage{dp_rank="0"} 0.5') if has_metrics else None
    settings = {"max_running_requests": 256, "mamba_full_memory_ratio": 0.9}
    found = only(watch(script(lambda t: [rank(t, 32, 9)], 30, metrics_at=metrics_at, **settings)))
    assert "--mamba-full-memory-ratio" in found.remedy
    assert "Raise --max-running-requests" not in found.remedy
    assert "Try" not in found.remedy


def test_a_pool_size_is_not_suggested_that_an_accelerator_may_not_hold():
    settings = {"max_total_tokens": 100_000, "max_total_num_tokens": 100_000, "device": "cuda"}
    remedy = only(watch(script(lambda t: [rank(t, waiting=5, usage=1.0)], 20, **settings))).remedy
    assert "--max-total-tokens" in remedy
    assert "Try" not in remedy


def test_a_busy_transcription_server_is_not_told_to_abort():
    route = 'endpoint="/v1/audio/transcriptions"'
    busy = Second(
        requests=0,
        in_flight=0,
        gauges={f"http_requests_active{{{route}}}": 16},
        counts={f'http_responses_total{{{route},status_code="200"}}': 4, "num_requests_total": 4},
    )
    store = incident({}, healthy=busy, healthy_s=30)
    assert (ever(store), service(store).requests) == ([], 240)


def test_a_decode_servers_queue_has_a_wait_without_metrics():
    def ranks(t):
        queues = stages("decode", prealloc=0, transfer=0, retracted=0)
        fields = {"num_waiting_uncached_tokens": 0, "total_prefill_uncached_tokens": 0}
        return [rank(t, 32, 60, disaggregation=queues, total_received_reqs=500 + 2 * t, **fields)]

    store = watch(script(ranks, 60, disaggregation_mode="decode"))
    assert (only(store).rule, only(store).severity) == ("slots-full", "critical")
    assert store.table(Service)[0].wait_s == pytest.approx(30, abs=1)


@pytest.mark.slow
def test_a_tokenizer_that_is_out_of_cpu():
    cpu = 'process_cpu_seconds_total{component="tokenizer"}'
    busy = Second(ttft_s=7, in_flight=500, counts={cpu: 1})
    typed = b"# TYPE sglang:process_cpu_seconds_total counter\n"
    exchanges = [
        each._replace(body=each.body.replace(b"sglang:process_cpu", typed + b"sglang:process_cpu"))
        for each in traffic(lambda _: busy, 60, Second(counts={cpu: 0.2}), tokenizer_worker_num=1)
    ]
    found = the_finding(watch(exchanges))
    assert (found.rule, found.severity != "info") == ("front-end-busy", True)
    assert found.remedy.startswith("Raise --tokenizer-worker-num (now 1)")


@pytest.mark.slow
def test_a_cache_that_stays_cold_stays_a_finding():
    store = incident({"counts": {}}, 1000, healthy=Second(counts={"cached_tokens_total": 3000}))
    assert (only(store).rule, only(store).until) == ("cache-cold", None)


def test_without_metrics_first_tokens_are_estimated_from_the_queue():
    store = watch(script(lambda t: [rank(t, waiting=6, total_prefill_steps=2 * t) for _ in range(2)], 40))
    (estimates,) = store.series("a", ("est_ttft_s",), START + 20).values
    assert estimates == pytest.approx(3.1, rel=0.2)


@pytest.mark.parametrize(("status", "rule"), [(503, "paused"), (200, "rank-silent")])
@pytest.mark.slow
def test_without_metrics_ready_tells_a_pause_from_a_hang(collect, enter, status, rule):
    stops_at = time.time() + 1

    def loads():
        record = rank(0) | {"dp_rank": 0, "timestamp": min(time.time(), stops_at)}
        return json.dumps({"version": "1.0.1", "loads": [record]}).encode()

    info = json.dumps({"version": "1.0.1", "enable_metrics": False}).encode()
    routes = {"/v1/loads": reply(loads), "/server_info": reply(info), "/ready": reply(b"", status)}
    store = collect(enter(ScriptedServer(routes)).url, thresholds=Thresholds(silent_s=5)).store
    assert wait_for(lambda: store.table(Finding))[0].rule == rule


def test_the_metrics_of_one_node_of_four_do_not_make_requests_stuck():
    def second(t):
        running = 16 + 2 * min(t, 80)
        return Second(requests=8, running=running, in_flight=4 * running)

    gauges = "sglang:num_running_reqs {}\nsglang:num_queue_reqs 0\nsglang:max_total_num_tokens 100000\n"
    bodies = [
        (each.time, each.body + gauges.format(second(max(0, each.time - START - 60)).running).encode())
        for each in traffic(second, 120, second(0), healthy_s=60)
        if each.kind == "metrics"
    ]
    assert warnings(watched(bodies)) == set()


def test_the_joined_metrics_of_a_router_are_not_taken_for_one_server():
    body = b"".join(b'sglang_token_usage{worker_addr="http://w%d:1"} 0.3\n' % number for number in range(4))
    with pytest.raises(DecodeError, match="router's own address"):
        decode_metrics(body, ())


def test_an_imbalance_between_servers_names_the_limit_of_the_busy_one():
    busy, roomy = script(lambda t: [rank(t, 32, 9)], 30), script(lambda t: [rank(t, 2)], 30, name="b")
    found = only(watch(busy, roomy))
    assert found.rule == "imbalance"
    assert found.message.endswith("a itself is limited by request slots.")
