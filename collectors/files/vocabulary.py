"""Tells a name in a sentence from an ordinary word that is spelled the same."""

import re
from collections.abc import Collection, Iterator

# Words of our own messages that people also name servers, labels and clients by. They give nothing away.
_ORDINARY = re.compile(
    r"[\d.]+|\w\w?|all|and|api|are|batch|busy|cache|caller|client|cold|cpu|data|decode|default|down|events?"
    r"|fast|first|fleet|for|full|gpu|has|host|http|idle|key|large|last|legacy|live|loads?|local|logs?|long"
    r"|main|memory|metrics|model|new|next|node|not|off|old|one|other|pool|port|prefill|prefix|proxy|python"
    r"|queue|ranks?|replay|router|second|server|sglang|sglscope|short|slow|small|storage|target|test|the"
    r"|tokens?|true|false|two|was|worker"
)
_SENTENCE_START = r"(?:^|(?<=[.!?] )|(?<=^Ended: ))"  # where an ordinary word would have a capital
_AFTER_A_NAME = r"(?= ranks? \d|:\d)"
_NEVER_AFTER_AN_ARTICLE = r"(?=[,.;:)]?$|[,.;:)]\s|['’]s\b| (?:is|was|has|had|and|or|at|to|runs|holds)\b)"


def is_ordinary(name: str) -> bool:
    return _ORDINARY.fullmatch(name) is not None


def name_pattern(names: Collection[str]) -> str:
    """A distinctive name matches wherever it stands alone; an ordinary word only where a name must be."""
    return "|".join(_alternatives(names)) or "(?!)"


def _alternatives(names: Collection[str]) -> Iterator[str]:
    longest_first = sorted(names, key=len, reverse=True)
    words = [re.escape(name) for name in longest_first if is_ordinary(name) and name[0].isalpha()]
    if distinctive := [re.escape(name) for name in longest_first if not is_ordinary(name)]:
        yield rf"(?<![^\W_])(?:{'|'.join(distinctive)})(?![^\W_])"
    if codes := [word for word in words if not word.isalpha()]:
        yield rf"(?<![\w/-])(?:{'|'.join(codes)})(?![\w/])"
    if words:
        yield rf"{_SENTENCE_START}(?-i:{'|'.join(words)})(?=[ :,]|$)"
        yield rf"(?<![\w/.-])(?-i:{'|'.join(words)}){_AFTER_A_NAME}"
    if letters := [word for word in words if len(word) == 1]:
        yield rf"(?<![\w/.'’-])(?<!\d )(?-i:{'|'.join(letters)}){_NEVER_AFTER_AN_ARTICLE}"
