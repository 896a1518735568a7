"""Fetches a family from a Prometheus that scrapes SGLang, when it is asked for."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sglscope.model.families import Family
from sglscope.model.samples import Series
from sglscope.sglang.families import family_values, line_name
from sglscope.storage.families import FamilyStore
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.api import Api, PrometheusError
from sglscope.storage.prometheus.scraped import ScrapedServers

_NAMES_FOR_S = 60
_SUBJECT = "Prometheus's series"


class ScrapedFamilies(FamilyStore):
    """Each family is fetched for all of the store's time at first, and later only what is new."""

    def __init__(
        self, api: Api, servers: ScrapedServers, store: Store, first: float, step_s: float, is_thinned: bool
    ) -> None:
        super().__init__()
        self._api, self._servers, self._store = api, servers, store
        self._first, self._step_s, self._is_thinned = first, step_s, is_thinned
        self._fetched: dict[str, float] = {}
        self._names_due, self._fetching = 0.0, threading.RLock()
        self.last = first  # The end of what may be fetched.

    def declared(self) -> dict[str, Family]:
        with self._fetching, self._showing_errors():
            if time.monotonic() >= self._names_due:
                self._names_due = time.monotonic() + _NAMES_FOR_S
                self.declare(
                    _families(self._servers.series_names(self._first, self.last), self._api.help_texts())
                )
        return super().declared()

    def read(self, name: str, targets: Collection[str], start: float, end: float) -> dict[str, Series]:
        with self._fetching, self._showing_errors():
            family, since = self.declared().get(name), self._fetched.get(name)
            if family and (since is None or min(end, self.last) > since):
                self._fetch(family, self._first if since is None else since - self._step_s)
        return super().read(name, targets, start, end)

    def _fetch(self, family: Family, start: float) -> None:
        end, lines = self.last, defaultdict[tuple[float, str], list[tuple[bytes, float]]](list)
        step_s = self._step_s if self._is_thinned else None
        for target, labels, points in self._servers.samples(line_name(family), start, end, step_s):
            for at, value in points:
                lines[at, target].append((labels, value))
        for (at, target), scrape in sorted(lines.items()):
            self.append(target, family.name, at, family_values(scrape), at - self._store.raw_s)
        self._fetched[family.name] = end
        self._store.set_problem(_SUBJECT, None)

    @contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except PrometheusError as error:
            self._store.set_problem(_SUBJECT, str(error))


def _families(names: set[str], helps: dict[str, str]) -> list[Family]:
    """Not every kind of Prometheus keeps the types, but the names tell them."""
    histograms = {name.removesuffix("_bucket") for name in names if name.endswith("_bucket")}
    parts = {f"{name}_{part}" for name in histograms for part in ("bucket", "sum", "count")}
    kinds: dict[str, Any] = {
        name: "counter" if name.endswith("_total") else "gauge" for name in names - parts
    }
    kinds |= dict.fromkeys(histograms, "histogram")
    return [
        Family(name, kind, helps.get(name, ""))
        for name, kind in sorted(kinds.items())
        if re.fullmatch(r"[\w:]+", name)
    ]
