"""Small pieces of English for findings."""

from collections.abc import Iterable, Sequence

_MOST_NAMED_RANKS = 8


def subject(target: str, ranks: Sequence[int], one: str, many: str) -> str:
    """Such as "gpu-b rank 1 has" or "gpu-b ranks 0 and 2 have"."""
    if len(ranks) == 1:
        return f"{target} rank {ranks[0]} {one}"
    named = [str(rank) for rank in ranks[:_MOST_NAMED_RANKS]]
    if rest := len(ranks) - len(named):
        named.append(f"{rest} more")
    return f"{target} ranks {listed(named, 'and')} {many}"


def listed(parts: Iterable[str | None], conjunction: str) -> str:
    """Such as "a, b or c", without the parts that are None."""
    *rest, last = (part for part in parts if part)
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last


def choices(*actions: str | None) -> str:
    """One sentence that offers each action that is not None."""
    *rest, last = (action for action in actions if action)
    return sentence(", ".join([*rest, f"or {last}"]) if rest else last)


def sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."
