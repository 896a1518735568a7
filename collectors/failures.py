"""Tells why a request failed."""

import socket
import ssl
from collections.abc import Iterator

import aiohttp

from sglscope.common.errors import DecodeError, SglscopeError
from sglscope.model.messages import Message, message
from sglscope.model.records import TargetState

# The first kind that fits an error decides.
_BY_KIND: tuple[tuple[type[Exception], TargetState, str], ...] = (
    (aiohttp.ConnectionTimeoutError, "timeout", "connect-timeout"),
    (aiohttp.ClientConnectorError, "unreachable", "connect-failed"),
    (ValueError, "unreachable", "bad-address"),
    (aiohttp.NonHttpUrlClientError, "unreachable", "bad-address"),
    (Exception, "unreachable", "hung-up"),
)


class PollError(SglscopeError):
    """A failed request. `status` is HTTP's number or gRPC's name, if the server answered with one."""

    def __init__(self, state: TargetState, detail: Message, status: int | str | None = None) -> None:
        super().__init__(detail)
        self.state: TargetState = state
        self.detail, self.status = detail, status

    @property
    def bad_reply(self) -> str | None:
        """The name under which it is counted, if it was a bad reply."""
        if self.state != "bad-reply":
            return None
        if self.status is None:
            return str(self.detail.values.get("what", self.detail.code))
        return f"{'HTTP' if isinstance(self.status, int) else 'gRPC'} {self.status}"


class StatusError(PollError):
    """An HTTP reply other than 200."""

    def __init__(self, route: str, status: int, has_key: bool) -> None:
        state: TargetState = "bad-reply"
        code = "redirect" if 300 <= status < 400 else "http-error"
        if status in (401, 403):
            state, code = "unauthorized", "key-refused" if has_key else "key-needed"
        elif status in (502, 503, 504):
            state, code = "unreachable", "behind-proxy"
        super().__init__(state, message(code, route=route, status=status), status)


def unreadable(route: str, error: DecodeError) -> PollError:
    return PollError("bad-reply", message("unreadable", route=route, what=str(error)))


def timed_out(route: str, seconds: float) -> PollError:
    return PollError("timeout", message("no-reply", route=route, seconds=seconds))


def from_transport(route: str, error: Exception) -> PollError:
    """The error's own message is left out, because it can quote a reply or a proxy's password."""
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return PollError("unreachable", message("proxy-failed"))
    if cause := next(_network_causes(error), None):
        return PollError("unreachable", cause)
    if isinstance(error, aiohttp.ClientPayloadError):
        return unreadable(route, DecodeError("a truncated body"))
    return next(PollError(state, message(code)) for kind, state, code in _BY_KIND if isinstance(error, kind))


def _network_causes(error: Exception) -> Iterator[Message]:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionRefusedError):
            yield message("refused")
        elif isinstance(cause, socket.gaierror):
            yield message("dns-silent" if cause.errno == socket.EAI_AGAIN else "dns-unknown")
        elif type(cause) is ssl.SSLCertVerificationError:  # aiohttp's subclass of it has no reason.
            yield message("tls-certificate", reason=cause.verify_message)
        elif type(cause) is ssl.SSLError and isinstance(error, aiohttp.ClientConnectorError):
            yield message("tls-handshake")
        cause = cause.__cause__ or cause.__context__
