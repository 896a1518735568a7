"""Reads the Rust front end, where each rank has an HTTP listener of its own, as one server."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from msgspec.structs import replace

from sglscope.collectors.failures import PollError, unreadable
from sglscope.collectors.http import Connection
from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.messages import Message, message
from sglscope.model.targets import Target
from sglscope.sglang.loads import LOADS_ROUTE, Loads, decode_loads, merge_loads
from sglscope.sglang.server_info import Node


@dataclass(frozen=True)
class Layout:
    """Which of a node's listeners one target reads."""

    urls: Mapping[int, str]  # This is keyed by rank.
    metrics_url: str | None  # It is None where the first listener is out of reach or another target reads it.
    remark: Message | None = None
    metrics_reader: str | None = None  # This is the URL of that other target.


def plan_layout(target: Target, node: Node, is_listed: Callable[[str], bool]) -> Layout:
    """Only the target's own host is used, whatever addresses the server advertises."""
    url, asked = urlsplit(target.url), node.asked
    alone = {asked.rank: target.url}
    if url.path or (url.port or (443 if url.scheme == "https" else 80)) != asked.port:
        remark = message("one-listener", rank=asked.rank, ranks=node.server_ranks)
        return Layout(alone, None if asked.offset else target.url, remark if node.server_ranks > 1 else None)

    urls = {
        each.rank: f"{url.scheme}://{target.host}:{asked.port - asked.offset + each.offset}"
        for each in node.listeners
    } | alone
    first = urls[node.listeners[0].rank]
    listed = [each for each in urls.values() if each == target.url or is_listed(each)]
    if len(listed) > 1:
        # Every target and every shard comes to the same choice, so nothing is read twice.
        remark = message("listeners-apart", rank=asked.rank)
        return (
            Layout(alone, first, remark)
            if listed[0] == target.url
            else Layout(alone, None, remark, listed[0])
        )
    elsewhere = node.server_ranks - len(urls)
    return Layout(urls, first, message("other-nodes", ranks=elsewhere) if elsewhere > 0 else None)


class ListenerReader:
    """Polls the listeners of a Layout side by side, and merges their replies."""

    def __init__(self, connect: Callable[[str], Connection], timeout_s: float) -> None:
        self._connect, self._timeout_s = connect, timeout_s
        self._polls: dict[str, asyncio.Task[Loads | PollError]] = {}
        self._errors: dict[str, PollError] = {}

    async def read(self, layout: Layout, target_url: str) -> Loads:
        """Raises a PollError only if no listener answers."""
        urls = layout.urls.values()
        for url in urls:
            if url not in self._polls:
                self._polls[url] = asyncio.create_task(self._poll(url))
        # A listener that failed last time is not waited for, or a hung one would slow every poll.
        awaited = [url for url in urls if url not in self._errors] or urls
        await asyncio.wait([self._polls[url] for url in awaited])

        replies, served = {}, tuple(layout.urls)
        for rank, url in layout.urls.items():
            if self._polls[url].done():
                outcome = self._polls.pop(url).result()
                if isinstance(outcome, PollError):
                    self._errors[url] = outcome
                elif len(outcome.ranks) <= 1:
                    self._errors.pop(url, None)
                    replies[rank] = outcome
                elif url == target_url:  # The server has come back with the Python front end.
                    return replace(outcome, served=served)
                else:
                    self._errors[url] = unreadable(LOADS_ROUTE, DecodeError("the ranks of another server"))
        if not replies:
            raise self._errors[target_url]
        failures = (
            message("listener-failed", rank=rank, url=url).followed_by(self._errors[url].detail)
            for rank, url in layout.urls.items()
            if url in self._errors
        )
        return replace(merge_loads(replies), served=served, remark=next(failures, layout.remark))

    async def aclose(self) -> None:
        polls, self._polls = self._polls.values(), {}
        for poll in polls:
            poll.cancel()
        await asyncio.gather(*polls, return_exceptions=True)

    async def _poll(self, url: str) -> Loads | PollError:
        try:
            connection = self._connect(url)
            return decode_loads(
                await connection.get(LOADS_ROUTE, timeout_s=self._timeout_s, max_bytes=limits.LOADS_BYTES)
            )
        except DecodeError as error:
            return unreadable(LOADS_ROUTE, error)
        except PollError as error:
            return error
