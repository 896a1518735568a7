"""Follows a running sglscope: it copies its History once, and then what is new. No server is polled."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, isnan
from pathlib import Path

import httpx
import numpy as np

from sglscope.common import clock
from sglscope.common.errors import InputError
from sglscope.common.proxies import proxy_for
from sglscope.common.workers import Workers
from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.families import VALUE
from sglscope.model.records import TABLES
from sglscope.model.requests import LONGEST_REQUEST_S, Requests
from sglscope.model.samples import Sample
from sglscope.model.targets import parse_target, tls_context
from sglscope.server.routes import HISTORY_ROUTE, LIVE_HEADER
from sglscope.storage.memory import Store
from sglscope.storage.requests import RequestLog
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.storage.tables import SampleTable

_UPDATE_EVERY_S = 1.0
_OVERLAP_S = 5  # A sample is stored a moment after its time.
_REPEATED_WITHIN_S = 120
_TIMEOUT = httpx.Timeout(300, connect=3)


def client_of(url: str, ca_file: Path | None, timeout: float | httpx.Timeout) -> httpx.Client:
    """A client for a running sglscope. A URL that was copied from the page loses its query."""
    server = parse_target(url.partition("?")[0])
    return httpx.Client(
        base_url=server.url,
        auth=server.basic_auth,
        verify=tls_context(ca_file),
        timeout=timeout,
        proxy=None if server.is_local else proxy_for(server.url),
        trust_env=False,
    )


@contextmanager
def attached(url: str, token: str | None, ca_file: Path | None) -> Iterator[Store]:
    with client_of(url, ca_file, _TIMEOUT) as client:
        if token:
            client.headers = httpx.Headers({b"Authorization": f"Bearer {token}".encode()})
        copy = _Copy(client)
        workers = Workers(copy.store.set_problem)
        if copy.store.origin.live:
            workers.repeat("attachment", _UPDATE_EVERY_S, copy.update)
        try:
            yield copy.store
        finally:
            workers.stop()
            copy.store.stop()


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
                (self._until - store.raw_start(info.name, LOADS) for info in store.targets()), default=0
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
        try:
            reply = self._client.get(HISTORY_ROUTE, params=query)
        except httpx.HTTPError as error:
            raise InputError(
                f"The sglscope at {self._url} does not answer: {type(error).__name__}."
            ) from None
        if reply.status_code == 401:
            raise InputError(f"{self._url} needs its token. Set SGLSCOPE_TOKEN, or pass `token`.")
        if reply.status_code == 400:
            raise InputError(f"{self._url} gave no history: {reply.text[:300]}")
        if reply.headers.get("Content-Type") != "application/zip":
            raise InputError(
                f"{self._url} is not a running sglscope of this release. To poll a server, use `watch`."
            )
        self._is_live = reply.headers.get(LIVE_HEADER) == "1"
        return unpack(reply.content, self._url)

    def _add(self, update: Store) -> None:
        store, names = self.store, [info.name for info in update.targets()]
        for info in store.targets():
            if info.name not in names:
                store.drop_target(info.name)
        for info in update.targets():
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
        for event in update.events():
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
