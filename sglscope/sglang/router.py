"""Decodes the worker lists of sglang-router and smg."""

import re
from typing import NamedTuple

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.sglang.json_body import decode_json, short_text

# Each route and the key of its list, newest first. Neither makes the router call a worker.
WORKER_LISTS = {"/workers": "workers", "/list_workers": "urls"}
PD_ROLES = ("prefill", "decode")

_MAY_BE_SGLANG = ("sglang", "unspecified")
_RANK_SUFFIX = re.compile(r"@\d+$")


class Worker(NamedTuple):
    """A server that a router lists."""

    url: str  # It is empty if the entry has none.
    role: str | None
    other_runtime: str | None = None  # This is what the router says it runs, if that is not SGLang.


def decode_workers(route: str, body: bytes) -> list[Worker]:
    """Each worker once, though under `--dp-aware` the router has an entry for each of its ranks."""
    reply, key = decode_json(body), WORKER_LISTS[route]
    if not isinstance(reply, dict) or not isinstance(reply.get(key), list):
        raise DecodeError(f"JSON without a `{key}` list")
    if len(reply[key]) > limits.DISCOVERED:
        raise DecodeError(f"more than {limits.DISCOVERED:,} workers, which is the limit")
    return list({worker.url: worker for worker in map(_worker, reply[key])}.values())


def _worker(entry: object) -> Worker:
    fields = entry if isinstance(entry, dict) else {"url": entry}
    if not isinstance(url := fields.get("url"), str):
        return Worker("", None)
    url = _RANK_SUFFIX.sub("", url)
    if "://" not in url and str(fields.get("connection_mode")).lower().startswith("grpc"):
        url = f"grpc://{url}"
    role = str(fields.get("worker_type")).lower()
    runtime = (short_text(fields.get("runtime_type")) or "sglang").lower()
    return Worker(url, role if role in PD_ROLES else None, None if runtime in _MAY_BE_SGLANG else runtime)
