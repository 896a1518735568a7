"""The code in a Jupyter notebook, with the place of each of its lines in the file."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from sglscope.collectors.errors import InputError

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[\[\]{}]')


class CodeLine(NamedTuple):
    text: str
    line: int
    """In the notebook's file, from 1."""
    cell: int
    """Among cells of every type, from 1."""


def code_lines(notebook: str) -> list[CodeLine]:
    """Raises InputError if the text is not a notebook."""
    try:
        is_code = [cell["cell_type"] == "code" for cell in json.loads(notebook)["cells"]]
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from error
    except (KeyError, TypeError) as error:
        raise InputError("not a notebook of format 4") from error
    lines: list[CodeLine] = []
    for source, line, cell in _sources(notebook):
        if cell <= len(is_code) and is_code[cell - 1]:
            lines += (
                CodeLine(text.rstrip("\r"), line, cell) for text in source.removesuffix("\n").split("\n")
            )
    return lines


def _sources(notebook: str) -> Iterator[CodeLine]:
    """The strings under cells[].source. The json module would not tell where they stand."""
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
