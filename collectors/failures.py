"""Why a request failed, in words that give the cause and the cure."""

import socket
import ssl
from collections.abc import Iterator

import httpx

from sglscope.common.errors import DecodeError, SglscopeError
from sglscope.model.records import TargetState


class PollError(SglscopeError):
    def __init__(self, state: TargetState, detail: str, *, bad_reply: str | None = None) -> None:
        super().__init__(detail)
        self.state: TargetState = state
        self.detail = detail
        self.bad_reply = bad_reply  # the name under which it is counted


class RefusedError(PollError):
    """Nothing listens, so whatever answers next is probably a new process."""


class StatusError(PollError):
    def __init__(self, route: str, status: int, has_key: bool) -> None:
        state, detail = _explain_status(route, status, has_key)
        super().__init__(state, detail, bad_reply=f"HTTP {status}" if state == "bad-reply" else None)
        self.status = status


def unreadable(route: str, error: DecodeError) -> PollError:
    detail = f"{route} answered with {error}. If that lasts, check that this is SGLang's own HTTP port."
    return PollError("bad-reply", detail, bad_reply=str(error))


def timed_out(route: str, seconds: float) -> PollError:
    return PollError(
        "timeout",
        f"The port is open, but {route} gave no reply in {seconds:g} s. "
        "The server may be hung or overloaded: check its log, or raise --timeout.",
    )


def from_transport(route: str, error: Exception) -> PollError:
    if isinstance(error, httpx.ProxyError):
        return PollError(
            "unreachable",
            "The proxy is down, refused us, or is not an HTTP proxy. "
            "Check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.",
        )
    for cause in _causes(error):
        if isinstance(cause, ConnectionRefusedError):
            return RefusedError(
                "unreachable",
                "Connection refused: nothing listens on this port. "
                "Start SGLang or wait for it to load, and check its --host and --port.",
            )
        if isinstance(cause, socket.gaierror):
            if cause.errno == socket.EAI_AGAIN:
                return PollError("unreachable", "DNS gave no answer. Check this machine's resolver.")
            return PollError("unreachable", "DNS does not know this host name. Check its spelling.")
        if type(cause) is ssl.SSLCertVerificationError:  # aiohttp's subclass has no message
            return PollError(
                "unreachable",
                f"The TLS certificate was not accepted ({cause.verify_message}). "
                "Give its authority with --ca-file, and use the name that it was issued for.",
            )
        if type(cause) is ssl.SSLError and isinstance(error, httpx.ConnectError):
            return PollError(
                "unreachable", "The TLS handshake failed. If the server has no TLS, use http://."
            )
    if isinstance(error, httpx.ConnectTimeout):
        return PollError("timeout", "Connecting timed out. Check the host, the network and any firewall.")
    if isinstance(error, httpx.InvalidURL | httpx.UnsupportedProtocol):
        return PollError("unreachable", "This is not a valid address. Check it for a typing error.")
    if isinstance(error, httpx.LocalProtocolError):
        return PollError(
            "unauthorized", "The key holds a line break or another unprintable character. Copy it again."
        )
    if isinstance(error, httpx.ConnectError):
        return PollError("unreachable", "Could not connect. Check the address and the network.")
    if isinstance(error, httpx.ReadError):
        return unreadable(route, DecodeError("a truncated body"))
    return PollError(
        "unreachable",
        "The connection ended without an HTTP reply. The server may have stopped; "
        "if it speaks TLS, use https://.",
    )


def _explain_status(route: str, status: int, has_key: bool) -> tuple[TargetState, str]:
    if status in (401, 403):
        cure = (
            "The key was not accepted. Give the server's --api-key; its admin key does not work here."
            if has_key
            else "The server needs a key. Set SGLANG_API_KEY, or pass --api-key or --api-key-file."
        )
        return "unauthorized", f"HTTP {status}. {cure}"
    if status in (502, 503, 504):
        return (
            "unreachable",
            f"HTTP {status}: a proxy answered, and the server behind it is down or starting.",
        )
    if 300 <= status < 400:
        return "bad-reply", f"{route} redirects (HTTP {status}), which is not followed. Give the final URL."
    return "bad-reply", f"{route} answered HTTP {status}. Check the server's log."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
