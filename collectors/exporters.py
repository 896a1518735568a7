"""Scrapes the other exporters of one machine. Nothing here touches what is known of its servers."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple, Protocol

from sglscope.collectors.failures import PollError
from sglscope.collectors.http import Connection
from sglscope.common import limits
from sglscope.model.exporters import EXPORTER_LABEL, EXPORTER_UP, Exporter
from sglscope.model.families import Family
from sglscope.sglang.families import Values, decode_families, exported_families

UP = Family(EXPORTER_UP, "gauge", "1 if sglscope's last scrape of this exporter worked, and 0 if not.")

_TIMEOUT_S = 10.0
# A PollError's own words give advice about SGLang.
_REASONS = {
    "refused": "nothing listens on that port",
    "no-reply": "it gave no reply in {seconds:g} s",
    "connect-timeout": "it took no connection",
    "unreadable": "it answered with {what}",
    "dns-unknown": "DNS does not know that host",
    "tls-certificate": "its TLS certificate was not accepted ({reason})",
    "proxy-failed": "the proxy failed",
}


class MachineScrape(NamedTuple):
    """What the exporters of one machine gave in one round."""

    declared: list[Family]
    values: dict[Family, Values]  # Only of the families that are wanted.
    failures: dict[str, str]  # The reason, by URL.


class ExporterListener(Protocol):
    """Chooses the families to decode, and receives each round."""

    def is_wanted(self, name: str) -> bool: ...
    def on_exporters(self, scrape: MachineScrape) -> None: ...


async def keep_scraping(exporters: Sequence[Exporter], interval_s: float, listener: ExporterListener) -> None:
    """Scrape until cancelled. A round is one scrape, so that two exporters of one kind share its time."""
    async with AsyncExitStack() as resources:
        connections = [Connection(exporter.connection) for exporter in exporters]
        for connection in connections:
            resources.push_async_callback(connection.close)
        while True:
            pause = asyncio.get_running_loop().time() + interval_s
            replies = await asyncio.gather(*map(_get, exporters, connections))
            listener.on_exporters(await asyncio.to_thread(_decode, exporters, replies, listener.is_wanted))
            await asyncio.sleep(pause - asyncio.get_running_loop().time())


async def _get(exporter: Exporter, connection: Connection) -> bytes | str:
    """The body, or the reason why there is none."""
    try:
        return await connection.get(
            exporter.path, timeout_s=_TIMEOUT_S, max_bytes=limits.EXPORTER_BYTES, query=exporter.query
        )
    except PollError as error:
        if error.status:
            return f"it answered HTTP {error.status}"
        return _REASONS.get(error.detail.code, "the connection failed").format_map(error.detail.values)


def _decode(
    exporters: Sequence[Exporter], replies: Sequence[bytes | str], is_wanted: Callable[[str], bool]
) -> MachineScrape:
    declared: dict[str, Family] = {UP.name: UP}
    values: dict[Family, Values] = {}
    failures = {}
    for exporter, reply in zip(exporters, replies, strict=True):
        label = (EXPORTER_LABEL, exporter.name)
        families = exported_families(reply) if isinstance(reply, bytes) else {}
        if not families:
            failures[exporter.url] = reply if isinstance(reply, str) else "it has no series of its own"
        if is_wanted(UP.name):
            values.setdefault(UP, {})[label,] = bool(families)
        for family in families.values():
            declared.setdefault(family.name, family)
        wanted = {line: each for line, each in families.items() if is_wanted(each.name)}
        for family, series in decode_families(reply, wanted) if isinstance(reply, bytes) else ():
            labelled = {tuple(sorted(dict([*key, label]).items())): value for key, value in series.items()}
            values.setdefault(declared[family.name], {}).update(labelled)
    return MachineScrape(list(declared.values()), values, failures)
