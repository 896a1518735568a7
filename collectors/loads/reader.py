"""Chooses between `/v1/loads` and the legacy `/get_load`, and uses the legacy route only if it must."""

import time
from collections.abc import Awaitable, Callable

from sglscope.collectors.failures import PollError, StatusError, unreadable
from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.messages import Message, message
from sglscope.sglang.json_body import decode_reply
from sglscope.sglang.loads import LEGACY_ROUTE, LOADS_ROUTE, Loads, decode_get_load, decode_loads
from sglscope.sglang.releases import parse_release
from sglscope.sglang.router import WORKER_LISTS

Get = Callable[[str, int], Awaitable[bytes]]

_RECHECK_S = 30.0
_PERSISTENT_ERRORS = 3
_MENDED_IN = (0, 5, 16)  # Before it, a newer FastAPI breaks /v1/loads.


class LoadReader:
    """Reads one server's loads from whichever route it has."""

    def __init__(self, get: Get, legacy_on_error: bool) -> None:
        self.version: str | None = None  # The server's release, once any route has told it.
        self._get = get
        self._fall_back_on = (404, 500) if legacy_on_error else (404,)
        self._legacy_until = 0.0
        self._no_route: tuple[Message, float] | None = None  # Why no route works, and when to look again.
        self._errors_in_a_row = 0

    async def read(self) -> Loads:
        if time.monotonic() < self._legacy_until:
            try:
                return await self._read(LEGACY_ROUTE, decode_get_load)
            except PollError as error:
                if error.state != "bad-reply" or isinstance(error, StatusError):
                    self._legacy_until = 0  # it may be coming back as a newer release
                if error.status != 404:
                    raise
        try:
            loads = await self._read(LOADS_ROUTE, decode_loads)
        except StatusError as error:
            if error.status in self._fall_back_on:
                return await self._fall_back(error)
            self._errors_in_a_row = self._errors_in_a_row + 1 if error.status == 500 else 0
            if (
                self._errors_in_a_row >= _PERSISTENT_ERRORS
                and (parse_release(self.version) or (0,)) < _MENDED_IN
            ):
                raise PollError("bad-reply", message("loads-500"), error.status) from None
            raise
        self._errors_in_a_row, self.version = 0, loads.version or self.version
        return loads

    async def _fall_back(self, cause: StatusError) -> Loads:
        if self._no_route is None or time.monotonic() > self._no_route[1]:
            detail = message("router")
            if not await self._is_router():
                self._legacy_until = time.monotonic() + _RECHECK_S
                try:
                    return await self._read(LEGACY_ROUTE, decode_get_load)
                except StatusError as error:
                    self._legacy_until = 0
                    if error.status != 404:
                        raise
                    detail = cause.detail.followed_by(message("no-legacy-route"))
                    if cause.status == 404:
                        detail = message("not-sglang")
            self._no_route = (detail, time.monotonic() + _RECHECK_S)
        raise PollError("bad-reply", self._no_route[0], cause.status)

    async def _is_router(self) -> bool:
        for route, key in WORKER_LISTS.items():
            try:
                reply = decode_reply(await self._get(route, limits.LOADS_BYTES))
            except (StatusError, DecodeError):
                continue
            if isinstance(reply, dict) and key in reply:
                return True
        return False

    async def _read(self, route: str, decode: Callable[[bytes], Loads]) -> Loads:
        try:
            return decode(await self._get(route, limits.LOADS_BYTES))
        except DecodeError as error:
            raise unreadable(route, error) from None
