"""Tells whether a call of a legacy route is only a fallback, for when its replacement fails."""

import re

from sglscope.deprecations.finders import Code
from sglscope.deprecations.table import Legacy

_NEARBY_CHARS = 1500
_FUNCTION = re.compile(r"^\s*(?:(?:pub|async|export) )*(?:def|fn|func|function) ", re.MULTILINE)
_OK = r"(?:200|[\w.:]*(?:\bOK|StatusOK)\b)"
_NOT_FOUND = r"""["']?(?:404|[\w.:]*(?:NOT_FOUND|NotFound))"""
_FAILED = re.compile(
    rf"(?<![!<>])(?:==?=?|-eq|\bin|\bis) *[(\[{{]?{_NOT_FOUND}|(?:!==?|-ne) *[\"']?{_OK}|>= *400|err != nil"
    r"|(?:\bnot |!)[\w.()]*\.(?:ok|is_success)\b|\.is_err\b|\bif ! "
)
_SUCCEEDED = re.compile(
    rf"(?:!==?|-ne|not in) *[(\[{{]?{_NOT_FOUND}|(?<![!<>])(?:==?=?|-eq) *[\"']?{_OK}|< *400|err == nil"
    r"|\bif \(?[\w.()]*\.(?:ok|is_ok|is_success)\b|\bif curl "
)
_HANDLER = re.compile(r"\s*(?:except\b|(?:\} *)?catch\b|Err\(|\.catch\(|\.or_else\()")
_ELSE = re.compile(r"\s*(?:\} *)?else\b(?! if)")
_OR = re.compile(r"[^\n;]*?(?:\\\n[^\n;]*?)?(?:\|\||\bor\b|\.catch\()\s*\\?\s*[^\n;]*")
_LOOP = re.compile(r"^[ \t]*for\b[^\n]*\Z", re.MULTILINE)
_NEXT_IN_LIST = re.compile(r"""[^\s"'`]*["'`]?,\s*f?["'`][^\s"'`]*""")


def is_fallback(code: Code, offset: int, legacy: Legacy) -> bool:
    """Whether the call and one of its replacement are alternatives, of which one runs if the other fails.

    The blocks are told by indentation, which holds for any language.
    """
    if legacy.kind != "route" or not legacy.replacement:
        return False
    text, new = code.text, legacy.replacement
    before = text.rfind(new, max(offset - _NEARBY_CHARS, 0), offset)
    after = text.find(new, offset, offset + _NEARBY_CHARS)
    return (before >= 0 and _runs_on_failure(text, before, offset)) or (
        after >= 0 and _runs_on_failure(text, offset, after)
    )


def _runs_on_failure(text: str, first: int, second: int) -> bool:
    between = text[first:second]
    if _FUNCTION.search(between.partition("\n")[2]):
        return False
    if _NEXT_IN_LIST.fullmatch(between):
        loop = _LOOP.search(text, max(first - 200, 0), first)
        block = text[loop.start() : second + _NEARBY_CHARS].split("\n") if loop else []
        return bool(block) and _leaves(block, _indent(block[0]), r"\b(?:return|break)\b")
    if _OR.fullmatch(between):
        return True
    lines = text[text.rfind("\n", 0, first) + 1 : second].split("\n")
    if len(lines) > 1 and _FAILED.search(lines[-1]):
        return True
    indent = _indent(lines[-1])
    for number in range(len(lines) - 2, -1, -1):
        line, level = lines[number], _indent(lines[number])
        if not line.strip() or level > indent:
            continue
        # This is the `if` of an `else`, or the `try` of a handler, unless that stands above the first call.
        opening = next(
            (each for each in reversed(lines[:number]) if each.strip() and _indent(each) <= level), ""
        )
        handles_first = bool(_HANDLER.match(line)) and (
            opening in ("", lines[0]) or bool(_HANDLER.match(opening))
        )
        if level < indent:  # The line opens a block that holds the second call.
            if _FAILED.search(line) or handles_first or (_ELSE.match(line) and _SUCCEEDED.search(opening)):
                return True
        elif handles_first:
            if any(re.search(r"\breturn\b", each) for each in lines[:number]):
                return True
        elif _SUCCEEDED.search(line) and _leaves(lines[number:], level, r"\b(?:return|exit)\b"):
            return True
        indent = level
    return False


def _leaves(block: list[str], indent: int, statement: str) -> bool:
    """Whether the block that the first line opens has such a statement."""
    ends = (n for n, line in enumerate(block) if n and line.strip() and _indent(line) <= indent)
    return any(re.search(statement, line) for line in block[: next(ends, len(block))])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
