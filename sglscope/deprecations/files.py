"""Finds the files to scan, and reads them as text."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.files import decode_text
from sglscope.deprecations import finders
from sglscope.deprecations.finders import Language

MAX_FILE_BYTES = 64 * 1024 * 1024

_IGNORED_FOLDERS = frozenset({".git", ".hg", ".svn", "node_modules", "__pycache__", ".ipynb_checkpoints"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SHEBANG_BYTES = 256


def walk(roots: list[Path], skipped: list[tuple[str, str]]) -> Iterator[Path]:
    real_roots = [root.resolve() for root in roots]
    for root in roots:
        if not root.is_dir():
            yield root
            continue
        for parent, folders, names in os.walk(
            root, onerror=lambda e: skipped.append((e.filename, why_unread(e)))
        ):
            folders[:] = sorted(name for name in folders if _is_scanned(Path(parent, name)))
            for folder in (Path(parent, name) for name in folders):
                leads_to = Path(os.path.realpath(folder))
                if not any(map(leads_to.is_relative_to, real_roots)):
                    skipped.append((str(folder), "a link to a folder elsewhere; name it to have it scanned"))
            yield from (Path(parent, name) for name in sorted(names))


def _is_scanned(folder: Path) -> bool:
    is_environment = any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    return folder.name not in _IGNORED_FOLDERS and not is_environment


def language_of(path: Path) -> Language | None:
    language = finders.language_by_name(path)
    if language is None and not path.suffix and path.is_file():
        with path.open("rb") as file:
            return finders.language_by_shebang(decode_text(file.read(_SHEBANG_BYTES)))
    return language


def read_source(path: Path) -> str:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise InputError(f"larger than {MAX_FILE_BYTES // 1024**2} MiB")
    source = decode_text(path.read_bytes())
    if "\0" in source.rstrip("\0"):
        raise InputError("not text")
    return source.replace("\r\n", "\n").replace("\r", "\n")


def why_unread(error: OSError | InputError) -> str:
    return (error.strerror or str(error)).lower() if isinstance(error, OSError) else str(error)
