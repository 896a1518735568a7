import pytest

from tests.diagnosis.scripts import START, active, ever, log, needs, only, rank, script, stages, watch

COUNTERS = ("decode_moments", "total_prefill_uncached_tokens", "total_prefill_busy_us")


@pytest.mark.parametrize("without", [(), COUNTERS], ids=["counters", "no counters"])
def test_transfers_that_hold_memory_are_pd_stuck_and_no_leak(without):
    queues = stages("prefill", bootstrap=0, inflight=9)
    store = watch(
        script(lambda t: [rank(t, 0, 0, 0.35, worked_s=0, without=without, disaggregation=queues)], 90)
    )
    assert ever(store) == [("pd-stuck", (0,))]
    assert "9 requests stuck in the in-flight stage" in only(store).message
    assert "link" in only(store).remedy


def test_each_side_of_a_jammed_pair_names_its_stage_and_counts_its_queue_once():
    def prefill(t):
        depth = min(120, 3 * round(t))
        return [
            rank(t, 0, depth, 0, worked_s=0, disaggregation=stages("prefill", bootstrap=depth, inflight=0))
        ]

    def decode(t):
        return [rank(t, 0, 118, 0.97, worked_s=0, disaggregation=stages("decode", prealloc=118, transfer=0))]

    store = watch(script(prefill, 70, name="p"), script(decode, 70, name="d"))
    found = {event.target: event.finding for event in store.events() if event.kind == "finding"}
    assert active(store) == [("pd-stuck", (0,))] * 2
    assert "in the bootstrap stage" in found["p"].message
    assert "118 requests stuck in the prealloc stage" in found["d"].message
    assert "--mem-fraction-static (now 0.8)" in found["d"].remedy


def test_a_stage_that_is_never_empty_is_fine_while_work_is_done():
    queues = stages("decode", prealloc=0, transfer=9)
    assert ever(watch(script(lambda t: [rank(t, waiting=9, disaggregation=queues), rank(t)], 90))) == []


def test_a_live_rank_with_a_queue_and_flat_counters_makes_no_progress():
    store = watch(script(lambda t: [rank(t, waiting=2, worked_s=10)], 45))
    assert log(store, "no-progress") == [(40, "finding", "critical", (0,))]
    assert only(store).since == START + 10


def test_flat_counters_are_fine_on_an_idle_rank():
    assert ever(watch(script(lambda t: [rank(t, running=0, usage=0, worked_s=0)], 90))) == []


def test_progress_cannot_be_told_without_counters():
    store = watch(script(lambda t: [rank(t, waiting=2, without=COUNTERS)], 45))
    assert ever(store) == []
    assert "0.5.17" in needs(store)["no-progress"]


def test_memory_that_no_request_holds_is_a_leak_after_a_minute():
    store = watch(script(lambda t: [rank(t, running=4 if t < 10 else 0, usage=0.35)], 75))
    assert log(store, "kv-leak") == [(70, "finding", "warning", (0,))]
    assert "35% of the KV pool (35,000 tokens)" in only(store).message


def test_a_long_chunked_prefill_is_no_leak():
    assert ever(watch(script(lambda t: [rank(t, running=0, usage=0.1 + t / 200)], 90))) == []
