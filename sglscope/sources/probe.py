"""Asks an address which program listens there."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import httpx

from sglscope.common.proxies import proxy_for
from sglscope.model.targets import parse_target, tls_context

_TIMEOUT_S = 2


def client_of(
    url: str, ca_file: Path | None, timeout: float | httpx.Timeout, token: str | None = None
) -> httpx.Client:
    """A client for a running sglscope. A URL that was copied from the page loses its query."""
    server = parse_target(url.partition("?")[0])
    return httpx.Client(
        base_url=server.url,
        auth=server.basic_auth,
        headers={b"Authorization": f"Bearer {token}".encode()} if token else None,
        verify=tls_context(ca_file),
        timeout=timeout,
        proxy=None if server.is_local else proxy_for(server.url),
        trust_env=False,
    )


def program_at(address: str, ca_file: Path | None) -> Literal["sglscope", "prometheus", "server"] | None:
    """None if it does not answer, or does not say. No key or token is sent, since it may be a stranger."""
    before_query = address.partition("?")[0]
    if "=" in before_query.partition("//")[0] or not parse_target(before_query).url.startswith("http"):
        return "server"  # Only servers are given names, or are reached by gRPC or through DNS.
    with suppress(httpx.HTTPError, httpx.InvalidURL), client_of(address, ca_file, _TIMEOUT_S) as client:
        health = _beginning(client, "/healthz")
        if health.startswith(b'{"sglscope":'):
            return "sglscope"
        if health.startswith(b'{"detail":'):  # This is how FastAPI, and so SGLang, refuses an unknown route.
            return "server"
        if b'"resultType"' in _beginning(client, "/api/v1/query?query=vector(1)"):
            return "prometheus"
    return None


def _beginning(client: httpx.Client, route: str) -> bytes:
    """Only the first part of the body is read, since a stranger's may be endless."""
    with client.stream("GET", route, headers={"Accept-Encoding": "identity"}) as reply:
        return next(reply.iter_raw(), b"")
