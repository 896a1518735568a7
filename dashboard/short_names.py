"""Shortens the names of servers for an axis, where the name of a pod would leave no room for the chart."""

import re
from collections.abc import Iterable
from itertools import takewhile

LONG_NAME_CHARS = 16


def short_names(names: Iterable[str]) -> dict[str, str]:
    """A long name keeps the words in which it differs from the other long names, or the last of them."""
    short = {name: name for name in names}
    words = {name: re.findall(r"[^\W_]+[\W_]*", name) for name in short if len(name) > LONG_NAME_CHARS}
    head = _shared(list(words.values()))
    tail = _shared([each[head:][::-1] for each in words.values()])
    for name, each in words.items():
        own = "".join(each[head : len(each) - tail]).rstrip(".:-_") or name
        is_cut = head or len(own) > LONG_NAME_CHARS
        short[name] = "…" * bool(is_cut) + own[-LONG_NAME_CHARS:] + "…" * bool(tail)
    return short


def _shared(names: list[list[str]]) -> int:
    """How many words several names all begin with."""
    columns = zip(*names, strict=False) if len(names) > 1 else ()
    return len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
