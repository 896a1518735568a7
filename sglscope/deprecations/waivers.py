"""Finds the comments with which a user accepts a use that they have reviewed."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict

from sglscope.deprecations.finders import Code, Language

_WAIVER = re.compile(r"sglscope: ?allow\b((?:[ ,]+(?:--|/)?[A-Za-z][\w.:/-]*)*)")


class Waivers:
    """The places where a file says `sglscope: allow NAME`.

    After code it covers its line. On a line of its own it covers the lines below, up to a blank one, since a
    command that is continued over lines has no room for a comment.
    """

    def __init__(self, text: str, language: Language) -> None:
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)  # By the name that they allow.
        if "sglscope:" not in text:
            return
        code, source = Code(text, language), text + "\n\n"
        blank_lines = [each.start() for each in re.finditer(r"\n(?=[ \t]*\n)", source)]
        for found in _WAIVER.finditer(source):
            start = source.rfind("\n", 0, found.start()) + 1
            follows_code = code.text[start : found.start()].strip() and not code.in_string(found.start())
            end = (
                source.index("\n", found.end())
                if follows_code
                else blank_lines[bisect_left(blank_lines, found.end())]
            )
            for name in re.split("[ ,]+", found[1]):
                self._spans[name.rstrip(".:")].append((start, end))

    def cover(self, offset: int, name: str) -> bool:
        """A waiver must name what it allows, so that it does not hide the next release's break as well."""
        for spelling in (name, name.partition(" ")[0], name.rpartition(".")[2]):
            spans = self._spans.get(spelling, [])
            begun = bisect_right(spans, offset, key=lambda span: span[0])
            if begun and offset <= spans[begun - 1][1]:
                return True
        return False
