"""Takes the code out of a Jupyter notebook, with the place of each line in the file."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglscope.common.errors import InputError

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[\[\]{}]')
_SHELL_CELL = re.compile(r"%%(?:bash|sh|script (?:ba)?sh)\b")
_MAGIC = re.compile(r"(\s*)(?:\w+ *= *)?(?:!|%(?=[%a-z]))")


class CodeLine(NamedTuple):
    """A line of a code cell."""

    text: str
    line: int  # It counts lines of the notebook's file, from 1.
    cell: int  # It counts cells of every type, from 1.


def code_lines(notebook: str) -> list[CodeLine]:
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


def _sources(notebook: str) -> Iterator[CodeLine]:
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
                yield CodeLine(json.loads(token["string"]), line, cell)
        elif token[0] in "[{":
            cell += keys == ["cells", ""]
            keys.append("")
        else:
            keys.pop()


def python_and_shell(lines: Sequence[CodeLine]) -> tuple[str, str]:
    """The code twice, at the same length: without the lines that go to a shell, and with only those."""
    python, shell = [], []
    shell_cell, is_continued = None, False
    for text, _, cell in lines:
        shell_cell = cell if _SHELL_CELL.match(text) else shell_cell
        magic, blank = _MAGIC.match(text), " " * len(text)
        if is_continued or cell == shell_cell:
            python.append(blank)
            shell.append(text)
        elif magic:
            python.append(f"{magic[1]}0".ljust(len(text)))  # A block must keep a statement.
            shell.append(text[magic.end() :].rjust(len(text)))
        else:
            python.append(text)
            shell.append(blank)
        is_continued = shell[-1].endswith("\\")
    return "\n".join(python), "\n".join(shell)
