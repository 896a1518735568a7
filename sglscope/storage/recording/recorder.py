"""Keeps a store's history in a folder, and brings it back after a restart."""

import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from math import inf
from pathlib import Path

import msgspec
import pandas  # noqa: F401 - or Arrow imports it in the first flush, which may be the last one before an exit
from msgspec.structs import replace

from sglscope.common import clock, limits, words
from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.model.catalog import Catalog
from sglscope.model.records import TABLES, Caller, Event, Finding, Row, TargetInfo
from sglscope.model.requests import Requests
from sglscope.storage import formats, tables
from sglscope.storage.family_tables import families_to_table
from sglscope.storage.formats import DamageError, Manifest
from sglscope.storage.memory import Store
from sglscope.storage.reader import Part
from sglscope.storage.recording.folder import MANIFEST_NAME, FolderReader, read_manifest
from sglscope.storage.recording.restoring import Restorer, missing_ends, oldest_kept
from sglscope.storage.recording.thinning import Thinner
from sglscope.storage.recording.writer import FolderWriter
from sglscope.storage.tables import SampleTable, sample_tables

log = logging.getLogger(__name__)

_ROUND_S = 0.2
_WIDEST_ZONES_S = 26 * 3600  # A log that is read in the wrong zone can be this far ahead.
_FAMILIES_EVERY_S = 60  # Each write repeats their labels, which outweigh a scrape's values.
_BACKLOG_ROWS = 120  # The most samples of a target in one file, so that a failing write wastes little.


