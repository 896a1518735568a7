"""An httpx transport for GET requests on aiohttp, which takes half the CPU time of httpx's own."""

import ssl
from collections.abc import AsyncIterator
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from yarl import URL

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
