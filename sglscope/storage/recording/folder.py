"""Finds the files of a recording, even while a writer merges, thins and deletes them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from sglscope.storage import formats
from sglscope.storage.formats import DamageError, Manifest
from sglscope.storage.reader import Part, TableReader

MANIFEST_NAME = "sglscope-recording.json"

_PART_NAME = re.compile(
    rf"v{formats.VERSION}_(\d{{10}})-(\d{{10}})_(\d{{1,18}})-(\d{{1,18}})(_thin)?\.parquet"
)


class FolderReader(TableReader):
    """Reads a recording's tables. Each is listed once, and again after `look_again`."""

    def __init__(self, folder: Path, on_damage: Callable[[Part, DamageError], None]) -> None:
        super().__init__(on_damage)
        self._folder = folder
        self._listings: dict[str, list[Part]] = {}

    def parts(self, table: str, refresh: bool = False) -> list[Part]:
        if refresh or (parts := self._listings.get(table)) is None:
            parts = self._listings[table] = list_parts(self._folder / table)[0]
        return parts

    def look_again(self) -> None:
        self._listings = {}


def new_part(folder: Path, first: int, last: int, start: float, end: float, is_thin: bool = False) -> Part:
    start_us, end_us = formats.microseconds([start, end]).tolist()
    name = f"v{formats.VERSION}_{first:010}-{last:010}_{start_us}-{end_us}{'_thin' * is_thin}.parquet"
    return Part(folder / name, first, last, start_us / 1e6, end_us / 1e6, is_thin)


def list_parts(folder: Path) -> tuple[list[Part], list[Part]]:
    """A table's files in the order of writing, and those that a merged or thinned file has replaced."""
    names = _names(folder)
    while (again := _names(folder)) != names:  # One listing can miss both sides of a merge.
        names = again
    found = []
    for match in filter(None, map(_PART_NAME.fullmatch, names)):
        first, last, start_us, end_us = map(int, match.groups()[:4])
        found.append(Part(folder / match[0], first, last, start_us / 1e6, end_us / 1e6, bool(match[5])))
    current: list[Part] = []
    replaced: list[Part] = []
    for part in sorted(found, key=lambda part: (part.first, -part.last, not part.is_thin)):
        (replaced if current and part.last <= current[-1].last else current).append(part)
    return current, replaced


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208 - thousands of Path objects would be the main cost
    except (FileNotFoundError, NotADirectoryError):
        return set()


def read_manifest(folder: Path) -> Manifest | None:
    try:
        with (folder / MANIFEST_NAME).open("rb") as file:
            data = file.read(formats.MANIFEST_BYTES)
    except FileNotFoundError:
        return None
    return formats.decode_manifest(data, "recording", str(folder))
