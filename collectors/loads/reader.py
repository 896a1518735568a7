"""Chooses between `/v1/loads` and the legacy `/get_load`, so that we are a legacy caller only of need."""

import time
from collections.abc import Awaitable, Callable

from sglscope.collectors.failures import PollError, StatusError, unreadable
from sglscope.collectors.protocol.json_body import decode_reply
from sglscope.collectors.protocol.loads import LEGACY_ROUTE, LOADS_ROUTE, Loads, decode_get_load, decode_loads
from sglscope.common import limits
from sglscope.common.errors import DecodeError

Get = Callable[[str, int], Awaitable[bytes]]

_RECHECK_S = 30.0
_LASTING = 3
_ROUTER_LISTS = {"/workers": "workers", "/list_workers": "urls"}

_NOT_SGLANG = (
    "Neither /v1/loads nor /get_load exists here, so this is not an SGLang server. "
    "Check the port and any path prefix."
)
_NO_LEGACY_ROUTE = "This release has no /get_load to read instead."
_ROUTER = "This is a router, which has no /v1/loads. Give the addresses of its workers, listed at /workers."
_KNOWN_500 = (
    "/v1/loads keeps answering HTTP 500. The known cause is SGLang before 0.5.16 with --enable-metrics and "
    "a newer FastAPI: install 'fastapi<0.137' there, or upgrade SGLang. "
    "Until then, --legacy-on-error reads /get_load instead."
)


class LoadReader:
    def __init__(self, get: Get, legacy_on_error: bool) -> None:
        self._get = get
        self._fall_back_on = (404, 500) if legacy_on_error else (404,)
        self._legacy_until = 0.0
        self._dead_end: tuple[str, float] | None = None  # what the last look-around found, and until when
        self._errors_in_a_row = 0

    async def read(self) -> Loads:
        if time.monotonic() < self._legacy_until:
            try:
                return await self._read(LEGACY_ROUTE, decode_get_load)
            except PollError as error:
                if error.state != "bad-reply" or isinstance(error, StatusError):
                    self._legacy_until = 0  # it may be coming back as a newer release
                if not (isinstance(error, StatusError) and error.status == 404):
                    raise
        try:
            loads = await self._read(LOADS_ROUTE, decode_loads)
        except StatusError as error:
            if error.status in self._fall_back_on:
                return await self._fall_back(error)
            self._errors_in_a_row = self._errors_in_a_row + 1 if error.status == 500 else 0
            if self._errors_in_a_row >= _LASTING:
                raise PollError("bad-reply", _KNOWN_500, bad_reply=error.bad_reply) from None
            raise
        self._errors_in_a_row = 0
        return loads

    async def _fall_back(self, cause: StatusError) -> Loads:
        if self._dead_end is None or time.monotonic() > self._dead_end[1]:
            detail = _ROUTER
            if not await self._is_router():
                self._legacy_until = time.monotonic() + _RECHECK_S
                try:
                    return await self._read(LEGACY_ROUTE, decode_get_load)
                except StatusError as error:
                    self._legacy_until = 0
                    if error.status != 404:
                        raise
                    detail = _NOT_SGLANG if cause.status == 404 else f"{cause.detail} {_NO_LEGACY_ROUTE}"
            self._dead_end = (detail, time.monotonic() + _RECHECK_S)
        raise PollError("bad-reply", self._dead_end[0], bad_reply=cause.bad_reply)

    async def _is_router(self) -> bool:
        for route, key in _ROUTER_LISTS.items():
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
