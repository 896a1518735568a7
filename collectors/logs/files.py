"""Finds log files, groups them by server, and reads one to its end."""

import bz2
import glob
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from sglscope.collectors.logs.tails import CHUNK_BYTES, STDIN, explain
from sglscope.common.errors import InputError
from sglscope.sglang.logs.extractors import Call, LogDecoder

Progress = Callable[[int], None]  # It is told of each so many bytes of a file that have been read.

_ROTATION = re.compile(r"([-_.]\d[\d_-]*)?(\.(gz|xz|bz2|zst))?$")
_EXPORT_NAME = "sglang-request-metrics-"
# Those of --export-metrics-to-file-dir, and those of --log-requests-target.
_RECORD_FILE = re.compile(rf"(?:{_EXPORT_NAME}[\d_]+\.log|.+_0\.log(?:\.[\d_-]+)?)(?:\.(?:gz|xz|bz2|zst))?")
CUT_SHORT = (EOFError, lzma.LZMAError)


def expand(pattern: str) -> list[str]:
    """The files that a path or glob names. Like a shell, gives the pattern back if nothing matches."""
    path = os.path.expanduser(pattern)  # noqa: PTH111 - Path would raise on an unknown user
    if path == STDIN or os.path.lexists(path):
        return record_files(path) or [path]
    matches = glob.glob(path, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern
    return sorted(match for match in matches if not os.path.isdir(match)) or [path]  # noqa: PTH112


def record_files(folder: str) -> list[str]:
    """The files of request records in a folder that SGLang writes them to, oldest first."""
    with suppress(OSError):
        return sorted(str(path) for path in Path(folder).iterdir() if _RECORD_FILE.fullmatch(path.name))
    return []


def by_server(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Group the files by server. A log without `NAME=` is a server of its own, with its rotations.

    So is a folder of request records, unless it comes with just one log.
    """
    files: dict[str, tuple[str | None, str]] = {}
    folders: dict[str, str] = {}  # Of each file of request records.
    for argument in arguments:
        named = None if os.path.lexists(argument) else re.fullmatch(r"([^=/\\*]+)=(.+)", argument)
        for path in expand(given := named[2] if named else argument):
            files.setdefault(os.path.realpath(path), (named and named[1], path))
            if Path(path).name.startswith(_EXPORT_NAME) or (os.path.isdir(given) and path != given):  # noqa: PTH112
                folders[path] = str(Path(path).absolute().parent)
    unnamed = {path for name, path in files.values() if name is None}
    servers: dict[str, list[str]] = {}
    # Records come last, since a log also tells who sent each request.
    for name, path in sorted(files.values(), key=lambda file: file[1] in folders):
        current = _ROTATION.sub("", path, count=1)
        is_rotation = current in unnamed or current.endswith((".log", ".out", ".txt"))
        server = name or ("stdin" if path == STDIN else current if is_rotation else path)
        if path in folders and not name:
            is_of_one_log = len(servers) == len(set(folders.values())) == 1
            server = next(iter(servers)) if is_of_one_log else folders[path]
        servers.setdefault(server, []).append(path)
    return servers


def chunks(path: str, on_progress: Progress) -> Iterator[bytes]:
    """The bytes of a file, a pipe or `-`. Raises one of CUT_SHORT if it cannot be unpacked whole."""
    with nullcontext(sys.stdin.buffer) if path == STDIN else Path(path).open("rb") as file:
        source, told = _unpacked(file, Path(path).suffix.lower()), 0
        while chunk := source.read1(CHUNK_BYTES):
            yield chunk
            read = file.tell() if file.seekable() else told + len(chunk)
            on_progress(read - told)
            told = read


def read_log(path: str, decoder: LogDecoder, on_progress: Progress | None = None) -> Iterator[Call]:
    """The calls in a whole log."""
    try:
        for chunk in chunks(path, on_progress or (lambda _: None)):
            for calls in decoder.batches(chunk):
                yield from calls
    except CUT_SHORT:
        decoder.buffer.damage = "the compressed data is cut short or corrupt"
    except (OSError, InputError) as error:
        raise InputError(str(explain(path, error))) from error
    yield from decoder.finish()


def _unpacked(file: IO[bytes], suffix: str) -> Any:
    """LineBuffer unpacks gzip itself, since a followed log may be one."""
    if suffix == ".zst":
        import pyarrow

        return pyarrow.input_stream(file, "zstd")
    return lzma.open(file) if suffix == ".xz" else bz2.open(file) if suffix == ".bz2" else file
