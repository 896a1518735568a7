"""Parses the addresses of other Prometheus exporters, such as the DCGM exporter and the node exporter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from sglscope.common.errors import InputError
from sglscope.model.families import Labels
from sglscope.model.targets import Target, parse_target

EXPORTER_LABEL = "exporter"  # Every series of an exporter gets this label, with the exporter's name.
EXPORTER_UP = "exporter_up"  # The family that tells whether each scrape of an exporter worked.


@dataclass(frozen=True)
class Exporter:
    """A page of metrics that is read beside a server."""

    name: str
    address: str  # The scheme, the host and the port.
    path: str
    query: str
    connection: Target  # It has the exporter's own password, and never the server's key.

    @property
    def url(self) -> str:
        return self.address + self.path

    def __hash__(self) -> int:
        return hash((self.name, self.url))


def exporters_of(target: Target) -> tuple[Exporter, ...]:
    """A server's exporters, with `{host}` and `{port}` filled in from its address."""
    url = urlsplit(target.url)
    port = str(url.port or (443 if url.scheme == "https" else 80))
    exporters: dict[str, Exporter] = {}
    for text in target.exporters:
        exporter = _parse(text.strip().replace("{host}", target.host).replace("{port}", port), target)
        if exporters.setdefault(exporter.name, exporter) != exporter:  # Two pages on one port.
            name = f"{exporter.name}-{len(exporters) + 1}"
            exporters[name] = replace(exporter, name=name)
    return tuple(exporters.values())


def is_exported(keys: Sequence[Labels]) -> bool:
    """Whether a family's series come from an exporter, and not from the server itself."""
    return bool(keys) and any(name == EXPORTER_LABEL for name, _ in keys[0])


def _parse(text: str, server: Target) -> Exporter:
    location, mark, query = text.partition("?")
    parsed = parse_target(location, "the address of an exporter")
    if parsed.is_grpc or parsed.is_dns or "://" not in location:
        raise InputError(
            "The address of an exporter must start with http:// or https://, as in http://{host}:9400/metrics."
        )
    url = urlsplit(parsed.url)
    address = f"{url.scheme}://{url.netloc}"
    name = url.netloc if parsed.name == url.netloc + url.path else parsed.name
    connection = replace(parsed, name=name, url=address, ca_file=server.ca_file)
    return Exporter(name, address, url.path or "/metrics", mark + query, connection)
