"""Parses and checks the addresses of the servers to watch."""

import re
import ssl
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sglscope.common import limits
from sglscope.common.errors import InputError

DEFAULT_PORT = 30000  # SGLang's
DNS_PREFIX = "dns+"

_SCHEMES = ("http", "https", "grpc", "grpcs")
_NAMED = re.compile(r"(?P<name>[^=/:@?]+?)\s*=\s*(?P<address>.*)", re.DOTALL)
_ROUTE_SUFFIX = re.compile(r"(/v1(/loads)?|/get_load)?/*$", re.IGNORECASE)
_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-f:.]+(%\w+)?")


@dataclass(frozen=True)
class KvEndpoint:
    """Where one rank publishes, if not where `/server_info` says."""

    events: str
    replay: str | None = None


@dataclass(frozen=True)
class Target:
    """A server to watch, with its credentials and options."""

    name: str
    url: str  # never holds a password, so it is safe to show
    api_key: str | None = field(default=None, repr=False)
    basic_auth: tuple[str, str] | None = field(default=None, repr=False)
    ca_file: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    logs: tuple[str, ...] = ()  # paths, globs or "-"
    legacy_on_error: bool = False  # read /get_load where /v1/loads answers 500
    kv_events: bool = True
    kv_replay_on_join: bool = True
    kv_bind: bool = False
    kv_endpoints: Mapping[int, KvEndpoint] = field(default_factory=dict)
    metrics_url: str | None = field(default=None, repr=False)  # by default `url`, or for gRPC the next port
    router_key: str | None = field(default=None, repr=False)  # It opens a router's list of workers.
    found_by: str | None = None  # The name of the `file_sd` file that lists it.
    exporters: tuple[str, ...] = field(default=(), repr=False)  # URLs, which can hold `{host}` and `{port}`

    @property
    def is_dns(self) -> bool:
        """Whether it stands for every address of its host name."""
        return self.url.startswith(DNS_PREFIX)

    @property
    def is_grpc(self) -> bool:
        return self.url.removeprefix(DNS_PREFIX).startswith("grpc")

    @property
    def is_local(self) -> bool:
        """Whether its host means "this machine" to whoever reads it."""
        try:
            address = ip_address(self.host.strip("[]"))
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified

    @property
    def host(self) -> str:
        """The host as it stands in a URL, so with brackets if it is IPv6."""
        host = urlsplit(self.url).hostname or ""
        return f"[{host}]" if ":" in host else host


@dataclass(frozen=True)
class PollSettings:
    """Which servers to poll, and how often."""

    targets: tuple[Target, ...] = ()
    file_sd: tuple[Path, ...] = ()
    template: Target | None = None  # the options of the targets in those files; its name and URL are unused
    shard: tuple[int, int] | None = None  # this process's number, from 0, and how many there are
    discovery_interval_s: float = 5.0

    interval_s: float = 1.0
    timeout_s: float = 3.0
    metrics_interval_s: float = 10.0
    routes: Collection[str] = ()  # The legacy routes whose calls are counted.

    def __post_init__(self) -> None:
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            raise InputError("{}/{} is not a shard. Write I/N, with I from 0 to N-1.".format(*self.shard))


