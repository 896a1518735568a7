import pytest

from sglscope.model.records import Finding
from tests.diagnosis.scripts import (
    START,
    TIMEOUT,
    active,
    ever,
    log,
    needs,
    only,
    rank,
    script,
    stages,
    watch,
)


def lopsided(t):
    idle = rank(t, running=0, usage=0)
    return [idle, idle, rank(t, running=2, waiting=17), idle]


def out_of_memory(t):
    return [rank(t, waiting=5, usage=1.0)]


def test_a_queue_beside_idle_ranks_is_an_imbalance():
    store = watch(script(lopsided, 60))
    assert log(store, "imbalance") == [(20, "finding", "warning", (2,))]
    assert only(store).message == (
        "a rank 2 has 17 requests waiting while rank 0 has room, with 0 running and no queue."
    )


@pytest.mark.parametrize("every_s", [0.25, 1, 5, 15])
def test_a_rule_fires_with_its_true_onset_at_any_interval(every_s):
    def replies(t):
        return lopsided(t) if t >= 30 else [rank(t)] * 4

    store = watch(script(replies, 60, every_s=every_s), interval_s=every_s)
    assert (only(store).rule, only(store).since) == ("imbalance", START + 30)


@pytest.mark.parametrize(
    ("version", "method", "advice"),
    [
        ("1.0.1", "round_robin", "Use --load-balance-method total_tokens (now round_robin)."),
        ("0.5.7", "round_robin", "Use --load-balance-method shortest_queue (now round_robin)."),
        ("1.0.1", "total_tokens", "already has --load-balance-method total_tokens"),
    ],
)
def test_the_balancer_that_is_advised_fits_the_release(version, method, advice):
    assert advice in only(watch(script(lopsided, 20, version=version, load_balance_method=method))).remedy


@pytest.mark.parametrize(
    ("model", "found"), [("llama", [("imbalance", (0,))]), ("qwen", [("backlog", (0,))])]
)
def test_only_a_server_of_the_same_model_is_room(model, found):
    busy = script(lambda t: [rank(t, waiting=9)], 25)
    assert ever(watch(busy, script(lambda t: [rank(t)], 25, name="b", served_model_name=model))) == found


@pytest.mark.parametrize(
    "other",
    [lambda t: rank(t, usage=0.85), lambda t: rank(t, running=30), lambda t: rank(0)],
    ids=["memory", "slots", "frozen"],
)
def test_a_rank_that_is_nearly_full_or_frozen_is_no_room(other):
    assert log(watch(script(lambda t: [rank(t, waiting=9), other(t)], 30)), "imbalance") == []


def test_high_usage_alone_is_no_finding():
    assert ever(watch(script(lambda t: [rank(t, running=20, usage=0.98)], 70))) == []


def test_a_prompt_that_does_not_fit_exhausts_memory_at_a_low_usage():
    store = watch(script(lambda t: [rank(t, waiting=12, usage=0.6, prompt=30_000)], 20))
    assert (only(store).rule, only(store).severity) == ("kv-exhausted", "critical")
    assert "usage is 60%, with 40,000 tokens free and 30,000 needed per request" in only(store).message
    assert "--schedule-conservativeness" not in only(store).remedy


@pytest.mark.parametrize(
    ("cap", "advice"),
    [
        (None, "Raise --mem-fraction-static (now 0.8), use an 8-bit"),
        (200_000, "Raise --mem-fraction-static (now 0.8), use an 8-bit"),
        (100_000, "Raise --max-total-tokens (now 100000), or add replicas."),
        (100_015, "Raise --max-total-tokens (now 100015), or add replicas."),
    ],
    ids=["no cap", "memory ends first", "capped", "capped, less a part of a page"],
)
def test_the_remedy_names_the_flag_that_limits_the_pool(cap, advice):
    settings = {"max_total_tokens": cap, "max_total_num_tokens": 100_000, "page_size": 16}
    assert only(watch(script(out_of_memory, 20, **settings))).remedy.startswith(advice)


def test_repeated_retractions_make_exhausted_memory_critical():
    def metrics(t):
        return f'sglang:num_retracted_requests_total{{dp_rank="0"}} {40 if t < 30 else 43}'

    store = watch(script(out_of_memory, 35, metrics_at=metrics))
    assert log(store, "kv-exhausted") == [(15, "finding", "warning", (0,)), (30, "finding", "critical", (0,))]
    assert "3 requests were retracted" in only(store).message
    assert "--schedule-conservativeness (now 1.0)" in only(store).remedy


