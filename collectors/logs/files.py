"""Finds log files, groups them by server, and reads one to its end."""

import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import tzinfo
from io import BufferedReader
from pathlib import Path
from typing import cast

from sglscope.common.errors import InputError
from sglscope.common.files import unpacked
from sglscope.sglang.logs.extractors import extract_request
from sglscope.sglang.logs.reader import LineBuffer, unwrap

STDIN = "-"
Progress = Callable[[int], None]  # It is given the number of bytes that were read since its last call.

_ROTATION = re.compile(r"([-_.]\d[\d_-]*)?(\.(gz|xz|bz2|zst))?$")
_EXPORT_NAME = "sglang-request-metrics-"
# The files that SGLang writes to --export-metrics-to-file-dir and to --log-requests-target.
_RECORD_FILE = re.compile(rf"(?:{_EXPORT_NAME}[\d_]+\.log|.+_0\.log(?:\.[\d_-]+)?)(?:\.(?:gz|xz|bz2|zst))?")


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

    A folder of request records is a server too, unless it is given with just one log, which it then joins.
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
    # Records come last, so that they can join the one log that was given with them.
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
    """The unpacked bytes of a file, a pipe or `-`."""
    stdin = cast(BufferedReader, sys.stdin.buffer) if path == STDIN else None
    with nullcontext(stdin) if stdin else Path(path).open("rb") as file:
        reported = 0
        for chunk in unpacked(file):
            yield chunk
            read = file.tell() if file.seekable() else reported + len(chunk)
            on_progress(read - reported)
            reported = read


def name_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def has_records(path: str) -> bool:
    return _RECORD_FILE.fullmatch(Path(path).name) is not None


def began(path: str, zone: tzinfo | None) -> float:
    """The time of a log's first lines. The file's own is the last resort, because compressing renews it."""
    with suppress(OSError, InputError):
        if path != STDIN and Path(path).is_file():
            with Path(path).open("rb") as file:
                block = b"".join(LineBuffer().feed(next(unpacked(file), b"")))
            lines = (line for raw in block.split(b"\n") for line in unwrap(raw, zone))
            times = (
                each.time for line in lines for each in (extract_request(line), line) if each and each.time
            )
            return next(times, None) or modified(path)
    return modified(path)


def modified(path: str) -> float:
    """When the file was last written. For a pipe, or a file that cannot be read, that is now."""
    with suppress(OSError):
        if path != STDIN and Path(path).is_file():
            return Path(path).stat().st_mtime
    return time.time()
