"""Bounded GET requests to one target."""

import asyncio
import re
import ssl
import zlib
from contextlib import aclosing
from functools import cache
from pathlib import Path

import httpx

from sglscope.collectors.errors import DecodeError, InputError
from sglscope.collectors.limits import MIB
from sglscope.collectors.sources import failures
from sglscope.collectors.sources.transport import AiohttpTransport, proxy_for
from sglscope.collectors.targets import Target

# Asked for OpenMetrics, some releases rename their series.
_HEADERS = {"Accept": "application/json, text/plain", "Accept-Encoding": "identity", "User-Agent": "sglscope"}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1]|0\.0\.0\.0")


class Connection:
    """It hands its requests straight to the transport, as a poll has no use for cookies or redirects."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._requests: dict[tuple[str, float], httpx.Request] = {}
        self._transport = AiohttpTransport(
            tls=tls_context(target.ca_file) if target.url.startswith("https") else None,
            # A proxy's loopback is not ours.
            proxy=None if _LOOPBACK.fullmatch(target.host) else proxy_for(target.url),
        )

    async def get(self, route: str, *, timeout_s: float, max_bytes: int, query: str = "") -> bytes:
        """The body of a 200 reply, or a PollError. The timeout covers the whole exchange."""
        try:
            request = self._request(route + query, timeout_s)
            async with (
                asyncio.timeout(timeout_s),
                aclosing(await self._transport.handle_async_request(request)) as reply,
            ):
                if reply.status_code != 200:
                    raise failures.StatusError(route, reply.status_code, bool(self._target.api_key))
                return await _read_body(reply, max_bytes)
        except TimeoutError:
            raise failures.timed_out(route, timeout_s) from None
        except DecodeError as error:
            raise failures.unreadable(route, error) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise failures.from_transport(route, error) from None

    async def close(self) -> None:
        await self._transport.aclose()

    def _request(self, path: str, timeout_s: float) -> httpx.Request:
        """Built once, since httpx is slow to parse a URL and every poll is the same."""
        if (path, timeout_s) not in self._requests:
            target, timeout = self._target, httpx.Timeout(None, connect=timeout_s * 0.9)
            request = httpx.Request(
                "GET", target.url + path, headers=_HEADERS, extensions={"timeout": timeout.as_dict()}
            )
            if target.basic_auth:
                request = next(httpx.BasicAuth(*target.basic_auth).auth_flow(request))
            elif target.api_key:
                request.headers.encoding = "utf-8"
                key = target.api_key.encode(errors="replace").decode()
                request.headers["Authorization"] = f"Bearer {key}".strip()
            self._requests[path, timeout_s] = request
        return self._requests[path, timeout_s]


@cache
def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Shared, since building one takes 30 ms."""
    if ca_file is None:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise InputError(f"{ca_file} holds no PEM certificate.") from None
    except OSError as error:
        raise InputError(f"Cannot read the CA file {ca_file}: {error.strerror}.") from None


async def _read_body(reply: httpx.Response, max_bytes: int) -> bytes:
    too_large = f"a body over the limit of {max_bytes // MIB} MiB"
    if int(reply.headers.get("Content-Length", 0)) > max_bytes:
        raise DecodeError(too_large)
    body = bytearray()
    async for chunk in reply.aiter_raw():
        body += chunk
        if len(body) > max_bytes:
            raise DecodeError(too_large)
    if reply.headers.get("Content-Encoding", "identity").lower() == "identity":
        return bytes(body)
    # Some proxies compress unasked. httpx would inflate without a bound.
    inflater = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
    try:
        inflated = inflater.decompress(body, max_bytes + 1)
    except zlib.error:
        raise DecodeError("a compressed body that is not gzip") from None
    if len(inflated) > max_bytes:
        raise DecodeError(too_large)
    if not inflater.eof:
        raise DecodeError("a truncated body")
    return inflated
