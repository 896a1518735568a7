"""Makes GET requests to one target, with a limit on their time and size."""

import asyncio
import re
import ssl
import zlib
from collections.abc import AsyncIterator
from contextlib import aclosing
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from yarl import URL

from sglscope.collectors import failures
from sglscope.common.errors import DecodeError
from sglscope.common.limits import MIB
from sglscope.model.targets import Target, tls_context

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


# uvicorn closes an idle connection after 5 s; a request that crosses that moment would fail.
_KEEP_ALIVE_S = 4


class AiohttpTransport(httpx.AsyncBaseTransport):
    """It follows no redirect, keeps no cookie and inflates no body. Of the timeouts it knows `connect`."""

    def __init__(self, tls: ssl.SSLContext | None, proxy: str | None) -> None:
        self._tls, self._proxy = tls, proxy
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        headers = [(name.decode(), value.decode()) for name, value in request.headers.raw]
        if not all(value.isprintable() for _, value in headers):
            raise httpx.LocalProtocolError("a control character in a header")
        if self._proxy and not _is_http_proxy(self._proxy):
            raise httpx.ProxyError("not an HTTP proxy")
        self._session = self._session or self._new_session()
        try:
            reply = await self._session.get(
                URL(str(request.url), encoded=True),
                headers=headers,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(connect=request.extensions["timeout"]["connect"]),
            )
        except aiohttp.ClientError as error:
            raise _for_httpx(error) from error
        return httpx.Response(reply.status, headers=reply.raw_headers, stream=_Body(reply))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(
            ssl=self._tls or True,
            keepalive_timeout=_KEEP_ALIVE_S,
            resolver=aiohttp.ThreadedResolver(),  # the system's, even where aiodns is installed
            use_dns_cache=False,
        )
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            response_class=_Reply,
        )


class _Reply(aiohttp.ClientResponse):
    def close(self) -> None:
        """An unfinished exchange is cut, since TLS would wait 30 s for a hung server to say goodbye."""
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()


class _Body(httpx.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._reply.content.readany():
                yield chunk
        except aiohttp.ClientError as error:
            raise _for_httpx(error) from error

    async def aclose(self) -> None:
        self._reply.close()  # after a whole body, the connection is back in its pool already


def proxy_for(url: str) -> str | None:
    """As HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY have it."""
    scheme, _, rest = url.partition("://")
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(rest.partition("/")[0]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_http_proxy(proxy: str) -> bool:
    try:
        url = URL(proxy)
        f"{url.user}:{url.password}".encode("latin-1")  # as aiohttp will
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)


def _for_httpx(error: aiohttp.ClientError) -> httpx.TransportError:
    """Without aiohttp's message, which can quote a reply or a proxy's password."""
    kinds = {
        aiohttp.ConnectionTimeoutError: httpx.ConnectTimeout,
        aiohttp.ClientProxyConnectionError: httpx.ProxyError,
        aiohttp.ClientHttpProxyError: httpx.ProxyError,
        aiohttp.ClientConnectorError: httpx.ConnectError,
        aiohttp.InvalidURL: httpx.UnsupportedProtocol,
        aiohttp.ClientPayloadError: httpx.ReadError,
    }
    kind = next((ours for theirs, ours in kinds.items() if isinstance(error, theirs)), httpx.ProtocolError)
    return kind(type(error).__name__)
