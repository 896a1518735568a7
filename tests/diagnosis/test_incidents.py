"""Kinds of fault that have been reported in public against SGLang or its monitors."""

from dataclasses import replace

import pytest

from sglscope.storage.findings import findings_between
from tests.diagnosis.scripts import START, ever, needs, only, rank, script, stages, watch
from tests.diagnosis.traffic import HEALTHY_S, Second, incident, service, the_finding, traffic

pytestmark = pytest.mark.slow

IDLE = Second(requests=0, running=0, loads={"token_usage": 0})

PASSES = "cuda_graph_passes_total{mode="


def test_every_request_answers_500():
    store = incident({"status": 500, "running": 0, "loads": {"token_usage": 0}})
    found = the_finding(store)
    assert (found.rule, found.severity, service(store).state) == ("requests-fail", "critical", "failing")
    assert found.impact == "40 of 40 requests (100%) to a failed in the last 10 s, with HTTP 500."


def test_steps_take_four_times_as_long_at_the_same_batch():
    found = the_finding(incident({"step_s": 0.1}))
    assert (found.rule, found.dp_ranks) == ("slow-steps", (0,))
    assert "4× slower than usual at this batch size" in found.message
    assert found.impact.startswith("Users of a wait 1")


@pytest.mark.parametrize("flag", ["cuda_graph_max_bs_decode", "cuda_graph_max_bs"])
@pytest.mark.parametrize("healthy_s", [HEALTHY_S, HEALTHY_S + 1])
def test_the_batch_outgrows_the_cuda_graphs(flag, healthy_s):
    healthy = Second(running=30, step_s=0.02, counts={f'{PASSES}"decode_cuda_graph"}}': 45})
    outgrown = {"running": 34, "step_s": 0.07, "counts": {f'{PASSES}"decode_none"}}': 13}}
    found = the_finding(incident(outgrown, healthy=healthy, healthy_s=healthy_s, **{flag: 32}))
    assert found.rule == "cuda-graphs"
    assert found.remedy == f"Raise --{flag.replace('_', '-')} (now 32). Try 64."


def test_the_accept_length_falls_to_one():
    store = incident({"accept_length": 1}, healthy=Second(accept_length=3.1), speculative_algorithm="EAGLE")
    assert the_finding(store).message == (
        "a rank 0 gets 1.0 tokens from a speculative step, down from 3.1, so speculation costs time "
        "and gains nothing."
    )


def test_prefill_takes_nearly_all_of_the_time():
    settings = {"enable_mixed_chunk": False, "chunked_prefill_size": 8192}
    found = the_finding(incident({"running": 6, "prefill_share": 0.9875}, **settings))
    assert (found.rule, found.impact) == (
        "prefill-starves-decode",
        "Users of a wait 2 s for each token, usually 27.8 ms.",
    )
    assert found.remedy == (
        "Use --enable-mixed-chunk (now off), lower --chunked-prefill-size (now 8192), or split "
        "prefill from decode (PD)."
    )


def transferring(ms):
    return {"disaggregation": {**stages("decode", prealloc=0, transfer=0), "kv_transfer_latency_ms": ms}}


def test_transfers_complete_but_take_seconds():
    found = the_finding(
        incident({"loads": transferring(4000), "ttft_s": 4.3}, healthy=Second(loads=transferring(30)))
    )
    assert found.rule == "slow-transfer"
    assert "4 s for a KV transfer, usually 30 ms" in found.message
    assert found.impact == "Users of a wait 4.3 s for a first token, usually 300 ms."


def test_a_hybrid_model_is_short_of_state_slots():
    full = {"running": 12, "waiting": 30, "loads": {"token_usage": 0.2}, "gauges": {"mamba_usage": 1}}
    found = the_finding(incident(full, max_mamba_cache_size=12))
    assert (found.rule, found.remedy) == ("mamba-full", "Raise --max-mamba-cache-size (now 12).")


def test_adapter_slots_can_be_the_limit():
    full = {"waiting": 30, "loads": {"lora": {"slots_used": 8, "slots_total": 8}}}
    found = the_finding(incident(full, max_device_loras=8))
    assert (found.rule, found.remedy.partition(",")[0]) == (
        "adapters-full",
        "Raise --max-device-loras (now 8)",
    )


