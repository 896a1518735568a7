"""Writes that a crash cannot leave half done."""

import os
import re
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from sglscope.collectors.errors import InputError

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
