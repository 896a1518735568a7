"""The bodies of /server_info and /model_info."""

import json
from typing import Any

from sglscope.simulation.server import Server
from sglscope.simulation.settings import (
    DRAFT_TOKENS,
    GPUS_PER_RANK,
    KV_CAPACITY,
    MAX_QUEUED,
    MAX_RUNNING,
    MODEL_NAME,
    MODEL_PATH,
    PREFILL_BATCH_TOKENS,
)

Fields = dict[str, Any]


def server_info(server: Server) -> Fields:
    arguments = _arguments(server)
    states = [arguments | {"last_gen_throughput": rank.rates.throughput} for rank in server.ranks]
    info = arguments | {
        "status": "ready",
        "max_total_num_tokens": KV_CAPACITY,
        "max_req_input_len": 131_066,
        "internal_states": states,
        "version": server.version,
    }
    if server.release >= (0, 5, 13):
        info["kv_events"] = _kv_events(server)
    return info


def model_info() -> Fields:
    return {
        "model_path": MODEL_PATH,
        "tokenizer_path": MODEL_PATH,
        "is_generation": True,
        "preferred_sampling_params": None,
        "weight_version": "default",
    }


def _arguments(server: Server) -> Fields:
    settings = server.settings
    redacts = settings.api_key and server.release >= (1, 0, 1)
    arguments = {
        "model_path": MODEL_PATH,
        "served_model_name": MODEL_NAME,
        "host": "127.0.0.1",
        "port": server.ports.http,
        "api_key": "<redacted>" if redacts else settings.api_key,
        "device": "cuda",
        "dp_size": settings.ranks,
        "tp_size": GPUS_PER_RANK,
        "pp_size": 1,
        "enable_dp_attention": False,
        "load_balance_method": "round_robin",
        "page_size": settings.page_size,
        "mem_fraction_static": 0.55,
        "kv_cache_dtype": "auto",
        "context_length": None,
        "max_total_tokens": None,
        "max_running_requests": MAX_RUNNING,
        "max_queued_requests": MAX_QUEUED,
        "chunked_prefill_size": PREFILL_BATCH_TOKENS,
        "schedule_policy": "fcfs",
        "schedule_conservativeness": 1.0,
        "disable_radix_cache": False,
        "enable_hierarchical_cache": False,
        "disaggregation_mode": settings.role,
        "disaggregation_transfer_backend": "mooncake",
        "speculative_algorithm": "EAGLE" if settings.speculative else None,
        "speculative_num_draft_tokens": DRAFT_TOKENS if settings.speculative else None,
        "enable_lora": settings.speculative or None,
        "enable_metrics": settings.metrics,
        "kv_events_config": _kv_events_config(server),
        "decode_log_interval": 40,
        "log_level": "info",
        "log_level_http": None,
        "sleep_on_idle": False,
        "tokenizer_worker_num": 1,
        "watchdog_timeout": 300,
        "soft_watchdog_timeout": None,
    }
    if server.release >= (0, 5, 22):
        arguments["attn_dp_size"] = 1
    return arguments


def _kv_events_config(server: Server) -> str | None:
    """SGLang binds only a wildcard endpoint, so that is what we name, although we bind loopback."""
    if not server.settings.kv_events:
        return None
    config = {"publisher": "zmq", "endpoint": f"tcp://*:{server.ports.events}", "topic": ""}
    if server.settings.replay_batches:
        config["replay_endpoint"] = f"tcp://*:{server.ports.replay}"
    return json.dumps(config, separators=(",", ":"))


def _kv_events(server: Server) -> Fields | None:
    if not server.settings.kv_events:
        return None
    fields = {
        "publisher": "zmq",
        "endpoint_host": "*",
        "endpoint_port_base": server.ports.events,
        "topic": "",
        "block_size": server.settings.page_size,
        "dp_size": server.settings.ranks,
    }
    if server.settings.replay_batches and server.release >= (0, 5, 22):
        fields["replay_endpoint_port_base"] = server.ports.replay
    return fields
