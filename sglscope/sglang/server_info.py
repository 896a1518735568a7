"""Decodes `/server_info`. It holds keys in clear text, so only the fields named here are kept."""

import re
from dataclasses import dataclass
from typing import Any

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.records import Setting
from sglscope.sglang.json_body import decode_reply, short_text
from sglscope.sglang.launch import read_launch
from sglscope.sglang.releases import NEWEST, parse_release

INFO_ROUTE = "/server_info"
LEGACY_INFO_ROUTE = "/get_server_info"

ALLOWED_SETTINGS = (
    *("tp_size", "pp_size", "dp_size", "attn_dp_size", "enable_dp_attention", "load_balance_method"),
    *("page_size", "context_length", "max_total_num_tokens", "mem_fraction_static", "kv_cache_dtype"),
    *("max_running_requests", "max_queued_requests", "chunked_prefill_size", "schedule_policy"),
    *("schedule_conservativeness", "disable_radix_cache", "enable_hierarchical_cache", "max_total_tokens"),
    *("speculative_algorithm", "disaggregation_mode", "watchdog_timeout", "soft_watchdog_timeout"),
    *("enable_metrics", "tokenizer_worker_num", "log_level", "log_level_http", "enable_http2"),
    *("device", "enable_mixed_chunk", "enable_streaming_session", "num_reserved_decode_tokens"),
    *("cuda_graph_max_bs", "cuda_graph_max_bs_decode", "max_mamba_cache_size", "mamba_full_memory_ratio"),
    *("max_loras_per_batch", "max_device_loras", "load_snapshot_publish_interval", "pp_max_micro_batch_size"),
    *("quantization", "dtype", "attention_backend", "max_prefill_tokens", "enable_torch_compile"),
    *("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"),
    *("nnodes", "disable_overlap_schedule", "detokenizer_worker_num", "disaggregation_transfer_backend"),
)

_TCP = re.compile(r"tcp://(?P<host>[\w.*:\[\]-]{1,255}):(?P<port>\d{1,5})")
_URL_SECRETS = re.compile(r"(?<=://).*@|\?.*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class KvPublisher:
    """Where a server publishes KV events. Rank r uses each port plus r."""

    host: str  # The address that the server binds or connects to, which may be a wildcard.
    port: int | None  # None when the endpoint is not TCP
    replay_port: int | None
    topic: str
    binds: bool


@dataclass(frozen=True, slots=True, order=True)
class RankListener:
    """The HTTP listener of one rank of the Rust front end."""

    offset: int  # This is how far its port is from the node's first.
    rank: int
    port: int


@dataclass(frozen=True, slots=True)
class Node:
    """The Rust listeners on one machine, in the order of their ports."""

    listeners: tuple[RankListener, ...]
    asked: RankListener  # This is the one that answered.
    server_ranks: int  # It counts the ranks on other nodes too.


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """The parts of a `/server_info` reply that are safe to keep."""

    version: str | None
    model: str | None
    rank_count: int
    settings: dict[str, Setting]  # a flag that the release lacks is absent
    kv_publisher: KvPublisher | None
    node: Node | None = None  # Only the Rust front end has one.
    served: tuple[int, ...] | None = None  # These are the target's ranks, where it does not stand for all.
    flags: str | None = None  # These two are as in TargetInfo.
    possible_flags: str | None = None
    unlogged_paths: tuple[str, ...] = ()  # A request whose path begins with one of these gets no access line.


def decode_server_info(body: bytes) -> ServerInfo:
    info = decode_reply(body)
    if not isinstance(info, dict):
        raise DecodeError("JSON that is not an object")
    version = short_text(info.get("version"))
    advertised = _object(info.get("kv_events"))
    ranks = _whole(advertised.get("dp_size")) or (
        (_whole(info.get("dp_size")) or 1) * (_whole(info.get("attn_dp_size")) or 1)
    )
    node = _node(_object(info.get("deployment_info")))
    flags, possible_flags = read_launch(info) or (None, None)
    unlogged = info.get("uvicorn_access_log_exclude_prefixes")
    return ServerInfo(
        version=version,
        model=_model(info.get("served_model_name") or info.get("model_path")),
        rank_count=min(ranks, limits.RANKS_PER_TARGET),
        settings={name: _setting(info[name]) for name in ALLOWED_SETTINGS if name in info},
        kv_publisher=_publisher(advertised, _kv_config(info.get("kv_events_config")), version),
        node=node,
        served=tuple(each.rank for each in node.listeners) if node else None,
        flags=flags,
        possible_flags=possible_flags or None,
        unlogged_paths=tuple(filter(None, map(short_text, unlogged))) if isinstance(unlogged, list) else (),
    )


def _node(deployment: dict[str, Any]) -> Node | None:
    """A table that contradicts itself is ignored, since it decides which ports are polled."""
    entries = deployment.get("node_listeners")
    if not isinstance(entries, list) or len(entries) > limits.RANKS_PER_TARGET:
        return None
    listeners = []
    for entry in map(_object, entries):
        offset, rank, port = entry.get("port_offset"), entry.get("dp_rank"), _whole(entry.get("http_port"))
        if type(offset) is not int or type(rank) is not int or port is None:
            return None
        listeners.append(RankListener(offset, rank, port))
    listeners.sort()
    by_rank = {each.rank: each for each in listeners if 0 <= each.rank < limits.RANKS_PER_TARGET}
    in_a_row = all((each.offset, each.port) == (n, listeners[0].port + n) for n, each in enumerate(listeners))
    asked = next((each for each in listeners if each.rank == deployment.get("dp_rank")), None)
    if asked is None or not in_a_row or len(by_rank) != len(listeners):
        return None
    return Node(tuple(listeners), asked, max(len(listeners), _whole(deployment.get("dp_size")) or 1))


def _publisher(advertised: dict[str, Any], config: dict[str, Any], version: str | None) -> KvPublisher | None:
    if (advertised.get("publisher") or config.get("publisher")) != "zmq":
        return None
    endpoint = _TCP.fullmatch(short_text(config.get("endpoint")) or "tcp://*:5557")
    replay = _TCP.fullmatch(short_text(config.get("replay_endpoint")) or "")
    host = short_text(advertised.get("endpoint_host")) or (endpoint["host"] if endpoint else "*")
    binds, release = config.get("bind"), parse_release(version) or NEWEST
    if not isinstance(binds, bool) or release < (0, 5, 22):  # Older releases ignore the key.
        any_ipv4 = host == "0.0.0.0" and release >= (0, 5, 13)
        binds = "*" in host or "::" in host or any_ipv4
    return KvPublisher(
        host=host,
        port=_whole(advertised.get("endpoint_port_base")) or _port(endpoint),
        replay_port=_whole(advertised.get("replay_endpoint_port_base")) or _port(replay),
        topic=short_text(advertised.get("topic") or config.get("topic")) or "",
        binds=binds,
    )


def _port(endpoint: re.Match[str] | None) -> int | None:
    return _whole(int(endpoint["port"])) if endpoint else None


def _model(name: object) -> str | None:
    """A model's name defaults to its path, which can be a URL with a password or a signature."""
    if isinstance(name, str) and "://" in name:
        name = _URL_SECRETS.sub("", name[:4096])
    return short_text(name)


def _kv_config(text: object) -> dict[str, Any]:
    try:
        return _object(decode_reply(text.encode()) if isinstance(text, str) else text)
    except DecodeError:
        return {}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 16 else None


def _setting(value: object) -> Setting:
    return value if isinstance(value, int | float) and abs(value) < 1 << 63 else short_text(value)
