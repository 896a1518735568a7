"""Decodes the replies of `/v1/loads` (0.5.8 and later) and of the legacy `/get_load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.protocol.json_body import decode_reply, short_text
from sglscope.collectors.protocol.releases import parse_release
from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.catalog import LOADS
from sglscope.model.messages import Message

LOADS_ROUTE = "/v1/loads"
LEGACY_ROUTE = "/get_load"

# The prefix that SGLang's own Prometheus format, and so our catalog, gives the fields of each section.
_SECTIONS = {"memory_": "memory", "spec_": "speculative", "lora_": "lora", "queues_": "queues"}
_SECTIONS |= {"disagg_": "disaggregation"}
_DECODE_MOMENTS = (
    *("decode_steps", "decode_batch_sum", "decode_busy_us"),
    *("decode_batch_squared_sum", "decode_batch_time_sum", "decode_generated_tokens"),
)
_UNFULFILLED = "total_storage_prefetch_unfulfilled_tokens"

FIELDS = (*LOADS.names, "timestamp")
_PREFIXES = [next(filter(name.startswith, _SECTIONS), "") for name in FIELDS]
_PLACES = [(prefix, name.removeprefix(prefix)) for prefix, name in zip(_PREFIXES, FIELDS, strict=True)]
_MAIN = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_total_tokens", "token_usage")
_MAIN_FIELDS = (*_MAIN, "max_total_num_tokens", "max_running_requests")
_ROW = {name: row for row, name in enumerate(FIELDS)}
_MAIN_ROWS = np.array([_ROW[name] for name in _MAIN_FIELDS])
# SGLang does not clamp these; any other negative number, such as `utilization` -1, means "not applicable".
_SIGNED = ("num_used_tokens", "num_total_tokens", "token_usage", "memory_weight_gb", "memory_graph_gb")
_LARGEST = 2.0**63
_SMALLEST = np.array([[-_LARGEST if name in _SIGNED else 0.0] for name in FIELDS])
_NEED_METRICS = [
    _ROW[name]
    for name in (
        *("gen_throughput", "cache_hit_rate", "recent_cache_hit_rate", "utilization", "spec_accept_rate"),
        *("lora_utilization", "queues_grammar", "queues_paused", "queues_retracted"),
    )
]
_PD_ONLY = np.array([row for name, row in _ROW.items() if name.startswith("disagg_")])


@dataclass(frozen=True, slots=True)
class Loads:
    """One reply. `values` has a row per name in FIELDS and a column per rank; NaN is unknown."""

    route: str
    ranks: tuple[int, ...]
    values: NDArray[np.float64]
    version: str | None = None
    sent_at: float | None = None  # by the server's clock, like the two below
    process_start_time: float | None = None
    role: str | None = None  # "prefill" or "decode" under PD disaggregation
    has_aggregate: bool = False
    impossible: tuple[str, ...] = ()  # main fields that were negative or huge, and so are unknown
    body: bytes | None = None  # of /v1/loads, for the bridge to pass on
    served: tuple[int, ...] | None = None  # These are the ranks whose Rust listeners were asked.
    remark: Message | None = None  # It says which ranks could not be read, and why.

    def __getitem__(self, field: str) -> NDArray[np.float64]:
        row: NDArray[np.float64] = self.values[_ROW[field]]
        return row


def decode_loads(body: bytes) -> Loads:
    reply = decode_reply(body)
    if not isinstance(reply, dict) or not isinstance(reply.get("loads"), list):
        raise DecodeError("JSON without a `loads` list")
    by_rank = _by_rank(reply["loads"], required="num_running_reqs")
    modes = [_section(load, "disaggregation").get("mode") for load in by_rank.values()]
    started = _number(reply.get("process_start_time"))
    sent = _matrix([_flatten(load) for load in by_rank.values()])
    refused = _implausible(sent)
    return Loads(
        route=LOADS_ROUTE,
        ranks=tuple(by_rank),
        values=np.where(refused, np.nan, sent),
        impossible=tuple(compress(_MAIN_FIELDS, map(any, refused[_MAIN_ROWS].tolist()))),
        version=short_text(reply.get("version")),
        sent_at=_unix_time(short_text(reply.get("timestamp")) or ""),
        process_start_time=started if started > 0 else None,
        role=next((mode for mode in modes if mode in ("prefill", "decode")), None),
        has_aggregate="aggregate" in reply,
        body=body,
    )


def merge_loads(replies: Mapping[int, Loads]) -> Loads:
    """Join the replies of Rust listeners, given by their true ranks, since each calls its own rank 0."""
    bodies: dict[int, Any] = {rank: decode_reply(loads.body or b"") for rank, loads in replies.items()}
    merged = dict(bodies[max(replies, key=lambda rank: replies[rank].sent_at or 0)])
    merged.pop("aggregate", None)
    merged["loads"] = [load | {"dp_rank": rank} for rank in sorted(bodies) for load in bodies[rank]["loads"]]
    if starts := [loads.process_start_time for loads in replies.values() if loads.process_start_time]:
        merged["process_start_time"] = min(starts)
    return decode_loads(msgspec.json.encode(merged))


def decode_get_load(body: bytes) -> Loads:
    reply = decode_reply(body)
    if isinstance(reply, dict) and "load" in reply:
        raise DecodeError("one number and no request counts, as SGLang did before 0.5.3")
    if not isinstance(reply, list):
        raise DecodeError("JSON that is not a list of ranks")
    by_rank = _by_rank(reply, required="num_reqs")
    names = ("num_reqs", "num_waiting_reqs", "num_tokens", "num_pending_tokens")
    requests, waiting, tokens, pending = ([_number(load.get(n)) for load in by_rank.values()] for n in names)
    values = np.full((len(FIELDS), len(by_rank)), np.nan)
    values[_ROW["num_running_reqs"]] = np.subtract(requests, waiting)
    values[_ROW["num_waiting_reqs"]] = waiting
    values[_ROW["num_total_tokens"]] = tokens
    values[_ROW["num_used_tokens"]] = np.subtract(tokens, pending)
    return Loads(LEGACY_ROUTE, tuple(by_rank), np.where(_implausible(values), np.nan, values))


def without_false_figures(loads: Loads, metrics_enabled: bool | None) -> Loads:
    """Turn the zeros that mean "not measured" into unknowns, and an idle rank's stale throughput into 0."""
    result = replace(loads, values=loads.values.copy())
    if not metrics_enabled:
        measured = result.values[_NEED_METRICS]
        result.values[_NEED_METRICS] = np.where(measured == 0, np.nan, measured)
    if (parse_release(loads.version) or (1, 0, 1)) < (1, 0, 1):
        result["utilization"][:] = np.nan
    if loads.role is None:
        result.values[_PD_ONLY] = np.nan
    for name in ("disagg_kv_transfer_speed_gb_s", "disagg_kv_transfer_latency_ms"):
        result[name][result[name] == 0] = np.nan  # Only the side that sends measures a transfer.
    throughput = result["gen_throughput"]
    throughput[(loads["num_running_reqs"] == 0) & (throughput > 0)] = 0
    if (starting := loads["max_total_num_tokens"] == 0).any():
        result.values[:, starting] = np.nan
        result["max_total_num_tokens"][starting] = 0
    return result


