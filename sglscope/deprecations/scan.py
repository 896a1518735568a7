"""Finds legacy routes, fields and imports in source files and notebooks."""

import json
import os
import re
import stat
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from sglscope.common.errors import InputError
from sglscope.common.files import decode_text
from sglscope.deprecations import finders
from sglscope.deprecations.finders import Code, Language
from sglscope.deprecations.table import LEGACY, Legacy

MAX_FILE_BYTES = 64 * 1024 * 1024
MAX_TEXT_CHARS = 200

_IGNORED_FOLDERS = frozenset({".git", ".hg", ".svn", "node_modules", "__pycache__", ".ipynb_checkpoints"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SHEBANG_BYTES = 256
_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[\[\]{}]')
_SECRET = re.compile(
    r"(://[^\s/:@]{0,256}:)[^\s/@]+(?=@)"
    r"""|(Bearer |(?i:api[_-]?key|password|secret)["']?(?: ?[:=] ?| )["']?)[\w.~+/=-]+"""
)


@dataclass(frozen=True)
class Use:
    """A line of source that uses something deprecated."""

    path: str
    line: int
    legacy: Legacy
    text: str
    cell: int | None = None
    """In a notebook, the cell's number, from 1. `line` is still the line in the file."""


@dataclass
class ScanResult:
    """The uses that a scan found, the number of files it read, and each path it skipped with the reason."""

    uses: list[Use] = field(default_factory=list)
    files: int = 0
    skipped: list[tuple[str, str]] = field(default_factory=list)


def scan(paths: Iterable[Path], table: Iterable[Legacy] = LEGACY) -> ScanResult:
    """Scan files and folders. A file that is named outright is read whatever it is called."""
    roots = list(paths)
    for root in roots:
        if not os.path.exists(root):  # noqa: PTH110 - Path.exists raises where permission is denied
            raise InputError(
                f"Cannot scan {root}: there is no such file or folder, or no permission to see it."
            )
    result, table, seen = ScanResult(), tuple(table), set()
    for path in _files(roots, result.skipped):
        if (real := os.path.realpath(path)) in seen:
            continue
        try:
            if language := _language_of(path) or (finders.SHELL_OR_CONFIG if path in roots else None):
                seen.add(real)
                result.uses += _uses_in(path, language, table)
                result.files += 1
        except (OSError, InputError) as error:
            result.skipped.append((str(path), _reason(error)))
    return result


def _files(roots: list[Path], skipped: list[tuple[str, str]]) -> Iterator[Path]:
    real_roots = [root.resolve() for root in roots]
    for root in roots:
        if not root.is_dir():
            yield root
            continue
        for parent, folders, names in os.walk(
            root, onerror=lambda e: skipped.append((e.filename, _reason(e)))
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


def _language_of(path: Path) -> Language | None:
    language = finders.language_by_name(path)
    if language is None and not path.suffix and path.is_file():
        with path.open("rb") as file:
            return finders.language_by_shebang(decode_text(file.read(_SHEBANG_BYTES)))
    return language


def _uses_in(path: Path, language: Language, table: tuple[Legacy, ...]) -> list[Use]:
    source = _read(path)
    places = None
    if path.suffix.lower() == ".ipynb":
        places = _code_lines(source)
        source = "\n".join(place.text for place in places)
    candidates = [legacy for legacy in table if finders.may_use(source, legacy)]
    if not candidates:
        return []
    code = Code(source, language)
    lines = source.split("\n")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    uses: dict[tuple[int, str], Use] = {}
    for legacy in candidates:
        for offset in finders.find_uses(code, legacy):
            index = bisect_right(starts, offset) - 1
            if (index, legacy.name) not in uses:
                line, cell = (places[index].line, places[index].cell) if places else (index + 1, None)
                text = _excerpt(lines[index], offset - starts[index])
                uses[index, legacy.name] = Use(str(path), line, legacy, text, cell)
    return [uses[key] for key in sorted(uses)]


def _read(path: Path) -> str:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise InputError(f"larger than {MAX_FILE_BYTES // 1024**2} MiB")
    source = decode_text(path.read_bytes())
    if "\0" in source.rstrip("\0"):
        raise InputError("not text")
    return source.replace("\r\n", "\n").replace("\r", "\n")


def _excerpt(line: str, column: int) -> str:
    """The line, or the part of it around the use. Keys are hidden, because reports end up in CI logs."""
    head, tail = (_SECRET.sub(r"\1\2***", part) for part in (line[:column].lstrip(), line[column:].rstrip()))
    if len(head) + len(tail) > MAX_TEXT_CHARS:
        head = head[-MAX_TEXT_CHARS // 2 :]
    return (head + tail)[:MAX_TEXT_CHARS]


def _reason(error: OSError | InputError) -> str:
    return (error.strerror or str(error)).lower() if isinstance(error, OSError) else str(error)


class _CodeLine(NamedTuple):
    text: str
    line: int  # It counts lines of the notebook's file, from 1.
    cell: int  # It counts cells of every type, from 1.


def _code_lines(notebook: str) -> list[_CodeLine]:
    """Raises InputError if the text is not a notebook."""
    try:
        is_code = [cell["cell_type"] == "code" for cell in json.loads(notebook)["cells"]]
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from error
    except (KeyError, TypeError) as error:
        raise InputError("not a notebook of format 4") from error
    return [
        source._replace(text=text.rstrip("\r"))
        for source in _sources(notebook)
        if source.cell <= len(is_code) and is_code[source.cell - 1]
        for text in source.text.removesuffix("\n").split("\n")
    ]


def _sources(notebook: str) -> Iterator[_CodeLine]:
    """The strings under cells[].source. They are found here because `json` gives no line numbers."""
    keys: list[str] = []  # the current key at each depth
    line, counted, cell = 1, 0, 0
    for token in _TOKEN.finditer(notebook):
        if token["colon"]:
            keys[-1] = token["string"].strip('"')
        elif token["string"]:
            if keys[:3] == ["cells", "", "source"]:
                line += notebook.count("\n", counted, token.start())
                counted = token.start()
                yield _CodeLine(json.loads(token["string"]), line, cell)
        elif token[0] in "[{":
            cell += keys == ["cells", ""]
            keys.append("")
        else:
            keys.pop()
