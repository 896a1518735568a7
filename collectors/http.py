"""Makes GET requests to one target, with a limit on their time and size."""

import asyncio
import re
import ssl
import zlib
from contextlib import closing

import aiohttp
import httpx
from yarl import URL

from sglscope.collectors import failures
from sglscope.common.errors import DecodeError
from sglscope.common.limits import MIB
from sglscope.common.proxies import proxy_for
from sglscope.model.targets import Target, tls_context

# OpenMetrics is not accepted, because some releases rename their series in that format.
_HEADERS = {"Accept": "application/json, text/plain", "Accept-Encoding": "identity", "User-Agent": "sglscope"}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1]|0\.0\.0\.0")
# uvicorn closes an idle connection after 5 s, and a request sent at that moment would fail.
_KEEP_ALIVE_S = 4
_HTTPX_ERRORS = {
    aiohttp.ConnectionTimeoutError: httpx.ConnectTimeout,
    aiohttp.ClientProxyConnectionError: httpx.ProxyError,
    aiohttp.ClientHttpProxyError: httpx.ProxyError,
    aiohttp.ClientConnectorError: httpx.ConnectError,
    aiohttp.InvalidURL: httpx.UnsupportedProtocol,
    aiohttp.ClientPayloadError: httpx.ReadError,
    aiohttp.ClientError: httpx.ProtocolError,
}


class Connection:
    """Sends httpx requests to one target, and turns each failure into a PollError."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._requests: dict[tuple[str, float, int], httpx.Request] = {}
        # An httpx.AsyncClient around the transport would add a third to the 240 µs of CPU time per poll.
        self._transport = AiohttpTransport(
            tls=tls_context(target.ca_file) if target.url.startswith("https") else None,
            # Through a proxy, a loopback address would mean the proxy's own machine.
            proxy=None if _LOOPBACK.fullmatch(target.host) else proxy_for(target.url),
        )

    async def get(self, route: str, *, timeout_s: float, max_bytes: int, query: str = "") -> bytes:
        """The body of a 200 reply, or a PollError. The timeout covers the whole exchange."""
        key = (route + query, timeout_s, max_bytes)
        try:
            if key not in self._requests:  # httpx is slow to parse a URL, and every poll is the same.
                self._requests[key] = self._build_request(*key)
            async with asyncio.timeout(timeout_s):
                reply = await self._transport.handle_async_request(self._requests[key])
        except TimeoutError:
            raise failures.timed_out(route, timeout_s) from None
        except DecodeError as error:
            raise failures.unreadable(route, error) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise failures.from_transport(route, error) from None
        if reply.status_code != 200:
            raise failures.StatusError(route, reply.status_code, bool(self._target.api_key))
        return reply.content

    async def close(self) -> None:
        await self._transport.aclose()

    def _build_request(self, path: str, timeout_s: float, max_bytes: int) -> httpx.Request:
        limits = {"timeout": {"connect": timeout_s * 0.9}, "max_bytes": max_bytes}
        request = httpx.Request("GET", self._target.url + path, headers=_HEADERS, extensions=limits)
        if self._target.basic_auth:
            return next(httpx.BasicAuth(*self._target.basic_auth).auth_flow(request))
        if self._target.api_key:
            request.headers.encoding = "utf-8"
            key = self._target.api_key.encode(errors="replace").decode()
            request.headers["Authorization"] = f"Bearer {key}".strip()
        return request


class AiohttpTransport(httpx.AsyncBaseTransport):
    """An httpx transport that sends with aiohttp, which takes half the CPU time of httpx's own.

    A response holds the status and, after a 200, the body, which the extension `max_bytes` limits.
    """

    def __init__(self, tls: ssl.SSLContext | None, proxy: str | None) -> None:
        self._tls, self._proxy = tls, proxy
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        headers = [(name.decode(), value.decode()) for name, value in request.headers.raw]
        if not all(value.isprintable() for _, value in headers):
            raise httpx.LocalProtocolError("a control character in a header")
        if self._proxy and not _is_http_proxy(self._proxy):
            raise httpx.ProxyError("not an HTTP proxy")
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=self._tls or True,
                keepalive_timeout=_KEEP_ALIVE_S,
                resolver=aiohttp.ThreadedResolver(),  # Use the system's resolver even if aiodns is installed.
                use_dns_cache=False,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            response_class=_Reply,
        )
        url = URL(str(request.url), encoded=True)
        timeout = aiohttp.ClientTimeout(connect=request.extensions["timeout"]["connect"])
        try:
            sending = self._session.get(
                url, headers=headers, allow_redirects=False, proxy=self._proxy, timeout=timeout
            )
            with closing(await sending) as reply:
                body = (
                    await _read_body(reply, request.extensions["max_bytes"]) if reply.status == 200 else b""
                )
        except aiohttp.ClientError as error:
            # aiohttp's message is left out, because it can quote a reply or a proxy's password.
            kind = next(ours for theirs, ours in _HTTPX_ERRORS.items() if isinstance(error, theirs))
            raise kind(type(error).__name__) from error
        return httpx.Response(reply.status, content=body)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class _Reply(aiohttp.ClientResponse):
    def close(self) -> None:
        """Abort an unfinished exchange, because closing TLS would wait 30 s for a hung server."""
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()


async def _read_body(reply: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    too_large = f"a body over the limit of {max_bytes // MIB} MiB"
    if (reply.content_length or 0) > max_bytes:
        raise DecodeError(too_large)
    body = bytearray()
    while chunk := await reply.content.readany():
        body += chunk
        if len(body) > max_bytes:
            raise DecodeError(too_large)
    if reply.headers.get("Content-Encoding", "identity").lower() == "identity":
        return bytes(body)
    # Some proxies compress unasked. aiohttp 3.14 takes gzip that lacks its last 20 bytes for a whole body.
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


def _is_http_proxy(proxy: str) -> bool:
    try:
        url = URL(proxy)
        f"{url.user}:{url.password}".encode("latin-1")  # aiohttp cannot send any other credentials.
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)
