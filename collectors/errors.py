"""The error tree. Each message names the cause and is fit to show to a user."""


class SglscopeError(Exception):
    """The base of every error that sglscope raises on purpose."""


class InputError(SglscopeError, ValueError):
    """Something that the user gave us (a target, a flag, a file) cannot be used."""


class DecodeError(SglscopeError):
    """A server sent something that SGLang would not send."""