def test_memory_leaks_with_each_failed_transfer():
    def second(t):
        loads = transferring(30) | {"token_usage": 0.1 + t // 10 * 0.08}
        return replace(IDLE, loads=loads, counts={"num_transfer_failed_reqs_total": t % 10 == 0})

    store = incident(second, 90, healthy=Second(loads=transferring(30)))
    failures, found = findings_between(store)
    assert (failures.rule, found.rule, failures.incident) == ("transfers-fail", "kv-leak", found.incident)
    assert max(event.time for event in store.events() if event.finding) - START - HEALTHY_S <= 60
    assert "with failed transfers: 6 failed" in found.message
    assert "--mem-fraction-static" not in found.remedy


def test_tokens_flow_for_clients_that_have_gone():
    found = the_finding(incident({"requests": 0, "running": 8, "in_flight": 0}))
    assert found.message.startswith("a rank 0 runs 8 requests though no generation request is open")


@pytest.mark.parametrize("delay_s", [0, 1, 9])
def test_a_pause_is_a_state_and_so_is_the_backlog_that_it_leaves(delay_s):
    def second(t):
        call = {0: "/pause_generation", 60: "/continue_generation"}.get(t := t - delay_s)
        counts = {f'http_responses_total{{endpoint="{call}",status_code="200"}}': 1} if call else {}
        if 0 <= t < 60:
            return Second(requests=0, frozen=True, in_flight=16 + 4 * t, counts=counts)
        return Second(counts=counts, ttft_s=30 if 60 <= t < 63 else 0.3)

    store = incident(second, 120)
    assert (only(store).rule, only(store).severity, only(store).ending) == ("paused", "info", "cleared")
    states = [store.table(type(service(store)), at=START + HEALTHY_S + t)[0].state for t in (40, 110)]
    assert states == ["paused", "ok"]


def long_steps(*lengths):
    """Frozen for each length, after which the rank reports that time as prefill."""
    ends = [sum(lengths[: place + 1]) + 20 * place for place in range(len(lengths))]

    def ranks(t):
        begun = next(
            (end - length for end, length in zip(ends, lengths, strict=True) if end - length < t < end), t
        )
        return [rank(begun, total_prefill_busy_us=round(1e6 * begun))]

    return script(ranks, ends[-1] + 10)


def test_a_long_prefill_step_like_earlier_ones_is_no_hang():
    third = findings_between(watch(long_steps(80, 90, 96)), START + 215)
    assert [(found.rule, found.severity) for found in third] == [("long-step", "info")]
    assert "restart" not in third[0].remedy


def test_a_step_that_outlasts_the_earlier_ones_by_far_is_a_hang():
    last = findings_between(watch(long_steps(20, 25, 96)), START + 90)
    assert [(found.rule, found.ending) for found in last] == [
        ("long-step", "replaced"),
        ("rank-silent", "cleared"),
    ]


@pytest.mark.parametrize("beats", [False, True])
def test_a_quarter_of_an_hour_of_compiling_is_starting(beats):
    unused = {"decode_moments": None, "total_prefill_uncached_tokens": 0, "total_prefill_busy_us": 0}
    store = watch(script(lambda t: [rank(t * beats, 0, 1, 0, **unused)], 900, every_s=5), interval_s=5)
    assert (only(store).severity, only(store).message) == (
        "info",
        "a rank 0 is starting. After 15 min, the start was not over.",
    )
    assert service(store).state == "starting"


def test_a_slow_rank_that_reports_every_fifteen_steps_is_not_silent():
    def ranks(t):
        steps = t // 15 * 15
        return [
            rank(
                steps,
                decode_moments=[100 + steps, 400 + 4 * steps, 1e6 * (100 + steps), 0, 0, 400 + 4 * steps],
            )
        ]

    assert findings_between(watch(script(ranks, 200)), START + 40) == []


def test_an_idle_server_that_balances_by_load_may_stop_reporting():
    store = incident(lambda t: replace(IDLE, frozen=t > 0), 90, load_balance_method="total_tokens")
    assert (ever(store), service(store).state) == ([], "idle")


def test_requests_that_hang_there_are_found_all_the_same():
    store = incident(lambda t: replace(IDLE, frozen=t > 0, in_flight=t), load_balance_method="total_tokens")
    assert (the_finding(store).rule, service(store).state) == ("rank-silent", "failing")


def test_under_pipeline_parallelism_the_slots_are_those_of_one_micro_batch():
    assert the_finding(incident({"running": 24, "waiting": 30}, pp_size=2)).rule == "slots-full"


def decoding(t, waiting=4, usage=0.3, ready=None, **depths):
    queues = {"queues": {"waiting": 0, "prealloc_ready": ready}} if ready is not None else {}
    return rank(t, 0, waiting, usage, worked_s=0, disaggregation=stages("decode", **depths), **queues)


def prefilling(t, worked_s):
    return rank(t, 0, 0, 0, worked_s=worked_s, disaggregation=stages("prefill", bootstrap=0, inflight=0))


@pytest.mark.parametrize(("worked_s", "found"), [(None, []), (0, [("pd-stuck", (0,))])])
def test_a_decode_server_may_wait_for_as_long_as_its_prefill_server_computes(worked_s, found):
    prefill = script(lambda t: [prefilling(t, worked_s)], 90, name="p")
    assert ever(watch(script(lambda t: [decoding(t, prealloc=0, transfer=4)], 90), prefill)) == found


def test_a_decode_server_alone_waits_five_minutes_and_then_names_the_handshake():
    store = watch(script(lambda t: [decoding(t, ready=0, prealloc=4, transfer=0)], 310))
    assert next(event.time for event in store.events() if event.finding) == START + 300
    assert "not for memory" in only(store).remedy


def test_memory_that_pd_decode_reserves_can_exhaust_it_and_nothing_is_refused_there():
    def ranks(t):
        queues = {
            "queues": {"waiting": 0, "prealloc_ready": 9},
            "disaggregation": stages("decode", prealloc=9),
        }
        return [rank(t, 30, 9, 0.84, max_running_requests=64, **queues)]

    found = only(watch(script(ranks, 30, num_reserved_decode_tokens=512, max_queued_requests=1)))
    assert (found.rule, "refused" in found.message) == ("kv-exhausted", False)


def test_a_rank_is_missed_under_attn_dp_size():
    store = watch(script(lambda t: [rank(t)] * 3, 10, dp_size=1, attn_dp_size=4))
    assert ever(store) == [("rank-missing", (3,))]


@pytest.mark.parametrize(
    "settings",
    [*({"kv_cache_dtype": name} for name in ("nvfp4", "mxfp8", "int8")), {"device": "cpu"}],
    ids=str,
)
def test_an_8_bit_cache_is_advised_only_where_it_would_launch_and_help(settings):
    store = watch(script(lambda t: [rank(t, waiting=5, usage=1.0)], 20, **settings))
    assert only(store).remedy == "Raise --mem-fraction-static (now 0.8), or add replicas."


def test_conservativeness_is_shown_as_it_was_given():
    full = {"waiting": 30, "loads": {"token_usage": 1}, "counts": {"num_retracted_requests_total": 1}}
    store = incident(full, attn_dp_size=2, schedule_conservativeness=0.3)
    assert "--schedule-conservativeness (now 1.0)" in the_finding(store).remedy


@pytest.mark.parametrize(("held", "found"), [(30_000, []), (0, [("kv-leak", (0,))])])
def test_memory_that_a_streaming_session_holds_is_no_leak(held, found):
    idle = {"requests": 0, "running": 0, "gauges": {"streaming_session_held_tokens": held}}
    assert ever(incident(idle, 90, enable_streaming_session=True)) == found


def test_without_metrics_a_session_cannot_be_told_from_a_leak():
    store = watch(
        traffic(lambda _: Second(0, running=0), 90, healthy_s=0, metrics=False, enable_streaming_session=True)
    )
    assert (ever(store), "streaming session" in needs(store)["kv-leak"]) == ([], True)