class Recorder:
    """Writes a store to a folder. Data counts as written once it is on disk, so failures are retried."""

    def __init__(
        self, store: Store, folder: Path, max_bytes: int, max_age_s: float, detail_s: float = inf
    ) -> None:
        self._store, self._folder, self._detail_s = store, Path(folder).expanduser(), detail_s
        self._restorer: Restorer | None = None
        self._new_writer = partial(FolderWriter, self._folder, max_bytes, max_age_s, self._on_damage)
        self._writer: FolderWriter | None = None
        self._busy = threading.Lock()
        self._closed = self._is_paused = False
        self._written_at = self._states_from = store.now()
        self._declared: Catalog | None = None  # As the manifest has it.
        self._damaged: dict[Path, str] = {}
        self._written_until: dict[tuple[SampleTable, str], float] = {}
        self._written_events: set[Hashable] = set()
        self._written_rows: dict[str, dict[str, list[Row]]] = {}
        self._recorded_ends: dict[str, float] = {}  # When each target's last request of an earlier run ended.
        self._families_until: dict[str, float] = {}  # By target.
        self._families_due = -inf
        self._endings: list[Event] = []  # The ends of the last run's findings, until they are written.

    def restore(self) -> None:
        """Load the folder's recent history for the store's targets. Call it before collection starts.

        Raises InputError if the folder is of a newer format, or is a file.
        """
        if self._folder.is_file():
            raise InputError(f"Cannot record to {self._folder}: it is a file, not a folder.")
        with suppress(DamageError, OSError):  # `_attempt` shows these as problems.
            read_manifest(self._folder)
        with self._busy:
            self._attempt(lambda: self._open(restoring=True))

    def flush(self) -> None:
        """Write what is new. Trouble is shown through the store's problems, and never raised."""
        with self._busy:
            if not self._closed:
                self._attempt(self._write)

    def close(self) -> None:
        self._families_due = -inf
        self.flush()
        with self._busy:
            if not self._closed and self._is_paused:
                lost = words.duration(round(self._store.now() - self._written_at))
                log.error(
                    "Recording to %s ended while it was paused, so its last %s are lost.", self._folder, lost
                )
            self._closed = True
            self._close_writer()

    def _attempt(self, action: Callable[[], object]) -> None:
        cause = None
        try:
            action()
        except InputError as error:
            # Without the file's name, which differs at each attempt.
            cause = _cause(error.__cause__) if isinstance(error.__cause__, OSError) else str(error)
        except OSError as error:
            cause = _cause(error)
        self._is_paused, self._written_at = (
            cause is not None,
            self._written_at if cause else self._store.now(),
        )
        self._report(
            "recording",
            cause
            and f"Recording to {self._folder} is paused. {cause} "
            "It resumes by itself, with all that is still in memory.",
        )
        self._damaged = {path: text for path, text in self._damaged.items() if path.exists()}
        first, count = next(iter(self._damaged.values()), None), len(self._damaged)
        self._report("recorded files", f"{first} In all, {count} files are damaged." if count > 1 else first)

    def _report(self, subject: str, problem: str | None) -> None:
        if self._store.set_problem(subject, problem) and problem:
            log.warning("%s", problem)

    def _on_damage(self, part: Part, error: DamageError) -> None:
        self._damaged[part.path] = part.problem(error)

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _open(self, restoring: bool = False) -> FolderWriter:
        if self._writer and self._writer.holds_lock():
            return self._writer
        self._close_writer()
        with suppress(DamageError):
            read_manifest(self._folder)  # This refuses a folder of a newer format before it is touched.
        writer = self._new_writer()
        try:
            self._resume(FolderReader(self._folder, self._on_damage), restoring)
        except BaseException:
            writer.close()
            raise
        self._writer, self._declared = writer, None
        return writer

    def _resume(self, reader: FolderReader, restoring: bool) -> None:
        """Find out what the folder already holds, so that only newer data is written."""
        store = self._store
        self._written_until = {
            (layout, name): last
            for layout in sample_tables(store.catalog)
            for name, _, last in reader.spans(layout, oldest_kept(store, layout))
            if last <= store.now()  # Otherwise a run whose clock was ahead would block all later ones.
        }
        recorded = {info.name for info in reader.targets()}
        self._written_rows = {name: reader.rows(name, recorded, store.now() + 1) for name in TABLES}
        latest = store.now() + _WIDEST_ZONES_S
        if parts := [part for part in reader.parts(formats.REQUESTS_TABLE) if part.start <= latest]:
            lately = reader.requests(parts[-1].start, latest)
            self._recorded_ends = {
                name: lately.of_targets([name]).ends.max() for name in set(lately["target"])
            }
        events = reader.events()
        self._written_events = {event.identity for event in events}
        runs = (part.end for part in reader.parts(formats.TARGETS_TABLE) if part.start <= store.now())
        stopped = min(max(runs, default=inf), store.now())
        ours = {finding.identity for finding in store.table(Finding)}
        left_open = [row for rows in self._written_rows["findings"].values() for row in rows]
        ends = missing_ends(events, left_open, stopped)
        self._endings = [end for end in ends if end.finding and end.finding.identity not in ours]
        if restoring:
            self._restorer = Restorer(store, reader, events + self._endings, stopped)

    def _write(self) -> None:
        writer, began = self._open(), self._store.now()
        # While the two clocks disagree, either may be the wrong one, so ages go by the earlier.
        earliest_now = began + min(0, clock.system_ahead_s())
        try:
            if self._restorer:
                self._restorer.load_discovered_targets()
            self._write_manifest()
            self._write_targets(writer)
            for layout in sample_tables(self._store.catalog):
                self._write_samples(writer, layout)
            self._write_events(writer)
            self._write_families(writer)
            self._store.request_log.record(partial(self._write_requests, writer))
            for name in TABLES:
                self._write_rows(writer, name)
            self._states_from = began
            self._forget_departed()
            thinner = Thinner(FolderReader(self._folder, self._on_damage), self._store.catalog)
            writer.thin(earliest_now, self._detail_s, thinner)
        finally:
            writer.expire(earliest_now)

    def _forget_departed(self) -> None:
        """Stop tracking the targets that have left, once the store can hold none of their samples."""
        store, names = self._store, {info.name for info in self._store.subjects()}
        oldest = store.now() - max(store.raw_s, store.minutes_s)
        self._written_until = {
            key: time for key, time in self._written_until.items() if key[1] in names or time > oldest
        }
        self._families_until = {name: time for name, time in self._families_until.items() if name in names}

    def _write_manifest(self) -> None:
        path = self._folder / MANIFEST_NAME
        if self._declared is (catalog := self._store.catalog) and path.exists():
            return
        try:
            before = read_manifest(self._folder)
        except DamageError:
            before = None
            self._report("recording's manifest", f"{path} was damaged, and has been written anew.")
        manifest = Manifest.of("recording", self._store)
        if before:
            groups = catalog.including(*before.groups).added
            manifest = replace(manifest, simulated=manifest.simulated or before.simulated, groups=groups)
        write_atomically(path, msgspec.json.encode(manifest))
        self._declared = catalog

    def _write_targets(self, writer: FolderWriter) -> None:
        store, now = self._store, self._store.now()
        earlier = [(at, store.subjects(at)) for at in self._changes(TargetInfo) if at < now]
        states = [*(state for state in earlier if state[1]), (now, store.subjects())]
        writer.append_states(
            formats.TARGETS_TABLE, [(at, tables.records_to_table(TargetInfo, infos)) for at, infos in states]
        )
        writer.merge(formats.TARGETS_TABLE)

    def _write_samples(self, writer: FolderWriter, layout: SampleTable) -> None:
        store, behind = self._store, True
        while behind:
            runs, behind = [], False
            for info in store.subjects():
                start = tables.just_after(self._written_until.get((layout, info.name), -inf))
                if len(times := layout.times_and_keys(store, info.name, start).times):
                    behind |= len(times) > _BACKLOG_ROWS
                    end = tables.just_after(times[:_BACKLOG_ROWS][-1])
                    runs += [(info.name, run) for run in layout.runs(store, info.name, start, end)]
            if not runs:
                return
            first, last = min(run.times[0] for _, run in runs), max(run.times[-1] for _, run in runs)
            writer.append(layout.name, tables.samples_to_table(layout, runs), first, last)
            self._written_until |= {(layout, name): float(run.times[-1]) for name, run in runs}
            writer.merge(layout.name, (*layout.index[1:], "time"))

    def _write_events(self, writer: FolderWriter) -> None:
        # Events are recognised by content and not by time, since threads add them a little out of order.
        events = self._endings + self._store.events() + self._store.note_removals()
        known = {event.identity: event for event in events}
        if new := [event for key, event in known.items() if key not in self._written_events]:
            times = [event.time for event in new]
            writer.append(formats.EVENTS_TABLE, tables.records_to_table(Event, new), min(times), max(times))
            # The last run's events about a server that has yet to be discovered are not in the store.
            held = self._restorer.pending_events if self._restorer else ()
            self._written_events = (self._written_events & {each.identity for each in held}) | set(known)
            self._endings = []
            writer.merge(formats.EVENTS_TABLE)

    def _write_families(self, writer: FolderWriter) -> None:
        store = self._store
        if store.now() < self._families_due:
            return
        for info in store.subjects():
            start = tables.just_after(self._families_until.get(info.name, -inf))
            # A scrape is stored family by family, so the newest may be there only in part.
            if rows := list(store.families.each([info.name], start, store.families.whole_until(info.name))):
                first, last = (
                    min(each.times[0] for *_, each in rows),
                    max(each.times[-1] for *_, each in rows),
                )
                writer.append(formats.FAMILIES_TABLE, families_to_table(rows), first, last)
                self._families_until[info.name] = last
                writer.merge(formats.FAMILIES_TABLE, ("name", "target", "time"))
        self._families_due = store.now() + _FAMILIES_EVERY_S

    def _write_requests(self, writer: FolderWriter, requests: Requests) -> None:
        """Skip the requests that an earlier run recorded, since a followed log is read from its start."""
        recorded = [self._recorded_ends.get(name, -inf) + 1e-5 for name in requests["target"]]
        if new := requests.where(requests.ends > recorded):
            writer.append(formats.REQUESTS_TABLE, tables.requests_to_table(new), *new["time"][[0, -1]])
            writer.merge(formats.REQUESTS_TABLE)

    def _write_rows(self, writer: FolderWriter, name: str) -> None:
        """Write a table's new states. Recently departed targets keep their callers, who may call rarely."""
        store, row_type, last = self._store, TABLES[name], self._written_rows[name]
        names, states = [info.name for info in store.subjects()], []
        *earlier, latest = self._changes(row_type) or [store.now()]
        for at in (*earlier, None):
            watched = {target: store.table(row_type, target, at) for target in names}
            gone = [item for item in last.items() if item[0] not in watched and row_type is Caller]
            state = {
                target: rows for target, rows in (dict(gone[-limits.DEPARTED :]) | watched).items() if rows
            }
            if state != last:
                rows = [row for rows in state.values() for row in rows]
                states.append((at or latest, tables.records_to_table(row_type, rows)))
                last = state
        if states:
            writer.append_states(formats.named_table(name), states)
            self._written_rows[name] = last
            writer.merge(formats.named_table(name))

    def _changes(self, record_type: type[Row | TargetInfo]) -> list[float]:
        """When a table changed since the last write. One round over the targets counts as one change."""
        if len(self._store.subjects()) > limits.LARGE_FLEET:
            return []
        times = self._store.changes(record_type, self._states_from)
        return [time for time, later in pairwise([*times, inf]) if later - time > _ROUND_S]


def _cause(error: OSError) -> str:
    return f"The system reports: {error.strerror}."
