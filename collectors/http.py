"""Makes GET requests to one target, with a limit on their time and size."""

import asyncio
import re
import zlib
from contextlib import closing
from functools import lru_cache

import aiohttp
from yarl import URL

from sglscope.collectors import failures
from sglscope.common.errors import DecodeError
from sglscope.common.limits import MIB
from sglscope.common.proxies import proxy_for
from sglscope.model.messages import message
from sglscope.model.targets import Target, tls_context

# OpenMetrics is not accepted, because some releases rename their series in that format.
_HEADERS = {"Accept": "application/json, text/plain", "Accept-Encoding": "identity", "User-Agent": "sglscope"}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1]|0\.0\.0\.0")
# uvicorn closes an idle connection after 5 s, and a request sent at that moment would fail.
_KEEP_ALIVE_S = 4


class Connection:
    """Sends requests to one target, and turns each failure into a PollError."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._tls = tls_context(target.ca_file) if target.url.startswith("https") else None
        # Through a proxy, a loopback address would mean the proxy's own machine.
        self._proxy = None if _LOOPBACK.fullmatch(target.host) else proxy_for(target.url)
        self._session: aiohttp.ClientSession | None = None

    async def get(self, route: str, *, timeout_s: float, max_bytes: int, query: str = "") -> bytes:
        """The body of a 200 reply, or a PollError. The timeout covers the whole exchange."""
        self._session = self._session or self._new_session()
        try:
            async with asyncio.timeout(timeout_s):
                sending = self._session.get(
                    URL(self._target.url + route + query),
                    allow_redirects=False,
                    proxy=self._proxy,
                    timeout=_connect_timeout(timeout_s),
                )
                with closing(await sending) as reply:
                    if reply.status != 200:
                        raise failures.StatusError(route, reply.status, bool(self._target.api_key))
                    return await _read_body(reply, max_bytes)
        except DecodeError as error:
            raise failures.unreadable(route, error) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if type(error) is TimeoutError:
                raise failures.timed_out(route, timeout_s) from None
            raise failures.from_transport(route, error) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        headers = _HEADERS | _authorization(self._target)
        if not all(value.isprintable() for value in headers.values()):
            raise failures.PollError("unauthorized", message("key-unprintable"))
        if not self._target.url.isprintable():
            raise failures.PollError("unreachable", message("bad-address"))
        if self._proxy and not _is_http_proxy(self._proxy):
            raise failures.PollError("unreachable", message("proxy-failed"))
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=self._tls or True,
                keepalive_timeout=_KEEP_ALIVE_S,
                resolver=aiohttp.ThreadedResolver(),  # Use the system's resolver even if aiodns is installed.
                use_dns_cache=False,
            ),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            response_class=_Reply,
        )


def _authorization(target: Target) -> dict[str, str]:
    if target.basic_auth:
        return {"Authorization": aiohttp.encode_basic_auth(*target.basic_auth)}
    if target.api_key:
        return {"Authorization": f"Bearer {target.api_key.encode(errors='replace').decode()}".strip()}
    return {}


@lru_cache
def _connect_timeout(timeout_s: float) -> aiohttp.ClientTimeout:
    """It ends first, so that a host that takes no connection is told from one that gives no reply."""
    return aiohttp.ClientTimeout(connect=timeout_s * 0.9)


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
