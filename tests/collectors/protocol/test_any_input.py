"""Whatever a server sends, a decoder gives a usable value or a DecodeError."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.collectors.protocol.loads import FIELDS, decode_get_load, decode_loads
from sglscope.collectors.protocol.metrics import decode_metrics
from sglscope.collectors.protocol.server_info import ALLOWED_SETTINGS, decode_server_info
from sglscope.common.errors import DecodeError
from sglscope.deprecations.table import ROUTES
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


def check_loads(decode, body):
    with suppress(DecodeError):
        loads = decode(body)
        assert loads.values.shape == (len(FIELDS), len(loads.ranks))
        assert not np.isinf(loads.values).any()
        assert not (loads["num_running_reqs"] < 0).any()


def check_server_info(body):
    with suppress(DecodeError):
        info = decode_server_info(body)
        assert 1 <= info.rank_count <= 1024
        assert not any(isinstance(value, list | dict) for value in info.settings.values())


def check_metrics(body):
    with suppress(DecodeError):
        scrape = decode_metrics(body, ROUTES)
        for counts in (scrape.totals, *scrape.ranks.values(), *scrape.histograms.values()):
            assert all(0 <= count < np.inf for count in counts.values())
        assert all(bound >= 0 for buckets in scrape.histograms.values() for bound in buckets)


@quick
@given(st.binary() | values.map(lambda value: json.dumps(value).encode()))
def test_any_bytes(body):
    check_loads(decode_loads, body)
    check_loads(decode_get_load, body)
    check_server_info(body)
    check_metrics(body)


@quick
@given(
    objects(
        "dp_rank", "token_usage", "num_running_reqs", "decode_moments", "queues", "disaggregation", FIELDS[-1]
    ),
    objects("timestamp", "version", "process_start_time"),
)
def test_any_value_in_a_field_of_loads(fields, envelope):
    check_loads(decode_loads, json.dumps({"loads": [rank() | fields, rank(7)], **envelope}).encode())


@quick
@given(objects("dp_rank", "num_reqs", "num_waiting_reqs", "num_tokens", "num_pending_tokens"))
def test_any_value_in_a_field_of_get_load(fields):
    check_loads(decode_get_load, json.dumps([{"num_reqs": 1, **fields}]).encode())


@quick
@given(
    objects("version", "model_path", "kv_events", *ALLOWED_SETTINGS[:4]),
    objects("endpoint", "replay_endpoint", "topic", "bind"),
)
def test_any_value_in_a_field_of_server_info(fields, config):
    info = {"kv_events_config": json.dumps({"publisher": "zmq", **config}), **fields}
    check_server_info(json.dumps(info).encode())


@quick
@given(
    st.sampled_from(["kv_used_tokens", "queue_time_seconds_bucket", "http_responses_total"]),
    st.lists(st.sampled_from([*'=",{}\\ 1²', 'le="', 'dp_rank="', '-inf"', 'endpoint="/get_load"'])).map(
        "".join
    ),
    st.floats(),
)
def test_any_labels_and_value_in_a_series(name, labels, value):
    check_metrics(f"sglang:{name}{{{labels}}} {value}\n".encode())


@pytest.mark.parametrize("depth", [500, 900, 990, 5000])
def test_any_depth_in_a_field_that_should_be_text(depth):
    nested = b"[" * depth + b"]" * depth
    check_loads(decode_loads, b'{"loads": [], "timestamp": %b}' % nested)
    check_server_info(b'{"kv_events_config": {"publisher": "zmq", "endpoint": %b}}' % nested)
