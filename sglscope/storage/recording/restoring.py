"""Brings a recording's recent history back into a store after a restart."""

from collections.abc import Collection, Iterable

import numpy as np
from msgspec.structs import replace

from sglscope.model.catalog import LOADS
from sglscope.model.messages import message
from sglscope.model.records import TABLES, WHOLE_FLEET, Event, Finding, Row, TargetInfo
from sglscope.model.samples import Sample
from sglscope.storage import formats, tables
from sglscope.storage.memory import Store
from sglscope.storage.reader import TableReader
from sglscope.storage.tables import SampleTable, sample_tables

_RESTORED_MOMENTS = 16
_DISCOVERED_WITHIN_S = 600


class Restorer:
    """Loads the last run's history into the store.

    A server that has to be discovered is not among the store's targets at first. Its samples have to be
    there before its first poll, so they are loaded for all servers, and dropped for those that do not appear.
    """

    def __init__(self, store: Store, reader: TableReader, events: list[Event], stopped: float) -> None:
        self._store, self._reader, self._stopped, self._began = store, reader, stopped, store.now()
        known = (*store.subjects(), *reader.targets(self._began + 1))
        self._awaited = {info.name for info in known if info.state != "departed"}
        self.pending_events = [
            each for each in events if self._began - store.minutes_s <= each.time <= self._began
        ]
        self._load_samples()
        for event in self.pending_events:
            if event.target == WHOLE_FLEET:
                store.add_event(event)
        self.load_discovered_targets()

    def load_discovered_targets(self) -> None:
        """Load the events and past states of the servers that have been discovered since the last call."""
        store = self._store
        if names := self._awaited & {info.name for info in store.subjects()}:
            self._awaited -= names
            self._load_states(names)
            for event in self.pending_events:
                if event.target in names:
                    store.add_event(event)
        if not self._awaited or store.now() - self._began > _DISCOVERED_WITHIN_S:
            for name in self._awaited:
                store.drop_target(name)
            self._awaited, self.pending_events = set(), []

    def _load_samples(self) -> None:
        """Each series ends in a gap, so that no chart draws a line across the time between the runs."""
        store, now = self._store, self._began
        for layout in sample_tables(store.catalog):
            names = {name for name in self._awaited if not layout.times_and_keys(store, name)}
            start, restored = oldest_kept(store, layout), set()
            for name, run in self._reader.runs(layout, start, now):
                if name in names and len(run := tables.between(run, start, now)):
                    layout.load(store, name, run)
                    restored.add(name)
            for name in restored:
                if not layout.per_minute and (last := store.timeline(name, layout.group).latest):
                    self._mark_gap(name, last)

    def _load_states(self, names: Collection[str]) -> None:
        """Bring back the targets and tables at some moments of the past that the samples cover."""
        store, start = self._store, self._store.start()
        for at in np.linspace(start, self._stopped, _RESTORED_MOMENTS) if start < self._stopped else ():
            for info in self._reader.state(formats.TARGETS_TABLE, TargetInfo, at):
                if info.name in names:
                    store.put_past(TargetInfo, info.name, [info], at)
            for table, row_type in TABLES.items():
                rows = self._reader.rows(table, names, at)
                for name in names:
                    store.put_past(row_type, name, rows.get(name, []), at)

    def _mark_gap(self, target: str, last: Sample) -> None:
        store, now = self._store, self._began
        time = last.time + min(last.group.period_s or store.origin.interval_s, (now - last.time) / 2)
        store.append(target, Sample.unknown(last.group, time, last.keys))
        if last.group is LOADS:
            self.pending_events.append(Event(time, target, "gap", message("not-running")))
            self.pending_events.append(Event(now, target, "recovery", message("running-again")))


def oldest_kept(store: Store, layout: SampleTable) -> float:
    return store.now() - (store.minutes_s if layout.per_minute else store.raw_s)


def missing_ends(events: Iterable[Event], table: Iterable[Row], stopped: float) -> list[Event]:
    """An end for each finding that has none. If its cause has lasted, the rules will find it again."""
    recorded = [event.finding for event in events if event.finding]
    ended = {finding.identity for finding in recorded if finding.until is not None}
    latest = {found.identity: found for found in [*recorded, *table] if isinstance(found, Finding)}
    closed = [
        replace(found, until=max(stopped, found.since), ending="unseen")
        for key, found in latest.items()
        if key not in ended
    ]
    return [Event.about(found, found.until or stopped) for found in closed]
