"""A simulated server's HTTP routes, which turn a call into a reply and log and count it."""

import json
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

import msgspec

from sglscope.simulation import settings
from sglscope.simulation.loads import SECTIONS, Fields, as_prometheus, get_load, loads
from sglscope.simulation.metrics import metrics
from sglscope.simulation.server import Server
from sglscope.simulation.settings import KV_CAPACITY, MODEL_NAME, MODEL_PATH, Release

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
MODEL_INFO = {
    "model_path": MODEL_PATH,
    "tokenizer_path": MODEL_PATH,
    "is_generation": True,
    "preferred_sampling_params": None,
    "weight_version": "default",
}
DEPRECATED: dict[str, tuple[Release, str]] = {
    "/get_load": ((0, 5, 8), "/v1/loads"),
    "/get_server_info": ((0, 5, 6), "/server_info"),
    "/get_model_info": ((0, 5, 6), "/model_info"),
}


class Call(NamedTuple):
    """An HTTP request."""

    client: str  # host:port
    target: str
    authorization: str | None = None
    method: str = "GET"

    @property
    def path(self) -> str:
        # Quoted as uvicorn logs it, which also makes it safe as a label value.
        return quote(self.target.partition("?")[0], safe="/%")

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2]))


class Reply(NamedTuple):
    """An HTTP response."""

    status: int
    body: bytes
    content_type: str = "application/json"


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


def _arguments(server: Server) -> Fields:
    flags = server.settings
    redacts = flags.api_key and server.release >= (1, 0, 1)
    arguments = {
        "model_path": MODEL_PATH,
        "served_model_name": MODEL_NAME,
        "host": "127.0.0.1",
        "port": server.ports.http,
        "api_key": "<redacted>" if redacts else flags.api_key,
        "device": "cuda",
        "dp_size": flags.ranks,
        "tp_size": settings.GPUS_PER_RANK,
        "pp_size": 1,
        "enable_dp_attention": False,
        "load_balance_method": "round_robin",
        "page_size": flags.page_size,
        "mem_fraction_static": 0.55,
        "kv_cache_dtype": "auto",
        "context_length": None,
        "max_total_tokens": None,
        "max_running_requests": settings.MAX_RUNNING,
        "max_queued_requests": settings.MAX_QUEUED,
        "chunked_prefill_size": settings.PREFILL_BATCH_TOKENS,
        "schedule_policy": "fcfs",
        "schedule_conservativeness": 1.0,
        "disable_radix_cache": False,
        "enable_hierarchical_cache": False,
        "disaggregation_mode": flags.role,
        "disaggregation_transfer_backend": "mooncake",
        "speculative_algorithm": "EAGLE" if flags.speculative else None,
        "speculative_num_draft_tokens": settings.DRAFT_TOKENS if flags.speculative else None,
        "enable_lora": flags.lora or None,
        "max_device_loras" if server.release >= (1, 0, 0) else "max_loras_per_batch": settings.LORA_SLOTS,
        "cuda_graph_max_bs_decode"
        if server.release >= (0, 5, 20)
        else "cuda_graph_max_bs": flags.graph_batch,
        "max_mamba_cache_size": flags.mamba_slots,
        "enable_mixed_chunk": False,
        "enable_metrics": flags.metrics,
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
    """Names a wildcard endpoint, as real SGLang must in order to bind, although we bind loopback."""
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


def trusted_call(server: Server, client: str, target: str) -> Call:
    """A call from a client that has the server's key."""
    return Call(client, target, f"Bearer {server.settings.api_key}")


def answer(server: Server, call: Call) -> Reply | None:
    """Return None, and log nothing, if the server is down or the reply needs a hung scheduler."""
    if not server.is_up:
        return None
    path = call.path
    if not _is_authorized(server, call):
        reply = _json({"error": "Unauthorized"}, 401)
    elif server.is_hung and _asks_schedulers(server, path):
        return None
    else:
        server.http_requests[path, call.method] += 1
        reply = _route(server, call)
        server.http_responses[path, call.method, reply.status] += 1
    if reply.status == 200 and path in DEPRECATED and server.release >= DEPRECATED[path][0]:
        warning = f"Endpoint '{path}' is deprecated and will be removed in a future version."
        server.log.write(server.unix_time, f"{warning} Please use '{DEPRECATED[path][1]}' instead.")
    request = f'{call.client} - "{call.method} {call.target} HTTP/1.1"'
    server.log.write(
        server.unix_time, f"INFO:     {request} {reply.status} {HTTPStatus(reply.status).phrase}"
    )
    return reply


def _is_authorized(server: Server, call: Call) -> bool:
    key = server.settings.api_key
    return not key or call.authorization == f"Bearer {key}" or call.path.startswith(("/health", "/metrics"))


def _asks_schedulers(server: Server, path: str) -> bool:
    if path == "/v1/loads":
        return (0, 5, 8) <= server.release < (0, 5, 13)
    if path == "/get_load":
        return server.release < (0, 5, 13)
    return path in ("/server_info", "/get_server_info")


def _route(server: Server, call: Call) -> Reply:
    match call.method, call.path:
        case "GET", "/v1/loads" if server.release >= (0, 5, 8):
            return _loads(server, call.query)
        case "GET", "/get_load" if server.release < (0, 5, 21):
            return _json(get_load(server))
        case "GET", "/server_info" | "/get_server_info":
            return _json(server_info(server))
        case "GET", "/model_info" | "/get_model_info":
            return _json(MODEL_INFO)
        case "GET", "/metrics" | "/metrics/" if server.settings.metrics:
            return Reply(200, metrics(server).encode(), PROMETHEUS_TEXT)
        case "GET", "/health":
            return Reply(200, b"", "text/plain")
    return _json({"detail": "Not Found"}, 404)


def _loads(server: Server, query: dict[str, str]) -> Reply:
    include = {name.strip() for name in query.get("include", "all").split(",")}
    if include - {"all", "core", *SECTIONS}:
        if server.release < (0, 5, 11):
            return _json({"detail": "Invalid include sections"}, 400)
        if server.release >= (0, 5, 13):
            return Reply(500, b"Internal Server Error", "text/plain")
    try:
        dp_rank = int(query["dp_rank"]) if "dp_rank" in query else None
    except ValueError:
        return _json({"detail": "dp_rank must be an integer"}, 400)
    reply = loads(server, SECTIONS if "all" in include else include, dp_rank)
    if query.get("format") == "prometheus":
        return Reply(200, as_prometheus(reply).encode(), PROMETHEUS_TEXT)
    return _json(reply)


def _json(value: object, status: int = 200) -> Reply:
    return Reply(status, msgspec.json.encode(value))
