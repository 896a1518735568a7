"""Writes a snapshot around each critical finding, so that the evidence is kept for later."""

import logging
import re
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from math import inf
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.common.words import counted
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.snapshot import file_name, snapshot_html
from sglscope.model.records import Finding
from sglscope.storage.findings import active_findings
from sglscope.storage.memory import Store

log = logging.getLogger(__name__)

CHECK_EVERY_S = 2.0
BEFORE_S, AFTER_S = 600, 120
NEW_FILE_AFTER_S, AT_MOST_EVERY_S = 600, 30
MOST_FILES, MOST_BYTES = 50, 1 << 30

_MOST_IN_NOTE = 5
_FILE_NAME = re.compile(r"auto-sglscope-\d{8}-\d{6}\.html")


@dataclass
class _Incident:
    began: float
    findings: list[Finding] = field(default_factory=list)


class IncidentSnapshots:
    """Saves each incident at once, in case this process dies, and again once `AFTER_S` have passed.

    Findings that follow soon after join the same file, so a flapping one cannot push older files out.
    """

    def __init__(self, store: Store, folder: Path, zone: tzinfo = UTC) -> None:
        self._look = Selection().in_zone(zone)
        self._store, self._folder = store, folder.expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep snapshots in {folder}: {error.strerror}.") from None
        self._seen: set[tuple[str, str, float]] = set()
        self._incident = _Incident(-inf)
        self._noticed = self._written = -inf  # the times of the latest finding and the latest file

    def check(self) -> None:
        now = self._store.now()
        critical = {
            (f.target, f.rule, f.since): f for f in active_findings(self._store) if f.severity == "critical"
        }
        if new := [finding for key, finding in critical.items() if key not in self._seen]:
            if now >= self._incident.began + NEW_FILE_AFTER_S:
                self._incident = _Incident(now)
            self._incident.findings += new
            self._noticed = now
        self._seen = set(critical)
        is_due = self._written < self._noticed or self._written < self._noticed + AFTER_S <= now
        if is_due and now >= self._written + AT_MOST_EVERY_S:
            self._written = now
            self._write(now)

    def covering(self, start: float, end: float) -> Path | None:
        """The latest file, if it was written for a finding that was noticed in this range."""
        path = self._folder / f"auto-{file_name(max(0, self._incident.began))}"
        is_of_range = self._incident.began <= end + CHECK_EVERY_S and self._noticed >= start - CHECK_EVERY_S
        return path if is_of_range and path.exists() else None

    def read(self, name: str) -> str:
        if not _FILE_NAME.fullmatch(name) or not (path := self._folder / name).is_file():
            raise InputError("There is no such snapshot. The oldest are deleted to make room.")
        return path.read_text(encoding="utf-8")

    def _write(self, now: float) -> None:
        began, findings = self._incident.began, self._incident.findings
        lines = [f"Written automatically for {counted(len(findings), 'critical finding')}."]
        note = "\n".join(lines + [finding.message for finding in findings[:_MOST_IN_NOTE]])
        path = self._folder / f"auto-{file_name(began)}"
        try:
            write_atomically(
                path, snapshot_html(self._store, began - BEFORE_S, now, note=note, look=self._look)
            )
            log.info("Wrote %s", path)
            self._prune()
            self._store.set_problem("snapshots", None)
        except (InputError, OSError) as error:
            self._store.set_problem("snapshots", f"An automatic snapshot was not saved. {error}")

    def _prune(self) -> None:
        newest_first = sorted(
            (path for path in self._folder.iterdir() if _FILE_NAME.fullmatch(path.name)), reverse=True
        )
        size = 0
        for count, path in enumerate(newest_first, 1):
            size += path.stat().st_size
            if count > 1 and (count > MOST_FILES or size > MOST_BYTES):
                path.unlink()
