"""The bodies of /v1/loads and /get_load."""

from collections.abc import Collection
from datetime import UTC, datetime
from functools import cache
from typing import Any

from sglscope.simulation import settings
from sglscope.simulation.linked_ranks import LinkedRank
from sglscope.simulation.metrics import RankCounters
from sglscope.simulation.rank import Rank
from sglscope.simulation.server import Server
from sglscope.simulation.settings import KV_CAPACITY, MAX_RUNNING, Release

Fields = dict[str, Any]

# The name of each section in `include`, and its key in the reply.
SECTIONS = {
    "memory": "memory",
    "spec": "speculative",
    "lora": "lora",
    "disagg": "disaggregation",
    "queues": "queues",
}

STORAGE_FIELDS: Fields = {
    "total_storage_prefetch_hit_tokens": None,
    "total_storage_prefetch_unfulfilled_tokens": None,
    "total_backuped_tokens": None,
    "total_backup_dropped_tokens": None,
}
FIELDS_AT_ZERO: Fields = dict.fromkeys(
    [
        "num_unreceived_reqs",
        "num_unreceived_uncached_tokens",
        "total_received_reqs",
        "total_received_tokens",
        "num_waiting_prefetch_tokens",
        "total_prefetch_tokens",
        "total_prefetch_busy_us",
        "total_prefetch_reqs",
    ],
    0,
)

ADDED_IN: dict[Release, list[str]] = {
    (0, 5, 11): ["num_total_tokens", "total_used_tokens", "total_tokens"],
    (0, 5, 12): ["prefill_bootstrap_queue_reqs"],
    (0, 5, 13): ["num_waiting_uncached_tokens", "lora"],
    (0, 5, 16): ["timestamp"],
    (0, 5, 17): [
        "num_active_tokens",
        "total_prefill_uncached_tokens",
        "total_prefill_busy_us",
        "decode_moments",
        "prealloc_ready",
    ],
    (0, 5, 20): ["num_prealloc_ready_tokens"],
    (1, 0, 1): [
        "recent_cache_hit_rate",
        "total_prefill_steps",
        "gpu_cache_eviction_age_s",
        "decode_host_pool_blocked",
        "decode_host_staged_landed_reqs",
        *STORAGE_FIELDS,
        *FIELDS_AT_ZERO,
    ],
}
REMOVED_IN: dict[Release, list[str]] = {
    (0, 5, 12): ["prefill_prealloc_queue_reqs"],
    (0, 5, 13): ["num_total_reqs"],
}


def loads(server: Server, sections: Collection[str] = SECTIONS, dp_rank: int | None = None) -> Fields:
    records = [
        _record(server, number, sections)
        for number, rank in enumerate(server.ranks)
        if rank.reported and dp_rank in (None, _rank_label(server, number))
    ]
    reply: Fields = {
        "timestamp": datetime.fromtimestamp(server.unix_time, UTC).isoformat(),
        "version": server.version,
    }
    if server.release < (0, 5, 13):
        aggregate = _known_to(server.release, _aggregate(records))
        return reply | {"dp_rank_count": len(records), "loads": records, "aggregate": aggregate}
    if server.release >= (0, 5, 17):
        reply |= {"accelerator": settings.ACCELERATOR, "num_accelerators": settings.GPUS_PER_RANK}
    if server.release >= (1, 0, 1):
        reply["process_start_time"] = round(server.epoch + server.started_at, 2)
    return reply | {"loads": records}


def as_prometheus(reply: Fields) -> str:
    samples: dict[str, list[str]] = {}
    for record in reply["loads"]:
        flat = {key: value for key, value in record.items() if key != "dp_rank"}
        for prefix, section in SECTIONS.items():
            flat |= {f"{prefix}_{key}": value for key, value in flat.pop(section, {}).items()}
        for key, value in flat.items():
            if isinstance(value, int | float):
                name = f"sglang_{key}"
                lines = samples.setdefault(name, [f"# TYPE {name} gauge\n"])
                lines.append(f'{name}{{dp_rank="{record.get("dp_rank")}"}} {value}\n')
    return "".join(line for lines in samples.values() for line in lines)


def get_load(server: Server) -> list[Fields]:
    records = []
    for number, rank in enumerate(server.ranks):
        record = {
            "dp_rank": _rank_label(server, number),
            "num_reqs": rank.running + rank.queued,
            "num_waiting_reqs": rank.queued,
            "num_tokens": rank.pool.used_tokens + rank.queued_tokens,
            "ts_tic": server.now - server.started_at,
        }
        if server.release >= (0, 5, 11):
            record["num_pending_tokens"] = rank.queued_tokens
        else:
            record |= {"rid": None, "http_worker_ipc": None}
        if rank.reported:
            records.append(record)
    return records


def _rank_label(server: Server, number: int) -> int | None:
    return None if server.settings.ranks == 1 and server.release < (0, 5, 13) else number


def _record(server: Server, number: int, sections: Collection[str]) -> Fields:
    rank = server.ranks[number]
    record = _core(server, rank) | _gauges(server, rank)
    if len(server.ranks) == 1:
        record["total_received_reqs"] = server.frontend.received - server.frontend.failed
    if _rank_label(server, number) is not None:
        record = {"dp_rank": number} | record
    for name, fields in _sections(server, rank).items():
        if name in sections:
            record[SECTIONS[name]] = _known_to(server.release, fields)
    return _known_to(server.release, record)


