"""Decodes the replies of `/v1/loads` (0.5.8 and later) and of the legacy `/get_load`."""

import struct
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, compress
from math import nan
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.catalog import LOADS
from sglscope.model.messages import Message
from sglscope.sglang.json_body import decode_reply, short_text
from sglscope.sglang.releases import parse_release

LOADS_ROUTE = "/v1/loads"
LEGACY_ROUTE = "/get_load"
PING_ROUTE, MODELS_ROUTE = "/ping", "/v1/models"
READY_ROUTE = "/ready"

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
_MAIN = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_total_tokens", "token_usage")
_MAIN_FIELDS = (*_MAIN, "max_total_num_tokens", "max_running_requests")
_ROW = {name: row for row, name in enumerate(FIELDS)}
_MAIN_ROWS = np.array([_ROW[name] for name in _MAIN_FIELDS])
# SGLang does not clamp these; any other negative number, such as `utilization` -1, means "not applicable".
_SIGNED = ("num_used_tokens", "num_total_tokens", "token_usage", "memory_weight_gb", "memory_graph_gb")
_LARGEST = 2.0**63
_SMALLEST = np.array([[-_LARGEST if name in _SIGNED else 0.0] for name in FIELDS])
_NEED_METRICS = (
    *("gen_throughput", "cache_hit_rate", "recent_cache_hit_rate", "utilization", "spec_accept_rate"),
    *("lora_utilization", "queues_grammar", "queues_paused", "queues_retracted"),
)
_OF_SENDER = ("disagg_kv_transfer_speed_gb_s", "disagg_kv_transfer_latency_ms")

# A reply is decoded into structs, which takes half the time of dicts. Any field may still be of any type.
_NO_OBJECT: Any = list[Any] | str | int | float | bool | None


def _struct(prefix: str, *more: tuple[str, Any, Any]) -> Any:
    """The fields with this prefix come first, in the order of FIELDS."""
    names = [
        name.removeprefix(its_prefix)
        for its_prefix, name in zip(_PREFIXES, FIELDS, strict=True)
        if its_prefix == prefix
    ]
    return msgspec.defstruct("Fields", [*((name, Any, np.nan) for name in names), *more], gc=False)


_PARTS = {prefix: _struct(prefix) for prefix in _SECTIONS}
_PARTS["disagg_"] = _struct("disagg_", ("mode", Any, None), ("prefill_prealloc_queue_reqs", Any, None))
_Rank = _struct(
    "",
    ("dp_rank", Any, None),
    ("decode_moments", Any, ()),
    *((section, _PARTS[prefix] | _NO_OBJECT, None) for prefix, section in _SECTIONS.items()),
)
_READ = [(section, _PARTS[prefix], _PREFIXES.count(prefix)) for prefix, section in _SECTIONS.items()]
_TOP_LEVEL = [name for prefix, name in zip(_PREFIXES, FIELDS, strict=True) if not prefix]
_MOMENTS = slice(_TOP_LEVEL.index(_DECODE_MOMENTS[0]), _TOP_LEVEL.index(_DECODE_MOMENTS[-1]) + 1)
# A rank's values are read section by section, and this puts them in the order of FIELDS.
_ORDER = np.argsort(np.argsort([("", *_SECTIONS).index(prefix) for prefix in _PREFIXES], stable=True))
_Reply: Any = msgspec.defstruct(
    "Reply",
    [
        ("loads", list[_Rank | _NO_OBJECT] | dict[str, Any] | str | float | bool | None, None),  # type: ignore[valid-type]
        *((name, Any, None) for name in ("version", "timestamp", "process_start_time")),
        ("aggregate", Any, msgspec.UNSET),
    ],
)
_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_Reply | _NO_OBJECT)


