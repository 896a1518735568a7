"""Parts a text from its numbers. As a label, "silent for 34 s" would start a new series at every scrape."""

import re
from collections.abc import Mapping
from itertools import count

_NUMBER_OR_BRACE = re.compile(r"\d{1,3}(,\d{3})+(?!\d)(\.\d{1,9})?|\d+(\.\d{1,9})?|\{")
_SLOT_OR_BRACE = re.compile(r"\{\{|\{(,?\.\df)}")


def split(text: str) -> tuple[str, list[float]]:
    """The text with a format such as `{.1f}` in the place of each number, and those numbers."""
    figures = []

    def slot(found: re.Match[str]) -> str:
        if (word := found[0]) == "{":
            return "{{"
        form = f"{',' if ',' in word else ''}.{len(word.partition('.')[2])}f"
        figure = float(word.replace(",", ""))
        if format(figure, form) != word:  # such as the 007 of a host name
            return word
        figures.append(figure)
        return f"{{{form}}}"

    return _NUMBER_OR_BRACE.sub(slot, text), figures


def fill(wording: str, figures: Mapping[int, float]) -> str:
    """Undo `split`. `figures` is by position; one that is missing is shown as an ellipsis."""
    positions = count()

    def number(found: re.Match[str]) -> str:
        if found[1] is None:
            return "{"
        figure = figures.get(next(positions))
        return "…" if figure is None else format(figure, found[1])

    return _SLOT_OR_BRACE.sub(number, wording)
