"""A snapshot's data inside its HTML page."""

import base64
import binascii
import codecs
import gzip
import re
import zlib
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.limits import MIB
from sglscope.storage.formats import SNAPSHOT_BYTES

MEDIA_TYPE = "application/x-sglscope-snapshot"

_ELEMENT = re.compile(rb"<script\s[^<>]{0,500}?%b[^<>]{0,500}>([^<]*)" % MEDIA_TYPE.encode(), re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"


def embed(data: bytes) -> str:
    """An element that browsers neither show nor run. Its lines are short enough for any mail server."""
    return f'<script type="{MEDIA_TYPE}">\n{base64.encodebytes(data).decode()}</script>'


def extract(path: Path | str) -> bytes:
    """What `embed` was given, however the page has since been saved."""
    page = _read(Path(path))
    if page.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        page = page.decode("utf-16", errors="replace").encode()
    # Without its zero bytes, ASCII in any wide encoding is ASCII again.
    bodies = _ELEMENT.findall(page.replace(b"\0", b""))
    if not bodies:
        raise InputError(
            f"{path} is not an sglscope snapshot: it holds no data. If it was one, a program has removed "
            "its scripts or cut it short; ask for the original, gzipped."
        )
    try:
        return base64.b64decode(max(bodies, key=len).translate(None, b" \t\r\n"), validate=True)
    except binascii.Error:
        raise InputError(f"{path} is damaged: its data was cut short or edited.") from None


def _read(path: Path) -> bytes:
    too_large = InputError(f"{path} is larger than a snapshot can be, which is {SNAPSHOT_BYTES // MIB} MiB.")
    try:
        if path.stat().st_size > SNAPSHOT_BYTES:
            raise too_large
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
            page = source.read(SNAPSHOT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged: its gzip stream was cut short or changed.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(page) > SNAPSHOT_BYTES:
        raise too_large
    return page