def _by_rank(loads: Sequence[object], required: str) -> dict[int, dict[str, Any]]:
    if len(loads) > limits.RANKS_PER_TARGET:
        raise DecodeError(f"{len(loads):,} ranks, over the limit of {limits.RANKS_PER_TARGET:,}")
    by_rank: dict[int, dict[str, Any]] = {}
    for load in loads:
        if not isinstance(load, dict) or not isinstance(load.get(required), int | float):
            raise DecodeError(f"a rank without a number in `{required}`")
        rank = 0 if load.get("dp_rank") is None else load["dp_rank"]
        if type(rank) is not int or not 0 <= rank < limits.RANKS_PER_TARGET:
            raise DecodeError(f"a `dp_rank` that is not an integer below {limits.RANKS_PER_TARGET:,}")
        if rank in by_rank:
            raise DecodeError(f"rank {rank} twice")
        by_rank[rank] = load
    return dict(sorted(by_rank.items()))


def _section(load: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = load.get(name)
    return section if isinstance(section, dict) else {}


def _flatten(load: dict[str, Any]) -> list[object]:
    parts = {"": load} | {prefix: _section(load, section) for prefix, section in _SECTIONS.items()}
    if "prefill_prealloc_queue_reqs" in (stages := parts["disagg_"]):  # It was renamed in 0.5.12.
        stages["prefill_bootstrap_queue_reqs"] = stages["prefill_prealloc_queue_reqs"]
    moments = load.get("decode_moments", ())
    if moments is None:  # The release counts steps, and none has run yet.
        moments = [0] * 6
    if isinstance(moments, list) and len(moments) >= 6:
        load.update(zip(_DECODE_MOMENTS, moments, strict=False))
    by_reason = load.get(_UNFULFILLED)
    load[_UNFULFILLED] = sum(map(_number, by_reason.values())) if isinstance(by_reason, dict) else None
    return [parts[prefix].get(name) for prefix, name in _PLACES]


def _matrix(rows: list[list[object]]) -> NDArray[np.float64]:
    try:
        values = np.array(rows, dtype=np.float64).reshape(len(rows), len(FIELDS))
    except (TypeError, ValueError, OverflowError):  # one field of a new type must not cost us the rest
        values = np.array([list(map(_number, row)) for row in rows])
    return values.T


def _implausible(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (values < _SMALLEST) | (values >= _LARGEST)


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else np.nan


def _unix_time(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
