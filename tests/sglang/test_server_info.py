import json
from itertools import pairwise

import pytest

from sglscope.sglang.releases import parse_release
from sglscope.sglang.server_info import ALLOWED_SETTINGS, KvPublisher, decode_server_info
from tests.support.recordings import SERVERS, Recording

KEY = "sk-planted-key"


def decoded(**info):
    return decode_server_info(json.dumps(info).encode())


def publisher(version="1.0.1", **config):
    return decoded(version=version, kv_events_config=json.dumps({"publisher": "zmq", **config})).kv_publisher


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recorded_reply_gives_the_flags_that_the_server_was_launched_with(recording):
    info, launch = decode_server_info(recording.bytes("server_info.json")), recording.facts["launch"]
    flags = dict(pairwise(launch))
    port = int(flags["--port"])
    assert (info.version, info.model) == (recording.facts["sglang"], "tiny")
    assert info.rank_count == int(flags["--dp-size"])
    assert info.settings["page_size"] == int(flags["--page-size"])
    assert info.settings["enable_metrics"] is True
    assert info.kv_publisher == KvPublisher("*", port + 10, port + 20, topic="", binds=True)


def test_a_key_in_any_other_field_goes_no_further():
    info = Recording("0.5.20").json("server_info.json")
    read = {*ALLOWED_SETTINGS, "version", "served_model_name"}
    planted = {name: value if name in read else KEY for name, value in info.items()}
    assert planted["api_key"] == planted["admin_api_key"] == planted["internal_states"] == KEY
    assert KEY not in repr(decoded(**planted))


def test_an_allowed_setting_carries_no_structure():
    assert decoded(tp_size={"api_key": KEY}).settings == {"tp_size": None}


@pytest.mark.parametrize("path", [f"redis://me:{KEY}@store/llama", f"redis://store/llama?signature={KEY}"])
def test_a_models_url_loses_its_secrets(path):
    assert decoded(model_path=path).model == "redis://store/llama"


def test_attention_ranks_multiply():
    assert decoded(dp_size=2, attn_dp_size=4).rank_count == 8


@pytest.mark.parametrize("config", [None, "{", '{"publisher": "null"}', '{"endpoint": "tcp://*:5557"}'])
def test_publishing_is_off_unless_it_is_zmq(config):
    assert decoded(kv_events_config=config).kv_publisher is None


def test_the_default_endpoint():
    assert publisher() == KvPublisher("*", 5557, None, topic="", binds=True)


@pytest.mark.parametrize("endpoint", ["ipc:///run/kv", "tcp://*:99999"])
def test_an_endpoint_without_a_tcp_port(endpoint):
    assert publisher(endpoint=endpoint).port is None


@pytest.mark.parametrize(
    ("version", "config", "binds"),
    [
        ("1.0.1", {"endpoint": "tcp://127.0.0.1:5557"}, False),
        ("1.0.1", {"endpoint": "tcp://127.0.0.1:5557", "bind": True}, True),
        ("1.0.1", {"endpoint": "tcp://[::]:5557"}, True),
        ("0.5.13", {"endpoint": "tcp://0.0.0.0:5557"}, True),
        ("0.5.12", {"endpoint": "tcp://0.0.0.0:5557"}, False),
    ],
)
def test_whether_the_server_binds_or_connects(version, config, binds):
    assert publisher(version, **config).binds is binds


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("0.5.6.post2", (0, 5, 6)),
        (" V1.0", (1, 0, 0)),
        ("0.0.0.dev1+g12", None),
        ("main", None),
        (None, None),
    ],
)
def test_release_numbers(text, release):
    assert parse_release(text) == release
