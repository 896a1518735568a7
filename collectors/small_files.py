"""Reads the small files that people write: a config, a list of targets, a key."""

import re
from pathlib import Path

from sglscope.collectors import limits
from sglscope.collectors.errors import InputError
from sglscope.collectors.protocol.log_bytes import utf16_encoding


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
