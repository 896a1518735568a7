"""Polls a server that runs in gRPC mode, whose replies mirror the HTTP ones. It needs the `grpc` extra."""

import errno
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from sglscope.collectors import failures
from sglscope.collectors.failures import PollError
from sglscope.collectors.poller import Poller, PollListener
from sglscope.common import limits
from sglscope.common.errors import DecodeError, InputError
from sglscope.common.proxies import goes_direct
from sglscope.model.messages import message
from sglscope.model.targets import PollSettings, Target
from sglscope.sglang.grpc_replies import (
    ALL_SECTIONS,
    INFO_RPC,
    LOADS_RPC,
    SECTIONS_WITHOUT_PD,
    decode_grpc_loads,
    decode_grpc_server_info,
    without_frontend,
)
from sglscope.sglang.loads import Loads
from sglscope.sglang.metrics import Scrape
from sglscope.sglang.server_info import ServerInfo

_OPTIONS = (
    ("grpc.primary_user_agent", "sglscope"),
    ("grpc.max_receive_message_length", limits.LOADS_BYTES),
    # By default gRPC backs off for up to two minutes, and would show a restarted server as down for as long.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class GrpcPoller(Poller):
    """A Poller that reads loads and settings over gRPC, and metrics over HTTP."""

    def __init__(
        self, target: Target, settings: PollSettings, listener: PollListener, is_listed: Callable[[str], bool]
    ) -> None:
        key = (target.api_key or "").strip()
        if not (key.isascii() and key.isprintable()):  # gRPC's own error would quote it
            raise InputError("The key holds a character that gRPC cannot send. Copy it again.")
        super().__init__(target, settings, listener, is_listed)
        address = urlsplit(target.url)
        options = (
            *_OPTIONS,
            ("grpc.enable_http_proxy", int(not (target.is_local or goes_direct(target.url)))),
        )
        if address.scheme == "grpcs":
            trusted = grpc.ssl_channel_credentials(target.ca_file.read_bytes() if target.ca_file else None)
            self._channel = grpc.aio.secure_channel(f"dns:///{address.netloc}", trusted, options)
        else:
            self._channel = grpc.aio.insecure_channel(f"dns:///{address.netloc}", options)
        self._resources.push_async_callback(self._channel.close)
        self._sections = ALL_SECTIONS
        self._stub = SglangSchedulerStub(self._channel)
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()

    async def _read_loads(self) -> Loads:
        sections, self._sections = (
            self._sections,
            ALL_SECTIONS,
        )  # After a failure, the release may have changed.
        try:
            reply = await self._call(LOADS_RPC, messages.GetLoadsRequest(include=sections))
        except PollError as error:
            if error.status != grpc.StatusCode.UNKNOWN.name or sections != ALL_SECTIONS:
                raise
            self._sections = SECTIONS_WITHOUT_PD
            return await self._read_loads()
        self._sections = sections
        try:
            return decode_grpc_loads(reply)
        except DecodeError as error:
            raise failures.unreadable(LOADS_RPC, error) from None

    async def _read_server_info(self) -> ServerInfo:
        return decode_grpc_server_info(await self._call(INFO_RPC, messages.GetServerInfoRequest()))

    def _decode_metrics(self, body: bytes) -> Scrape:
        return without_frontend(super()._decode_metrics(body))

    async def _call(self, rpc: str, request: object) -> dict[str, Any]:
        timeout_s = self._settings.timeout_s
        try:
            reply = await getattr(self._stub, rpc)(request, timeout=timeout_s, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise _explain(rpc, error, timeout_s) from None
        try:
            return json_format.MessageToDict(
                reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
        except (AttributeError, ValueError, json_format.Error):  # gRPC gives None for what it cannot parse
            raise failures.unreadable(rpc, DecodeError("a message that cannot be read")) from None


def _explain(rpc: str, error: grpc.aio.AioRpcError, timeout_s: float) -> PollError:
    """The server's own words are left out, since they could quote a key."""
    status = error.code().name
    match error.code():
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return failures.timed_out(rpc, timeout_s)
        case grpc.StatusCode.UNAVAILABLE:
            # gRPC has no code for a refused connection, and passes on only the system's words for it.
            refused = os.strerror(errno.ECONNREFUSED) in (error.details() or "")
            return PollError("unreachable", message("refused" if refused else "grpc-unavailable"))
        case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
            return PollError("unauthorized", message("grpc-key", status=status), status)
        case grpc.StatusCode.UNIMPLEMENTED:
            return PollError("bad-reply", message("grpc-unimplemented", route=rpc, status=status), status)
    return PollError("bad-reply", message("grpc-error", route=rpc, status=status), status)