class Loads(msgspec.Struct, frozen=True):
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
    reply = decode_reply(body, _DECODER)
    if not isinstance(loads := getattr(reply, "loads", None), list):
        raise DecodeError("JSON without a `loads` list")
    by_rank = _by_rank(loads, "num_running_reqs", getattr)
    modes = [getattr(load.disaggregation, "mode", None) for load in by_rank.values()]
    started = _number(reply.process_start_time)
    values = _matrix(list(chain.from_iterable(map(_flatten, by_rank.values()))))
    values[refused := _implausible(values)] = np.nan
    return Loads(
        route=LOADS_ROUTE,
        ranks=tuple(by_rank),
        values=values,
        impossible=tuple(compress(_MAIN_FIELDS, map(any, refused[_MAIN_ROWS].tolist()))),
        version=short_text(reply.version),
        sent_at=_unix_time(short_text(reply.timestamp) or ""),
        process_start_time=started if started > 0 else None,
        role=next((mode for mode in modes if mode in ("prefill", "decode")), None),
        has_aggregate=reply.aggregate is not msgspec.UNSET,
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
    by_rank = _by_rank(reply, "num_reqs", _item)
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
    if_zero, always = _unmeasured(loads.version, loads.role, bool(metrics_enabled))
    result = replace(loads, values=np.where((loads.values == 0) & if_zero | always, np.nan, loads.values))
    if 0 in (running := loads["num_running_reqs"]).tolist():
        throughput = result["gen_throughput"]
        throughput[(running == 0) & (throughput > 0)] = 0
    if 0 in (capacity := loads["max_total_num_tokens"]).tolist():
        result.values[:, capacity == 0] = np.nan
        result["max_total_num_tokens"][capacity == 0] = 0
    return result


@lru_cache
def _unmeasured(version: str | None, role: str | None, has_metrics: bool) -> NDArray[np.bool_]:
    """Two masks of fields: those that are unknown if they are 0, and those that always are."""
    if_zero = _OF_SENDER + (() if has_metrics else _NEED_METRICS)
    always = [name for name in FIELDS if name.startswith("disagg_") and role is None]
    if (parse_release(version) or (1, 0, 1)) < (1, 0, 1):
        always.append("utilization")
    return np.array([np.isin(FIELDS, if_zero), np.isin(FIELDS, always)])[..., None]


def _by_rank(loads: Sequence[Any], required: str, read: Callable[[Any, str, None], Any]) -> dict[int, Any]:
    if len(loads) > limits.RANKS_PER_TARGET:
        raise DecodeError(f"{len(loads):,} ranks, over the limit of {limits.RANKS_PER_TARGET:,}")
    by_rank: dict[int, Any] = {}
    for load in loads:
        if not isinstance(count := read(load, required, None), (int, float)) or count != count:
            raise DecodeError(f"a rank without a number in `{required}`")
        if (rank := read(load, "dp_rank", None)) is None:
            rank = 0
        if type(rank) is not int or not 0 <= rank < limits.RANKS_PER_TARGET:
            raise DecodeError(f"a `dp_rank` that is not an integer below {limits.RANKS_PER_TARGET:,}")
        if rank in by_rank:
            raise DecodeError(f"rank {rank} twice")
        by_rank[rank] = load
    return dict(sorted(by_rank.items()))


def _item(load: object, name: str, default: None) -> Any:
    return load.get(name) if isinstance(load, dict) else default


def _flatten(load: Any) -> list[object]:
    if (renamed := getattr(load.disaggregation, "prefill_prealloc_queue_reqs", None)) is not None:
        load.disaggregation.prefill_bootstrap_queue_reqs = renamed  # This is its name from 0.5.12 on.
    by_reason = getattr(load, _UNFULFILLED)
    setattr(load, _UNFULFILLED, sum(map(_number, by_reason.values())) if type(by_reason) is dict else np.nan)
    values = list(astuple(load)[: len(_TOP_LEVEL)])
    if (moments := load.decode_moments) is None:  # The release counts steps, and none has run yet.
        moments = [0] * 6
    if type(moments) is list and len(moments) >= 6:
        values[_MOMENTS] = moments[:6]
    for section, kind, count in _READ:
        values += astuple(part)[:count] if type(part := getattr(load, section)) is kind else (np.nan,) * count
    return values


def _matrix(flat: list[Any]) -> NDArray[np.float64]:
    try:
        values = np.frombuffer(
            struct.pack(f"{len(flat)}d", *[nan if value is None else value for value in flat])
        )
    except struct.error:  # one field of a new type must not cost us the rest
        values = np.array(list(map(_number, flat)))
    return values.reshape(-1, len(FIELDS)).T.take(_ORDER, axis=0)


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


def may_be_one_listener(loads: Loads) -> bool:
    """Whether a reply could be from one listener of the Rust front end, each of which calls itself rank 0."""
    return loads.ranks == (0,) and (parse_release(loads.version) or (0, 0, 0)) >= (1, 0, 0)
