"""Reads the small files that people write, and writes files so that a crash cannot leave them half done."""

import os
import re
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import chardet

from sglscope.common import limits
from sglscope.common.errors import InputError

# A short file holds too little evidence for a choice among more encodings than these.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# The leading dot hides a half-written file from pandas, and the suffix hides it from `*.parquet`.
UNFINISHED = re.compile(r"\.sglscope-[0-9a-f]{16}\.tmp")


def decode_text(data: bytes) -> str:
    """The text of a file, in whichever of the usual encodings an editor saved it."""
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    # chardet names no encoding if over 1% of the bytes are control codes, as in a script that prints colours.
    return data.decode(encoding or "utf-8", "replace").lstrip("\ufeff")


def read_small_text(path: Path, what: str, most_bytes: int = limits.CONFIG_BYTES) -> str:
    """The text of a file, with its line ends made "\\n". Errors call the file `what`."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise InputError(f"The {what} {path} is over the limit of {most_bytes // limits.MIB} MiB.")
    return re.sub(r"\r+\n?", "\n", decode_text(data).rstrip("\x1a\0"))


def write_atomically(path: Path | str, data: bytes | str) -> None:
    """Afterwards the file holds all of `data`, or what it held before. Text is written as UTF-8."""
    real = Path(os.path.realpath(path))
    unfinished = real.parent / f".sglscope-{token_hex(8)}.tmp"
    try:
        if real.exists() and not real.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device, not a file.")
        with unfinished.open("xb") as file:
            file.write(data.encode(errors="replace") if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(real)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            unfinished.unlink()
    with suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(real.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def check_writable(path: Path) -> None:
    """Fail on a bad output path now, and not after minutes of watching."""
    path = path.expanduser()
    folder = path.absolute().parent
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file in it.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder does not exist, or is not ours to write in.")
