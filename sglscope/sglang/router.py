"""Decodes the worker lists of sglang-router and smg."""

import re
from typing import NamedTuple

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.records import Routed
from sglscope.sglang.json_body import decode_json, short_text

# Each route and the key of its list, newest first. Neither makes the router call a worker.
WORKER_LISTS = {"/workers": "workers", "/list_workers": "urls"}
READINESS_ROUTE = "/readiness"
PD_ROLES = ("prefill", "decode")

_MAY_BE_SGLANG = ("sglang", "unspecified")
_RANK_SUFFIX = re.compile(r"@\d+$")


class Worker(NamedTuple):
    """A server that a router lists."""

    url: str  # It is empty if the entry has none.
    role: str | None
    other_runtime: str | None = None  # This is what the router says it runs, if that is not SGLang.
    state: Routed = "routed"  # The list does not show circuit breakers.


def decode_workers(route: str, body: bytes) -> list[Worker]:
    """Each worker once, though under `--dp-aware` the router has an entry for each of its ranks."""
    reply, key = decode_json(body), WORKER_LISTS[route]
    if not isinstance(reply, dict) or not isinstance(reply.get(key), list):
        raise DecodeError(f"JSON without a `{key}` list")
    if len(reply[key]) > limits.DISCOVERED:
        raise DecodeError(f"more than {limits.DISCOVERED:,} workers, which is the limit")
    workers: dict[str, Worker] = {}
    for worker in map(_worker, reply[key]):
        if worker.url not in workers or worker.state == "routed":
            workers[worker.url] = worker
    return list(workers.values())


def without_rank(url: str) -> str:
    return _RANK_SUFFIX.sub("", url)


def _worker(entry: object) -> Worker:
    fields = entry if isinstance(entry, dict) else {"url": entry}
    if not isinstance(url := fields.get("url"), str):
        return Worker("", None)
    url = without_rank(url)
    if "://" not in url and str(fields.get("connection_mode")).lower().startswith("grpc"):
        url = f"grpc://{url}"
    role = str(fields.get("worker_type")).lower()
    runtime = (short_text(fields.get("runtime_type")) or "sglang").lower()
    state: Routed = "unhealthy" if fields.get("is_healthy") is False else "routed"
    return Worker(
        url,
        role if role in PD_ROLES else None,
        None if runtime in _MAY_BE_SGLANG else runtime,
        "draining" if fields.get("status") == "draining" else state,
    )
