"""Chooses the HTTP proxy for a URL, in the same way for every client."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(url: str) -> str | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for a URL."""
    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    if not proxy or goes_direct(url):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def goes_direct(url: str) -> bool:
    """Whether NO_PROXY covers a URL. urllib and httpx match no ranges, and requests only those of IPv4."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    entries = {entry.strip() for entry in getproxies().get("no", "").split(",")}
    if entries & {"*", f"{parts.scheme}://{host}", f"{parts.scheme}://{parts.netloc}"}:
        return True
    return bool(proxy_bypass(parts.netloc)) or any(_in_range(host, entry) for entry in entries)


def _in_range(host: str, entry: str) -> bool:
    with suppress(ValueError):  # The host or the entry is a name, which is never resolved for this.
        network = ip_network(re.sub(r"^\[(.+)](?=/|$)", r"\1", entry), strict=False)
        return ip_address(host) in network
    return False
