"""Whatever a server sends, a decoder gives a usable value or a DecodeError."""

import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sglscope.common.errors import DecodeError
from sglscope.deprecations.table import ROUTES
from sglscope.sglang.loads import FIELDS, decode_get_load, decode_loads
from sglscope.sglang.metrics import decode_metrics
from sglscope.sglang.server_info import ALLOWED_SETTINGS, decode_server_info
from tests.support.replies import rank

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
scalars = (
    st.none() | st.booleans() | st.integers(-(10**400), 10**400) | st.integers(-2, 9) | st.text(max_size=4)
)
values = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["mode", "waiting"]), inner),
    max_leaves=6,
)


def objects(*names):
    return st.dictionaries(st.sampled_from(names), values, max_size=4)


def decoded(decode, *arguments):
    """None if the decoder refuses."""
    try:
        return decode(*arguments)
    except DecodeError:
        return None


def checked_loads(decode, body):
    if loads := decoded(decode, body):
        assert loads.values.shape == (len(FIELDS), len(loads.ranks))
        assert not np.isinf(loads.values).any()
        assert not (loads["num_running_reqs"] < 0).any()
    return loads


def checked_server_info(body):
    if info := decoded(decode_server_info, body):
        assert 1 <= info.rank_count <= 1024
        assert not any(isinstance(value, list | dict) for value in info.settings.values())
    return info


def checked_metrics(body):
    if scrape := decoded(decode_metrics, body, ROUTES):
        for counts in (scrape.totals, *scrape.ranks.values(), *scrape.histograms.values()):
            assert all(0 <= count < np.inf for count in counts.values())
        assert all(bound >= 0 for buckets in scrape.histograms.values() for bound in buckets)
    return scrape


def is_readable(load, count):
    """A rank needs only a number in its request count and, if it has an id, a possible one."""
    dp_rank = load.get("dp_rank")
    has_id = dp_rank is None or (type(dp_rank) is int and 0 <= dp_rank < 1024)
    return has_id and isinstance(load[count], int | float)


@quick
@given(st.binary() | values.map(lambda value: json.dumps(value).encode()))
def test_any_bytes(body):
    checked_loads(decode_loads, body)
    checked_loads(decode_get_load, body)
    checked_server_info(body)
    checked_metrics(body)


@quick
@given(
    objects(
        "dp_rank", "token_usage", "num_running_reqs", "decode_moments", "queues", "disaggregation", FIELDS[-1]
    ),
    objects("timestamp", "version", "process_start_time"),
)
@example({"num_running_reqs": -1, "token_usage": 10**400}, {})
def test_any_value_in_a_field_of_loads(fields, envelope):
    odd = rank() | fields
    loads = checked_loads(decode_loads, json.dumps({"loads": [odd, rank(7)], **envelope}).encode())
    assert bool(loads) == (is_readable(odd, "num_running_reqs") and odd["dp_rank"] != 7)
    if loads:
        assert loads["num_used_tokens"].tolist() == [1024, 1024]


@quick
@given(objects("dp_rank", "num_reqs", "num_waiting_reqs", "num_tokens", "num_pending_tokens"))
@example({"num_waiting_reqs": 2})
def test_any_value_in_a_field_of_get_load(fields):
    odd = {"num_reqs": 1, **fields}
    loads = checked_loads(decode_get_load, json.dumps([odd]).encode())
    assert bool(loads) == is_readable(odd, "num_reqs")
    if loads:
        assert loads.ranks == (odd.get("dp_rank") or 0,)


@quick
@given(
    objects("version", "model_path", "kv_events", *ALLOWED_SETTINGS[:4]),
    objects("endpoint", "replay_endpoint", "topic", "bind"),
)
@example({"dp_size": 5000, "tp_size": [1]}, {})
def test_any_value_in_a_field_of_server_info(fields, config):
    sent = {"kv_events_config": json.dumps({"publisher": "zmq", **config}), "page_size": 16, **fields}
    info = checked_server_info(json.dumps(sent).encode())
    assert info.settings["page_size"] == 16
    assert info.kv_publisher


@quick
@given(
    st.sampled_from(["kv_used_tokens", "queue_time_seconds_bucket", "http_responses_total"]),
    st.lists(st.sampled_from([*'=",{}\\ 1²', 'le="', 'dp_rank="', '-inf"', 'endpoint="/get_load"'])).map(
        "".join
    ),
    st.floats(),
)
@example("kv_used_tokens", 'dp_rank="1"', -1.0)
@example("kv_used_tokens", 'dp_rank="1"', np.inf)
@example("queue_time_seconds_bucket", 'le="-inf"', 1.0)
def test_any_labels_and_value_in_a_series(name, labels, value):
    scrape = checked_metrics(f"sglang:{name}{{{labels}}} {value}\nsglang:num_requests_total 5\n".encode())
    if scrape or labels in ("", 'dp_rank="1"', 'le="-inf"'):  # only malformed labels may be refused
        assert scrape.totals == {"num_requests_total": 5}


@pytest.mark.parametrize("depth", [500, 900, 990, 5000])
def test_any_depth_in_a_field_that_should_be_text(depth):
    nested = b"[" * depth + b"]" * depth
    loads = checked_loads(decode_loads, b'{"loads": [], "timestamp": %b}' % nested)
    info = checked_server_info(b'{"kv_events_config": {"publisher": "zmq", "endpoint": %b}}' % nested)
    if depth == 500:  # past this, it depends on how much of Python's stack is left
        assert (loads.sent_at, info.kv_publisher.port) == (None, 5557)
