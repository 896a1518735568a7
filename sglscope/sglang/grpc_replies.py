"""Decodes the replies of a server in gRPC mode, once they have been turned into dicts."""

import dataclasses
from math import nan
from typing import Any

import msgspec

from sglscope.sglang.loads import Loads, decode_loads
from sglscope.sglang.metrics import Scrape
from sglscope.sglang.server_info import ServerInfo, decode_server_info

ALL_SECTIONS: tuple[str, ...] = ("all",)
# smg-grpc-servicer 0.9.1 raises on the PD section of SGLang 0.5.20, even where PD is off.
SECTIONS_WITHOUT_PD = ("core", "memory", "spec", "lora", "queues")
LOADS_RPC = "GetLoads"
INFO_RPC = "GetServerInfo"
_FRONTEND_COUNTERS = (
    "num_requests",
    "num_aborted_requests",
    "prompt_tokens",
    "cached_tokens",
    "generation_tokens",
)


def decode_grpc_loads(reply: dict[str, Any]) -> Loads:
    for load in reply["loads"]:
        # Older servers lack this field, and protobuf then reads it as 0.
        if load["num_waiting_reqs"] and not load["num_waiting_uncached_tokens"]:
            del load["num_waiting_uncached_tokens"]
    return msgspec.structs.replace(decode_loads(msgspec.json.encode(reply)), route=LOADS_RPC)


def decode_grpc_server_info(reply: dict[str, Any]) -> ServerInfo:
    arguments = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value  # a Struct has no int
        for name, value in reply.get("server_args", {}).items()
    }
    return decode_server_info(msgspec.json.encode({**arguments, "version": reply["sglang_version"] or None}))


def without_frontend(scrape: Scrape) -> Scrape:
    """The sidecar has only the schedulers' series, so a counter that it lacks is unknown and not 0."""
    return dataclasses.replace(
        scrape, totals=scrape.totals or {f"{name}_total": nan for name in _FRONTEND_COUNTERS}
    )
