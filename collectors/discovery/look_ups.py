"""Looks up the servers behind a router, a DNS name or a Prometheus `file_sd` file."""

import asyncio
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import yaml

from sglscope.collectors.discovery.routers import get_worker_list
from sglscope.collectors.failures import PollError, StatusError, unreadable
from sglscope.collectors.http import Connection
from sglscope.common import limits
from sglscope.common.errors import DecodeError, InputError, SglscopeError
from sglscope.common.files import read_small_text
from sglscope.model.deployments import DNS_LABEL, ROUTER_LABEL
from sglscope.model.messages import Message, message
from sglscope.model.targets import DNS_PREFIX, Target, is_log_template, parse_target
from sglscope.sglang.loads import LOADS_ROUTE
from sglscope.sglang.router import WORKER_LISTS, Worker, decode_workers

_LIKELY_MISTAKES = {
    r"(?m)^[ \t]*```": " Remove the code fence (```).",
    r"(?m)^[ \t]*//": " Begin comments with #, not with //.",
    "\N{NO-BREAK SPACE}": " Replace its no-break spaces with ordinary ones.",
    "\t": " YAML takes spaces, not tabs.",
}
_SHAPE = 'Write a list, as in [{"targets": ["gpu-a:30000"], "labels": {"zone": "a"}}].'


@dataclass(frozen=True)
class Discovered:
    """The servers that a look-up found, and a notice of any that it skipped."""

    targets: list[Target]
    skipped: Message | None = None
    workers: Sequence[Worker] = ()  # All that a router lists, as it lists them.


@dataclass(frozen=True)
class FileLookUp:
    """Finds the servers that a `file_sd` file lists."""

    path: Path
    template: Target | None

    def read(self) -> list[Target]:
        listed = read_file_sd(self.path)
        parent = replace(self.template or Target("", ""), found_by=self.path.stem)
        return [_inherit(parent, target) for target in listed]

    async def find(self, timeout_s: float) -> Discovered:
        return Discovered(await asyncio.to_thread(self.read))


@dataclass(frozen=True)
class DnsLookUp:
    """Finds a server at each address of a DNS name."""

    service: Target

    async def find(self, timeout_s: float) -> Discovered:
        url = urlsplit(self.service.url.removeprefix(DNS_PREFIX))
        try:
            async with asyncio.timeout(timeout_s):
                records = await asyncio.get_running_loop().getaddrinfo(
                    url.hostname, None, type=socket.SOCK_STREAM
                )
        except OSError as error:
            reason = error.strerror or f"no answer in {timeout_s:g} s"
            raise SglscopeError(f"DNS gave no address for {url.hostname} ({reason}).") from None
        addresses = {str(record[4][0]) for record in records}
        # A dual-stack pod has an address of each kind, and must not count twice.
        hosts = [host for host in addresses if ":" not in host] or [f"[{host}]" for host in addresses]
        port = "" if url.port is None else f":{url.port}"
        members = (parse_target(f"{url.scheme}://{host}{port}{url.path}") for host in sorted(hosts))
        return Discovered(
            [_inherit(self.service, replace(m, labels={DNS_LABEL: self.service.name})) for m in members]
        )


@dataclass(frozen=True)
class RouterLookUp:
    """Finds the workers that a router lists."""

    router: Target

    async def find(self, timeout_s: float) -> Discovered:
        workers = await _read_workers(self.router, timeout_s, known_router=True)
        if workers is None:
            raise SglscopeError("It no longer lists workers.")
        return self.servers_among(workers)

    def servers_among(self, workers: Sequence[Worker]) -> Discovered:
        targets = []
        runtimes = [worker.other_runtime for worker in workers if worker.other_runtime]
        for worker in workers:
            if not worker.other_runtime:
                with suppress(InputError):
                    targets.append(self.target_of(worker))
        skipped = None
        if unusable := len(workers) - len(runtimes) - len(targets):
            skipped = message("workers-without-address", url=self.router.url, count=unusable)
        if runtimes:
            names = ", ".join(sorted(set(runtimes)))[: limits.TEXT_CHARS]
            others = message("workers-not-sglang", url=self.router.url, count=len(runtimes), runtimes=names)
            skipped = others.followed_by(skipped)
        return Discovered(targets, skipped, workers)

    def target_of(self, worker: Worker) -> Target:
        listed = parse_target(worker.url)
        if listed.is_local and not self.router.is_local:  # The address means the router's machine.
            listed = parse_target(listed.url.replace(listed.host, self.router.host, 1))
        labels = {ROUTER_LABEL: self.router.name} | ({"role": worker.role} if worker.role else {})
        # The router's password is for a proxy in front of it. Sent to a worker, it would replace the API key.
        return _inherit(
            replace(self.router, basic_auth=None, router_key=None), replace(listed, labels=labels)
        )


