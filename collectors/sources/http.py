"""Bounded GET requests to one target."""

import asyncio
import re
import ssl
import zlib
from contextlib import aclosing
from functools import cache, partial
from pathlib import Path
from typing import Any

import httpx

from sglscope.collectors.errors import DecodeError, InputError
from sglscope.collectors.limits import MIB
from sglscope.collectors.sources import failures
from sglscope.collectors.targets import Target

# uvicorn closes an idle connection after 5 s; a request that crosses that moment would fail.
_POOL = httpx.Limits(max_connections=4, keepalive_expiry=4)
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1]|0\.0\.0\.0")


class Connection:
    """A client per target: one shared pool costs time that grows with the square of the fleet."""

    def __init__(self, target: Target) -> None:
        self._url = target.url
        self._has_key = bool(target.api_key)
        self._requests: dict[tuple[str, float], httpx.Request] = {}
        # Asked for OpenMetrics, some releases rename their series.
        headers = {b"Accept": b"application/json, text/plain", b"Accept-Encoding": b"identity"}
        headers[b"User-Agent"] = b"sglscope"
        if target.api_key:
            headers[b"Authorization"] = f"Bearer {target.api_key}".strip().encode(errors="replace")
        self._new_client = partial(
            httpx.AsyncClient,
            headers=headers,
            auth=target.basic_auth,
            verify=tls_context(target.ca_file),
            limits=_POOL,
            trust_env=not _LOOPBACK.fullmatch(target.host),  # a proxy's loopback is not ours
        )
        self._client = self._new_client()
        self._in_flight = 0
        self._interrupted = False

    async def get(self, route: str, *, timeout_s: float, max_bytes: int, query: str = "") -> bytes:
        """The body of a 200 reply, or a PollError. The timeout covers the whole exchange."""
        # A timeout at the wrong moment makes httpcore lose a place in its pool for good.
        if self._interrupted and not self._in_flight:
            spoilt, self._client, self._interrupted = self._client, self._new_client(), False
            await spoilt.aclose()
        self._in_flight += 1
        try:
            request = self._request(route + query, timeout_s)
            async with (
                asyncio.timeout(timeout_s),
                aclosing(await self._client.send(request, stream=True)) as reply,
            ):
                if reply.status_code != 200:
                    raise failures.StatusError(route, reply.status_code, self._has_key)
                return await _read_body(reply, max_bytes)
        except TimeoutError:
            self._interrupted = True
            raise failures.timed_out(route, timeout_s) from None
        except DecodeError as error:
            raise failures.unreadable(route, error) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise failures.from_transport(route, error) from None
        finally:
            self._in_flight -= 1

    def _request(self, path: str, timeout_s: float) -> httpx.Request:
        """Built once, which saves a tenth of a poll. Only one of each is in flight at a time."""
        if (path, timeout_s) not in self._requests:
            self._requests[path, timeout_s] = self._client.build_request(
                "GET",
                self._url + path,
                timeout=httpx.Timeout(None, connect=timeout_s * 0.9),
                extensions={"trace": _HandshakeGuard().trace} if self._url.startswith("https") else None,
            )
        return self._requests[path, timeout_s]

    async def close(self) -> None:
        await self._client.aclose()


class _HandshakeGuard:
    """httpcore leaves the socket open if a TLS handshake is cancelled, as it is by our timeout."""

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            self._stream = info["return_value"]
        elif event == "connection.start_tls.failed":
            await self._stream.aclose()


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
