"""Writes a snapshot around each critical finding, so that the evidence is there when someone wakes."""

import re
from dataclasses import dataclass
from math import inf
from pathlib import Path

from sglscope.collectors.errors import InputError
from sglscope.collectors.files.atomic import write_atomically
from sglscope.collectors.series.records import Finding
from sglscope.collectors.series.store import Store
from sglscope.dashboard.snapshot import file_name, snapshot_html

CHECK_EVERY_S = 2.0
BEFORE_S, AFTER_S = 600, 120
AT_MOST_EVERY_S = 600
MOST_FILES, MOST_BYTES = 50, 1 << 30

_OURS = re.compile(r"auto-sglscope-\d{8}-\d{6}\.html")


@dataclass(frozen=True)
class _Incident:
    finding: Finding
    start: float
    path: Path


class IncidentSnapshots:
    """Each is written at once, in case we do not last, and again when the minutes after it have passed."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder.expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep snapshots in {folder}: {error.strerror}.") from None
        self._seen: set[tuple[str, str, float]] = set()
        self._waiting: tuple[Finding, float] | None = None  # with when it was noticed
        self._open: _Incident | None = None
        self._began = -inf

    def check(self) -> None:
        now = self._store.now()
        critical = {
            (f.target, f.rule, f.since): f for f in self._store.table(Finding) if f.severity == "critical"
        }
        new = [finding for key, finding in critical.items() if key not in self._seen]
        self._seen = set(critical)
        if new and self._waiting is None and self._open is None:
            self._waiting = (new[0], now)
        if self._open and now >= self._began + AFTER_S:
            self._write(self._open, now)
            self._open = None
        elif self._waiting and now >= self._began + AT_MOST_EVERY_S:
            (finding, noticed), self._waiting, self._began = self._waiting, None, now
            self._open = _Incident(finding, noticed - BEFORE_S, self._folder / f"auto-{file_name(noticed)}")
            self._write(self._open, now)

    def _write(self, incident: _Incident, now: float) -> None:
        note = f"Written automatically for a critical finding: {incident.finding.message}"
        try:
            write_atomically(incident.path, snapshot_html(self._store, incident.start, now, note=note))
            self._prune()
            self._store.set_problem("snapshots", None)
        except (InputError, OSError) as error:
            self._store.set_problem("snapshots", f"An automatic snapshot was not saved. {error}")

    def _prune(self) -> None:
        newest_first = sorted(
            (path for path in self._folder.iterdir() if _OURS.fullmatch(path.name)), reverse=True
        )
        size = 0
        for count, path in enumerate(newest_first, 1):
            size += path.stat().st_size
            if count > 1 and (count > MOST_FILES or size > MOST_BYTES):
                path.unlink()
