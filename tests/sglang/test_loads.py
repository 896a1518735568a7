import json
from math import nan

import numpy as np
import pytest

from sglscope.common.errors import DecodeError
from sglscope.model.samples import aggregate
from sglscope.sglang.loads import FIELDS, decode_get_load, decode_loads, without_false_figures
from tests.support.recordings import SERVERS, Recording
from tests.support.replies import loads_body, rank

PREFIXES = {"memory": "memory_", "queues": "queues_", "disaggregation": "disagg_"}


def bodies(recording, path):
    rows = recording.rows("loads.jsonl") + recording.rows("get_load.jsonl")
    answered = (row["body"] for row in rows if row["status"] == 200 and row["path"] == path)
    return [body.encode() for body in answered if body != "null"]


def answering(path):
    return pytest.mark.parametrize("recording", [r for r in SERVERS if bodies(r, path)], ids=lambda r: r.name)


def numbers_in(load):
    """Every number that a rank sent, under the name that we give it."""
    numbers = dict(load)
    for section, prefix in PREFIXES.items():
        numbers |= {prefix + name: value for name, value in load[section].items()}
    if "disagg_prefill_prealloc_queue_reqs" in numbers:
        numbers["disagg_prefill_bootstrap_queue_reqs"] = numbers.pop("disagg_prefill_prealloc_queue_reqs")
    if "decode_moments" in load:
        names = ("steps", "batch_sum", "busy_us", "batch_squared_sum", "batch_time_sum", "generated_tokens")
        numbers |= {f"decode_{n}": v for n, v in zip(names, load["decode_moments"] or [0] * 6, strict=True)}
    left_out = ("dp_rank", "num_total_reqs")
    return {name: v for name, v in numbers.items() if isinstance(v, int | float) and name not in left_out}


def cleaned(metrics_enabled=True, version="1.0.1", **fields):
    return without_false_figures(decode_loads(loads_body(rank(**fields), version=version)), metrics_enabled)


@answering("/v1/loads")
def test_a_recorded_reply_gives_every_number_that_was_sent_and_no_other(recording):
    for body in bodies(recording, "/v1/loads"):
        loads, sent = decode_loads(body), json.loads(body)["loads"]
        assert loads.version == recording.facts["sglang"]
        assert loads.ranks == tuple(load.get("dp_rank", 0) for load in sent)
        for column, load in zip(loads.values.T, sent, strict=True):
            known = {
                name: value for name, value in zip(FIELDS, column.tolist(), strict=True) if value == value
            }
            assert known == numbers_in(load)


@answering("/get_load")
def test_a_recorded_legacy_reply_has_waiting_taken_out_of_running(recording):
    for body in bodies(recording, "/get_load"):
        loads = decode_get_load(body)
        for index, load in enumerate(json.loads(body)):
            assert loads["num_running_reqs"][index] == load["num_reqs"] - load["num_waiting_reqs"]
            assert loads["num_total_tokens"][index] == load["num_tokens"]
            used = load["num_tokens"] - load.get("num_pending_tokens", nan)
            np.testing.assert_equal(loads["num_used_tokens"][index], used)
        assert np.isnan(loads["max_total_num_tokens"]).all()


@pytest.mark.parametrize("release", ["0.5.9", "0.5.10", "0.5.12"])
def test_our_aggregate_equals_the_servers(release):
    for body in bodies(Recording(release), "/v1/loads"):
        assert json.loads(body)["aggregate"].items() <= aggregate(decode_loads(body)).items()


def test_the_aggregate_is_our_own_with_or_without_the_servers():
    ranks = rank(0, token_usage=0.1, gen_throughput=10), rank(1, token_usage=0.33333, gen_throughput=25.5)
    for envelope in ({}, {"aggregate": {"total_reqs": 99}}):
        assert aggregate(decode_loads(loads_body(*ranks, **envelope))) == {
            "total_running_reqs": 6,
            "total_waiting_reqs": 2,
            "total_reqs": 8,
            "total_used_tokens": 2048,
            "total_tokens": 3000,
            "avg_token_usage": 0.2167,
            "avg_throughput": 17.75,
            "avg_utilization": None,
        }


