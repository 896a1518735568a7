"""Unpacks and decodes the files that people give, and writes files that a crash cannot leave half done."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from secrets import token_hex
from typing import Any

import webencodings

from sglscope.common import limits
from sglscope.common.errors import InputError

# The leading dot hides a half-written file from pandas, and the suffix hides it from `*.parquet`.
UNFINISHED = re.compile(r"\.sglscope-[0-9a-f]{16}\.tmp")


def _open_zstd(file: BufferedReader) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, "zstd")


_UNPACKERS: dict[bytes, Callable[[BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}
_REFUSED = {
    b"\x04\x22\x4d\x18": ("compressed with lz4", "lz4 -dc"),
    b"PK\x03\x04": ("a zip archive", "unzip -p"),
    b"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", "7z e -so"),
    b"LPKSHH": ("a binary journal", "journalctl --all --file"),
}


class DamagedFileError(InputError):
    """A compressed file could not be read to its end."""


def is_packed(head: bytes) -> bool:
    return head.startswith((*_UNPACKERS, *_REFUSED))


def unpacked(file: BufferedReader, chunk_bytes: int = limits.MIB) -> Iterator[bytes]:
    """The content of a file or a pipe, in chunks. Its first bytes tell how it is compressed, if it is."""
    head = file.peek()
    for signature, (kind, command) in _REFUSED.items():
        if head.startswith(signature):
            raise InputError(f"it is {kind}. Pipe it through `{command} FILE` and give - as the log")
    source = next((unpack(file) for mark, unpack in _UNPACKERS.items() if head.startswith(mark)), file)
    try:
        while chunk := source.read1(chunk_bytes):
            yield chunk
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        if source is file:
            raise
        raise DamagedFileError("its compressed data is cut short or corrupt") from error


def decode_text(data: bytes) -> str:
    """The text of a file in UTF-8, or in the encoding that its byte order mark names."""
    return webencodings.decode(data, "utf-8")[0]


def read_small_text(path: Path, what: str, most_bytes: int = limits.CONFIG_BYTES) -> str:
    """The text of a file, with its line ends made "\\n". Errors call the file `what`."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise InputError(f"The {what} {path} is over the limit of {most_bytes // limits.MIB} MiB.")
    return re.sub(r"\r+\n?", "\n", decode_text(data))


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
