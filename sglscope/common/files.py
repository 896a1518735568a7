"""Reads the small files that people write, and writes files so that a crash cannot leave them half done."""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from sglscope.common import limits
from sglscope.common.errors import InputError


def read_small_text(path: Path, what: str) -> str:
    """Text as editors save it: with a byte-order mark, in UTF-16 or Windows-1252, with any line ends."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > limits.CONFIG_BYTES:
        raise InputError(f"The {what} {path} is over the limit of {limits.CONFIG_BYTES // limits.MIB} MiB.")
    try:
        text = data.decode(utf16_encoding(data) or "utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a\0"))


# The dot hides it from pandas, and the suffix from a `*.parquet` glob.
UNFINISHED = re.compile(r"\.sglscope-[0-9a-f]{16}\.tmp")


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
    _sync_folder(real.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def utf16_encoding(data: bytes) -> str | None:
    """Which UTF-16 the data is in, going by its byte order mark or its first two characters."""
    zeros = [byte == 0 for byte in data[:4]]
    if data.startswith(codecs.BOM_UTF16_LE) or zeros == [False, True, False, True]:
        return "utf-16-le"
    if data.startswith(codecs.BOM_UTF16_BE) or zeros == [True, False, True, False]:
        return "utf-16-be"
    return None
