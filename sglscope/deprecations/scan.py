"""Finds what a release of SGLang breaks in source files, scripts, manifests, dashboards and notebooks."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal

from sglscope.common.errors import InputError
from sglscope.deprecations import fallbacks, finders, mentions, notebooks, shell
from sglscope.deprecations.files import language_of, read_source, walk, why_unread
from sglscope.deprecations.finders import Code, Language
from sglscope.deprecations.launches import Found, Hit, check_commands
from sglscope.deprecations.manifests import Manifest, actions_in_command
from sglscope.deprecations.python_source import check_imports, check_python
from sglscope.deprecations.table import LEGACY, Legacy
from sglscope.deprecations.waivers import Waivers
from sglscope.sglang.releases import NEWEST, Release

MAX_TEXT_CHARS = 200

_LAUNCH = re.compile(r"""launch_server|dynamo\.sglang|-m["',\s]+sglang|sglang["',\s-]+serve\b""")
_YAML = re.compile(r"\.ya?ml(?:\.\w+)?$", re.IGNORECASE)
_SECRET = re.compile(
    r"(://[^\s/:@]{0,256}:)[^\s/@]+(?=@)"
    r"""|(Bearer |(?i:api[_-]?key|password|secret|[_-]token|--(?:admin-)?api[\w-]*)"""
    r"""["']?(?: ?[:=,] ?| +)["']?)"""
    r"""(?:(?<=["'])[^"']+|[^\s"',)]+)"""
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
    corrected: str | None = None
    """What to write in place of `text`."""
    excuse: Literal["fallback", "waived"] | None = None

    def breaks_in(self, release: Release) -> bool:
        return self.excuse is None and self.legacy.breaks_in(release)


@dataclass
class ScanResult:
    """The uses that a scan found, with how much it read and what it could not."""

    uses: list[Use] = field(default_factory=list)
    files: int = 0
    launches: int = 0
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Each path that could not be read or parsed, with the reason."""
    unchecked: list[tuple[str, int, str]] = field(default_factory=list)
    """Each path and line with something that only running it would tell, and what that is."""
    doubtful: list[str] = field(default_factory=list)
    """The skipped paths that may hide a break: those that we cannot enter or open, and unparsed launches."""


def scan(paths: Iterable[Path], table: Iterable[Legacy] = LEGACY, release: Release = NEWEST) -> ScanResult:
    """Scan files and folders. A file that is named outright is read whatever it is called."""
    roots = list(paths)
    for root in roots:
        if not os.path.exists(root):  # noqa: PTH110 - Path.exists raises where permission is denied
            raise InputError(
                f"Cannot scan {root}: there is no such file or folder, or no permission to see it."
            )
    result, table, seen = ScanResult(), tuple(table), set()
    read: list[Path] = []
    sources: dict[Path, _Source] = {}
    paths = list(walk(roots, result.skipped))
    result.doubtful += [folder for folder, _ in result.skipped]
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            continue
        try:
            if language := language_of(path) or (finders.SHELL_OR_CONFIG if path in roots else None):
                seen.add(real)
                source = _Source(path, language)
                source.check(table, release)
                read.append(path)
                if source.found != Found() or source.problem:
                    sources[path] = source
        except (OSError, InputError) as error:
            result.skipped.append((str(path), why_unread(error)))
            result.doubtful += [str(path)] if isinstance(error, PermissionError) else []
    result.files, result.launches = len(read), sum(len(each.found.launches) for each in sources.values())
    for source in list(sources.values()):
        for path, keys in source.files_with_flags(read):
            if path not in sources:
                sources[path] = _Source(path, finders.SHELL_OR_CONFIG)
            sources[path].check_flags_at(keys, release)
    for path in filter(sources.__contains__, read):
        sources[path].add_to(result)
    return result


class _Source:
    """One file's text, and what was found in it."""

    def __init__(self, path: Path, language: Language) -> None:
        self.found = Found()
        self.problem: str | None = None
        self._path, self._language, self._text = path, language, read_source(path)
        self._places = notebooks.code_lines(self._text) if path.suffix.lower() == ".ipynb" else None
        if self._places is not None:
            self._text = "\n".join(place.text for place in self._places)

    def check(self, table: tuple[Legacy, ...], release: Release) -> None:
        candidates = [legacy for legacy in table if finders.may_use(self._text, legacy)]
        if not (candidates or "sglang" in self._text or "SGL" in self._text):
            return
        code = Code(self._text, self._language)
        for legacy in candidates:
            for offset in finders.find_uses(code, legacy):
                self.found.hits.append(
                    Hit(offset, legacy, is_fallback=fallbacks.is_fallback(code, offset, legacy))
                )
        self.found.hits += [*mentions.variables_set(code, release), *mentions.metrics_named(code, release)]
        if not shell.mentions_sglang(code.text):
            return
        try:
            self._check_parsed(code, release)
        except InputError as error:
            self.problem = f"{error}, so it was only searched as text"
            self._check_text(code, release)

    def _check_parsed(self, code: Code, release: Release) -> None:
        text = self._text
        if self._language is finders.PYTHON:
            if self._places is not None:
                text, lines = notebooks.python_and_shell(self._places)
                check_commands(shell.Script(lines).commands(lines), release, self.found)
            check_python(text, release, self.found)
        elif _YAML.search(self._path.name):
            check_commands((manifest := Manifest(text)).commands(), release, self.found)
            for offset, name in list(self.found.config_files.items()):
                for config in manifest.embedded_files(Path(name).name):
                    check_commands([config.flags_at((), release)], release, self.found)
                    self.found.config_files.pop(offset, None)
            check_imports(code.text, release, self.found)
        elif self._path.suffix.lower() == ".json":
            _check_json(code.text)
            if _LAUNCH.search(text):
                text = re.sub(
                    r"\\u[dD]|\t", lambda found: " " * len(found[0]), code.text
                )  # YAML has neither.
                check_commands(Manifest(text, is_template=False).commands(), release, self.found)
        else:
            self._check_text(code, release)

    def _check_text(self, code: Code, release: Release) -> None:
        script = shell.Script(self._text, path=self._path)
        commands = script.commands(self._text) if self._language.bare_text else []
        for command in shell.quoted_lists(code.text):
            if len(command) > 1 or not self._language.bare_text:
                commands += script.filled_in(command)
        check_commands(commands, release, self.found)
        if self._language.bare_text or self._language is finders.PYTHON:
            check_imports(code.text, release, self.found)

    def files_with_flags(self, read: list[Path]) -> Iterator[tuple[Path, tuple[str, ...]]]:
        """The files that this one's launches take flags from, each with the key that holds them."""
        for offset, name in self.found.config_files.items():
            # The path is often a container's, so the nearest files of that name are taken.
            named = [path for path in read if path.name == Path(name).name]
            nearest = [path for path in named if path.is_relative_to(self._path.parent)] or named
            yield from ((path, ()) for path in nearest)
            if not nearest:
                self.found.unchecked[offset] = "the flags in the file that --config names"
        if "{{" not in self._text or not _YAML.search(self._path.name):
            return
        charts = [folder.parent for folder in self._path.parents if folder.name == "templates"][:1]
        in_chart = (path for path in read if any(map(path.is_relative_to, charts)))
        files = [path for path in in_chart if "values" in path.name and _YAML.search(path.name)]
        for offset in sorted(self.found.launches):
            values, adds_more = actions_in_command(self._text, offset)
            yield from ((path, keys) for path in files for keys in sorted(values))
            if adds_more or (values and not files):
                self.found.unchecked[offset] = "the flags that a template adds"

    def check_flags_at(self, keys: tuple[str, ...], release: Release) -> None:
        try:
            check_commands([Manifest(self._text).flags_at(keys, release)], release, self.found)
        except InputError as error:
            self.problem = self.problem or str(error)
            self.found.unchecked[0] = "the flags in a file that cannot be parsed"

    def add_to(self, result: ScanResult) -> None:
        path, lines = str(self._path), self._text.split("\n")
        starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
        waivers = Waivers(self._text, self._language)

        def place_of(offset: int) -> tuple[int, int, int | None]:
            index = min(bisect_right(starts, offset), len(lines)) - 1
            return (index, *self._places[index][1:]) if self._places else (index, index + 1, None)

        uses: dict[tuple[int, str], Use] = {}
        # Of several hits of one name on one line, the last that is no fallback is kept: it knows the most.
        for hit in sorted(self.found.hits, key=lambda hit: not hit.is_fallback):
            index, line, cell = place_of(hit.offset)
            text = hit.text or _excerpt(lines[index], hit.offset - starts[index])
            is_waived = waivers.cover(hit.offset, hit.legacy.name)
            excuse: Literal["fallback", "waived"] | None = (
                "waived" if is_waived else "fallback" if hit.is_fallback else None
            )
            uses[index, hit.legacy.name] = Use(path, line, hit.legacy, text, cell, hit.corrected, excuse)
        result.uses += [uses[key] for key in sorted(uses)]
        unchecked = (each for each in self.found.unchecked.items() if not waivers.cover(each[0], "unchecked"))
        result.unchecked += sorted({(path, place_of(at)[1], what) for at, what in unchecked})
        if self.problem:
            result.skipped.append((path, self.problem))
            result.doubtful += [path] if _LAUNCH.search(self._text) else []


def _check_json(text: str) -> None:
    try:
        json.loads(text.rstrip("\x1a\0"))
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at line {error.lineno}") from None
    except (RecursionError, ValueError):
        raise InputError("not valid JSON") from None


def _excerpt(line: str, column: int) -> str:
    """The line, or the part of it around the use. Keys are hidden, because reports end up in CI logs."""
    if "sglang" in line and " --" in line:  # Any value of a launch may be a key, so only one word is shown.
        start = line.rfind(" ", 0, column) + 1
        line, column = line[start:].partition(" ")[0], column - start
    head, tail = (_SECRET.sub(r"\1\2***", part) for part in (line[:column].lstrip(), line[column:].rstrip()))
    if len(head) + len(tail) > MAX_TEXT_CHARS:
        head = head[-MAX_TEXT_CHARS // 2 :]
    return (head + tail)[:MAX_TEXT_CHARS]
