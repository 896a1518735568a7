"""Puts a snapshot's data into its HTML page, and takes it out again."""

import base64
import gzip
import re
import zlib
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.files import decode_text
from sglscope.common.limits import MIB
from sglscope.storage.formats import SNAPSHOT_BYTES

MEDIA_TYPE = "application/x-sglscope-snapshot"

_ELEMENT = re.compile(rf"<script\s[^<>]{{0,500}}?{MEDIA_TYPE}[^<>]{{0,500}}>([^<]*)", re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"


def embed(data: bytes) -> str:
    """The data as an element that browsers neither show nor run, in lines short enough for mail."""
    return f'<script type="{MEDIA_TYPE}">\n{base64.encodebytes(data).decode()}</script>'


def extract(path: Path | str) -> bytes:
    """The data that `embed` was given, even if the page has since been saved again or gzipped."""
    return extract_from(decode_text(_read(Path(path))), path)


def extract_from(page: str, path: Path | str) -> bytes:
    bodies = _ELEMENT.findall(page)
    if not bodies:
        raise InputError(
            f"{path} is not an sglscope snapshot: it holds no data. If it was one, a program has removed "
            "its scripts or cut it short; ask for the original, gzipped."
        )
    try:
        return base64.b64decode("".join(max(bodies, key=len).split()), validate=True)
    except ValueError:
        raise InputError(f"{path} is damaged: its data was cut short or edited.") from None


def is_page(path: Path) -> bool:
    """Whether the file begins as HTML does, whatever its name."""
    try:
        return decode_text(_unpacked(path, 4096)).lstrip().lower().startswith(("<!", "<html"))
    except (gzip.BadGzipFile, EOFError, zlib.error, InputError):
        return False


def _unpacked(path: Path, most_bytes: int) -> bytes:
    with path.open("rb") as file:
        return (gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file).read(most_bytes)


def _read(path: Path) -> bytes:
    try:
        page = _unpacked(path, SNAPSHOT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged: its gzip stream was cut short or changed.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(page) > SNAPSHOT_BYTES:
        raise InputError(f"{path} is larger than a snapshot can be, which is {SNAPSHOT_BYTES // MIB} MiB.")
    return page
