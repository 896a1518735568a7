"""Writes every family of a target's scrapes to the store, within the limits."""

from collections import deque
from collections.abc import Iterable

from sglscope.collectors.exporters import MachineScrape
from sglscope.common import limits
from sglscope.model.families import BOUND, Family, Labels
from sglscope.model.hardware import SENSORS
from sglscope.sglang.families import Values, declared_families, decode_families
from sglscope.storage.memory import Store

_MOST_WAITING = 32
_DECLARE_EVERY_S = 120  # While no family is wanted.


class FamilyWriter:
    """Decodes one target's scrapes away from the polling thread, which they would hold up."""

    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self._waiting: deque[tuple[float, bytes | MachineScrape]] = deque(maxlen=_MOST_WAITING)
        self._kept: dict[str, set[Labels]] = {}  # Only of the families that were cut.
        self._declared_at = 0.0
        self._of_server: set[str] = set()  # The names of the families in its own last scrape.

    def add(self, now: float, body: bytes) -> None:
        families = self._store.families
        if families.keeps_all or families.asked or now >= self._declared_at + _DECLARE_EVERY_S:
            self._waiting.append((round(now, 6), body))
            self._declared_at = now

    def add_exported(self, now: float, scrape: MachineScrape) -> None:
        self._waiting.append((round(now, 6), scrape))

    def write(self) -> None:
        families = self._store.families
        while self._waiting:
            time, scrape = self._waiting.popleft()
            decoded = self._decode(scrape) if isinstance(scrape, bytes) else self._admit(scrape)
            room = limits.SERIES_PER_TARGET
            # The smallest come first, so that a family with a series for every user displaces no other.
            for family, values in sorted(decoded, key=lambda pair: len(pair[1])):
                if len(values) > (most := min(room, limits.SERIES_PER_FAMILY)):
                    values = self._cut(family.name, values, most)
                room -= len(values)
                families.append(self._target, family.name, time, values, time - self._store.raw_s)
            families.finish_scrape(self._target, time)

    def _decode(self, body: bytes) -> Iterable[tuple[Family, Values]]:
        families, declared = self._store.families, declared_families(body)
        if len(families.declared()) - len(families.exported) < limits.FAMILIES:
            families.declare(declared.values())
        self._of_server = {each.name for each in declared.values()}
        known = families.declared()
        wanted = {
            line: each
            for line, each in declared.items()
            if each.name in known and families.is_wanted(each.name)
        }
        return decode_families(body, wanted)

    def _admit(self, scrape: MachineScrape) -> Iterable[tuple[Family, Values]]:
        """Exporters have limits of their own, and never displace a family of the server."""
        families = self._store.families
        new = [each for each in scrape.declared if each.name not in families.declared()]
        new.sort(key=lambda each: each.name not in SENSORS)
        if new := new[: limits.FAMILIES - len(families.exported)]:
            families.exported.update(each.name for each in new)
            families.declare(new)
        return [
            (family, values)
            for family, values in scrape.values.items()
            if family.name in families.declared() and family.name not in self._of_server
        ]

    def _cut(self, name: str, values: Values, most: int) -> Values:
        """Choose the series to keep. Earlier ones stay, to keep their rates, and histograms stay whole."""
        groups: dict[Labels, list[Labels]] = {}
        for key in values:
            groups.setdefault(tuple(pair for pair in key if pair[0] != BOUND), []).append(key)
        before, kept = self._kept.get(name, set()), Values()
        for keys in sorted(groups.values(), key=lambda keys: (keys[0] not in before, -values[keys[-1]])):
            if len(kept) + len(keys) <= most:
                kept |= {key: values[key] for key in keys}
        self._kept[name] = set(kept)
        self._store.families.note_cut(name, len(kept))
        return kept
