"""Prometheus's `file_sd` files: JSON or YAML lists of `{targets: [...], labels: {...}}`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import msgspec
import yaml

from sglscope.collectors import limits
from sglscope.collectors.errors import InputError
from sglscope.collectors.small_files import read_small_text
from sglscope.collectors.targets import Target, parse_target

_FENCE_OR_COMMENT = re.compile(r"^[ \t]*(```|//).*", re.MULTILINE)
_SHAPE = 'Write a list, as in [{"targets": ["gpu-a:30000"], "labels": {"zone": "a"}}].'


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    targets: list[str]
    labels: dict[str, str | int | float | bool | None] = {}


def read_file_sd(path: Path) -> tuple[Target, ...]:
    text = read_small_text(path, "file_sd file")
    try:
        return _targets(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@lru_cache(maxsize=16)  # a file is read every few seconds, and seldom changes
def _targets(text: str) -> tuple[Target, ...]:
    targets: list[Target] = []
    for group in _groups(text):
        if len(targets) + len(group.targets) > limits.DISCOVERED:
            raise InputError(f"it has more than {limits.DISCOVERED:,} targets, which is the limit.")
        labels = {name: _label(value) for name, value in group.labels.items() if value not in (None, "")}
        scheme = labels.get("__scheme__")
        shown = {name: value for name, value in labels.items() if not name.startswith("__")}
        for address in filter(None, map(str.strip, group.targets)):
            target = parse_target(f"{scheme}://{address}" if scheme and "://" not in address else address)
            targets.append(replace(target, labels=shown))
    return tuple(targets)


def _groups(text: str) -> Iterator[_Group]:
    documents = [document for document in _documents(text) if document != ""]
    if not documents:  # most likely caught while it is being rewritten
        raise InputError("it is empty. For no targets, write [].")
    for document in documents:
        for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
            if isinstance(entry, dict):  # a key with nothing under it
                entry = {"targets": [], **{key: value for key, value in entry.items() if value}}
            try:
                yield msgspec.convert(entry, _Group)
            except msgspec.ValidationError as error:
                raise InputError(f"entry {number}: {str(error)[: limits.TEXT_CHARS]}. {_SHAPE}") from None


def _documents(text: str) -> list[object]:
    try:
        try:
            return [msgspec.json.decode(text)]
        except msgspec.DecodeError:
            # Every value stays text, so that the label 1.10 is not read as 1.1, nor "no" as false.
            return list(yaml.load_all(_plain(text), yaml.BaseLoader))
    except RecursionError:
        raise InputError("it is nested too deeply.") from None
    except yaml.YAMLError as error:
        # Only the place: the error quotes the line, which could hold a password.
        tabs = " YAML is indented with spaces, not tabs." if "\t" in text else ""
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            "it is neither JSON nor YAML" + (f" (line {mark.line + 1})." if mark else ".") + tabs
        ) from None


def _plain(text: str) -> str:
    """Without what comes along when a file is pasted together: code fences, `//` comments, odd spaces."""
    return _FENCE_OR_COMMENT.sub("", text).replace("\N{NO-BREAK SPACE}", " ").expandtabs(2)


def _label(value: object) -> str:
    return (value if isinstance(value, str) else msgspec.json.encode(value).decode())[: limits.TEXT_CHARS]
