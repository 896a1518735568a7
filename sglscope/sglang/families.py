"""Decodes every family of `/metrics`, with the copies that schedulers make removed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from math import inf
from textwrap import shorten
from typing import Any

from sglscope.common import limits
from sglscope.common.errors import DecodeError
from sglscope.model.families import BOUND, Family, Labels
from sglscope.sglang import facts
from sglscope.sglang.metrics import labels_and_bound, without_copies
from sglscope.sglang.series import METRICS_ROUTE, PATH_LABEL, PREFIXES

_COMMENT = re.compile(rb"^# (HELP|TYPE) ([\w:]{1,200}) ([^\r\n]*)", re.MULTILINE)
_LINE = re.compile(rb"\n([\w:]{1,200})(\{[^\n]{0,4096}\})? +(\S+)")
_SAMPLE_NAME = re.compile(rb"^([a-zA-Z_][\w:]{0,199})(?:\{[^\n]{0,4096}\})? +[-+]?[\d.]", re.MULTILINE)
_KINDS: dict[bytes, Any] = {b"counter": "counter", b"histogram": "histogram"}
_HELP_CHARS = 400
OTHER_PATHS = "(other paths)"
Values = dict[Labels, float]


def declared_families(body: bytes) -> dict[str, Family]:
    """By the name of the lines that hold their values."""
    comments = _COMMENT.findall(body)
    helps = {name: text for word, name, text in comments if word == b"HELP"}
    families = (
        _family(name, text.strip(), helps.get(name, b""))
        for word, name, text in comments
        if word == b"TYPE" and not name.endswith(b"_created")
    )
    return {line_name(each): each for each, _ in zip(families, range(limits.FAMILIES), strict=False)}


def exported_families(body: bytes) -> dict[str, Family]:
    """The families of another exporter, which need not declare them. SGLang's are left to the servers."""
    families = declared_families(body)
    parts = {f"{each.name}_{part}" for each in families.values() for part in ("sum", "count", "created")}
    for name in dict.fromkeys(_SAMPLE_NAME.findall(body)):
        if (line := name.decode()) not in parts and len(families) < limits.FAMILIES:
            families.setdefault(line, _family(name, b"counter" if line.endswith("_total") else b"", b""))
    return {line: each for line, each in families.items() if not line.startswith(PREFIXES)}


@lru_cache(maxsize=2 * limits.FAMILIES)
def _family(name: bytes, kind: bytes, help: bytes) -> Family:
    text = shorten(help[: 2 * _HELP_CHARS].decode(errors="replace"), _HELP_CHARS, placeholder="…")
    return Family(name.decode(), _KINDS.get(kind, "gauge"), text)


def line_name(family: Family) -> str:
    return f"{family.name}_bucket" if family.kind == "histogram" else family.name


def decode_families(body: bytes, wanted: dict[str, Family]) -> Iterator[tuple[Family, Values]]:
    """`wanted` is a part of what `declared_families` gave."""
    lines: defaultdict[bytes, list[tuple[bytes, bytes]]] = defaultdict(list)
    for name, labels, value in _LINE.findall(b"\n" + body) if wanted else ():
        lines[name].append((labels, value))
    for name, family in wanted.items():
        yield family, family_values(lines[name.encode()])


def family_values(lines: Iterable[tuple[bytes, bytes | float]]) -> Values:
    """Each line is its labels in braces, and its value. One that cannot be read is left out."""
    samples = []
    for text, value in lines:
        with suppress(DecodeError, ValueError):
            samples.append((*labels_and_bound(text), float(value)))
    values: Values = {}
    for labels, bound, value in without_copies(samples):
        if abs(value) < inf:
            key = labels.pairs if bound != bound else _with_bound(labels.pairs, bound)
            values.setdefault(key, value)  # What is left of expert-parallel ranks are copies too.
    shown: Values = {}
    for key, value in values.items():
        safe_key = _without_odd_path(key)
        shown[safe_key] = shown.get(safe_key, 0) + value
    return shown


@lru_cache(maxsize=32_768)
def _without_odd_path(key: Labels) -> Labels:
    """A client chooses the path that it asks for, and can put a key or a name into it."""
    if not (path := dict(key).get(PATH_LABEL)) or path in facts.timelines("routes") or path == METRICS_ROUTE:
        return key
    return tuple((name, OTHER_PATHS if name == PATH_LABEL else value) for name, value in key)


@lru_cache(maxsize=32_768)
def _with_bound(pairs: Labels, bound: float) -> Labels:
    return tuple(sorted([*pairs, (BOUND, repr(bound))]))