def test_no_ranks_give_an_unknown_aggregate():
    assert set(aggregate(decode_loads(b'{"loads": []}')).values()) == {None}


def test_a_starting_rank_does_not_dilute_the_aggregate():
    loads = decode_loads(loads_body(rank(0), rank(1, max_total_num_tokens=0, token_usage=0)))
    assert aggregate(loads)["avg_token_usage"] == 0.25


def test_ranks_are_put_in_order():
    loads = decode_loads(loads_body(rank(5, num_running_reqs=50), rank(2, num_running_reqs=20)))
    assert (loads.ranks, loads["num_running_reqs"].tolist()) == ((2, 5), [20, 50])


def test_new_fields_and_new_types_cost_no_other_field():
    loads = decode_loads(loads_body(rank(novelty=[1], token_usage={"full": 0.5}, memory=7), novelty=1))
    assert loads["num_used_tokens"] == 1024
    assert np.isnan(loads["token_usage"])


def test_sections_that_no_recording_has():
    sections = {
        "speculative": {"accept_length": 2.5},
        "lora": {"slots_used": 3},
        "disaggregation": {"mode": "prefill", "prefill_prealloc_queue_reqs": 120},
        "total_storage_prefetch_unfulfilled_tokens": {"timeout": 5, "miss": 6},
    }
    loads = cleaned(**sections)
    names = (
        "spec_accept_length",
        "lora_slots_used",
        "disagg_prefill_bootstrap_queue_reqs",
        "total_storage_prefetch_unfulfilled_tokens",
    )
    assert (loads.role, [loads[name][0] for name in names]) == ("prefill", [2.5, 3, 120, 11])


@pytest.mark.parametrize(
    ("field", "loads"),
    [
        ("gen_throughput", cleaned(metrics_enabled=False, gen_throughput=0)),
        ("cache_hit_rate", cleaned(metrics_enabled=None, cache_hit_rate=0)),
        ("utilization", cleaned(version="0.5.20", utilization=0)),
        ("utilization", cleaned(utilization=-1)),
        ("num_running_reqs", cleaned(max_total_num_tokens=0, num_running_reqs=0)),
        (
            "disagg_kv_transfer_latency_ms",
            cleaned(disaggregation={"mode": "null", "kv_transfer_latency_ms": 0}),
        ),
    ],
)
def test_a_figure_that_was_not_measured_is_unknown(field, loads):
    assert np.isnan(loads[field])


def test_a_measured_zero_stays():
    assert cleaned(gen_throughput=0)["gen_throughput"] == cleaned(utilization=0)["utilization"] == 0


def test_an_idle_ranks_stale_throughput_is_zero():
    assert cleaned(num_running_reqs=0, gen_throughput=750)["gen_throughput"] == 0
    assert cleaned(num_running_reqs=1, gen_throughput=750)["gen_throughput"] == 750


def test_the_reply_as_sent_is_left_alone():
    loads = decode_loads(loads_body(rank(num_running_reqs=0, gen_throughput=750)))
    without_false_figures(loads, True)
    assert loads["gen_throughput"] == 750


def test_the_most_ranks_are_read_and_one_more_is_refused():
    assert len(decode_loads(loads_body(*map(rank, range(1024)))).ranks) == 1024
    with pytest.raises(DecodeError, match="1,025 ranks"):
        decode_loads(loads_body(*map(rank, range(1025))))


@pytest.mark.parametrize("dp_rank", [-1, 1024, 1.5, True, "0"])
def test_a_rank_must_be_a_small_whole_number(dp_rank):
    with pytest.raises(DecodeError, match="dp_rank"):
        decode_loads(loads_body(rank(dp_rank)))


def test_the_oldest_legacy_reply_is_not_taken_for_a_request_count():
    with pytest.raises(DecodeError, match=r"before 0\.5\.3"):
        decode_get_load(b'{"load": 5120}')


def test_a_rank_that_is_listed_twice_is_refused():
    with pytest.raises(DecodeError, match="rank 3 twice"):
        decode_loads(loads_body(rank(3), rank(3)))