def test_a_cache_that_has_8_bits_already_is_not_told_to():
    assert "--kv-cache-dtype" not in only(watch(script(out_of_memory, 20, kv_cache_dtype="fp8_e4m3"))).remedy


def test_a_prefill_server_is_never_out_of_kv_memory():
    queues = stages("prefill", bootstrap=0, inflight=0)
    store = watch(script(lambda t: [rank(t, waiting=5, usage=1.0, disaggregation=queues)], 30))
    assert ever(store) == [("backlog", (0,))]


def test_without_total_tokens_a_queue_at_low_usage_cannot_be_told():
    store = watch(script(lambda t: [rank(t, waiting=5, without=["num_total_tokens"])], 20, version="0.5.10"))
    assert "num_total_tokens" in needs(store)["kv-exhausted"]


@pytest.mark.parametrize(
    ("usage", "advice"), [(0.4, "Raise --max-running-requests (now 32)"), (0.97, "Add replicas.")]
)
def test_full_slots_are_raised_only_if_memory_allows(usage, advice):
    store = watch(script(lambda t: [rank(t, running=32, waiting=5, usage=usage)], 25))
    assert log(store, "slots-full") == [(20, "finding", "warning", (0,))]
    assert only(store).remedy.startswith(advice)


def test_a_growing_queue_with_free_tokens_is_a_backlog():
    store = watch(script(lambda t: [rank(t, waiting=round(4 + t))], 60))
    assert only(store).rule == "backlog"
    assert only(store).message.startswith("a rank 0 has 64 requests waiting (20 s ago: 44).")
    assert "wait about 21 s" in only(store).impact


def test_a_queue_that_is_quickly_served_is_no_backlog():
    assert ever(watch(script(lambda t: [rank(t, waiting=round(3 + t / 15), prompt=100)], 80))) == []


def test_a_queue_that_drains_is_a_backlog_for_as_long_as_its_wait_is_long():
    store = watch(script(lambda t: [rank(t, waiting=max(0, round(60 - t)))], 80))
    assert (only(store).rule, only(store).until) == ("backlog", START + 59)


def old_release(t):
    return [rank(t, waiting=round(4 + t), without=["num_waiting_uncached_tokens"])]


def test_without_prefill_figures_the_wait_comes_from_finished_requests():
    store = watch(script(old_release, 60, metrics_at=lambda t: f"sglang:num_requests_total {4 * t}"))
    assert "wait about 16 s" in only(store).impact


def test_with_no_measure_of_pace_a_backlog_cannot_be_told():
    assert "--enable-metrics" in needs(watch(script(old_release, 60)))["backlog"]


@pytest.mark.parametrize(("running", "rule"), [(4, "backlog"), (32, "slots-full")])
def test_a_queue_at_its_limit_says_that_requests_are_refused(running, rule):
    store = watch(script(lambda t: [rank(t, running, waiting=64)], 25, max_queued_requests=64))
    assert (only(store).rule, only(store).severity) == (rule, "critical")
    assert "New requests are being refused at --max-queued-requests (now 64)." in only(store).message


def test_an_earlier_rule_takes_a_rank_over_at_once():
    store = watch(
        script(lambda t: [rank(t, waiting=5, usage=1.0), rank(t, usage=0.85 if t < 30 else 0.3)], 50)
    )
    assert ever(store) == [("kv-exhausted", (0,)), ("imbalance", (0,))]
    assert active(store) == [("imbalance", (0,))]


def test_a_rule_is_hidden_only_on_the_ranks_that_are_explained():
    store = watch(script(lambda t: [rank(min(t, 20), waiting=5, usage=1.0), *out_of_memory(t)], 30))
    assert sorted(active(store)) == [("kv-exhausted", (1,)), ("rank-silent", (0,))]


@pytest.mark.parametrize("every_s", [1, 15])
def test_one_failed_poll_does_not_end_a_finding(every_s):
    replies = script(lambda t: TIMEOUT if t == 45 else lopsided(t), 90, every_s=every_s)
    store = watch(replies, interval_s=every_s)
    assert store.table(Finding) == [only(store)]


def test_a_window_does_not_reach_across_an_outage():
    store = watch(script(lambda t: TIMEOUT if 10 <= t < 40 else lopsided(t), 50))
    assert log(store, "imbalance") == []
    assert needs(store)["imbalance"] == "20 s of samples"
