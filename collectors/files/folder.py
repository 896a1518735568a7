"""A recording's folder: its manifest, and each table's files. See docs/formats.md."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa

from sglscope.collectors.files import formats, parquet
from sglscope.collectors.files.formats import DamageError, Manifest

MANIFEST_NAME = "sglscope-recording.json"

_PART_NAME = re.compile(rf"v{formats.VERSION}_(\d{{10}})-(\d{{10}})_(\d{{1,18}})-(\d{{1,18}})\.parquet")


class Part(NamedTuple):
    """One file of a table. It holds writes `first` to `last`, and rows from `start` to `end` inclusive."""

    path: Path
    first: int
    last: int
    start: float
    end: float

    @classmethod
    def named(cls, folder: Path, first: int, last: int, start: float, end: float) -> Self:
        start_us, end_us = parquet.microseconds([start, end]).tolist()
        name = f"v{formats.VERSION}_{first:010}-{last:010}_{start_us}-{end_us}.parquet"
        return cls(folder / name, first, last, start_us / 1e6, end_us / 1e6)

    @property
    def writes(self) -> int:
        return self.last - self.first + 1

    def data(self) -> bytes:
        """FileNotFoundError means that the writer has since merged or expired it."""
        try:
            parquet.Allowance().spend(self.path.stat().st_size)
            return self.path.read_bytes()
        except FileNotFoundError:
            raise
        except OSError as error:
            raise DamageError(f"the system reports: {error.strerror}") from None

    def read(self, columns: Collection[str] | None = None) -> pa.Table:
        return parquet.decode(self.data(), parquet.Allowance(), columns)

    def complaint(self, error: DamageError) -> str:
        return f"{self.path} is damaged and was skipped: {error}. Delete it; the other files do not need it."


def list_parts(folder: Path) -> tuple[list[Part], list[Part]]:
    """A table's files in the order of writing, and those that a merged file has replaced."""
    names = _names(folder)
    while (again := _names(folder)) != names:  # one listing can miss both sides of a merge
        names = again
    found = [
        Part(folder / match[0], int(match[1]), int(match[2]), int(match[3]) / 1e6, int(match[4]) / 1e6)
        for match in map(_PART_NAME.fullmatch, names)
        if match
    ]
    current: list[Part] = []
    replaced: list[Part] = []
    for part in sorted(found, key=lambda part: (part.first, -part.last)):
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
