"""Asks a router for its list of workers. This is the only place from which the router's key is sent."""

from contextlib import suppress
from dataclasses import replace

from sglscope.collectors.failures import PollError, StatusError
from sglscope.collectors.http import Connection
from sglscope.common import limits
from sglscope.model.messages import message
from sglscope.model.targets import Target


async def get_worker_list(target: Target, route: str, timeout_s: float, *, known_router: bool) -> bytes:
    """A target that may be a worker gets the router's key only if it has the route and demands a key."""
    as_admin = replace(target, api_key=target.router_key, basic_auth=None)
    if known_router and target.router_key:
        with suppress(StatusError):  # One key can be set for all routers, and this one may not use it.
            return await _get(as_admin, route, timeout_s)
    try:
        return await _get(target, route, timeout_s)
    except StatusError as error:
        if error.status != 401:
            raise
    if not target.router_key:
        raise PollError("unauthorized", message("router-key-needed", route=route))
    try:
        return await _get(as_admin, route, timeout_s)
    except StatusError as error:
        if error.state != "unauthorized":
            raise
        raise PollError("unauthorized", message("router-key-refused", route=route)) from None


async def _get(target: Target, route: str, timeout_s: float) -> bytes:
    connection = Connection(target)
    try:
        return await connection.get(route, timeout_s=timeout_s, max_bytes=limits.SERVER_INFO_BYTES)
    finally:
        await connection.close()