def _core(server: Server, rank: Rank) -> Fields:
    used, counters = rank.pool.used_tokens, rank.counters
    total = used + rank.queued_tokens
    return {
        "timestamp": server.epoch + rank.heartbeat,
        "num_running_reqs": rank.running,
        "num_waiting_reqs": rank.queued,
        "num_total_reqs": rank.running + rank.queued,
        "num_waiting_uncached_tokens": rank.queued_uncached_tokens,
        "num_used_tokens": used,
        "num_total_tokens": total,
        "num_active_tokens": total - rank.arriving_tokens,
        "num_prealloc_ready_tokens": 0,
        "max_total_num_tokens": KV_CAPACITY,
        "max_running_requests": MAX_RUNNING,
        "token_usage": round(used / KV_CAPACITY, 4),
        "total_prefill_uncached_tokens": counters.computed_tokens,
        "total_prefill_busy_us": int(counters.prefill_s * 1e6),
        "total_prefill_steps": counters.prefill_steps,
        "decode_moments": _decode_moments(counters) if counters.decode_steps else None,
        "gpu_cache_eviction_age_s": rank.pool.cache.eviction_age_s,
        **STORAGE_FIELDS,
        **FIELDS_AT_ZERO,
    }


def _gauges(server: Server, rank: Rank) -> Fields:
    """The fields that read zero without --enable-metrics."""
    utilization = 0.0
    if server.settings.role == "prefill":
        utilization = -1.0
    elif server.release >= (1, 0, 1):
        utilization = max(rank.running / MAX_RUNNING, rank.pool.used_tokens / KV_CAPACITY / 0.9)
    # Up to 0.5.19, every decode report resets the hit rate.
    hit_rate = 0.0 if server.release < (0, 5, 20) and rank.running else rank.counters.latest_hit_rate
    gauges = {
        "gen_throughput": round(rank.rates.throughput, 2),
        "cache_hit_rate": round(hit_rate, 4),
        "recent_cache_hit_rate": float(rank.rates.hit_rate),
        "utilization": round(utilization, 4),
    }
    return gauges if server.settings.metrics else dict.fromkeys(gauges, 0.0)


def _decode_moments(counters: RankCounters) -> list[float]:
    return [
        float(counters.decode_steps),
        float(counters.batch_sum),
        round(counters.decode_s * 1e6, 0),
        float(counters.batch_squared_sum),
        round(counters.batch_seconds * 1e6, 0),
        float(counters.generated_tokens),
    ]


def _sections(server: Server, rank: Rank) -> dict[str, Fields]:
    flags, counters = server.settings, rank.counters
    sections: dict[str, Fields] = {
        "memory": {
            "weight_gb": settings.WEIGHT_GB,
            "kv_cache_gb": settings.KV_GB_PER_GPU,
            "graph_gb": settings.GRAPH_GB,
            "token_capacity": KV_CAPACITY,
        },
        "disagg": _disaggregation(server, rank),
        "queues": {
            "waiting": 0 if flags.role == "decode" else len(rank.waiting),
            "grammar": 0,
            "paused": 0,
            "retracted": 0,
            "prealloc_ready": 0,
        },
    }
    if flags.speculative and counters.decode_steps:
        sections["spec"] = {
            "accept_length": round(counters.generated_tokens / counters.batch_sum, 4),
            "accept_rate": round(rank.accept_rate, 4) if flags.metrics else 0.0,
        }
    if flags.lora and counters.decode_steps:
        adapters = len(rank.adapters)
        sections["lora"] = {
            "slots_used": adapters if flags.metrics else 0,
            "slots_total": settings.LORA_SLOTS if flags.metrics else 0,
            "utilization": adapters / settings.LORA_SLOTS if flags.metrics else 0.0,
        }
    return sections


def _disaggregation(server: Server, rank: Rank) -> Fields:
    role = server.settings.role
    linked = rank if isinstance(rank, LinkedRank) else None
    return {
        "mode": role,
        "prefill_prealloc_queue_reqs": 0,
        "prefill_bootstrap_queue_reqs": 0,
        "prefill_inflight_queue_reqs": len(rank.transfers) if role == "prefill" else 0,
        "decode_prealloc_queue_reqs": len(rank.waiting) if role == "decode" else 0,
        "decode_transfer_queue_reqs": len(rank.transfers) if role == "decode" else 0,
        "decode_retracted_queue_reqs": 0,
        "kv_transfer_speed_gb_s": round(linked.transfer_gb_per_s, 2) if linked else 0.0,
        "kv_transfer_latency_ms": round(linked.transfer_s * 1000, 2) if linked else 0.0,
        "decode_host_pool_blocked": 0,
        "decode_host_staged_landed_reqs": 0,
    }


def _aggregate(records: list[Fields]) -> Fields:
    def total(key: str) -> float:
        return sum(record.get(key, 0) for record in records)

    def mean(key: str, digits: int) -> float:
        return round(total(key) / max(1, len(records)), digits)

    return {
        "total_running_reqs": total("num_running_reqs"),
        "total_waiting_reqs": total("num_waiting_reqs"),
        "total_reqs": total("num_total_reqs"),
        "total_used_tokens": total("num_used_tokens"),
        "total_tokens": total("num_total_tokens"),
        "avg_token_usage": mean("token_usage", 4),
        "avg_throughput": mean("gen_throughput", 2),
        "avg_utilization": mean("utilization", 4),
    }


def _known_to(release: Release, fields: Fields) -> Fields:
    for name in _unknown_to(release):
        fields.pop(name, None)
    return fields


@cache
def _unknown_to(release: Release) -> list[str]:
    too_new = [name for added, names in ADDED_IN.items() if release < added for name in names]
    too_old = [name for removed, names in REMOVED_IN.items() if release >= removed for name in names]
    return too_new + too_old
