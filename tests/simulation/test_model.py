"""The simulated numbers agree with each other, and depend on nothing but the spec."""

from itertools import pairwise

import pytest

from sglscope.simulation import fleet as offline
from sglscope.simulation.scenarios import SCENARIOS, FleetSpec
from tests.simulation.wire import Blocks, replies, samples, total


@pytest.fixture(scope="module", params=[name for name in SCENARIOS if name != "starting"])
def exchanges(request):
    """The first server's traffic, through the scenario's incident. A restart would reset its counts."""
    played = list(offline.play(FleetSpec(servers=1, ranks=2, scenario=request.param), 60))
    first = next(exchange.server for exchange in played if exchange.kind == "server_info")
    return [exchange for exchange in played if exchange.server == first and exchange.body]


def test_loads_are_possible(exchanges):
    for load in (load for reply in replies(exchanges) for load in reply["loads"]):
        assert 0 <= load["num_used_tokens"] <= min(load["max_total_num_tokens"], load["num_total_tokens"])
        assert 0 <= load["num_running_reqs"] <= load["max_running_requests"]
        assert load["token_usage"] == round(load["num_used_tokens"] / load["max_total_num_tokens"], 4)
        assert (load["num_total_tokens"] > load["num_used_tokens"]) <= (load["num_waiting_reqs"] > 0)


def test_counters_never_fall(exchanges):
    for before, after in pairwise(reply["loads"][0] for reply in replies(exchanges)):
        assert before["total_prefill_uncached_tokens"] <= after["total_prefill_uncached_tokens"]
        for old, new in zip(before["decode_moments"] or (), after["decode_moments"] or (), strict=False):
            assert old <= new


def test_metrics_agree_with_loads_and_kv_events(exchanges):
    assert {"kv", "loads", "metrics"} <= {exchange.kind for exchange in exchanges}
    blocks, load = Blocks(), None
    for exchange in exchanges:
        if exchange.kind == "kv" and exchange.rank == 0:
            blocks.apply(exchange.body)
        elif exchange.kind == "loads":
            load = replies([exchange])[0]["loads"][0]
        elif exchange.kind == "metrics":
            scrape = samples(exchange.body)
            used, evictable, free = (
                total(scrape, f"kv_{part}_tokens", dp_rank="0") for part in ("used", "evictable", "available")
            )
            assert (used, used + evictable + free) == (load["num_used_tokens"], load["max_total_num_tokens"])
            assert evictable <= blocks.tokens <= evictable + used
            assert total(scrape, "num_running_reqs", dp_rank="0") == load["num_running_reqs"]
            assert total(scrape, "e2e_request_latency_seconds_count") == total(scrape, "num_requests_total")
            assert total(scrape, "cached_tokens_total") <= total(scrape, "prompt_tokens_total")
    assert blocks.tokens > 0


def test_every_request_is_open_or_answered(exchanges):
    route = {"endpoint": "/v1/chat/completions"}
    for scrape in (samples(exchange.body) for exchange in exchanges if exchange.kind == "metrics"):
        received, still_open, answered = (
            total(scrape, f"http_{name}", **route)
            for name in ("requests_total", "requests_active", "responses_total")
        )
        assert received == still_open + answered
        held = total(scrape, "num_running_reqs") + total(scrape, "num_queue_reqs")
        ended = total(scrape, "num_requests_total")
        assert held + ended <= received
        assert held <= still_open + total(scrape, "num_aborted_requests_total")


def test_a_full_queue_refuses_a_stream_after_its_200():
    spec = FleetSpec(servers=1, ranks=1, scenario="backlog", kv_events=False)
    scrape = samples([each.body for each in offline.play(spec, 180) if each.kind == "metrics"][-1])
    route = {"endpoint": "/v1/chat/completions"}
    answered = total(scrape, "http_responses_total", **route)
    assert answered == total(scrape, "http_responses_total", status_code="200", **route)
    assert answered > total(scrape, "num_requests_total")


def test_a_seed_decides_every_byte():
    def run(seed):
        return list(offline.play(FleetSpec(servers=2, ranks=2, scenario="default", seed=seed), 20))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"scenario": "fire"}, "choose from default"),
        ({"release": "0.4.10"}, "oldest release"),
        ({"ranks": 0}, "at least one"),
        ({"history_s": float("nan")}, "zero or more"),
    ],
)
def test_an_impossible_spec_says_why(spec, cause):
    with pytest.raises(ValueError, match=cause):
        FleetSpec(**spec)
