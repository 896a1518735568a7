"""Brings an earlier run's history into a live store, and closes what that run left open."""

from collections.abc import Iterable

from msgspec.structs import replace

from sglscope.collectors.files.excerpts import identity
from sglscope.collectors.files.folder_reader import FolderReader
from sglscope.collectors.files.layouts import LAYOUTS, Layout, between
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.series.records import Event, Finding, Row
from sglscope.collectors.series.samples import Sample
from sglscope.collectors.series.store import Store


def oldest_kept(store: Store, layout: Layout) -> float:
    return store.now() - (store.minutes_s if layout.per_minute else store.raw_s)


def restore_samples(store: Store, reader: FolderReader) -> None:
    """Each series ends in a gap, so that no chart draws a line across the time between the runs."""
    now = store.now()
    for layout in LAYOUTS:
        names = {info.name for info in store.targets() if not layout.outline(store, info.name)}
        start, restored = oldest_kept(store, layout), set()
        for name, run in reader.runs(layout, start, now):
            if name in names and len(run := between(run, start, now)):
                layout.load(store, name, run)
                restored.add(name)
        for name in restored:
            if not layout.per_minute and (last := store.timeline(name, layout.group).latest):
                _mark_gap(store, name, last)


def _mark_gap(store: Store, target: str, last: Sample) -> None:
    now = store.now()
    time = last.time + min(last.group.period_s or store.origin.interval_s, (now - last.time) / 2)
    store.append(target, Sample.unknown(last.group, time, last.keys))
    if last.group is LOADS:
        store.add_event(Event(time, target, "gap", "sglscope was not running."))
        store.add_event(Event(now, target, "recovery", "sglscope runs again"))


def endings(events: Iterable[Event], table: Iterable[Row], stopped: float) -> list[Event]:
    """An end for each finding that has none. If its cause has lasted, the rules will find it again."""
    recorded = [event.finding for event in events if event.finding]
    ended = {identity(finding) for finding in recorded if finding.until is not None}
    latest = {identity(found): found for found in [*recorded, *table] if isinstance(found, Finding)}
    closed = [
        replace(found, until=max(stopped, found.since)) for key, found in latest.items() if key not in ended
    ]
    return [
        Event(
            found.until or stopped,
            found.target,
            "finding-end",
            f"Ended: {found.message}",
            found.dp_ranks,
            found,
        )
        for found in closed
    ]
