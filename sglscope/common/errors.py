"""Defines the errors, whose messages name the cause and are fit to show to a user."""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher, get_close_matches

_DIGITS = re.compile(r"\d+")


class SglscopeError(Exception):
    """The base of every error that sglscope raises on purpose."""


class InputError(SglscopeError, ValueError):
    """Something that the user gave us (a target, a flag, a file) cannot be used."""


class DecodeError(SglscopeError):
    """A server sent something that SGLang would not send."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to follow an error's first one, or nothing."""
    word, names = word[:100].lower(), list(known)
    close = [name for name in names if word in name.split("_")] or get_close_matches(word, names, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def mistyped(word: str, known: Collection[str]) -> str | None:
    """The name that an unknown word is a slip of the fingers away from, and so surely stands for.

    Names that differ in a digit, such as two statuses or releases, are not slips.
    """

    def is_slip(name: str) -> bool:
        edits = SequenceMatcher(None, word.lower(), name.lower()).get_opcodes()
        changed = sum(max(i2 - i1, j2 - j1) for edit, i1, i2, j1, j2 in edits if edit != "equal")
        return changed <= (2 if len(name) > 4 else 1) and _DIGITS.findall(word) == _DIGITS.findall(name)

    near = (name for name in known if abs(len(name) - len(word)) <= 2)
    return None if word in known else next(filter(is_slip, near), None)
