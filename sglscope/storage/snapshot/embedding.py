"""Puts a snapshot's data into its HTML page, and takes it out again."""

import base64
import re
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.files import DamagedFileError, unpacked
from sglscope.common.limits import MIB
from sglscope.storage.formats import SNAPSHOT_BYTES

MEDIA_TYPE = "application/x-sglscope-snapshot"

_ELEMENT = re.compile(rf"<script\s[^<>]{{0,500}}?{MEDIA_TYPE}[^<>]{{0,500}}>([^<]*)", re.IGNORECASE)


def embed(data: bytes) -> str:
    """The data as an element that browsers neither show nor run, in lines short enough for mail."""
    return f'<script type="{MEDIA_TYPE}">\n{base64.encodebytes(data).decode()}</script>'


def extract(path: Path | str) -> bytes:
    """The data that `embed` was given, even if the page has since been saved again or gzipped."""
    return extract_from(_ascii(_read(Path(path))), path)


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
        return _ascii(_beginning(path, 4096)).lstrip().lower().startswith(("<!", "<html"))
    except InputError:
        return False


def _ascii(page: bytes) -> str:
    """The markup and the data are ASCII, so the encoding in which the page was saved does not matter."""
    return page.replace(b"\0", b"").decode("ascii", "ignore")


def _beginning(path: Path, enough_bytes: int) -> bytes:
    data = bytearray()
    with path.open("rb") as file:
        for chunk in unpacked(file, min(enough_bytes, MIB)):
            data += chunk
            if len(data) >= enough_bytes:
                break
    return bytes(data)


def _read(path: Path) -> bytes:
    try:
        page = _beginning(path, SNAPSHOT_BYTES + 1)
    except DamagedFileError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    except InputError:
        raise InputError(f"{path} is not an sglscope snapshot. If it holds one, unpack it first.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(page) > SNAPSHOT_BYTES:
        raise InputError(f"{path} is larger than a snapshot can be, which is {SNAPSHOT_BYTES // MIB} MiB.")
    return page
