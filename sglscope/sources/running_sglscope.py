"""Reads the data of a running `sglscope serve` or `sglscope collect`. No server is polled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC
from math import inf, isnan
from urllib.parse import parse_qsl

import httpx
import numpy as np

from sglscope.common import clock
from sglscope.common.errors import InputError
from sglscope.common.workers import Workers
from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.families import VALUE
from sglscope.model.records import TABLES
from sglscope.model.requests import LONGEST_REQUEST_S, Requests
from sglscope.model.samples import Sample
from sglscope.server.routes import HISTORY_ROUTE, LIVE_HEADER
from sglscope.sources.probe import client_of
from sglscope.sources.source import Opened, Options, Source
from sglscope.storage.memory import Store
from sglscope.storage.requests import RequestLog
from sglscope.storage.snapshot.embedding import extract_from
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.storage.tables import SampleTable

_UPDATE_EVERY_S = 1.0
_OVERLAP_S = 5  # A sample is stored a moment after its time.
_REPEATED_WITHIN_S = 120
_TIMEOUT = httpx.Timeout(300, connect=3)


@dataclass(frozen=True)
class RunningSglscope(Source):
    """The address of its page. One that was copied from the browser keeps its window and its filter."""

    url: str
    noun = "a running sglscope"

    @contextmanager
    def follow(self, options: Options) -> Iterator[Opened]:
        """Copies all that it has in memory, and then what is new."""
        with client_of(self.url, options.ca_file, _TIMEOUT, options.token) as client:
            copy = _Copy(client)
            workers = Workers(copy.store.set_problem)
            if copy.store.origin.live:
                workers.repeat("attachment", _UPDATE_EVERY_S, copy.update)
            try:
                yield Opened(copy.store, options.asked.within(copy.store))
            finally:
                workers.stop()
                copy.store.stop()

    @contextmanager
    def read(self, options: Options) -> Iterator[Opened]:
        """A snapshot reaches back into its recording. `collect` makes none, so its memory is copied."""
        if html := self.snapshot(options):
            yield Opened.whole(unpack(extract_from(html, self.url), self.url))
            return
        with self.follow(options) as opened:
            pass
        yield opened

    def snapshot(self, options: Options, **choices: object) -> str | None:
        """Has it make a snapshot, or returns None if it has no page. `choices` are last, note and redact."""
        choices |= {"from": options.asked.start, "to": options.asked.end}
        choices |= {"tz": options.asked.zone} if options.asked.zone is not UTC else {}
        query = dict(parse_qsl(self.url.partition("?")[2]))
        query |= {name: str(value) for name, value in choices.items() if value}
        with client_of(self.url, options.ca_file, _TIMEOUT, options.token) as client:
            reply = _get(client, "/api/snapshot", query)
        return None if reply.status_code == 404 else reply.text


def _get(client: httpx.Client, route: str, query: Mapping[str, str | list[str]]) -> httpx.Response:
    """The reply, if it is a success or a 404."""
    place = str(client.base_url).rstrip("/")
    try:
        reply = client.get(route, params=query)
    except httpx.HTTPError as error:
        raise InputError(f"The sglscope at {place} does not answer: {type(error).__name__}.") from None
    if reply.status_code == 401:
        raise InputError(f"{place} needs its token. Set SGLSCOPE_TOKEN, or give --token-file or `token`.")
    if reply.status_code not in (200, 404):
        raise InputError(f"{place} answered HTTP {reply.status_code}: {reply.text[:300]}")
    return reply


class _Copy:
    """A copy of another sglscope's store, which `update` keeps current."""

    def __init__(self, client: httpx.Client) -> None:
        self._client, self._url = client, str(client.base_url).rstrip("/")
        self.store = store = self._fetch({})
        self._until = store.now()
        self._clock_ahead_s = self._until - clock.now()
        # From here on the store adds requests itself, and holds apart those that may still end.
        first, store.request_log = store.requests(), RequestLog()
        self._known: dict[tuple[str, str, float], float] = {}  # When each recent request ended.
        is_recent = first["time"] >= self._until - LONGEST_REQUEST_S
        store.add_requests(first.where(~is_recent | (first["id"] == "")))
        self._add_requests(first.where(is_recent).single())
        if self._is_live:
            raw_s = max(
                (self._until - store.raw_start(info.name, LOADS) for info in store.subjects()), default=0
            )
            store.keep_for(max(Settings.retention_s, raw_s), max(Settings.minute_retention_s, raw_s))
            store.update_origin(live=True, title=None)
            for problem in store.origin.problems:  # From now on, each update brings them.
                store.set_problem(problem, None)
            store.clock = lambda: clock.now() + self._clock_ahead_s

    def update(self) -> None:
        store = self.store
        try:
            update = self._fetch({"since": f"{self._until - _OVERLAP_S:.3f}", "keep": store.families.asked})
        except InputError as error:
            store.set_problem("attachment", str(error))
            return
        store.set_problem("attachment", None)
        self._until, self._clock_ahead_s = update.now(), update.now() - clock.now()
        store.set_problem("the other sglscope", " ".join(update.origin.problems) or None)
        self._add(update)

    def _fetch(self, query: dict[str, str | list[str]]) -> Store:
        reply = _get(self._client, HISTORY_ROUTE, query)
        if reply.headers.get("Content-Type") != "application/zip":
            raise InputError(
                f"{self._url} is not a running sglscope of this release. To poll a server, use `watch`."
            )
        self._is_live = reply.headers.get(LIVE_HEADER) == "1"
        return unpack(reply.content, self._url)

    def _add(self, update: Store) -> None:
        store, names = self.store, [info.name for info in update.subjects()]
        for info in store.subjects():
            if info.name not in names:
                store.drop_target(info.name)
        for info in update.subjects():
            store.put_target(info)
            for row_type in TABLES.values():
                store.put_rows(row_type, info.name, update.table(row_type, info.name))
            for group in update.catalog.groups.values():
                for run in SampleTable(group).runs(update, info.name, -inf, inf):
                    last = store.timeline(info.name, group).latest
                    for row in np.flatnonzero(run.times > (last.time if last else -inf)):
                        store.append(
                            info.name, Sample(group, float(run.times[row]), run.keys, run.values[:, row])
                        )
        for event in update.events() + update.note_removals():
            if event not in store.events(event.time - 1e-3, event.time + 1e-3):
                store.add_event(event)
        store.families.declare(update.families.declared().values())
        for target, family, series in update.families.each(names, -inf, inf):
            for at, row in zip(series.times.tolist(), series[VALUE].tolist(), strict=True):
                values = {key: value for key, value in zip(series.keys, row, strict=True) if not isnan(value)}
                store.families.append(target, family.name, at, values, at - store.raw_s)
        self._add_requests(update.requests())

    def _add_requests(self, requests: Requests) -> None:
        """Add the requests that have ended. Each update replaces those that are still open."""
        has_ended = ~np.isnan(requests["e2e_s"])
        self.store.request_log.put_open("", requests.where(~has_ended))
        keys = list(zip(requests["target"], requests["id"], requests["time"].round(3), strict=True))
        is_new = np.array([key not in self._known for key in keys], bool)
        self.store.add_requests(requests.where(has_ended & is_new))
        ends = zip(keys, requests.ends, has_ended, strict=True)
        known = self._known | {key: end for key, end, ended in ends if ended}
        self._known = {key: end for key, end in known.items() if end > self._until - _REPEATED_WITHIN_S}
