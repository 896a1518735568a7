"""Writes Markdown in which words from servers and users stay text."""

import re
from collections.abc import Iterable, Iterator

from sglscope.common import words

# An underscore within a word is no markup, and settings are easier to read without a backslash.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_MENTION = re.compile(r"(?<!\w)(?:@[\w/-]+|#\d+)")


def markdown_table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    titles = list(titles)
    for cells in (titles, ["---"] * len(titles), *rows):
        yield f"| {' | '.join(map(markdown_text, cells))} |"
    yield ""


def markdown_text(text: str) -> str:
    """Words from a server or a user, as one line that adds no markup and mentions no one."""
    escaped = _MARKUP.sub(r"\\\g<0>", words.printable(" ".join(text.split())))
    return _MENTION.sub(r"`\g<0>`", escaped)
