"""Finds the environment variables that a file sets, and the metrics that it names."""

import re
from collections.abc import Iterator

from sglscope.deprecations import changes
from sglscope.deprecations.finders import Code
from sglscope.deprecations.launches import Hit
from sglscope.sglang.releases import Release

_VARIABLE = re.compile(r"SGL(?:ANG)?_[A-Z0-9_]+(?!\w)")
_METRIC = re.compile(r"sglang[:_][A-Za-z]\w+(?![\w:])")
_PART_OF_A_NAME = re.compile(r"(?:[\w$]|\$[{(])$")
_SETTER = re.compile(
    r"""(?:\bname["']?\s*[:=]\s*|\bENV\s+|(?:-e|--env|export)["',]*\s+|(?i:set_?default|(?:set|put)_?(?:env|var)|\.env)\(\s*)["']?$"""
)
_GIVEN_A_VALUE = re.compile(r"""["']?\]?\s*(?:[:?+]?=(?!=)|:\s)""")
_COMMAND_START = re.compile(r"""["'`]+\s*(?:(?:export|env|-e|--env|\w+=\S*|.*(?:&&|;|\n))\s*)*""", re.DOTALL)
_KEYWORD = re.compile(r"[(,]\s*$|\benv\.$")


def variables_set(code: Code, release: Release) -> Iterator[Hit]:
    """Reading a variable is no use of it, since that works on any release."""
    for match in _VARIABLE.finditer(code.text):
        legacy = changes.variable_change(match[0], release)
        if legacy and not _PART_OF_A_NAME.search(code.before(match.start(), 2)) and _is_set(code, match):
            yield Hit(match.start(), legacy, match[0], legacy.replacement)


def _is_set(code: Code, match: re.Match[str]) -> bool:
    start, before = match.start(), code.line_before(match.start())
    if _SETTER.search(before):
        return True
    if not _GIVEN_A_VALUE.match(code.text, match.end()):
        return False
    if code.language.bare_text:
        return (
            not re.search(r"\b(?:echo|printf)\s[^>;&|]*$", before)
            or ">" in code.text[start : start + 200].partition("\n")[0]
        )
    if code.in_string(start):  # It begins a string or a command, and is not in a sentence.
        return bool(_COMMAND_START.fullmatch(code.string_before(start)))
    return bool(_KEYWORD.search(code.before(start)))


def metrics_named(code: Code, release: Release) -> Iterator[Hit]:
    for match in _METRIC.finditer(code.text):
        start = match.start()
        legacy = changes.metric_change(match[0], release)
        is_text = code.language.bare_text or code.in_string(start)
        # In JSON, a line break before the name ends in the letter n.
        if legacy and is_text and not re.search(r"(?<!\\)[\w:]$", code.before(start, 2)):
            yield Hit(start, legacy, is_fallback=_has_alternative(code, start, release))


def _has_alternative(code: Code, start: int, release: Release) -> bool:
    """Whether PromQL's `or` joins the metric to one that the release has."""
    line = code.line_before(start) + code.text[start : start + 400].partition("\n")[0]
    sides = [_METRIC.findall(side) for side in re.split(r"\s(?:or|OR)\s", line)]
    return any(names and all(changes.is_metric(name, release) for name in names) for names in sides)