def parse_target(text: str, what: str = "a target") -> Target:
    """Read `host:port` or a URL, with an optional `name=` in front.

    The scheme is http, https, grpc or grpcs. With `dns+` before it, each address of the host is a target.
    """
    address = text.strip()
    name = None
    if named := _NAMED.fullmatch(address):
        name, address = named["name"], named["address"]
    if re.search(r"[\ud800-\udfff]", text):  # what Python makes of bytes that it could not decode
        raise InputError("A target has bytes that are not UTF-8.")
    has_scheme = "://" in address
    shown = re.sub(r"[^/]*@|\?.*", "…", re.sub(r"(?<=://).*@", "@", address))[: limits.TEXT_CHARS]
    try:
        parts = urlsplit(address if has_scheme else f"http://{address}")
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
        if ":" in host:
            ip_address(host)
    except ValueError:
        raise InputError(
            f"{shown!r} is not {what}: the port must be a number up to 65535, and IPv6 needs [brackets]."
        ) from None
    scheme = parts.scheme.removeprefix(DNS_PREFIX)
    if scheme not in _SCHEMES:
        raise InputError(
            f"{shown!r} is not {what}: the scheme must be http or https, grpc or grpcs, "
            "or dns+ and one of those."
        )
    is_grpc = scheme.startswith("grpc")
    if is_grpc and (parts.path.strip("/") or "@" in parts.netloc):
        raise InputError(f"{shown!r} is not {what}: gRPC takes neither a path nor a password.")
    if not _HOST.fullmatch(host):
        raise InputError(f"{shown!r} is not {what}. Write host:port or a URL, as in gpu-a:30000.")
    if parts.query or "@" in parts.path + parts.fragment:
        raise InputError(f"{shown!r} is not {what}: leave out the query, and percent-encode a password.")
    if port is None and (is_grpc or not has_scheme):
        port = DEFAULT_PORT
    location = (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")
    prefix = _ROUTE_SUFFIX.sub("", parts.path, count=1)
    login = (unquote(parts.username or ""), unquote(parts.password or ""))
    return Target(
        name or location + prefix,
        f"{parts.scheme}://{location}{prefix}",
        basic_auth=login if any(login) else None,
    )


def same_place(url: str) -> str:
    """The URL with one spelling for all the names of this machine."""
    return re.sub(r"://(localhost|0\.0\.0\.0|\[::1?]):", "://127.0.0.1:", url, count=1)


def is_log_template(log: str) -> bool:
    return "{host}" in log or "{port}" in log


def with_log_paths_filled(target: Target) -> Target:
    """Fill in `{host}` and `{port}`, by which one path names the logs of many servers."""
    if not any(map(is_log_template, target.logs)):
        return target
    url = urlsplit(target.url)
    port = str(url.port or (443 if url.scheme == "https" else 80))
    logs = (log.replace("{host}", url.hostname or "").replace("{port}", port) for log in target.logs)
    return replace(target, logs=tuple(logs))


def metrics_source(target: Target) -> Target | None:
    """Where `/metrics` is, if not at the target's own URL. It may be another host, so it gets no key."""
    url = target.metrics_url
    if url is None and target.is_grpc:
        url = f"http://{target.host}:{(urlsplit(target.url).port or DEFAULT_PORT) + 1}"
    if url is None:
        return None
    source = parse_target(re.sub(r"/metrics/*$", "", url.strip()))
    if source.is_grpc or source.is_dns:
        raise InputError(f"The metrics URL of {target.name} must start with http:// or https://.")
    return replace(source, ca_file=target.ca_file)


def parse_kv_endpoint(text: str) -> KvEndpoint:
    """Read `tcp://host:port`, optionally followed by a comma and the replay endpoint."""
    endpoints = [part.strip() if "://" in part else f"tcp://{part.strip()}" for part in text.split(",")]
    if len(endpoints) > 2 or not all(re.fullmatch(r"tcp://\S+:\d{1,5}|ipc://.+", e) for e in endpoints):
        raise InputError(f"{text!r} is not a KV endpoint. Write tcp://host:port[,tcp://host:replay-port].")
    return KvEndpoint(*endpoints)


def distinct(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Refuse a list in which a server would be counted twice or two would share a name."""
    by_name: dict[str, Target] = {}
    urls: set[str] = set()
    for target in targets:
        if target.url in urls:
            raise InputError(f"{target.url} is listed twice.")
        if target.name in by_name:
            raise InputError(f"Two targets are named {target.name!r}. Name each, as in a=host:port.")
        if len(urls) == limits.TARGETS:
            raise InputError(f"There are more than {limits.TARGETS:,} targets, which is the limit.")
        by_name[target.name] = target
        urls.add(target.url)
    return tuple(by_name.values())


@cache
def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """The context is cached, since building one takes 30 ms."""
    if ca_file is None:
        import httpx  # Only here, since it is slow to import.

        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise InputError(f"{ca_file} holds no PEM certificate.") from None
    except OSError as error:
        raise InputError(f"Cannot read the CA file {ca_file}: {error.strerror}.") from None
