"""Output for a terminal. Text from servers and logs is printed as text, never as markup or control codes."""

import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from sglscope.collectors import words

_STYLES = {
    **dict.fromkeys(("critical", "broken"), "bold red"),
    **dict.fromkeys(("warning", "silent", "missing", "deprecated"), "yellow"),
    **dict.fromkeys(("up", "ok"), "green"),
}
_WIDTH_IN_A_PIPE = 1000  # so that grep finds whole sentences


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, highlight=False, width=None if is_terminal else _WIDTH_IN_A_PIPE)


def plain(value: object, style: str = "") -> Text:
    return Text(words.printable(words.UNKNOWN if value is None else str(value)), style)


def state(name: str, otherwise: str = "") -> Text:
    return plain(name, _STYLES.get(name, otherwise))


def say(*parts: Text | str, indent: int = 0, stderr: bool = False) -> None:
    """One paragraph, wrapped to the terminal."""
    out = console(stderr)
    paragraph = Text(" ").join(part if isinstance(part, Text) else plain(part) for part in parts)
    for line in paragraph.wrap(out, max(20, out.width - indent)):
        line.rstrip()
        out.print(Text(" " * indent) + line, soft_wrap=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


class Columns:
    """Lines up tables that stand under different headings. A cell is never folded, so it can be copied."""

    def __init__(self, heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """`rows` are those of all the tables. A head that begins with ">" is aligned right."""
        self._heads = [head.lstrip(">") for head in heads]
        self._right = [head.startswith(">") for head in heads]
        self._widths = [
            max(plain(cell).cell_len for cell in cells) for cells in zip(self._heads, *rows, strict=True)
        ]

    def print(self, rows: Sequence[Sequence[object]]) -> None:
        lines = [[plain(head, "dim") for head in self._heads]]
        lines += [[plain(cell, _STYLES.get(str(cell), "")) for cell in row] for row in rows]
        console().print(Text("\n").join(map(self._line, lines)), soft_wrap=True)

    def _line(self, cells: list[Text]) -> Text:
        for cell, width, right in zip(cells, self._widths, self._right, strict=True):
            cell.align("right" if right else "left", width)
        line = Text("  ").join([Text(), *cells])
        line.rstrip()
        return line
