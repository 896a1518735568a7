"""Reads whole logs, and groups them by server."""

import bz2
import lzma
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from datetime import tzinfo
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from sglscope.collectors.logs import lifecycle
from sglscope.collectors.logs.extractors import Call, ServerRelease, call_extractors
from sglscope.collectors.logs.follower import expand
from sglscope.collectors.logs.forms import BulkReader
from sglscope.collectors.logs.reader import LogReader
from sglscope.collectors.logs.summary import Summary
from sglscope.collectors.logs.tails import CHUNK_BYTES, STDIN, explain
from sglscope.common.errors import InputError

Progress = Callable[[int], None]  # It is told of each so many bytes of a file that have been read.

_ROTATION = re.compile(r"([-_.]\d[\d_-]*)?(\.(gz|xz|bz2|zst))?$")
# LineBuffer unpacks gzip itself, since a followed log may be one.
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": lambda file: pa.input_stream(file, "zstd"),
}


def by_server(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Group the files by server. A log without `NAME=` is a server of its own, with its rotations."""
    files: dict[str, tuple[str | None, str]] = {}
    for argument in arguments:
        named = None if os.path.lexists(argument) else re.fullmatch(r"([^=/\\*]+)=(.+)", argument)
        for path in expand(named[2] if named else argument):
            files.setdefault(os.path.realpath(path), (named and named[1], path))
    unnamed = {path for name, path in files.values() if name is None}
    servers: dict[str, list[str]] = {}
    for name, path in files.values():
        current = _ROTATION.sub("", path, count=1)
        is_rotation = current in unnamed or current.endswith((".log", ".out", ".txt"))
        server = name or ("stdin" if path == STDIN else current if is_rotation else path)
        servers.setdefault(server, []).append(path)
    return servers


def chunks(path: str, on_progress: Progress) -> Iterator[bytes]:
    """The bytes of a file, a pipe or `-`. Raises EOFError where a compressed file is cut short."""
    with nullcontext(sys.stdin.buffer) if path == STDIN else Path(path).open("rb") as file:
        opener, told = _OPENERS.get(Path(path).suffix.lower()), 0
        source: Any = opener(file) if opener else file
        while chunk := source.read1(CHUNK_BYTES):
            yield chunk
            read = file.tell() if file.seekable() else told + len(chunk)
            on_progress(read - told)
            told = read


class ServerLog:
    """All that the files of one server say."""

    def __init__(
        self,
        routes: Collection[str],
        zone: tzinfo | None,
        summary: Summary,
        on_calls: Callable[[list[Call]], None],
    ) -> None:
        self.bulk, self.summary = BulkReader(zone, routes), summary
        self.records: defaultdict[str, list[lifecycle.Record]] = defaultdict(list)  # By writer.
        self.release: str | None = None
        self.damaged_files = 0
        self._extractors, self._zone = (*lifecycle.EXTRACTORS, *call_extractors(routes)), zone
        self._on_calls = on_calls

    def read(self, path: str, span: tuple[float, float], on_progress: Progress) -> None:
        """Only the batches and answers within `span` are kept."""
        reader, life = LogReader(self._extractors, self._zone), lifecycle.Lifecycle()

        def take(block: bytes) -> None:
            rows, rest = self.bulk.read(block)
            self.summary.add(each.within(*span) for each in rows)
            records = reader.records(rest)
            self._on_calls([each for each in records if isinstance(each, Call)])
            self.release = next((r.version for r in records if isinstance(r, ServerRelease)), self.release)
            for record in life.add(records):
                self.records[record.writer].append(record)

        try:
            for chunk in chunks(path, on_progress):
                for block in reader.buffer.feed(chunk):
                    take(block)
        except (EOFError, lzma.LZMAError) as error:
            reader.buffer.damage = str(error)
        except (OSError, InputError) as error:
            raise InputError(str(explain(path, error))) from error
        take(reader.buffer.finish())
        for crash in life.finish():
            self.records[crash.writer].append(crash)
        self.bulk.garbled_lines += reader.buffer.overlong_lines
        self.damaged_files += reader.buffer.damage is not None