LookUp = FileLookUp | DnsLookUp | RouterLookUp


async def is_router(target: Target, timeout_s: float) -> bool:
    """Whether the target is a router. Raises a PollError if it does not answer."""
    connection = Connection(target)
    try:
        await connection.get(LOADS_ROUTE, timeout_s=timeout_s, max_bytes=limits.LOADS_BYTES)
    except PollError as error:
        if isinstance(error, StatusError) and error.status == 404:
            return await _read_workers(target, timeout_s, known_router=False) is not None
        if error.state != "bad-reply":
            raise
    finally:
        await connection.close()
    return False


async def _read_workers(router: Target, timeout_s: float, *, known_router: bool) -> list[Worker] | None:
    for route in WORKER_LISTS:
        try:
            return decode_workers(
                route, await get_worker_list(router, route, timeout_s, known_router=known_router)
            )
        except DecodeError as error:
            raise unreadable(route, error) from None
        except StatusError as error:
            if error.status not in (404, 405):
                raise
    return None


def _inherit(parent: Target, found: Target) -> Target:
    """`found`, with those options of its parent that can hold for many servers."""
    return replace(
        parent,
        name=found.name,
        url=found.url,
        basic_auth=found.basic_auth or parent.basic_auth,
        labels={**parent.labels, **found.labels},
        logs=tuple(filter(is_log_template, parent.logs)),
        kv_endpoints={},
        metrics_url=None,
    )


def not_inherited(parent: Target, is_router: bool = False) -> str | None:
    """An error message if the parent has options that its servers cannot share.

    A router has a log and metrics of its own.
    """
    if not is_router and not all(map(is_log_template, parent.logs)):
        return (
            f"One log cannot stand for all the servers of {parent.name}. Put {{host}} and {{port}} in its "
            "path, or list the server that writes it as a target too and give the log for that."
        )
    if parent.kv_endpoints or (parent.metrics_url and not is_router):
        return (
            f"A KV endpoint or metrics URL cannot stand for all the servers of {parent.name}. "
            "List the server that it belongs to as a target too, and give it for that."
        )
    return None


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    targets: list[str]
    labels: dict[str, str | int | float | bool | None] = {}


def read_file_sd(path: Path) -> tuple[Target, ...]:
    text = read_small_text(path, "file_sd file")
    try:
        return _targets(text)
    except InputError as error:
        hints = "".join(hint for pattern, hint in _LIKELY_MISTAKES.items() if re.search(pattern, text))
        raise InputError(f"{path}: {error}{hints}") from None


@lru_cache(maxsize=16)  # A file is read every few seconds, and seldom changes.
def _targets(text: str) -> tuple[Target, ...]:
    targets: list[Target] = []
    for group in _groups(text):
        if len(targets) + len(group.targets) > limits.DISCOVERED:
            raise InputError(f"it has more than {limits.DISCOVERED:,} targets, which is the limit.")
        labels = {name: _label(value) for name, value in group.labels.items() if value not in (None, "")}
        scheme = labels.get("__scheme__")
        shown = {name: value for name, value in labels.items() if not name.startswith("__")}
        for address in filter(None, map(str.strip, group.targets)):
            target = parse_target(f"{scheme}://{address}" if scheme and "://" not in address else address)
            targets.append(replace(target, labels=shown))
    return tuple(targets)


def _groups(text: str) -> Iterator[_Group]:
    documents = [document for document in _documents(text) if document != ""]
    if not documents:  # The file is probably being rewritten, so this must not mean "no targets".
        raise InputError("it is empty. For no targets, write [].")
    for document in documents:
        for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
            if isinstance(entry, dict):  # A key with nothing under it counts as absent.
                entry = {"targets": [], **{key: value for key, value in entry.items() if value}}
            try:
                yield msgspec.convert(entry, _Group)
            except msgspec.ValidationError as error:
                raise InputError(f"entry {number}: {str(error)[: limits.TEXT_CHARS]}. {_SHAPE}") from None


def _documents(text: str) -> list[object]:
    try:
        try:
            return [msgspec.json.decode(text)]
        except msgspec.DecodeError:
            # Every value stays text, so that the label 1.10 is not read as 1.1, nor "no" as false.
            return list(yaml.load_all(text, yaml.BaseLoader))
    except RecursionError:
        raise InputError("it is nested too deeply.") from None
    except yaml.YAMLError as error:
        # YAML's own message quotes the line, which could hold a password.
        mark = getattr(error, "problem_mark", None)
        place = f" (line {mark.line + 1})" if mark else ""
        raise InputError(f"it is neither JSON nor YAML{place}.") from None


def _label(value: object) -> str:
    return (value if isinstance(value, str) else msgspec.json.encode(value).decode())[: limits.TEXT_CHARS]
