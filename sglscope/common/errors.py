"""Defines the errors, whose messages name the cause and are fit to show to a user."""

from collections.abc import Iterable
from difflib import get_close_matches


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
